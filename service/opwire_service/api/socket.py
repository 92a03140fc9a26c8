"""A context's WebSocket: the same batches as REST carries, with less delay."""

import asyncio
from contextlib import suppress

import msgspec
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from starlette.types import Message

from opwire.wire.errors import OpwireError
from opwire.wire.messages import Batch, Reply, encode
from opwire_service.api.codec import decode, failure_of, refusal
from opwire_service.api.contexts import engine_of
from opwire_service.api.loop import on_this_loop

router = APIRouter()

# The number of the reply to a message that could not be read.
_UNKNOWN_BATCH = -1


@router.websocket("/v1/contexts/{context}/socket")
async def exchange_batches(socket: WebSocket, context: str) -> None:
    """Binary messages are msgpack and text ones JSON. Each batch is answered in its own format."""
    engine = engine_of(socket)
    try:
        session = engine.find(context)
    except OpwireError as error:
        await socket.send_denial_response(refusal(socket.headers, error))
        return
    await socket.accept()
    outbox: asyncio.Queue[Message] = asyncio.Queue()
    send_later = {
        True: on_this_loop(lambda reply: outbox.put_nowait(_message(reply, msgpack=True))),
        False: on_this_loop(lambda reply: outbox.put_nowait(_message(reply, msgpack=False))),
    }

    async def send_late_replies() -> None:
        with suppress(WebSocketDisconnect, RuntimeError):
            while True:
                await socket.send(await outbox.get())

    def run(data: bytes | str) -> Message | None:
        """The answer, if the batch is refused or finishes at once."""
        msgpack, number = isinstance(data, bytes), _UNKNOWN_BATCH
        try:
            batch = decode(data, Batch, msgpack=msgpack)
            number = batch.number
            session.submit(batch, engine.plans.for_msgpack if msgpack else engine.plans.for_json)
            reply = session.watch(number, send_later[msgpack])
        except OpwireError as error:
            reply = Reply(number, error=failure_of(error), refused=True)
        return _message(reply, msgpack) if isinstance(reply, Reply) else None

    sender = asyncio.create_task(send_late_replies())
    try:
        with suppress(WebSocketDisconnect):
            while (message := await socket.receive())["type"] == "websocket.receive":
                data = message.get("bytes")
                if answer := run(message["text"] if data is None else data):
                    await socket.send(answer)
    finally:
        sender.cancel()


def _message(reply: Reply, msgpack: bool) -> Message:
    if msgpack:
        return {"type": "websocket.send", "bytes": encode(reply)}
    return {"type": "websocket.send", "text": msgspec.json.encode(reply).decode()}
