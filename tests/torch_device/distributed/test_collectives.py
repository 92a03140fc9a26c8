import subprocess
import sys
from pathlib import Path

from opwire_service.process import local_server
from opwire_service.tenants import TenantsFile


def test_three_ranks_as_one_tenant_as_two_and_on_two_servers(two_nodes, tmp_path):
    (state := tmp_path / "state").mkdir(0o700)
    with local_server(f"--state-dir={state}") as server:
        tokens = map(TenantsFile(state).add, ("first", "second"))
        command = [sys.executable, Path(__file__).with_name("ranks.py"), tmp_path / "store"]
        env = two_nodes | {"GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([*command, server.url, *tokens], env=env, check=True, timeout=200)
