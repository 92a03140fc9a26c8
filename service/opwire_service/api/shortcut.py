"""A WebSocket that serves small messages as they are read, and reads large ones only on demand."""

from collections.abc import Callable
from typing import Any

from starlette.requests import HTTPConnection
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.protocol import State

from opwire.wire.frames import Bypass, frame_of, frame_size
from opwire.wire.messages import MAX_MESSAGE_BYTES
from opwire_service.api.intake import LARGE_BYTES

_EXTENSION = "opwire.shortcut"
# The key of an event that stands for a large message, with the most bytes that it may have.
ANNOUNCED = "opwire.announced"
_FINAL = 0x80
# Small messages and fragments take far more memory as objects than they did as bytes.
_MOST_QUEUED, _MOST_FRAGMENTS = 64, 16384


class ShortcutSocket(WebSocketsSansIOProtocol):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Offered a message if all earlier ones have been dealt with. It says whether it took it.
        self.take: Callable[[bytes], bool] | None = None
        self._bypass = Bypass(masked=True)
        self._application_waits = False
        # Called when part of a message arrives.
        self.note_bytes: Callable[[], None] | None = None
        # What has been read but not parsed, and how much more the parser's present frame has.
        self._unparsed = memoryview(b"")
        self._frame_left = 0
        # The stages of a large message.
        self._announced = self._accepted = False

    @property
    def can_send(self) -> bool:
        return (
            self.writable.is_set()
            and self.conn.state is State.OPEN
            and not self.transport.is_closing()
        )

    def send_at_once(self, message: bytes) -> None:
        """Only while `can_send`."""
        self.transport.write(frame_of(message, masked=False))

    def accept_announced(self) -> None:
        self._accepted = True
        self._parse()

    def data_received(self, data: bytes) -> None:
        if self._unparsed:
            data = b"".join((self._unparsed, data))
        elif self.take and self._application_waits and self.queue.empty() and self.can_send:
            message = self._bypass.message_in(data)
            if message is not None and self.take(message):
                return
        if not self.handshake_initiated:
            super().data_received(data)
            return
        if self.note_bytes:
            self.note_bytes()
        self._unparsed = memoryview(data)
        self._parse()

    def send_receive_event_to_app(self) -> None:
        self._announced = self._accepted = False
        super().send_receive_event_to_app()

    def _parse(self) -> None:
        while self._unparsed and not self.transport.is_closing():
            if not self._frame_left:
                if (size := frame_size(self._unparsed)) is None:
                    break
                if self._must_wait(size):
                    self._set_reading(paused=True)
                    return
                self._frame_left = size
            piece = self._unparsed[: self._frame_left]
            # An empty view would still keep the bytes.
            self._unparsed = self._unparsed[len(piece) :] or memoryview(b"")
            self._frame_left -= len(piece)
            self._bypass.note_fed(len(piece))
            super().data_received(piece)  # type: ignore[arg-type]
            if len(self.frames) > _MOST_FRAGMENTS:
                self.transport.abort()
        if self.queue.empty():
            self._set_reading(paused=False)

    def _must_wait(self, frame_bytes: int) -> bool:
        """Whether to hold the next frame back. The application is told of a large message."""
        if self._accepted:
            return False
        is_whole = self._unparsed[0] & _FINAL
        if not self._announced and (frame_bytes > LARGE_BYTES or not is_whole):
            self._announced = True
            most = min(frame_bytes, MAX_MESSAGE_BYTES) if is_whole else MAX_MESSAGE_BYTES
            self.queue.put_nowait({"type": "websocket.receive", ANNOUNCED: most})  # type: ignore[arg-type]
        return self._announced or self.queue.qsize() >= _MOST_QUEUED

    def _set_reading(self, *, paused: bool) -> None:
        if paused != self.read_paused and not self.transport.is_closing():
            self.read_paused = paused
            self.transport.pause_reading() if paused else self.transport.resume_reading()

    def handle_events(self) -> None:
        self._bypass.note_parsed(self.conn.events)
        super().handle_events()

    async def run_asgi(self) -> None:
        extensions = self.scope["extensions"]
        extensions[_EXTENSION] = {"socket": self}
        try:
            await super().run_asgi()
        finally:
            # A cycle would keep the closed socket's buffers until a collection.
            del extensions[_EXTENSION]

    def connection_lost(self, exc: Exception | None) -> None:
        self.take = self.note_bytes = None
        self._unparsed = memoryview(b"")
        super().connection_lost(exc)
        # The suspended parser is in a cycle too, and holds the last frame.
        self.conn.parser.close()

    async def receive(self) -> Any:
        self._application_waits = True
        try:
            event = await self.queue.get()
        finally:
            self._application_waits = False
        self._parse()
        return event


def shortcut_of(connection: HTTPConnection) -> ShortcutSocket:
    socket: ShortcutSocket = connection.scope["extensions"][_EXTENSION]["socket"]
    return socket
