"""Hands replies from the engine's threads to the event loop."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from opwire.wire.messages import Reply


def on_this_loop(callback: Callable[[Reply], object]) -> Callable[[Reply], None]:
    loop = asyncio.get_running_loop()

    def hand_over(reply: Reply) -> None:
        with suppress(RuntimeError):  # the loop has closed, and the server is stopping
            loop.call_soon_threadsafe(callback, reply)

    return hand_over
