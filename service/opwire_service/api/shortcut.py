"""A WebSocket whose small messages can be served as they are read, with no task to wake."""

from collections.abc import Callable
from typing import Any

from starlette.requests import HTTPConnection
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.protocol import State

from opwire.wire.frames import Bypass, frame_of

_EXTENSION = "opwire.shortcut"


class ShortcutSocket(WebSocketsSansIOProtocol):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Offered a message if all earlier ones have been dealt with. It says whether it took it.
        self.take: Callable[[bytes], bool] | None = None
        self._bypass = Bypass(masked=True)
        self._application_waits = False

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

    def data_received(self, data: bytes) -> None:
        if self.take and self._application_waits and self.queue.empty() and self.can_send:
            message = self._bypass.message_in(data)
            if message is not None and self.take(message):
                return
        if self.handshake_initiated:
            self._bypass.note_fed(len(data))
        super().data_received(data)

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
        self.take = None
        super().connection_lost(exc)
        # The suspended parser is in a cycle too, and holds the last frame.
        self.conn.parser.close()

    async def receive(self) -> Any:
        self._application_waits = True
        try:
            return await super().receive()
        finally:
            self._application_waits = False


def shortcut_of(connection: HTTPConnection) -> ShortcutSocket:
    socket: ShortcutSocket = connection.scope["extensions"][_EXTENSION]["socket"]
    return socket
