"""Device memory, and the views of it that kernels are given.

The registry, queued steps and downloads all hold a buffer by plain reference, so its block goes
back to the allocator at the moment the last of them lets go.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from opwire.prims.dtypes import as_dtype
from opwire.prims.layout import Layout, dense
from opwire.wire.errors import InvalidRequestError
from opwire.wire.messages import Failure
from opwire_kernels.arrays import Array
from opwire_kernels.memory import Memory
from opwire_service.engine.memory.account import Account, Tally
from opwire_service.engine.memory.allocator import Forms, block_size


class PendingError:
    """A failure on its way to the client, which hears of it once."""

    __slots__ = ("delivered", "failure")

    def __init__(self, failure: Failure) -> None:
        self.failure = failure
        self.delivered = False


class Source(Protocol):
    """An operand whose handle, layout and offset have been checked."""

    @property
    def array(self) -> Array: ...
    @property
    def buffer(self) -> "Buffer | None": ...
    @property
    def error_state(self) -> Failure | PendingError | None: ...


class Buffer:
    """The memory behind a handle. It gets its block when the step that fills it runs."""

    __slots__ = (
        "account",
        "array",
        "block",
        "error_state",
        "layout",
        "packed",
        "snapshots",
        "storage_format",
        "tally",
    )

    writable = True
    array: Array

    def __init__(self, account: Account, layout: Layout, tally: Tally | None = None) -> None:
        self.account = account
        self.tally = tally
        self.layout = layout
        self.block: Array | None = None
        # A Failure means that it holds no values; a PendingError, that a write to it was skipped.
        self.error_state: Failure | PendingError | None = None
        self.snapshots: weakref.WeakSet[Snapshot] | None = None
        # Forms of its present contents that kernels have asked for.
        self.packed: Forms | None = None
        # The client buffer's label of that name, for a caller that holds nothing but the handle.
        self.storage_format: tuple[tuple[int, ...], int] | None = None

    def __del__(self) -> None:
        if self.block is not None:
            self.account.release(self.block, self.tally)

    @property
    def buffer(self) -> "Buffer":
        return self

    def allocate(self) -> Array:
        layout = self.layout
        block = self.block = self.account.allocate(block_size(layout.nbytes), self.tally)
        if layout.contiguous and type(block) is np.ndarray:
            self.array = np.ndarray(layout.shape, layout.dtype, block)
        else:
            self.array = self.account.memory.array_over(block, layout, 0)
        return self.array

    def release(self) -> None:
        block, self.block = self.block, None
        if block is not None:
            self.account.release(block, self.tally)

    def prepare_for_write(self) -> None:
        """Leave the present contents to the downloads that are under way."""
        self.packed = None
        if self.snapshots:
            spare = Buffer(self.account, self.layout)
            self.account.memory.assign([spare.allocate()], [self.array])
            self.block, spare.block = spare.block, self.block
            self.array, spare.array = spare.array, self.array
            for snapshot in self.snapshots:
                snapshot.keeper = spare
            self.snapshots = None


class ReadOnlyBuffer(Buffer):
    """A published tensor, which contexts share. It adopts the array that `read` returns."""

    __slots__ = ("__weakref__", "_reserved")

    writable = False

    def __init__(self, account: Account, nbytes: int, read: Callable[[], Array]) -> None:
        self.account, self._reserved = account, 0
        account.reserve(nbytes)
        self._reserved = nbytes
        array = account.memory.from_host(read())
        super().__init__(account, dense(as_dtype(array.dtype), array.shape))
        self.array, self.block = array, array.reshape(-1).view(np.uint8)

    def __del__(self) -> None:
        self.account.unreserve(self._reserved)


class View:
    """Part of a buffer, or all of it under another layout."""

    __slots__ = ("buffer", "layout", "offset")

    def __init__(self, buffer: Buffer, layout: Layout, offset: int) -> None:
        _require_inside(layout, offset, buffer.layout.nbytes)
        self.buffer = buffer
        self.layout = layout
        self.offset = offset

    @property
    def array(self) -> Array:
        assert self.buffer.block is not None
        return self.buffer.account.memory.array_over(self.buffer.block, self.layout, self.offset)

    @property
    def error_state(self) -> Failure | PendingError | None:
        return self.buffer.error_state


class Constant:
    """Bytes that came inside a batch."""

    __slots__ = ("_memory", "data", "layout", "offset")

    buffer = None
    error_state = None

    def __init__(self, data: bytes, layout: Layout, offset: int, memory: Memory) -> None:
        _require_inside(layout, offset, len(data))
        self.data = data
        self.layout = layout
        self.offset = offset
        self._memory = memory

    @property
    def array(self) -> Array:
        return self._memory.constant(self.data, self.layout, self.offset)


class Snapshot:
    """A view as it stood at a read, held for a download. Later writes do not show in it."""

    def __init__(self, source: Source, account: Account) -> None:
        self.array = source.array
        self.keeper = source.buffer
        self._memory = account.memory
        if not self._memory.can_stream(self.array):
            self.keeper = Buffer(account, dense(as_dtype(self.array.dtype), self.array.shape))
            self._memory.assign([self.keeper.allocate()], [self.array])
            self.array = self.keeper.array
        elif isinstance(source, Constant):  # its bytes outlive their batch, so they must count
            data = np.frombuffer(source.data, np.uint8)
            self.keeper = ReadOnlyBuffer(account, len(data), lambda: data)
        elif self.keeper is not None and self.keeper.writable:
            with account.pool.lock:  # two streams may be reading it
                if self.keeper.snapshots is None:
                    self.keeper.snapshots = weakref.WeakSet()
                self.keeper.snapshots.add(self)

    def pieces(self, start: int) -> Iterator[memoryview]:
        """Its bytes from `start` on, in host memory. Each is valid until the next is asked for."""
        yield from self._memory.pieces(self.array, start)


def _require_inside(layout: Layout, offset: int, nbytes: int) -> None:
    if layout.size and (
        offset + layout.lowest < 0 or (offset + layout.highest + 1) * layout.dtype.itemsize > nbytes
    ):
        raise InvalidRequestError(
            f"a {layout.dtype} view of shape {layout.shape}, strides {layout.strides} and "
            f"offset {offset} reaches outside its buffer of {nbytes} bytes"
        )
