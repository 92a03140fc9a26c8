import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import httpx

import opwire


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def run_python(code, *, quiet=True, **options):
    """Run a program in a process of its own, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, check=False, **options
    )
    assert done.returncode == 0, done.stderr
    assert not (quiet and done.stderr), done.stderr
    return done.stdout


def slowly(x):
    """`x` again, from a stream that has been kept busy for a good while."""
    square = opwire.ones((600, 600))
    for _ in range(8):
        square = square @ square / 600
    return x * square[0, 0].astype(x.dtype)


def environment(server, token=None):
    """The variables that send a program's work to `server`."""
    return {**os.environ, "OPWIRE_URL": server.url, "OPWIRE_TOKEN": token or server.token}


def http_client(server, token=None, **options):
    headers = {"authorization": f"Bearer {token or server.token}"}
    return httpx.Client(
        base_url=server.url, headers=headers, trust_env=False, **{"timeout": 60, **options}
    )


def memory_of(process, figure="VmRSS"):
    """A figure from Linux's account of a process, in bytes."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.search(rf"{figure}:\s*(\d+)", status)[1])
