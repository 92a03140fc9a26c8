"""A ring of shared memory, through which bulk bytes pass between two processes of one user.

One side fills a slot while the other empties an earlier one. They take turns by short messages
on a Unix socket, so nothing in the memory itself is trusted. Any failure is an OSError, and is
final.
"""

import mmap
import os
import socket
import struct
import sys
from collections.abc import Iterable, Iterator

import numpy as np

from opwire.wire.pieces import PIECE_BYTES

AVAILABLE = sys.platform == "linux"

# Few enough to stay in the cores' shared cache.
_SLOTS = 4
RING_BYTES = _SLOTS * PIECE_BYTES
# Either side gives a ring up when the other has been silent for this long.
SILENCE_SECONDS = 10.0

# Opens a transfer: whether it is an upload, and its handle.
REQUEST = struct.Struct("<?q")
# The bytes in the next slot, or 0 after the last. The reader sends it back when it is done.
_LENGTH = struct.Struct("<I")
_CREDENTIALS = struct.Struct("iII")


def address_of(name: str, port: int) -> str:
    """An abstract address, which is no file. A client that came by a proxy has another port."""
    return f"\0opwire-{name}-{port}"


def require_own_user(peer: socket.socket) -> None:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
        raise PermissionError("the other end belongs to another user")


class Ring:
    def __init__(self, peer: socket.socket, descriptor: int) -> None:
        self.peer = peer
        memory = mmap.mmap(descriptor, RING_BYTES, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._slots = np.frombuffer(memory, np.uint8).reshape(_SLOTS, PIECE_BYTES)

    def send(self, pieces: Iterable[memoryview]) -> None:
        """Returns once the other side has taken every piece."""
        sent = 0
        for piece in pieces:
            for start in range(0, len(piece), PIECE_BYTES):
                if sent >= _SLOTS:
                    self.next_message(_LENGTH)
                # NumPy lets other threads run while it copies.
                part = np.frombuffer(piece[start : start + PIECE_BYTES], np.uint8)
                self._slots[sent % _SLOTS, : len(part)] = part
                self.peer.send(_LENGTH.pack(len(part)))
                sent += 1
        self.peer.send(_LENGTH.pack(0))
        for _ in range(min(sent, _SLOTS)):
            self.next_message(_LENGTH)

    def receive(self) -> Iterator[memoryview]:
        """Pieces that are valid until the next is asked for."""
        received = 0
        while length := self.next_message(_LENGTH)[0]:
            if length > PIECE_BYTES:
                raise ConnectionError(f"a piece of {length} bytes does not fit its slot")
            yield self._slots[received % _SLOTS, :length].data
            self.peer.send(_LENGTH.pack(length))
            received += 1

    def next_message(self, form: struct.Struct) -> tuple[int, ...]:
        message = self.peer.recv(form.size)
        if len(message) != form.size:
            raise ConnectionError("the other side has left the ring")
        return form.unpack(message)
