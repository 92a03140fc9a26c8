"""The connection to one of the program's threads. `shim/shim.h` describes its messages."""

import socket
import struct
import threading
from enum import IntEnum
from typing import Any

import numpy as np

from opwire.aclnn import constants as acl
from opwire.aclnn.copies import pieces
from opwire.aclnn.device import DEVICES
from opwire.aclnn.memory import AddressSpace, ForeignPointer
from opwire.aclnn.rt import allocation_size
from opwire.aclnn.status import acl_error, value_and_acl_error
from opwire.wire.pieces import Array

WORD = struct.Struct("q")
_REPLY = struct.Struct("6q")
_MESSAGE_BYTES = 1023


class _Reply(IntEnum):
    ANSWER = 0
    READ = 1
    WRITE = 2


class _Thread(threading.local):
    channel: "Channel"


_thread = _Thread()


class Channel:
    """It belongs to the thread that makes it."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb")
        _thread.channel = self

    def close(self) -> None:
        self._reader.close()
        self._connection.close()

    def request(self) -> bytes:
        """The next one, without its length."""
        return self._read(WORD.unpack(self._read(WORD.size))[0])

    def answer(self, status: int, epoch: int, first: int, second: int, message: str) -> None:
        text = message.encode(errors="replace")[:_MESSAGE_BYTES]
        header = _REPLY.pack(_Reply.ANSWER, status, epoch, first, second, len(text))
        self._connection.sendall(header + text)

    def read_memory(self, name: str, address: int, count: int) -> Array:
        """In pieces, so that a count which is far too large fails before room is found for it."""
        parts = []
        for piece in pieces(count):
            size = piece.stop - piece.start
            self._connection.sendall(_REPLY.pack(_Reply.READ, 0, 0, address + piece.start, 0, size))
            parts.append(self._read(size))
            self._confirm(name, address, count)
        return np.frombuffer(b"".join(parts), np.uint8)

    def write_memory(self, name: str, address: int, data: Array) -> None:
        self._connection.sendall(_REPLY.pack(_Reply.WRITE, 0, 0, address, 0, data.size))
        self._connection.sendall(data.data)
        self._confirm(name, address, data.size)

    def _confirm(self, name: str, address: int, count: int) -> None:
        if not any(self._read(WORD.size)):
            raise ValueError(f"the {count} bytes of {name} at {address:#x} are not host memory")

    def _read(self, count: int) -> bytes:
        data = self._reader.read(count)
        if len(data) < count:
            raise EOFError
        return data


class _ProgramBytes:
    def __init__(self, name: str, address: int, size: int) -> None:
        self._name, self._address, self.size = name, address, size

    def __getitem__(self, part: slice) -> Array:
        start, stop, _ = part.indices(self.size)
        return _thread.channel.read_memory(self._name, self._address + start, stop - start)

    def __setitem__(self, part: slice, data: Array) -> None:
        _thread.channel.write_memory(self._name, self._address + (part.start or 0), data)


# The program's memory from aclrtMallocHost. Only there is the size behind a pointer known.
_PINNED: AddressSpace[Any] = AddressSpace("host", "aclrtMallocHost")


class ProgramPointer(ForeignPointer):
    def bytes_at(self, name: str, count: int) -> _ProgramBytes:
        address = int(self)
        if _PINNED.holds(address):
            memory, place = _PINNED.around(name, address, 0, count)
            if place + count > memory.size:
                raise ValueError(
                    f"{count} bytes at {name} reach outside its allocation: "
                    f"it lies at byte {place} of {memory.size}"
                )
        return _ProgramBytes(name, address, count)


@acl_error
def note_pinned(address: int, size: int) -> int:
    DEVICES.current()
    allocation_size(size)
    if not address:
        raise MemoryError(f"the host has no room for {size} bytes")
    _PINNED.add(_ProgramBytes("ptr", address, size), address)
    return acl.ACL_SUCCESS


@value_and_acl_error
def forget_pinned(address: int) -> tuple[int, int]:
    """The size that it had."""
    return _PINNED.free(address).size, acl.ACL_SUCCESS
