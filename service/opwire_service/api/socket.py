"""A context's WebSocket: the same batches as REST carries, with less delay."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from functools import partial

import msgspec
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from starlette.types import Message

from opwire.wire.errors import OpwireError
from opwire.wire.messages import Batch, Reply, encode
from opwire_service.api import intake
from opwire_service.api.codec import STALL_SECONDS, decode, failure_of, refusal
from opwire_service.api.gate import tenancy_of
from opwire_service.api.loop import BusyPoller, Turn, on_this_loop
from opwire_service.api.shortcut import ANNOUNCED, shortcut_of
from opwire_service.engine.session import Session, queued_bytes
from opwire_service.engine.tenancy import Tenancy

router = APIRouter()

# The number of the reply to a message that could not be read.
_UNKNOWN_BATCH = -1
_CHECK_SECONDS = 1.0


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
    exchange = _Exchange(socket, tenancy, session)
    tasks = [asyncio.create_task(job()) for job in (exchange.take_batches, exchange.send_held_up)]
    try:
        while exchange.is_wanted and not any(task.done() for task in tasks):
            await asyncio.wait(tasks, timeout=_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    finally:
        exchange.close()
        for task in tasks:
            task.cancel()


class _Exchange:
    """Brief batches and their replies take the socket's shortcut, and all others go by tasks."""

    def __init__(self, socket: WebSocket, tenancy: Tenancy, session: Session) -> None:
        self._socket = socket
        self._tenancy = tenancy
        self._session = session
        self._poller = BusyPoller()
        self._turn = Turn(tenancy)
        # Workers append to it, and every reply leaves through it, so that none overtakes another.
        self._outbox: deque[tuple[Reply, bool]] = deque()
        self._is_held_up = asyncio.Event()
        self._sending = 0
        self._flush_soon = on_this_loop(lambda _: self._flush())
        # One for each format, so that a batch sent again and again is watched once.
        self._watchers = {x: partial(self._send_late, x) for x in (False, True)}
        self._shortcut = shortcut_of(socket)
        self._shortcut.take = self._take_at_once
        self._shortcut.note_bytes = session.context.note_batch_bytes
        self._number = session.sockets = session.sockets + 1
        # Whether a large batch is waiting for room, and when its reading began.
        self._is_waiting = False
        self._reading_since: float | None = None

    @property
    def is_wanted(self) -> bool:
        """A client that has vanished, or has moved to another socket, may never close this one."""
        context, since = self._session.context, self._reading_since
        if since and time.monotonic() - max(since, context.batch_bytes_at) > STALL_SECONDS:
            return False
        is_superseded = self._number != self._session.sockets
        return not context.closed and not (is_superseded and (self._is_waiting or since))

    def close(self) -> None:
        """Also breaks the cycles, which would keep the session's replies until a collection."""
        self._shortcut.take = self._shortcut.note_bytes = None
        self._watchers.clear()
        self._flush_soon = lambda _: None

    async def take_batches(self) -> None:
        with suppress(WebSocketDisconnect):
            while (message := await self._socket.receive())["type"] == "websocket.receive":
                self._poller.note_arrival()
                if ANNOUNCED in message:
                    await self._take_large(message[ANNOUNCED])
                else:
                    await self._take(message)
                del message  # which need not be kept for as long as the next takes to come
                # Late replies too, so that a client that reads none cannot pile them up.
                self._flush()
                await self._empty_outbox()
                # Nothing above has to suspend while this socket has batches waiting.
                await self._turn.end_if_used()

    async def send_held_up(self) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):
            while await self._is_held_up.wait():
                self._is_held_up.clear()
                await self._empty_outbox()

    async def _take_large(self, size: int) -> None:
        self._is_waiting = True
        async with intake.receiving(self._tenancy, size, None):
            self._is_waiting, self._reading_since = False, time.monotonic()
            self._shortcut.accept_announced()
            message = await self._socket.receive()
            self._reading_since = None
            if message["type"] != "websocket.receive":
                raise WebSocketDisconnect
            await self._take(message)

    async def _take(self, message: Message) -> None:
        tenancy, number = self._tenancy, _UNKNOWN_BATCH
        self._turn.resume()
        msgpack = message.get("bytes") is not None
        data = message["bytes" if msgpack else "text"]
        try:
            batch = decode(data, Batch, msgpack=msgpack)
            number = batch.number
            if tenancy.account.queue_is_full and queued_bytes(batch, 0):  # frees may pass
                del batch
                self._is_waiting = True
                await intake.await_room(tenancy, None)
                self._is_waiting = False
                batch = decode(data, Batch, msgpack=msgpack)
            await intake.submit(tenancy, self._session, batch, len(data))
            self._watch(number, msgpack)
        except OpwireError as error:
            self._refuse(number, error, msgpack)

    def _take_at_once(self, data: bytes) -> bool:
        if not intake.is_brief(self._tenancy, len(data)):
            return False
        self._poller.note_arrival()
        number = _UNKNOWN_BATCH
        try:
            batch = decode(data, Batch, msgpack=True)
            if batch.programs:  # which are planned on a thread
                return False
            number = batch.number
            self._session.submit(batch, len(data))
            self._watch(number, msgpack=True)
        except OpwireError as error:
            self._refuse(number, error, msgpack=True)
        self._flush()
        return True

    def _watch(self, number: int, msgpack: bool) -> None:
        reply = self._session.watch(number, self._watchers[msgpack])
        if isinstance(reply, Reply):
            self._outbox.append((reply, msgpack))

    def _refuse(self, number: int, error: OpwireError, msgpack: bool) -> None:
        self._outbox.append((Reply(number, error=failure_of(error), refused=True), msgpack))

    def _send_late(self, msgpack: bool, reply: Reply) -> None:
        self._outbox.append((reply, msgpack))
        self._flush_soon(reply)

    def _flush(self) -> None:
        """Send the replies that need no waiting."""
        outbox, shortcut = self._outbox, self._shortcut
        if not outbox:
            return
        while outbox and outbox[0][1] and not self._sending and shortcut.can_send:
            shortcut.send_at_once(encode(outbox.popleft()[0]))
        if outbox:
            self._is_held_up.set()
        elif not self._session.context.queued_batches:
            self._poller.note_answer()

    async def _empty_outbox(self) -> None:
        while self._outbox:
            self._sending += 1
            try:
                await self._socket.send(_message(*self._outbox.popleft()))
            finally:
                self._sending -= 1


def _message(reply: Reply, msgpack: bool) -> Message:
    if msgpack:
        return {"type": "websocket.send", "bytes": encode(reply)}
    return {"type": "websocket.send", "text": msgspec.json.encode(reply).decode()}
