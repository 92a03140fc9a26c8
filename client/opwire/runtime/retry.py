"""How long a client goes on trying when it cannot get through."""

import time

from opwire.wire.errors import BusyError, OpwireError

_PATIENCE_SECONDS = 10.0
_LONGEST_PAUSE = 0.5


class Patience:
    """Pauses between attempts at something that is safe to repeat."""

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        """Start afresh, after some progress."""
        self._deadline: float | None = None
        self._pause = 0.0

    def pause_or_raise(self, error: OpwireError) -> None:
        """A busy server is alive, and is waited for as long as it takes."""
        if isinstance(error, BusyError) or self._deadline is None:
            self._deadline = time.monotonic() + _PATIENCE_SECONDS
        elif time.monotonic() > self._deadline:
            raise error
        time.sleep(self._pause)
        self._pause = min(2 * self._pause + 0.005, _LONGEST_PAUSE)
