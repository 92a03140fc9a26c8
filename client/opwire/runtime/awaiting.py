"""Waits that an asyncio program can await, so that its event loop keeps running."""

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from os import getpid
from typing import TypeVar

from opwire.runtime.context import Context, choose_stream

Result = TypeVar("Result")

# The loop's own executor is sized for computing, and these threads only wait.
_MOST_WAITS = 64


@cache
def _waiters(_process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_WAITS, "opwire-waiter")


async def awaited(context: Context, wait: Callable[[], Result]) -> Result:
    """Run a call that waits on another thread, on the caller's stream."""
    import asyncio  # noqa: PLC0415  (slow to load, and a caller has loaded it already)

    caller = contextvars.copy_context()
    caller.run(choose_stream, context, context.stream_number())
    return await asyncio.wrap_future(_waiters(getpid()).submit(caller.run, wait))
