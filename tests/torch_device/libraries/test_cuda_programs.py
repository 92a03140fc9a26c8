"""`opwire run --cuda`."""

import subprocess
import sys
from pathlib import Path

from tests.helpers import environment


def test_a_cuda_program_runs_as_it_is(server):
    program = Path(__file__).with_name("cuda_program.py")
    command = [sys.executable, "-m", "opwire", "run", "--cuda", program]
    done = subprocess.run(
        command, env=environment(server), capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
