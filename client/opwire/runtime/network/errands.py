"""Calls that run on another thread while their caller waits.

Ctrl-C then lands in the wait, and never in a library that it would leave holding a lock. The two
threads meet only through queues that are written in C, which it cannot leave half-way either.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")

# On Windows, Ctrl-C is noticed only between waits.
_TICK_SECONDS = 0.1


class _Errand:
    def __init__(self, call: Callable[[], Any]) -> None:
        self.call = call
        self.outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self.is_wanted = True


class _Running(threading.local):
    errand: _Errand | None = None


_running = _Running()
# The inbox of each thread that has nothing to do.
_idle: list[SimpleQueue[_Errand]] = []


def run_aside(
    call: Callable[[], Result], watch: Callable[[], object] | None = None, every: float = 0.0
) -> Result:
    """The call's result. Meanwhile `watch` is called every so many seconds, and may raise.

    If the wait is given up, the call runs on to its end, or to its next `while_wanted`.
    """
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        try:
            threading.Thread(
                target=_serve, args=(inbox,), name="opwire-errand", daemon=True
            ).start()
        except RuntimeError:  # no thread starts once the program is exiting
            return call()
    errand, watch_at = _Errand(call), time.monotonic() + every
    try:
        inbox.put(errand)
        while (outcome := _outcome_of(errand)) is None:
            if watch is not None and time.monotonic() >= watch_at:
                watch()
                watch_at = time.monotonic() + every
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]  # type: ignore[no-any-return]
    finally:
        errand.is_wanted = False
        outcome = None  # an error's traceback holds this frame


def while_wanted(items: Iterable[Result]) -> Iterator[Result]:
    """The items, for as long as the errand that takes them has a caller."""
    for item in items:
        if _running.errand is not None and not _running.errand.is_wanted:
            raise InterruptedError("nobody waits for this any more")
        yield item


def _outcome_of(errand: _Errand) -> tuple[Any, BaseException | None] | None:
    with suppress(Empty):
        return errand.outcome.get(timeout=_TICK_SECONDS)
    return None


def _serve(inbox: SimpleQueue[_Errand]) -> None:
    while True:
        _running.errand = inbox.get()
        outcome = _attempt(_running.errand.call)
        answer, _running.errand = _running.errand.outcome, None
        _idle.append(inbox)  # first, so that the caller's next errand finds it
        answer.put(outcome)
        del answer, outcome


def _attempt(call: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return call(), None
    except BaseException as error:
        return None, error


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
