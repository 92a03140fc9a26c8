"""Keeps signal handlers out of the engine's bookkeeping when that runs on a program's main thread.

Any handler may raise, as those for Ctrl-C and for an alarm's time limit do.
"""

import _signal  # type: ignore[import-not-found]
import threading
from contextlib import ExitStack
from itertools import compress
from types import FrameType
from typing import Any

# `signal` wraps these functions to convert to and from enums, which costs more than they do.
_SIGNALS = sorted(_signal.valid_signals())


class DeferredInterrupts:
    """Holds back Python's signal handlers until the block ends. The block must be brief."""

    _holding: bool
    _handlers: dict[int, Any]

    def __enter__(self) -> None:
        self._holding = False
        self._handlers = {}
        self._arrived: dict[int, FrameType | None] = {}
        if threading.current_thread() is threading.main_thread():
            for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
                handler = _signal.getsignal(number)
                # A handler that raised while an earlier block began or ended left its stand-in.
                earlier = getattr(handler, "__self__", None)
                if type(earlier) is DeferredInterrupts and not earlier._holding:
                    handler = earlier._handlers[number]
                self._handlers[number] = handler
                _signal.signal(number, self._note)
        self._holding = True

    def __exit__(self, *_: object) -> None:
        self._holding = False
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        if self._arrived:
            with ExitStack() as calls:  # each runs, even if an earlier one raises
                for number, frame in reversed(self._arrived.items()):
                    calls.callback(self._handlers[number], number, frame)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._holding:
            self._arrived[number] = frame
        else:
            self._handlers[number](number, frame)
