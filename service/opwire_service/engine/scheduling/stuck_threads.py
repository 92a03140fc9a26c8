"""What can be done about a thread that is inside a library call which cannot be stopped."""

import ctypes


def exit_without_waiting() -> None:
    """When the process exits, skip the libraries' destructors, and keep the exit status.

    OpenBLAS's would wait for its own threads, or unmap the buffers that a kernel is using.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
