"""A context's WebSocket: the same batches as REST carries, with less delay."""

import asyncio
import math
from collections import deque
from contextlib import suppress
from functools import partial
from time import perf_counter

import msgspec
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from starlette.types import Message

from opwire.wire.errors import OpwireError
from opwire.wire.messages import Batch, Reply, encode
from opwire_service.api import intake
from opwire_service.api.codec import decode, failure_of, refusal
from opwire_service.api.gate import tenancy_of
from opwire_service.api.loop import Vigil, on_this_loop

router = APIRouter()

# The number of the reply to a message that could not be read.
_UNKNOWN_BATCH = -1
_CHECK_SECONDS = 1.0
_TURN_SECONDS = 0.001


@router.websocket("/v1/contexts/{context}/socket")
async def exchange_batches(socket: WebSocket, context: str) -> None:
    """Binary messages are msgpack and text ones JSON. Each batch is answered in its own format."""
    tenancy = tenancy_of(socket)
    try:
        session = tenancy.find(context)
    except OpwireError as error:
        await socket.send_denial_response(refusal(socket.headers, error))
        return
    await socket.accept()
    stay_awake = Vigil().extend
    # Workers append to it, and every reply leaves through it, so that none overtakes another.
    outbox: deque[tuple[Reply, bool]] = deque()
    has_late_replies = asyncio.Event()
    wake_sender = on_this_loop(lambda _: has_late_replies.set())

    def send_later(msgpack: bool, reply: Reply) -> None:
        outbox.append((reply, msgpack))
        wake_sender(reply)

    # One for each format, so that a batch sent again and again is watched once.
    watchers = {msgpack: partial(send_later, msgpack) for msgpack in (False, True)}

    async def empty_outbox() -> None:
        while outbox:
            await socket.send(_message(*outbox.popleft()))

    async def take_batches() -> None:
        paused_at = perf_counter()
        with suppress(WebSocketDisconnect):
            while (message := await socket.receive())["type"] == "websocket.receive":
                msgpack, number = message.get("bytes") is not None, _UNKNOWN_BATCH
                data = message["bytes" if msgpack else "text"]
                try:
                    batch = decode(data, Batch, msgpack=msgpack)
                    number = batch.number
                    if tenancy.account.queue_is_full and (batch.instructions or batch.reads):
                        await intake.await_room(tenancy, math.inf)
                    await intake.submit(tenancy, session, batch, len(data))
                    reply = session.watch(number, watchers[msgpack])
                except OpwireError as error:
                    reply = Reply(number, error=failure_of(error), refused=True)
                if isinstance(reply, Reply):
                    outbox.append((reply, msgpack))
                # Late replies too, so that a client that reads none cannot pile them up.
                await empty_outbox()
                if isinstance(reply, Reply):
                    stay_awake()
                # Nothing above has to suspend while this socket has batches waiting.
                if perf_counter() - paused_at > _TURN_SECONDS:
                    await asyncio.sleep(0)
                    paused_at = perf_counter()

    async def send_late_replies() -> None:
        with suppress(WebSocketDisconnect, RuntimeError):
            while await has_late_replies.wait():
                has_late_replies.clear()
                await empty_outbox()

    tasks = [asyncio.create_task(job()) for job in (take_batches, send_late_replies)]
    try:
        # A client that vanished never closes its socket, so that goes with the context.
        while not session.context.closed and not any(task.done() for task in tasks):
            await asyncio.wait(tasks, timeout=_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()


def _message(reply: Reply, msgpack: bool) -> Message:
    if msgpack:
        return {"type": "websocket.send", "bytes": encode(reply)}
    return {"type": "websocket.send", "text": msgspec.json.encode(reply).decode()}
