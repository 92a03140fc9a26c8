"""A WebSocket that is read in the calling thread, since a hand-off costs more than the trip."""

import os
import select
import socket
import ssl
import sys
from collections.abc import Callable
from time import perf_counter

import httpx
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

from opwire.runtime.network.rest import CONNECT_SECONDS
from opwire.wire.frames import Bypass, frame_of
from opwire.wire.messages import MAX_MESSAGE_BYTES

# More than a TLS record, so that no decrypted bytes stay behind where polling misses them.
_READ_BYTES = 256 * 1024
# Being put to sleep and woken costs a good part of a wait this short, so such waits are spun.
_SPIN_SECONDS = 0.00011
_yield_core = getattr(os, "sched_yield", lambda: None)


def _poller(connection: socket.socket) -> Callable[[float], object]:
    """Waits up to so many milliseconds for bytes. `selectors` would take twice as long to poll."""
    if sys.platform == "win32":
        return lambda milliseconds: select.select([connection], [], [], milliseconds / 1000)[0]
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return poller.poll


class WebSocket:
    """One thread may send while another reads. Any failure is an OSError, and is final."""

    def __init__(
        self, url: httpx.URL, token: str, tls: ssl.SSLContext | None, stall_seconds: float
    ) -> None:
        uri = parse_uri(str(url.copy_with(scheme="wss" if tls else "ws")))
        self._protocol = ClientProtocol(uri, max_size=MAX_MESSAGE_BYTES)
        self._bypass = Bypass(masked=False)
        self._fragments: list[bytes] = []
        self._answers_quickly = self._closed = False
        self._memory = memoryview(bytearray(_READ_BYTES))
        self._socket = socket.create_connection((uri.host, uri.port), CONNECT_SECONDS)
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            if tls:
                self._socket = tls.wrap_socket(self._socket, server_hostname=uri.host)
            self._shake_hands(token)
        except BaseException:
            self._socket.close()
            raise
        self._socket.settimeout(stall_seconds)
        self._poll = _poller(self._socket)

    def __del__(self) -> None:
        # Not in `close`: another thread may be polling the descriptor, whose number gets reused.
        if hasattr(self, "_socket"):
            self._socket.close()

    def send(self, message: bytes, is_arriving: Callable[[], bool]) -> None:
        """If the socket takes nothing for a while, `is_arriving` says whether it is only slow."""
        self._require_open()
        frame = frame_of(message, masked=True)
        if self._protocol.writes:  # answers to a proxy's pings
            frame = b"".join([*self._protocol.data_to_send(), frame])
        # Not `sendall`, whose time limit is for the whole, however slow the link.
        sent = 0
        while sent < len(frame):
            try:
                sent += self._socket.send(memoryview(frame)[sent:] if sent else frame)
            except TimeoutError:
                if not is_arriving():
                    raise

    def readable(self, timeout: float) -> bool:
        start = perf_counter()
        if self._answers_quickly and timeout:
            while perf_counter() - start < _SPIN_SECONDS:
                if self._poll(0):
                    return True
                _yield_core()
        ready = bool(self._poll(1000 * timeout))
        self._answers_quickly = perf_counter() - start < _SPIN_SECONDS
        return ready

    def read(self) -> list[bytes]:
        """The messages that the next bytes complete."""
        if self._closed:  # what is left may begin in the middle of a frame
            raise ConnectionError("the WebSocket has closed")
        data = bytes(self._memory[: self._socket.recv_into(self._memory)])
        if (message := self._bypass.message_in(data)) is not None:
            return [message]
        if data:
            self._protocol.receive_data(data)
        else:
            self._protocol.receive_eof()
        events = self._protocol.events_received()
        self._require_open()
        self._bypass.note_fed(len(data))
        self._bypass.note_parsed(events)
        messages = []
        for frame in events:
            if isinstance(frame, Frame) and frame.opcode in (Opcode.BINARY, Opcode.CONT):
                self._fragments.append(bytes(frame.data))
                if frame.fin:
                    messages.append(b"".join(self._fragments))
                    self._fragments.clear()
        return messages

    def close(self) -> None:
        """End the connection, which also wakes a thread that is waiting to read."""
        self._closed = True
        try:
            self._socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            return

    def _shake_hands(self, token: str) -> None:
        request = self._protocol.connect()
        request.headers["Authorization"] = f"Bearer {token}"
        self._protocol.send_request(request)
        self._socket.sendall(b"".join(self._protocol.data_to_send()))
        while self._protocol.state is State.CONNECTING and not self._protocol.handshake_exc:
            # Byte by byte, so that no part of a frame reaches the parser uncounted.
            if not (data := self._socket.recv(1)):
                break
            self._protocol.receive_data(data)
        self._require_open()

    def _require_open(self) -> None:
        if self._protocol.state is not State.OPEN:
            raise ConnectionError(self._protocol.handshake_exc or "the WebSocket has closed")
