"""Copies of what a tenant has lately uploaded, so that it need not send that again.

A copy is an immutable `bytes` in the host's memory, so no write can reach it. A client's digest is
checked at the first recall, so that content which is seen once does not wait for that.
"""

import time
from collections import OrderedDict
from typing import NamedTuple

from opwire.wire.contents import (
    LEAST_KEPT_BYTES,
    MAX_COPIES,
    PREFIX_BYTES,
    chunk_bytes,
    digest_of,
)
from opwire.wire.errors import InvalidRequestError, LimitError, NotKeptError
from opwire.wire.messages import MAX_MESSAGE_BYTES, Batch
from opwire_kernels.host import usable_memory
from opwire_service.engine.memory.account import BOOKKEEPING_BYTES, Account
from opwire_service.engine.memory.heap import trim_heap
from opwire_service.engine.memory.registry import Filling

_TRIM_BYTES = 16 * 2**20


class _Copy(NamedTuple):
    data: bytes
    is_checked: bool
    # The context that last sent or recalled it.
    context: str
    expires_at: float


class KeptUploads:
    """One tenant's copies. The allocator's lock guards them.

    A program sends its weights first and its batches after them. So a context's later copies go
    before its earlier ones, and it makes room only at the cost of older contexts.
    """

    def __init__(self, account: Account, seconds: float) -> None:
        self.nbytes = 0
        self._account = account
        self._pool = pool = account.pool
        self._seconds = seconds
        # For all tenants together. A GPU's limit says nothing of the host's memory.
        self._most_bytes = min(pool.limit, usable_memory()) // 2
        # By digest, in the order in which they expire.
        self._copies: OrderedDict[bytes, _Copy] = OrderedDict()
        self._by_context: dict[str, dict[bytes, None]] = {}
        self._untrimmed = 0
        with pool.lock:
            pool.keepers.append(self)

    def prefixes(self) -> bytes | None:
        """The start of each digest, or None if nothing is ever kept."""
        with self._pool.lock:
            digests = list(self._copies)
        return b"".join([x[:PREFIX_BYTES] for x in digests]) if self._seconds else None

    def serve(self, batch: Batch, context: str) -> int:
        """Keep and recall what the batch says. Returns the bytes that this has put into it."""
        positions, to_keep = [*(x for x, _ in batch.keep), *batch.recall], dict(batch.keep)
        if len(set(positions)) < len(positions):
            raise InvalidRequestError("`keep` and `recall` name an instruction twice")
        recalled = 0
        for position in sorted(positions):
            named = batch.work[position : position + 1]
            inputs = named[0].inputs if named else []
            if not inputs or not isinstance(operand := inputs[-1], bytes):
                raise InvalidRequestError(
                    f"`keep` or `recall` names instruction {position}; expected one whose last "
                    "operand is bytes"
                )
            if position in to_keep:
                self._keep(to_keep[position], operand, context, is_checked=False)
                continue
            inputs[-1] = data = self._recall(operand, context)
            if (recalled := recalled + len(data)) > MAX_MESSAGE_BYTES:
                raise LimitError(f"the batch recalls over {MAX_MESSAGE_BYTES} bytes; split it")
        return recalled

    def keep_chunks(self, filling: Filling, before: int, context: str) -> None:
        """Keep the chunks of an upload that have been completed since `before` bytes had come."""
        received, size = filling.state.received, filling.state.size
        step = chunk_bytes(size)
        for start in range(before - before % step, received, step):
            if before < (end := min(start + step, size)) <= received and self._seconds:
                data = self._account.memory.to_host(filling.buffer.array[start:end]).tobytes()
                self._keep(digest_of(data), data, context, is_checked=True)

    def evict(self) -> None:
        """Drop the copy that is least likely to be missed."""
        self._drop(next(reversed(next(iter(self._by_context.values())))))

    def expire(self) -> None:
        """Drop the copies that are too old, or past a quota that has been lowered."""
        now = time.monotonic()
        with self._pool.lock:
            while self._copies and (oldest := next(iter(self._copies.items())))[1].expires_at < now:
                self._drop(oldest[0])
            while self.nbytes > self._account.quota:
                self.evict()

    def clear(self) -> None:
        with self._pool.lock:
            while self._copies:
                self.evict()

    def _recall(self, digest: bytes, context: str) -> bytes:
        copy = self._copies.get(digest)
        is_true = copy is not None and (copy.is_checked or digest_of(copy.data) == digest)
        with self._pool.lock:
            if copy is not None and self._copies.get(digest) is copy:
                if is_true:
                    self._enter(digest, copy.data, context, is_checked=True)
                    return copy.data
                self._drop(digest)
        raise NotKeptError("a recalled copy is not kept; send the batch with its bytes")

    def _keep(self, digest: bytes, data: bytes, context: str, *, is_checked: bool) -> None:
        if not self._seconds or len(data) < LEAST_KEPT_BYTES:
            return
        with self._pool.lock:
            if (copy := self._copies.get(digest)) is not None:
                self._enter(digest, copy.data, context, is_checked=copy.is_checked)
            elif self._make_room(_size(data), context):
                self._enter(digest, data, context, is_checked=is_checked)
                self._count(_size(data))

    def _make_room(self, size: int, context: str) -> bool:
        pool = self._pool
        room = min(self._most_bytes, pool.room - pool.derived)
        if size > min(room, self._account.quota):
            return False
        while True:
            has_own_room = (
                len(self._copies) < MAX_COPIES and self.nbytes + size <= self._account.quota
            )
            if has_own_room and pool.kept + size <= room:
                pool.trim(pool.room - pool.derived - pool.kept - size)
                return True
            greediest = max(pool.keepers, key=lambda keeper: keeper.nbytes)
            if has_own_room and greediest.nbytes > self.nbytes + size:
                greediest.evict()
            elif next(iter(self._by_context), context) != context:
                self.evict()
            else:
                return False

    def _enter(self, digest: bytes, data: bytes, context: str, *, is_checked: bool) -> None:
        earlier = self._copies.pop(digest, None)
        if earlier is not None and earlier.context != context:
            self._unlist(digest, earlier.context)
        self._copies[digest] = _Copy(data, is_checked, context, time.monotonic() + self._seconds)
        self._by_context.setdefault(context, {})[digest] = None

    def _drop(self, digest: bytes) -> None:
        self._unlist(digest, self._copies[digest].context)
        size = _size(self._copies.pop(digest).data)
        self._count(-size)
        # Tensors are mapped apart from the heap, and could not use the room that this leaves.
        self._untrimmed += size
        if self._untrimmed >= _TRIM_BYTES:
            self._untrimmed = 0
            trim_heap()

    def _unlist(self, digest: bytes, context: str) -> None:
        del self._by_context[context][digest]
        if not self._by_context[context]:
            del self._by_context[context]

    def _count(self, nbytes: int) -> None:
        self.nbytes += nbytes
        self._pool.kept += nbytes


def _size(data: bytes) -> int:
    return len(data) + BOOKKEEPING_BYTES
