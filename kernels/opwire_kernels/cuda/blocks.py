"""Blocks of a card's memory, which know the streams that may still be using them."""

import sys
from collections.abc import Callable, Iterable

import cupy
import numpy as np
from cupy.cuda import runtime

from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array
from opwire_kernels.cuda.streams import CudaStream, raising_memory_error

# The serial of each stream's latest use.
_Uses = dict[CudaStream, int]


def _busy_streams(uses: _Uses) -> list[CudaStream]:
    return [stream for stream, serial in list(uses.items()) if stream.landed < serial]


class _Claim:
    """Frees the memory when it goes, after the work that was launched on it."""

    def __init__(self, address: int, uses: _Uses) -> None:
        self._address, self._uses = address, uses

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():
            last, *others = _busy_streams(self._uses) or list(self._uses)[:1]
            runtime.setDevice(last.streams.index)
            for stream in others:
                last.raw.wait_event(stream.raw.record())
            runtime.freeAsync(self._address, last.raw.ptr)


class Allocation(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    """Memory from the driver's pool. Taking it and freeing it never wait for the card."""

    def __init__(self, size: int, stream: CudaStream) -> None:
        with raising_memory_error():
            address = runtime.mallocAsync(max(size, 1), stream.raw.ptr)
        self.uses = {stream: stream.serial}
        # A buffer that dies in a cycle hands its block back to the allocator, alive. The collector
        # would still finalize the claim, if it could see into the array that holds it.
        owner = np.array(_Claim(address, self.uses), object)
        super().__init__(address, size, owner, stream.streams.index)

    def busy_streams(self) -> list[CudaStream]:
        return _busy_streams(self.uses)


def new_block(size: int, stream: CudaStream) -> Array:
    pointer = cupy.cuda.MemoryPointer(Allocation(size, stream), 0)
    if stream.streams.clears:
        pointer.memset_async(0, size, stream.raw)
    block: Array = cupy.ndarray(size, np.uint8, pointer)
    return block


@raising_memory_error()
def temporary(stream: CudaStream, size: int) -> cupy.cuda.MemoryPointer:
    """Memory for one of CuPy's own functions, while this stream is CuPy's current one."""
    pointer = cupy.cuda.malloc_async(size)
    if stream.streams.clears:
        pointer.memset_async(0, size, stream.raw)
    return pointer


def addresses(arrays: Iterable[cupy.ndarray], stream: CudaStream) -> list[int]:
    """Where the arrays start, for work that is launched on the stream before it next waits."""
    found = []
    for array in arrays:
        pointer = array.data
        pointer.mem.uses[stream] = stream.serial
        found.append(pointer.ptr)
    return found


def array_over(block: cupy.ndarray, layout: Layout, offset: int = 0) -> Array:
    itemsize = layout.dtype.itemsize
    strides = None if layout.contiguous else [stride * itemsize for stride in layout.strides]
    start = block.data + offset * itemsize if offset and layout.size else block.data
    array: Array = cupy.ndarray(layout.shape, layout.dtype, start, strides)
    return array
