"""A server in a process of its own, for demonstrations, tests and benchmarks."""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, NamedTuple

from opwire.wire.errors import ServerUnreachableError


class RunningServer(NamedTuple):
    url: str
    token: str
    process: subprocess.Popen[str]


@contextmanager
def local_server(
    *flags: str, env: Mapping[str, str] | None = None, stderr: IO[str] | None = None
) -> Iterator[RunningServer]:
    """Run `opwire serve` on a free loopback port. It stops with the block, or with this process."""
    token = secrets.token_urlsafe()
    command = [sys.executable, "-P", "-m", "opwire", "serve", "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(  # noqa: S603
        [*command, "--until-stdin-closes", *flags],
        env={
            **os.environ,
            "OPWIRE_TOKEN": token,
            "OPWIRE_LOG_LEVEL": "warning",
            "OPWIRE_DRAIN": "0",
            **(env or {}),
        },
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    ) as process:
        try:
            assert process.stdout is not None
            if not (banner := process.stdout.readline()):
                raise ServerUnreachableError("the server stopped as it started; see its message")
            yield RunningServer(banner.split()[-1], token, process)
        finally:
            process.terminate()
