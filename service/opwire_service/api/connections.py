"""An HTTP connection, with limits that uvicorn does not set, and fewer copies of bulk bytes."""

import asyncio
import os
import select
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from starlette.requests import HTTPConnection
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from opwire_service.api.shortcut import ShortcutSocket

MAX_CONNECTIONS = 16384
MAX_HEAD_BYTES = 64 * 1024
HEAD_SECONDS = 10.0

_EXTENSION = "opwire.connection"
_WATCH_SECONDS = 0.25
# Only Linux tells of a peer's closing while there are still bytes to read.
_PEER_CLOSED = getattr(select, "POLLRDHUP", select.POLLHUP)


class BoundedHttp(HttpToolsProtocol):
    """Drops a connection whose request's head is too long or too slow in coming."""

    # None between a head's end and the next request's start.
    _head_bytes: int | None = None
    _head_timer: asyncio.TimerHandle | None = None
    # The request that is being answered. `cycle` is a later one if the client pipelines.
    _answering: RequestResponseCycle | None = None
    _on_hang_up: Callable[[], object] | None = None
    _watch_timer: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.ws_protocol_class = ShortcutSocket
        self._expect_head()
        if len(self.connections) > MAX_CONNECTIONS:
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_arrived()
        super().connection_lost(exc)
        self._forget_requests()

    def handle_websocket_upgrade(self) -> None:
        super().handle_websocket_upgrade()
        self._forget_requests()

    def data_received(self, data: bytes | memoryview) -> None:
        in_head = self._head_bytes is not None
        super().data_received(data)
        # If a head began within this piece, most of the piece may be an earlier request's body.
        if in_head and self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response("The request's head is too long.")
        # Any byte stops uvicorn's idle timer: a blank line, or the body of a refused request.
        if self in self.connections and self.cycle is not None and self.cycle.response_complete:
            self._start_timer()

    def on_message_begin(self) -> None:
        self._expect_head()
        super().on_message_begin()
        self.scope["extensions"] = {_EXTENSION: {"connection": self}}

    def on_headers_complete(self) -> None:
        self._head_arrived()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        """A large piece reaches the application as it is, where uvicorn would copy it twice."""
        if (cycle := self.cycle) is not None and not cycle.response_complete:
            if isinstance(cycle.body, bytes):
                cycle.body = bytearray(cycle.body)
            elif len(body) > HIGH_WATER_LIMIT and not (cycle.body or self.parser.should_upgrade()):
                cycle.body, body = body, b""  # type: ignore[assignment]
        super().on_body(body)

    def send_without_keeping(self, piece: memoryview) -> int:
        """Send as much more of the answer as the socket takes now, and say how much that was."""
        transport, cycle = self.transport, self.cycle
        if self.scheme != "http" or self.pipeline or transport.is_closing():
            return 0
        if not transport.get_write_buffer_size():
            with suppress(OSError):  # the transport meets the same with the rest
                sent = os.write(transport.get_extra_info("socket").fileno(), piece)
                cycle.expected_content_length -= sent
                return sent
        return 0

    @contextmanager
    def on_hang_up(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call back if the client goes during the block. Enter it once the body has been read."""
        if self._answering is None:
            callback()
        self._on_hang_up = callback
        self._watch_timer = self.loop.call_later(_WATCH_SECONDS, self._watch)
        try:
            yield
        finally:
            self._on_hang_up = None
            self._watch_timer.cancel()

    def drop(self) -> None:
        """End the connection in the middle of an answer."""
        self.transport.abort()
        self._forget_requests()

    def _watch(self) -> None:
        """After a large body or a pipelined request nothing is read, so no end would be seen."""
        if self._answering is None or self.transport.is_closing():
            return
        poller = select.poll()
        poller.register(self.transport.get_extra_info("socket").fileno(), _PEER_CLOSED)
        if poller.poll(0):
            self.drop()
        else:
            self._watch_timer = self.loop.call_later(_WATCH_SECONDS, self._watch)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def _forget_requests(self) -> None:
        """Each of these refers back to the connection, and would keep it until a collection."""
        # uvicorn tells only the last request to arrive, and this one would write to a dead socket.
        if (answering := self._answering) is not None and not answering.response_complete:
            answering.disconnected = True
            answering.message_event.set()
            if self._on_hang_up is not None:
                self._on_hang_up()
        self.pipeline.clear()
        self.parser = self.cycle = self.scope = self._answering = None  # type: ignore[assignment]

    def _expect_head(self) -> None:
        self._head_bytes = self._head_bytes or 0
        self._start_timer()

    def _start_timer(self) -> None:
        if self._head_timer is None:
            self._head_timer = self.loop.call_later(HEAD_SECONDS, self.transport.abort)

    def _head_arrived(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
        self._head_bytes = self._head_timer = None


def connection_of(request: HTTPConnection) -> BoundedHttp:
    connection: BoundedHttp = request.scope["extensions"][_EXTENSION]["connection"]
    return connection
