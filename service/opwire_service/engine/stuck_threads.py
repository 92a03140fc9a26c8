"""What can be done about a thread that is inside a library call which cannot be stopped."""

import ctypes
import os
import sys
import threading
from contextlib import suppress

_LOWEST_PRIORITY = 19


def lower_priority(thread: threading.Thread) -> None:
    # Elsewhere, only whole processes have priorities.
    if sys.platform == "linux" and thread.native_id is not None:
        with suppress(OSError):  # a sandbox may forbid it
            os.setpriority(os.PRIO_PROCESS, thread.native_id, _LOWEST_PRIORITY)


def exit_without_waiting() -> None:
    """When the process exits, skip the libraries' destructors, and keep the exit status.

    OpenBLAS's would wait for its own threads, or unmap the buffers that a kernel is using.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
