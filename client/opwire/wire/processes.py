"""How a client names its process, so that a server on the same host can tell when it has ended."""

import hashlib
import os
from pathlib import Path

PROCESS_HEADER = "opwire-process"

# In /proc/PID/stat, counted from the field after the command's name.
_START_TIME = 19


def process_name(pid: int) -> str | None:
    """A name that only this process has, on any host and at any time. None if it cannot be seen.

    Processes in other containers get other names for the same number.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        namespace = Path("/proc/self/ns/pid").readlink()
        started = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[_START_TIME]
    except OSError:
        return None
    facts = f"{boot} {namespace} {pid} {int(started)}"
    return f"{pid} {hashlib.sha256(facts.encode()).hexdigest()[:32]}"


def own_process() -> dict[str, str]:
    """The header for a request that opens a context."""
    name = process_name(os.getpid())
    return {PROCESS_HEADER: name} if name else {}
