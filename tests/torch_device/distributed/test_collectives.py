import subprocess
import sys
from pathlib import Path


def test_three_ranks_on_one_server_and_on_two(two_nodes, tmp_path):
    command = [sys.executable, Path(__file__).with_name("ranks.py"), tmp_path / "store"]
    subprocess.run(command, env=two_nodes | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=200)
