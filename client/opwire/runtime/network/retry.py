"""How long a client goes on trying when it cannot get through."""

import time
from collections.abc import Callable
from typing import TypeVar

from opwire.wire.errors import BusyError, OpwireError, ServerUnreachableError

Result = TypeVar("Result")

_RETRY_SECONDS = 10.0
_LONGEST_PAUSE = 0.5


class Backoff:
    """Pauses between attempts at something that is safe to repeat."""

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        """Start afresh, after some progress."""
        self._deadline: float | None = None
        self._pause = 0.0

    def persist(self, attempt: Callable[[], Result]) -> Result:
        while True:
            try:
                return attempt()
            except (ServerUnreachableError, BusyError) as error:
                self.pause_or_raise(error)

    def pause_or_raise(self, error: OpwireError) -> None:
        """A busy server is alive, and is waited for as long as it takes."""
        if isinstance(error, BusyError) or self._deadline is None:
            self._deadline = time.monotonic() + _RETRY_SECONDS
        elif time.monotonic() > self._deadline:
            raise error
        time.sleep(self._pause)
        self._pause = min(2 * self._pause + 0.005, _LONGEST_PAUSE)
