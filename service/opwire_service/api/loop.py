"""Crossings between the event loop and threads."""

import asyncio
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import anyio

from opwire.wire.messages import Reply
from opwire_service.engine.tenancy import Tenancy

Result = TypeVar("Result")

_THREADS_PER_TENANT = 8
_limiters: weakref.WeakKeyDictionary[Tenancy, anyio.CapacityLimiter] = weakref.WeakKeyDictionary()


def on_this_loop(callback: Callable[[Reply], object]) -> Callable[[Reply], None]:
    """A callback for the engine's threads that runs `callback` on the running loop."""
    loop = asyncio.get_running_loop()

    def hand_over(reply: Reply) -> None:
        with suppress(RuntimeError):  # the loop has closed, and the server is stopping
            loop.call_soon_threadsafe(callback, reply)

    return hand_over


async def in_thread(tenancy: Tenancy, function: Callable[[], Result]) -> Result:
    """Run blocking work on one of the tenant's own threads, so that it holds up no one else."""
    if tenancy not in _limiters:
        _limiters[tenancy] = anyio.CapacityLimiter(_THREADS_PER_TENANT)
    tenancy.errands += 1
    try:
        return await anyio.to_thread.run_sync(function, limiter=_limiters[tenancy])
    finally:
        tenancy.errands -= 1
