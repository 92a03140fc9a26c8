"""The client's end of a ring, for a server of the same user on the same host."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack

import msgspec

from opwire.runtime.transport import Landing
from opwire.wire import ring
from opwire.wire.messages import encode
from opwire.wire.ring import Ring

_RETRY_SECONDS = 5.0


def is_wanted(choice: bool | None) -> bool:
    if choice is not None:
        return choice
    text = os.environ.get("OPWIRE_SHARED_MEMORY") or "1"
    try:
        return msgspec.convert(text, bool, strict=False)
    except msgspec.ValidationError:
        raise ValueError(f"OPWIRE_SHARED_MEMORY is {text!r}; expected 0 or 1") from None


class SharedMemory:
    """Carries one transfer at a time. Whatever it fails to carry is left to the network."""

    def __init__(self, name: str, port: int, token: str, context: str) -> None:
        """With no `name`, it carries nothing."""
        self._address = ring.address_of(name, port)
        self._greeting = encode((token, context))
        self._lock = threading.Lock()
        self._ring: Ring | None = None
        self._fresh_until = 0.0
        self._retry_at = 0.0 if name and ring.AVAILABLE else float("inf")

    def is_offered(self) -> bool:
        """Whether the server is within reach. Unlike `is_ready`, this takes none of its rings."""
        if self._retry_at == float("inf"):
            return False
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
                self._connect(peer)
        except OSError:
            return False
        return True

    def is_ready(self) -> bool:
        return self._use(None)

    def upload(self, handle: int, pieces: Iterable[memoryview]) -> bool:
        """Whether all the bytes have arrived."""
        return self._use(lambda opened: opened.send(pieces), ring.REQUEST.pack(True, handle))

    def download(self, handle: int, landing: Landing) -> None:
        def receive(opened: Ring) -> None:
            for piece in opened.receive():
                landing.write(piece)

        self._use(receive, ring.REQUEST.pack(False, handle))

    def close(self) -> None:
        """A transfer that is under way ends with its context, and drops the ring itself."""
        self._retry_at = float("inf")
        if not self._lock.locked():
            with self._lock:
                self._drop()

    def _use(self, transfer: Callable[[Ring], None] | None, request: bytes = b"") -> bool:
        if time.monotonic() < self._retry_at or self._lock.locked():
            return False
        with self._lock:
            try:
                if self._ring is None or time.monotonic() > self._fresh_until:
                    self._drop()
                    self._ring = self._open()
                    self._note_heard()
                if transfer is not None:
                    self._ring.peer.send(request)
                    transfer(self._ring)
                    self._note_heard()
            except BaseException as error:  # Ctrl-C too leaves the two sides out of step
                self._drop()
                if not isinstance(error, OSError):
                    raise
                self._retry_at = max(self._retry_at, time.monotonic() + _RETRY_SECONDS)
                return False
            if self._retry_at == float("inf"):
                self._drop()
        return True

    def _note_heard(self) -> None:
        """The server drops an idle ring, so one is not trusted for nearly that long."""
        self._fresh_until = time.monotonic() + ring.SILENCE_SECONDS / 2

    def _connect(self, peer: socket.socket) -> None:
        peer.settimeout(ring.SILENCE_SECONDS)
        peer.connect(self._address)
        ring.require_own_user(peer)  # before it is sent the token

    def _open(self) -> Ring:
        with ExitStack() as on_failure:
            peer = on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            self._connect(peer)
            peer.send(self._greeting)
            descriptors = socket.recv_fds(peer, 1, 1)[1]
            if not descriptors:
                raise ConnectionRefusedError("the server has no ring to spare")
            try:
                opened = Ring(peer, descriptors[0])
            finally:
                os.close(descriptors[0])
            on_failure.pop_all()
        return opened

    def _drop(self) -> None:
        dropped, self._ring = self._ring, None
        if dropped is not None:
            dropped.peer.close()
