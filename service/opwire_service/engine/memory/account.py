"""One tenant's share of the allocator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opwire.wire.errors import LimitError, OutOfMemoryError
from opwire.wire.units import format_bytes
from opwire_kernels.arrays import Array
from opwire_service.engine.memory.allocator import Allocator

# The engine's own objects take a little less for a handle, or for a queued instruction.
BOOKKEEPING_BYTES = 1024

_NO_QUOTA = 2**63
_MIB = 2**20
# With all memory taken, frees and reads must still get through. They may overdraw it by this much.
_OVERDRAFT = 64 * _MIB


class Tally:
    """The bytes in one context's tensors: now, and at the most. The account's lock guards it."""

    __slots__ = ("allocated", "peak")

    def __init__(self) -> None:
        self.allocated = 0
        self.peak = 0


class Account:
    """Tensors, scratch, queued batches, plans and bookkeeping all count against the quota."""

    def __init__(self, pool: Allocator) -> None:
        self.pool = pool
        self.memory = pool.memory
        self.quota = _NO_QUOTA
        self.allocated = 0
        self.peak = 0
        # Memory that does not come from the allocator, and the parts of it that are batches.
        self.overhead = 0
        self.queued = 0
        self.arriving = 0
        self._lock, self._owner = pool.lock, pool.new_owner()

    def set_quota(self, quota: int | None) -> None:
        self.quota = _NO_QUOTA if quota is None else quota

    @property
    def limit(self) -> int:
        return min(self.quota, self.pool.limit)

    @property
    def room(self) -> int:
        return min(self.quota - self.allocated - self.overhead, self.pool.room)

    @property
    def queue_is_full(self) -> bool:
        """Whether new batches should be left with their senders for now."""
        return self.queued > _MIB and (self.queued > self._queue_limit or self.pool.room < 0)

    @property
    def _queue_limit(self) -> int:
        return min(self.limit // 8, 256 * _MIB)

    def can_receive(self, size: int) -> bool:
        """Whether there is room to read a large batch."""
        return (
            not self.queue_is_full
            and (not self.arriving or self.arriving + size <= self._queue_limit)
            and (size <= self.pool.room or self.pool.arriving + size <= _OVERDRAFT // 2)
        )

    def note_arriving(self, size: int) -> None:
        with self._lock:
            self.arriving += size
            self.pool.arriving += size
            self.charge(size)

    def require_overdraft(self, size: int) -> None:
        """Check before adding overhead that only the client can take away again."""
        if size > self.room + _OVERDRAFT:
            raise OutOfMemoryError(
                f"handles and unacknowledged replies fill all {format_bytes(self.limit)} of "
                "memory; free some"
            )

    def require_not_overrun(self) -> None:
        """Once the overhead alone is past all reason, only frees can be taken."""
        if self.overhead > self.limit + 4 * self._queue_limit + 2 * _OVERDRAFT:
            raise LimitError("handles and unacknowledged replies fill the whole quota; free some")

    def allocate(self, size: int, tally: Tally | None = None) -> Array:
        with self._lock:
            if self.allocated + self.overhead + size > self.quota:
                raise self._over_quota(size)
            block = self.pool.allocate(size, self._owner)
            self.allocated += size
            if self.allocated > self.peak:
                self.peak = self.allocated
            if tally is not None:
                tally.allocated += size
                if tally.allocated > tally.peak:
                    tally.peak = tally.allocated
            return block

    def release(self, block: Array, tally: Tally | None = None) -> None:
        size = len(block)
        with self._lock:
            self.allocated -= size
            if tally is not None:
                tally.allocated -= size
            self.pool.release(block, self._owner)

    def reserve(self, size: int) -> None:
        """Count `size` bytes, which the caller takes elsewhere, until `unreserve`."""
        with self._lock:
            if size and self.allocated + self.overhead + size > self.quota:
                raise self._over_quota(size)
            self.pool.reserve(size)
            self.allocated += size
            self.peak = max(self.peak, self.allocated)

    def unreserve(self, size: int) -> None:
        with self._lock:
            self.allocated -= size
            self.pool.unreserve(size)

    @contextmanager
    def reserving(self) -> Iterator[Callable[[int], None]]:
        """Yields a `reserve` whose bytes count until the block ends."""
        total = 0

        def reserve(size: int) -> None:
            nonlocal total
            if size:
                self.reserve(size)
                total += size

        try:
            yield reserve
        finally:
            self.unreserve(total)

    def charge(self, overhead: int, queued: int = 0) -> None:
        """Note memory that is already taken, or with negative figures, given back."""
        with self._lock:
            self.overhead += overhead + queued
            self.queued += queued
            self.pool.charge(overhead + queued)

    def _over_quota(self, size: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"needs {format_bytes(size)}, more than is left of your quota of "
            f"{format_bytes(self.quota)} ({format_bytes(self.allocated + self.overhead)} is in "
            "use); delete tensors, work in smaller pieces, or ask the server's operator for more"
        )
