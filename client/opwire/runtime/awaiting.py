"""Waits that an asyncio program can await, so that its event loop keeps running."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from itertools import count
from os import getpid
from queue import SimpleQueue
from typing import Any, TypeVar

from opwire.runtime.batcher import Awaiter, current_awaiter
from opwire.runtime.context import Context, choose_stream
from opwire.runtime.network.errands import run_aside

Result = TypeVar("Result")

_MOST_WAITS = 256


class _Waiters:
    """Daemon threads. An executor's would hold up the program's exit for a cancelled wait."""

    def __init__(self) -> None:
        self._waits: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._started = count()

    def submit(self, wait: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._waits.put((future, wait))
        if not self._idle.acquire(blocking=False) and next(self._started) < _MOST_WAITS:
            threading.Thread(target=self._serve, name="opwire-waiter", daemon=True).start()
        return future

    def _serve(self) -> None:
        while True:
            _settle(*self._waits.get())
            self._idle.release()


def _settle(future: Future[Result], wait: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(wait())
        except BaseException as error:
            future.set_exception(error)
            del future, wait  # the error's traceback holds this frame


@cache
def _waiters(_process: int) -> _Waiters:
    return _Waiters()


def to_its_end(call: Callable[[], Result]) -> Result:
    """Wait for a call on another thread, where Ctrl-C cannot cut it short."""
    return run_aside(call)


async def awaited(context: Context, wait: Callable[[], Result]) -> Result:
    """Run a call that waits on another thread, on the caller's stream."""
    import asyncio  # noqa: PLC0415  (slow to load, and a caller has loaded it already)

    caller = contextvars.copy_context()
    caller.run(choose_stream, context, context.stream_number())
    caller.run(current_awaiter.set, awaiter := Awaiter())
    try:
        return await asyncio.wrap_future(_waiters(getpid()).submit(partial(caller.run, wait)))
    except asyncio.CancelledError:
        awaiter.give_up()
        raise
