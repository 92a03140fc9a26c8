"""What a context's handles stand for."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Protocol
from weakref import WeakSet

import numpy as np

from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense
from opwire.wire.errors import InvalidRequestError, NotFoundError, OutOfMemoryError
from opwire.wire.messages import Failure, Operand, UploadState
from opwire_service.engine.memory.account import Account, Tally
from opwire_service.engine.memory.buffers import Buffer, Constant, Snapshot, Source, View

INCOMPLETE = Failure(InvalidRequestError.code, "the tensor's upload has not finished")
_NEVER_MADE = Failure(
    OutOfMemoryError.code,
    "there was no memory for this tensor, or for one that it was made from; delete tensors",
)
_ANY_SIZE = dense(dtypes.uint8, (2**47,))


class Filling:
    """An upload under way. Its buffer cannot be read until every byte has arrived."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.state = UploadState(0, buffer.layout.nbytes)
        # A client may resume by one route while its bytes still arrive by another.
        self._lock = threading.Lock()

    def write(self, offset: int, piece: bytes | memoryview) -> None:
        with self._lock:
            self._write(offset, piece)

    def _write(self, offset: int, piece: bytes | memoryview) -> None:
        state, end = self.state, offset + len(piece)
        if offset > state.received or end > state.size:
            raise InvalidRequestError(
                f"bytes {offset} to {end} do not fit an upload of {state.size} bytes, "
                f"of which {state.received} have arrived"
            )
        # A resend may repeat bytes, and by then the finished buffer may be in use.
        if end > state.received:
            fresh = np.frombuffer(piece, np.uint8)[state.received - offset :]
            self.buffer.account.memory.write(self.buffer.array[state.received : end], fresh)
            state.received = end
            if end == state.size:
                self.buffer.error_state = None


class Downloads(dict[int, Snapshot | None]):
    """A handle stands for None until the read that fills it has run."""

    def __init__(self) -> None:
        # Each is called with its handle once that is filled, on the thread that filled it.
        self.watchers: dict[Callable[[int], None], int] = {}

    def __setitem__(self, handle: int, snapshot: Snapshot | None) -> None:
        super().__setitem__(handle, snapshot)
        for watcher, watched in self.watchers.copy().items():
            if watched == handle:
                watcher(handle)


class _Program(Protocol):
    captured_set: frozenset[Buffer]


class Registry:
    """Maps handles to buffers, uploads and downloads."""

    def __init__(self, account: Account) -> None:
        self.account = account
        self.tally = Tally()
        self.buffers: dict[int, Buffer] = {}
        # Those that still hold their captured buffers, whether or not they have a handle.
        self.programs: WeakSet[_Program] = WeakSet()
        self.uploads: dict[int, Filling] = {}
        self.downloads = Downloads()
        # An unknown handle in this range stands for a result that ran out of memory.
        self._forgotten = range(0)

    def __len__(self) -> int:
        return len(self.buffers) + len(self.downloads)

    def create(self, handle: int, layout: Layout) -> Buffer:
        if handle in self.buffers:
            raise InvalidRequestError(f"handle {handle} is in use; each output needs a new one")
        buffer = self.buffers[handle] = Buffer(self.account, layout, self.tally)
        return buffer

    def buffer(self, handle: int) -> Buffer:
        try:
            return self.buffers[handle]
        except KeyError:
            if handle not in self._forgotten:
                raise NotFoundError(f"handle {handle} is not known: freed, or never made") from None
        failed = Buffer(self.account, _ANY_SIZE)
        failed.error_state = _NEVER_MADE
        return failed

    def forget_starved(self, handles: Iterable[int]) -> None:
        """Drop the results that ran out of memory, since even their handles take some."""
        for handle in handles:
            error_state = buffer.error_state if (buffer := self.buffers.get(handle)) else None
            if isinstance(error_state, Failure) and error_state.code == OutOfMemoryError.code:
                del self.buffers[handle]
                known = self._forgotten or range(handle, handle + 1)
                self._forgotten = range(min(known.start, handle), max(known.stop, handle + 1))

    def resolve(self, operand: Operand, layout: Layout) -> Source:
        held, offset = operand if isinstance(operand, tuple) else (operand, 0)
        if isinstance(held, bytes):
            return Constant(held, layout, offset, self.account.memory)
        buffer = self.buffer(held)
        return buffer if buffer.layout is layout and not offset else View(buffer, layout, offset)

    def free(self, handles: list[int]) -> None:
        for table in (self.buffers, self.uploads, self.downloads):
            if table:
                deque(map(table.pop, handles, repeat(None)), 0)

    def clear(self) -> None:
        for table in (self.buffers, self.uploads, self.downloads):
            table.clear()

    def upload(self, handle: int) -> Filling:
        filling = self.uploads.get(handle)
        if filling is None:
            raise NotFoundError(f"handle {handle} is not an upload whose batch has finished")
        return filling

    def download(self, handle: int) -> Snapshot:
        snapshot = self.downloads.get(handle)
        if snapshot is None:
            raise NotFoundError(f"handle {handle} is not a download whose batch has finished")
        return snapshot
