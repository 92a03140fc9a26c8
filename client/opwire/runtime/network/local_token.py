"""How a user's clients find the token of that user's server on the same machine.

A server holds a lock on a record of its address for as long as it listens there. A client sends
the recorded token only to a locked record's address, so never to whoever has the port next.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from opwire.wire.state import default_state_dir


def _record(ip: str, port: int) -> Path:
    # The machines of a cluster may share one home. A Mac's name changes with its network.
    machine = f"{os.uname().nodename}-" if sys.platform == "linux" else ""
    return default_state_dir() / "servers" / f"{machine}{ip.replace(':', '_')}-{port}"


@contextmanager
def announced(ip: str, port: int, token_file: Path) -> Iterator[None]:
    """Point this user's clients at `token_file` while a server listens at the address."""
    import fcntl  # noqa: PLC0415  (not on Windows, where only the client runs)

    record = _record({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(ip, ip), port)  # noqa: S104
    with ExitStack() as cleanup:
        with suppress(OSError):  # a container's home may be read-only, and has no such clients
            record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file = cleanup.enter_context(record.open("wb", buffering=0))
            cleanup.callback(record.unlink, missing_ok=True)
            file.write(os.fsencode(token_file.resolve()))
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def local_server(host: str, port: int | None) -> tuple[str, str] | None:
    """The IP address and token of this user's own server, if `host` and `port` name it."""
    if port is None or os.name != "posix":
        return None
    import fcntl  # noqa: PLC0415

    for ip in ("127.0.0.1", "::1") if host == "localhost" else (host,):
        with suppress(OSError), _record(ip, port).open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return ip, Path(os.fsdecode(file.read())).read_text(encoding="utf-8-sig")
    return None
