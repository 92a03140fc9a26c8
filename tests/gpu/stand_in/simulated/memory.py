"""The card's memory and the host's pinned memory. Both keep what their last user left."""

import ctypes
import mmap
import weakref
from collections import defaultdict
from functools import partial

import numpy as np

from simulated.streams import by_pointer, card

DIRT = 0xA5
_ALIGNMENT = 512


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = status


class Heap:
    """Hands out the range of a size that was freed last."""

    def __init__(self, capacity):
        # Private pages are not charged for until they are touched.
        self.bytes = np.frombuffer(mmap.mmap(-1, capacity, mmap.MAP_PRIVATE), np.uint8)
        self.base = self.bytes.ctypes.data
        self._top, self._sizes, self._free = 0, {}, defaultdict(list)

    def take(self, size):
        size = -(-size // _ALIGNMENT) * _ALIGNMENT
        with card:
            if self._free[size]:
                address = self._free[size].pop()
            elif self._top + size > len(self.bytes):
                raise CUDARuntimeError(2)
            else:
                address, self._top = self.base + self._top, self._top + size
                ctypes.memset(address, DIRT, size)
            self._sizes[address] = size
        return address

    def give_back(self, address):
        self._free[self._sizes.pop(address)].append(address)

    def __contains__(self, address):
        return 0 <= address - self.base < len(self.bytes)


device, pinned = Heap(2**32), Heap(2**28)


def malloc_async(size, _stream):
    return device.take(size)


def free_async(address, stream):
    by_pointer[stream].add(partial(device.give_back, address))


def memcpy_async(target, source, size, _kind, stream):
    assert target in device or target in pinned
    if source not in device and source not in pinned:
        source = ctypes.string_at(source, size)  # the driver stages pageable memory at once
    by_pointer[stream].add(partial(ctypes.memmove, target, source, size))


def empty_pinned(count, dtype):
    size = count * np.dtype(dtype).itemsize
    address = pinned.take(max(size, 1))
    owner = (ctypes.c_char * size).from_address(address)
    weakref.finalize(owner, pinned.give_back, address).atexit = False
    return np.ndarray(count, dtype, owner)


def zeros_pinned(count, dtype):
    array = empty_pinned(count, dtype)
    array[...] = 0
    return array


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self._owner = ptr, size, owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, offset + (0 if mem is None else mem.ptr)

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    def copy_from_host_async(self, source, size, stream):
        memcpy_async(self.ptr, source, size, None, stream.ptr)

    def memset_async(self, value, size, stream):
        stream.add(partial(ctypes.memset, self.ptr, value, size))


class ndarray(np.ndarray):  # noqa: N801
    """An array of NumPy's over the card's memory, so that NumPy's functions stand for CuPy's."""

    def __new__(cls, shape, dtype, memptr, strides=None):
        array = super().__new__(cls, shape, dtype, device.bytes, memptr.ptr - device.base, strides)
        array.mem = memptr.mem
        return array

    def __array_finalize__(self, parent):
        self.mem = getattr(parent, "mem", None) if self.ctypes.data in device else None

    @property
    def data(self):
        return MemoryPointer(self.mem, self.ctypes.data - (self.mem.ptr if self.mem else 0))
