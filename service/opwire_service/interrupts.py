"""Keeps Ctrl-C out of the engine's bookkeeping when that runs on a program's main thread."""

import signal
import threading
from typing import Any


class DeferredInterrupts:
    """Holds SIGINT back until the block ends. The block must be brief."""

    def __enter__(self) -> None:
        self._interrupted = False
        self._handler: Any = None
        if threading.current_thread() is threading.main_thread() and signal.getsignal(
            signal.SIGINT
        ):
            self._handler = signal.signal(signal.SIGINT, self._note)

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
        if self._interrupted:
            signal.raise_signal(signal.SIGINT)

    def _note(self, *_: object) -> None:
        self._interrupted = True
