"""Crossings between the event loop and threads."""

import asyncio
import os
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter, thread_time
from typing import TypeVar

import anyio

from opwire_service.engine.tenancy import Tenancy

Result = TypeVar("Result")

_THREADS_PER_TENANT = 8
_TURN_SECONDS, _LONGEST_REST = 0.001, 0.01
_REST_FOR_WAITING = 4
_POLL_SECONDS = 0.00015
_limiters: weakref.WeakKeyDictionary[Tenancy, anyio.CapacityLimiter] = weakref.WeakKeyDictionary()


def on_this_loop(callback: Callable[[Result], object]) -> Callable[[Result], None]:
    """A callback for the engine's threads that runs `callback` on the running loop."""
    loop = asyncio.get_running_loop()

    def hand_over(result: Result) -> None:
        with suppress(RuntimeError):  # the loop has closed, and the server is stopping
            loop.call_soon_threadsafe(callback, result)

    return hand_over


async def in_thread(tenancy: Tenancy, function: Callable[[], Result]) -> Result:
    """Run blocking work on one of the tenant's own threads, so that it holds up no one else."""
    if tenancy not in _limiters:
        _limiters[tenancy] = anyio.CapacityLimiter(_THREADS_PER_TENANT)
    tenancy.errands += 1
    try:
        return await anyio.to_thread.run_sync(function, limiter=_limiters[tenancy])
    except Exception as error:
        # Its frames hold tensors, and a library may keep it in a cycle until the collector runs.
        cause: BaseException | None = error
        while cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise
    finally:
        tenancy.errands -= 1


class Turn:
    """Shares the event loop between a busy connection and the others."""

    def __init__(self, tenancy: Tenancy) -> None:
        self._traffic = tenancy.scheduler.traffic
        self._seconds = self._cpu_seconds = 0.0

    def resume(self) -> None:
        self._seconds -= perf_counter()
        self._cpu_seconds -= thread_time()

    async def end_if_used(self) -> None:
        """Call after `resume`. Among tenants, the connection rests for as long as it has worked.

        It rests longer if the loop had to wait for a core: a loop that sleeps gets one sooner.
        """
        self._seconds += perf_counter()
        self._cpu_seconds += thread_time()
        if self._seconds > _TURN_SECONDS:
            rest = self._cpu_seconds + _REST_FOR_WAITING * (self._seconds - self._cpu_seconds)
            self._seconds = self._cpu_seconds = 0.0
            await asyncio.sleep(min(rest, _LONGEST_REST) if self._traffic.is_shared else 0)


class BusyPoller:
    """Keeps the loop polling for a moment, while a client keeps coming back within that moment.

    Waking a sleeping loop costs as much as serving a small call does.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._answered_at = self._until = 0.0
        self._is_prompt = self._polling = False

    def note_arrival(self) -> None:
        # Twice, since a client that found the loop asleep seems later than it was.
        self._is_prompt = perf_counter() - self._answered_at < 2 * _POLL_SECONDS
        self._until = 0.0

    def note_answer(self) -> None:
        """Call once the client has nothing left to wait for."""
        self._answered_at = perf_counter()
        if self._is_prompt:
            self._until = self._answered_at + _POLL_SECONDS
            if not self._polling:
                self._poll()

    def _poll(self) -> None:
        self._polling = perf_counter() < self._until
        if self._polling:
            os.sched_yield()  # the client may be waiting for this very core
            self._loop.call_soon(self._poll)
