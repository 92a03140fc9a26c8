"""What addresses stand for. Every use of one is checked against the allocation that it lies in."""

import math
import threading
from abc import ABC, abstractmethod
from bisect import bisect_right, insort
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, TypeVar

import numpy as np

from opwire.aclnn.constants import ACL_ERROR_RT_PARAM_INVALID
from opwire.aclnn.status import StatusError, require_present
from opwire.array_api.arguments import integer
from opwire.array_api.functions.joining import concat
from opwire.array_api.tensor import Tensor
from opwire.array_api.views import restrided
from opwire.wire.pieces import Array, bytes_of

Bytes = TypeVar("Bytes", Tensor, Array)

# Past any address of this process, so that host and device pointers cannot be confused.
FIRST_DEVICE_ADDRESS = 2**60
_DEVICE_ALIGNMENT = 512
_start_of = attrgetter("start")


@dataclass(eq=False)
class Allocation(Generic[Bytes]):
    start: int
    size: int
    # None once it is freed.
    contents: Bytes | None
    # Whether it is mapped into a reserved range, where a view may run on into its neighbour.
    is_mapped: bool = False
    # The addresses of the matrices that aclnnTransMatmulWeight has been given.
    weights: set[int] = field(default_factory=set)


class AddressSpace(Generic[Bytes]):
    """The live allocations of one side, by address."""

    def __init__(self, side: str, makers: str) -> None:
        self._expected = f"live {side} memory; expected a pointer from {makers}, not yet freed"
        self._allocations: list[Allocation[Bytes]] = []
        # Each is called when an address stops standing for the bytes that it did.
        self.watchers: list[Callable[[], None]] = []
        self._lock = threading.RLock()

    def add(self, contents: Bytes, start: int, *, is_mapped: bool = False) -> int:
        """Enter uint8 `contents` at `start`."""
        with self._lock:
            allocation = Allocation(start, contents.size, contents, is_mapped)
            insort(self._allocations, allocation, key=_start_of)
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

    def overlaps(self, start: int, size: int) -> bool:
        with self._lock:
            index = self._index(start + size - 1)
            return index >= 0 and (last := self._allocations[index]).start + last.size > start

    def around(self, name: str, pointer: Any, begin: int, end: int) -> tuple[Bytes, int]:
        """The memory that `pointer` lies in, and its place there.

        The caller wants the bytes from `begin` to `end` after it, and checks that they fit.
        """
        allocation, contents = self.find(name, pointer)
        return contents, int(pointer) - allocation.start

    def bytes_at(self, name: str, pointer: Any, count: int) -> Bytes:
        return _part(name, *self.around(name, pointer, 0, count), count)

    def free(self, pointer: Any, *, is_mapped: bool = False) -> Bytes:
        with self._lock:
            allocation, contents = self.find("ptr", pointer)
            if allocation.is_mapped != is_mapped:
                wanted = "mapped" if is_mapped else "allocated, not mapped"
                raise StatusError(
                    ACL_ERROR_RT_PARAM_INVALID,
                    f"ptr is {pointer:#x}; expected memory that was {wanted}",
                )
            if pointer != allocation.start:
                raise StatusError(
                    ACL_ERROR_RT_PARAM_INVALID,
                    f"ptr is {pointer:#x}; expected its allocation's start, {allocation.start:#x}",
                )
            self._allocations.pop(self._index(allocation.start)).contents = None
        self._changed()
        return contents

    def clear(self, is_chosen: Callable[[Any], bool] = lambda _: True) -> None:
        """Free the allocations whose contents are chosen."""
        with self._lock:
            for allocation in self._allocations:
                if is_chosen(allocation.contents):
                    allocation.contents = None
            self._allocations = [x for x in self._allocations if x.contents is not None]
        self._changed()

    def _changed(self) -> None:
        for watcher in self.watchers:
            watcher()

    def _around(self, address: int) -> Allocation[Bytes] | None:
        with self._lock:
            index = self._index(address)
            found = self._allocations[index] if index >= 0 else None
        return found if found and address < found.start + found.size else None

    def _index(self, address: int) -> int:
        return bisect_right(self._allocations, address, key=_start_of) - 1


class DeviceMemory(AddressSpace[Tensor]):
    """The memory of all devices. No address is given out twice."""

    _unused = FIRST_DEVICE_ADDRESS

    def reserve(self, size: int, alignment: int = _DEVICE_ALIGNMENT) -> int:
        with self._lock:
            start = self._unused + -self._unused % alignment
            self._unused = start + size + _DEVICE_ALIGNMENT
            return start

    def around(self, name: str, pointer: Any, begin: int, end: int) -> tuple[Tensor, int]:
        allocation, contents = self.find(name, pointer)
        place = int(pointer) - allocation.start
        if allocation.is_mapped and not (place + begin >= 0 and place + end <= allocation.size):
            with self._lock:
                run = self._run(allocation, int(pointer) + begin, int(pointer) + end)
                if not _is_joined(run):
                    self._join(self._run(allocation, 0, math.inf))
            first, size = self.find(name, run[0].start)[1], sum(x.size for x in run)
            return restrided(first, (size,), (1,)), int(pointer) - run[0].start
        return contents, place

    def _run(self, mapping: Allocation[Tensor], low: int, high: float) -> list[Allocation[Tensor]]:
        """It and the mappings that follow on from it both ways, as far as those addresses."""
        run = [mapping]
        while run[0].start > low and (before := self._around(run[0].start - 1)):
            run.insert(0, before)
        while (end := run[-1].start + run[-1].size) < high and (after := self._around(end)):
            run.append(after)
        return run

    def _join(self, run: list[Allocation[Tensor]]) -> None:
        """A tensor lies in one buffer, so mappings move into one once a view spans them."""
        whole = concat([x.contents for x in run if x.contents is not None])
        for x in run:
            x.contents = whole[x.start - run[0].start :][: x.size]
        self._changed()


def _is_joined(run: list[Allocation[Tensor]]) -> bool:
    return (
        len(
            {
                (x.contents.buffer, x.start - x.contents.offset)
                for x in run
                if x.contents is not None
            }
        )
        == 1
    )


DEVICE_MEMORY = DeviceMemory("device", "aclrtMalloc or rt.malloc")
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


class ForeignPointer(int, ABC):
    """An address in another process, which is read and written on request."""

    @abstractmethod
    def bytes_at(self, name: str, count: int) -> Any:
        """What stands for an array of `count` bytes: it is sliced to read, and to assign."""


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
    if isinstance(pointer, ForeignPointer):
        return pointer.bytes_at(name, count)  # type: ignore[no-any-return]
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
