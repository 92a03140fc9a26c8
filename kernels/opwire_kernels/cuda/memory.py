"""A card's memory. Bytes come and go through pinned memory, beside whatever else is running."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from opwire.prims.dtypes import DType, as_dtype
from opwire.prims.layout import Layout, Shape, dense, strided
from opwire.wire.pieces import PIECE_BYTES
from opwire_kernels.arrays import Array
from opwire_kernels.cuda.blocks import addresses, array_over, new_block
from opwire_kernels.cuda.copying import copy
from opwire_kernels.cuda.recipes import Launches, Recipe
from opwire_kernels.cuda.streams import (
    CudaStream,
    StreamPool,
    current_stream,
    raising_memory_error,
    stream_if_any,
)
from opwire_kernels.memory import Memory

_STAGED_BYTES = 4 * PIECE_BYTES
# Scalars and short tables come again and again, so each stream keeps the latest of them.
_KEPT_CONSTANTS, _KEPT_CONSTANT_BYTES = 512, 256
# The driver takes its own copy of up to this many bytes at once, with no wait for the stream.
_UNPINNED_BYTES = 2**16
# How many of the freed blocks of a size are looked at for one that no other stream is using.
_CANDIDATES = 8
# What stays in the driver's pool after it is freed, for the next temporaries of CuPy's functions.
_POOL_BYTES = 256 * 2**20


class CudaMemory(Memory):
    array_over = staticmethod(array_over)

    def __init__(self, streams: StreamPool) -> None:
        self._streams = streams
        self._copier = lru_cache(maxsize=1024)(self._plan_copy)
        pool = runtime.deviceGetDefaultMemPool(streams.index)
        runtime.memPoolSetAttribute(pool, runtime.cudaMemPoolAttrReleaseThreshold, _POOL_BYTES)

    def default_limit(self) -> int:
        """The rest is for the libraries' code, and for the driver's rounding."""
        free: int = cupy.cuda.Device(self._streams.index).mem_info[0]
        return free * 9 // 10

    def share(self) -> None:
        self._streams.clears = True

    def block(self, size: int) -> Array:
        if (stream := stream_if_any()) is not None:
            return new_block(size, stream)
        with self._streams.borrowed() as stream:
            return new_block(size, stream)

    def reuse(self, blocks: list[cupy.ndarray]) -> Array | None:
        own = stream_if_any()
        for position in range(len(blocks) - 1, max(len(blocks) - _CANDIDATES, 0) - 1, -1):
            allocation = blocks[position].data.mem
            if all(stream is own for stream in allocation.busy_streams()):
                block: Array = blocks.pop(position)
                return block
        return None

    def constant(self, data: bytes, layout: Layout, offset: int) -> Array:
        stream = current_stream()
        if (block := stream.constants.get(data)) is None:
            block = new_block(len(data), stream)
            source = np.frombuffer(data, np.uint8)
            if is_pinned := len(data) > _UNPINNED_BYTES:
                stream.catch_up()
                staged = _pinned(len(data))
                staged[...] = source
                source = staged
            pointer: cupy.cuda.MemoryPointer = block.data
            pointer.copy_from_host_async(source.ctypes.data, len(data), stream.raw)
            if is_pinned:
                stream.hold(source)
            if len(data) <= _KEPT_CONSTANT_BYTES:
                if len(stream.constants) >= _KEPT_CONSTANTS:
                    del stream.constants[next(iter(stream.constants))]
                stream.constants[data] = block
        return array_over(block, layout, offset)

    def assign(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        stream = current_stream()
        pairs = [x for x in zip(sources, targets, strict=True) if x[0].size]
        copiers = [self._copier(x.dtype, x.shape, x.strides, out.strides) for x, out in pairs]
        if not all(copier.has_run for copier in copiers):
            stream.require_time()
            for copier in copiers:
                copier.load(stream)
        for copier, pair in zip(copiers, pairs, strict=True):
            copier.launch(stream, addresses(pair, stream))

    def copy(self, array: Array) -> Array:
        layout = dense(as_dtype(array.dtype), array.shape)
        result = array_over(new_block(layout.nbytes, current_stream()), layout)
        self.assign([result], [array])
        return result

    def can_stream(self, array: Array) -> bool:
        return array.flags.c_contiguous

    def settle(self) -> None:
        current_stream().drain()

    def pieces(self, array: Array, start: int) -> Iterator[memoryview]:
        for at in range(start, array.nbytes, PIECE_BYTES):
            with self._streams.borrowed() as stream:
                staged = _fetch(array, at, min(PIECE_BYTES, array.nbytes - at), stream)
            yield staged.data

    def write(self, target: Array, piece: Array) -> None:
        with self._streams.borrowed() as stream:
            # One for all the parts, so that memory cannot run out after the first is written.
            staged = _pinned(min(len(piece), _STAGED_BYTES))
            for at in range(0, len(piece), _STAGED_BYTES):
                count = min(_STAGED_BYTES, len(piece) - at)
                staged[:count] = piece[at : at + count]
                (address,) = addresses([target], stream)
                kind, raw = runtime.memcpyHostToDevice, stream.raw.ptr
                runtime.memcpyAsync(address + at, staged.ctypes.data, count, kind, raw)
                stream.wait()

    def to_host(self, array: Array) -> Array:
        host = np.empty(array.shape, array.dtype)
        data = host.reshape(-1).view(np.uint8)
        with self._streams.borrowed() as stream:
            array = array if array.flags.c_contiguous else self.copy(array)
            for at in range(0, len(data), _STAGED_BYTES):
                staged = _fetch(array, at, min(_STAGED_BYTES, len(data) - at), stream)
                stream.wait()
                data[at : at + _STAGED_BYTES] = staged
        return host

    def from_host(self, array: Array) -> Array:
        block = self.block(array.nbytes)
        self.write(block, array.reshape(-1).view(np.uint8))
        return array_over(block, dense(as_dtype(array.dtype), array.shape))

    def _plan_copy(self, dtype: DType, shape: Shape, *strides: Shape) -> Launches:
        source, target = (
            strided(as_dtype(dtype), shape, tuple(step // dtype.itemsize for step in steps))
            for steps in strides
        )
        recipe = Recipe(self._streams, (source,), (target,))
        copy(recipe, *recipe.inputs, out=recipe.outputs[0])
        return Launches(recipe)


@raising_memory_error()
def _pinned(count: int) -> Array:
    """It goes back to a pool that all streams share as soon as it is dropped."""
    staged: Array = cupyx.empty_pinned(count, np.uint8)
    return staged


def _fetch(array: cupy.ndarray, start: int, count: int, stream: CudaStream) -> Array:
    """Pinned memory that holds these bytes of a row-major array once the stream has drained."""
    staged = _pinned(count)
    (address,) = addresses([array], stream)
    kind, raw = runtime.memcpyDeviceToHost, stream.raw.ptr
    runtime.memcpyAsync(staged.ctypes.data, address + start, count, kind, raw)
    return staged
