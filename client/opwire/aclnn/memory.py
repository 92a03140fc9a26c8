"""What addresses stand for. Every use of one is checked against the allocation that it lies in."""

import threading
from bisect import bisect_right, insort
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from opwire.aclnn.constants import ACL_ERROR_RT_PARAM_INVALID
from opwire.aclnn.status import StatusError, require_present
from opwire.array_api.arguments import integer
from opwire.array_api.tensor import Tensor
from opwire.wire.pieces import Array, bytes_of

Bytes = TypeVar("Bytes", Tensor, Array)

# Past any address of this process, so that host and device pointers cannot be confused.
_FIRST_DEVICE_ADDRESS = 2**60
_DEVICE_ALIGNMENT = 512


@dataclass
class Allocation(Generic[Bytes]):
    start: int
    size: int
    # None once it is freed.
    contents: Bytes | None


class AddressSpace(Generic[Bytes]):
    """The live allocations of one side, by address."""

    def __init__(self, side: str, makers: str) -> None:
        self._expected = f"live {side} memory; expected a pointer from {makers}, not yet freed"
        self._allocations: list[Allocation[Bytes]] = []
        self._unused = _FIRST_DEVICE_ADDRESS
        self._lock = threading.RLock()

    def add(self, contents: Bytes, start: int | None = None) -> int:
        """Enter uint8 `contents` at `start`, or at an address that was never used before."""
        with self._lock:
            if start is None:
                start = self._unused
                self._unused += (contents.size // _DEVICE_ALIGNMENT + 2) * _DEVICE_ALIGNMENT
            allocation = Allocation(start, contents.size, contents)
            insort(self._allocations, allocation, key=lambda x: x.start)
            return start

    def find(self, name: str, pointer: Any) -> tuple[Allocation[Bytes], Bytes]:
        """The allocation that `pointer` lies in, and its contents."""
        require_present(**{name: pointer})
        address = integer(name, pointer)
        found = self._around(address)
        if found is None or (contents := found.contents) is None:
            raise StatusError(
                ACL_ERROR_RT_PARAM_INVALID, f"{name} is {address:#x}, which is not {self._expected}"
            )
        return found, contents

    def holds(self, value: object) -> bool:
        return type(value) is int and self._around(value) is not None

    def bytes_at(self, name: str, pointer: Any, count: int) -> Bytes:
        allocation, contents = self.find(name, pointer)
        return _part(name, contents, int(pointer) - allocation.start, count)

    def free(self, pointer: Any) -> None:
        with self._lock:
            allocation, _ = self.find("ptr", pointer)
            if pointer != allocation.start:
                raise StatusError(
                    ACL_ERROR_RT_PARAM_INVALID,
                    f"ptr is {pointer:#x}; expected its allocation's start, {allocation.start:#x}",
                )
            self._allocations.pop(self._index(allocation.start)).contents = None

    def clear(self) -> None:
        with self._lock:
            while self._allocations:
                self._allocations.pop().contents = None

    def _around(self, address: int) -> Allocation[Bytes] | None:
        with self._lock:
            index = self._index(address)
            found = self._allocations[index] if index >= 0 else None
        return found if found and address < found.start + found.size else None

    def _index(self, address: int) -> int:
        return bisect_right(self._allocations, address, key=lambda x: x.start) - 1


DEVICE_MEMORY: AddressSpace[Tensor] = AddressSpace("device", "rt.malloc")
HOST_MEMORY: AddressSpace[Array] = AddressSpace("host", "rt.malloc_host or util.bytes_to_ptr")


class HostPointer(int):
    """An address in a Python object's memory. It keeps the object alive, and knows its extent."""

    memory: Array

    def __new__(cls, memory: Array, offset: int = 0) -> "HostPointer":
        pointer = super().__new__(cls, memory.ctypes.data + offset)
        pointer.memory = memory
        return pointer

    @property
    def offset(self) -> int:
        return int(self) - self.memory.ctypes.data

    def __add__(self, distance: int) -> "HostPointer":
        return HostPointer(self.memory, self.offset + integer("the distance", distance))

    __radd__ = __add__


def memory_of(name: str, data: Any) -> Array:
    """The very bytes of an array or another buffer."""
    if isinstance(data, np.ndarray):
        if not data.flags.c_contiguous or data.dtype.hasobject or not data.dtype.isnative:
            raise ValueError(
                f"{name} is not plain memory; expected a row-major array in native byte order"
            )
        data = bytes_of(data)
    try:
        return np.frombuffer(data, np.uint8)
    except (TypeError, BufferError):
        raise TypeError(
            f"{name} is a {type(data).__name__}; expected contiguous bytes or a NumPy array"
        ) from None


def host_bytes(name: str, pointer: Any, count: int) -> Array:
    """`count` bytes at a host pointer, or at the start of an array or another buffer."""
    if isinstance(pointer, HostPointer):
        return _part(name, pointer.memory, pointer.offset, count)
    if pointer is None or isinstance(pointer, int | np.integer):
        return HOST_MEMORY.bytes_at(name, pointer, count)
    return _part(name, memory_of(name, pointer), 0, count)


def _part(name: str, contents: Bytes, offset: int, count: int) -> Bytes:
    if not 0 <= offset <= offset + count <= contents.size:
        raise ValueError(
            f"{count} bytes at {name} reach outside its allocation: "
            f"it lies at byte {offset} of {contents.size}"
        )
    return contents[offset : offset + count]
