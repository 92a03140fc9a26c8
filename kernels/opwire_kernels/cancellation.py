"""How a running kernel learns that nobody wants its result any more.

The pool of C threads reads the current flag between tasks. A loop in Python calls `check`.
"""

from contextvars import ContextVar


class CancelledError(Exception):
    """A kernel stopped partway. Its outputs hold arbitrary values."""


class Flag(bytearray):
    """One byte, so that C can read it without the GIL. Once set, it stays set."""

    def __init__(self) -> None:
        super().__init__(1)

    def set(self) -> None:
        self[0] = 1

    def is_set(self) -> bool:
        return self[0] != 0


# The flag of the step that this thread is running, if that step may be stopped.
current_flag: ContextVar[Flag | None] = ContextVar("opwire cancellation", default=None)


def check() -> None:
    """Raise CancelledError if the running step has been cancelled."""
    if (flag := current_flag.get()) is not None and flag[0]:
        raise CancelledError
