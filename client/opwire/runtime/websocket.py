"""A WebSocket that is read in the calling thread, since a hand-off costs more than the trip."""

import os
import selectors
import socket
import ssl
import threading
from time import perf_counter

import httpx
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

from opwire.runtime.rest import CONNECT_SECONDS
from opwire.wire.messages import MAX_MESSAGE_BYTES

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
# More than a TLS record, so that no decrypted bytes stay behind where polling misses them.
_READ_BYTES = 256 * 1024
# Being put to sleep and woken costs a good part of a wait this short, so such waits are spun.
_SPIN_SECONDS = 0.00011
_yield_core = getattr(os, "sched_yield", lambda: None)


class WebSocket:
    """One thread may send while another reads. Any failure is an OSError, and is final."""

    def __init__(
        self, url: httpx.URL, token: str, tls: ssl.SSLContext | None, stall_seconds: float
    ) -> None:
        uri = parse_uri(str(url.copy_with(scheme="wss" if tls else "ws")))
        self._protocol = ClientProtocol(uri, max_size=MAX_MESSAGE_BYTES)
        self._protocol_lock = threading.Lock()
        self._fragments: list[bytes] = []
        self._answers_quickly = False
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
        self._selector = _Selector()
        self._selector.register(self._socket, selectors.EVENT_READ)

    def __del__(self) -> None:
        # Not in `close`: another thread may be polling the descriptor, whose number gets reused.
        if hasattr(self, "_socket"):
            self._socket.close()

    def send(self, message: bytes) -> None:
        with self._protocol_lock:
            self._require_open()
            self._protocol.send_binary(message)
            outgoing = self._protocol.data_to_send()
        for data in outgoing:
            self._socket.sendall(data)

    def readable(self, timeout: float) -> bool:
        start = perf_counter()
        if self._answers_quickly and timeout:
            while perf_counter() - start < _SPIN_SECONDS:
                if self._selector.select(0):
                    return True
                _yield_core()
        ready = bool(self._selector.select(timeout))
        self._answers_quickly = perf_counter() - start < _SPIN_SECONDS
        return ready

    def read(self) -> list[bytes]:
        """The messages that the next bytes complete."""
        size = self._socket.recv_into(self._memory)
        with self._protocol_lock:
            if not size:
                self._protocol.receive_eof()
            else:
                self._protocol.receive_data(bytes(self._memory[:size]))
            events = self._protocol.events_received()
            self._require_open()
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
            if not (data := self._socket.recv(_READ_BYTES)):
                break
            self._protocol.receive_data(data)
        self._require_open()

    def _require_open(self) -> None:
        if self._protocol.state is not State.OPEN:
            raise ConnectionError(self._protocol.handshake_exc or "the WebSocket has closed")
