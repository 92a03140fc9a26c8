"""A caching allocator of aligned blocks, under a limit."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable
from typing import Protocol

from opwire.wire.errors import OutOfMemoryError
from opwire.wire.units import format_bytes
from opwire_kernels.arrays import Array
from opwire_kernels.memory import ALIGNMENT, Memory
from opwire_service.engine.memory.heap import trim_heap

_COARSEST_STEP = 2**20
_LEAST_CACHE = 256 * 2**20
# A small block's objects take more than its bytes, so only so many of each size are cached.
_SMALL_BLOCK, _MOST_SMALL_BLOCKS = 1024, 1024
# This much overhead lies outside the limit, so that tensors alone can fill it.
_FREE_OVERHEAD = 8 * 2**20
# As may this much of dropped blocks, whose pages the heap keeps for blocks that fit there.
_MOST_DROPPED = 16 * 2**20


def block_size(nbytes: int) -> int:
    """Round up by at most a sixteenth, so that results of nearly one size share blocks."""
    step = ALIGNMENT if nbytes <= 1024 else min(1 << (nbytes.bit_length() - 5), _COARSEST_STEP)
    return (nbytes + step - 1) & -step


class Forms:
    """What has been made from one buffer's contents. None marks a form that was asked for once."""

    __slots__ = ("__weakref__", "blocks")

    def __init__(self) -> None:
        self.blocks: dict[Hashable, Array | None] = {}


class Keeper(Protocol):
    """Holds one tenant's copies of its uploads."""

    nbytes: int

    def evict(self) -> None: ...


class Allocator:
    """Hands out uint8 arrays, and keeps returned ones so that their pages stay mapped.

    A returned block is kept for its own tenant. Another gets that memory only in a new block, and
    those are cleared, so that a kernel which failed to fill its result would show nobody's values.

    Callers hold `lock`. It is reentrant, because a finalizer may release a block at any point.
    """

    def __init__(self, memory: Memory, limit: int) -> None:
        self.memory = memory
        self.limit = limit
        # All accounts' overhead, the part of it that is arriving, and what it leaves of the limit.
        self.overhead = self.arriving = 0
        self.usable = limit
        self.allocated = 0
        self.peak = 0
        self.cached = 0
        self.allocations = 0
        # Bytes in blocks that have gone back to the heap since it was last trimmed.
        self._dropped = 0
        self.lock = threading.RLock()
        self._owners = 0
        # By owner and size.
        self._free: defaultdict[tuple[int, int], list[Array]] = defaultdict(list)
        # Bytes in forms. Like cached blocks, they fill spare room and give way to tensors.
        self.derived = 0
        self._derived_in: weakref.WeakSet[Forms] = weakref.WeakSet()
        # Bytes in copies of uploads, which give way to forms too.
        self.kept = 0
        self.keepers: list[Keeper] = []

    @property
    def room(self) -> int:
        return self.usable - self.allocated

    def new_owner(self) -> int:
        """The number under which a tenant takes and returns its blocks."""
        with self.lock:
            self._owners += 1
            if self._owners > 1:
                self.memory.share()
            return self._owners

    def allocate(self, size: int, owner: int) -> Array:
        """A block with arbitrary contents. `size` comes from `block_size`."""
        self.allocations += 1
        blocks = self._free.get((owner, size))
        if blocks and (block := self.memory.reuse(blocks)) is not None:
            self.cached -= size
            self.allocated += size
            if self.allocated > self.peak:
                self.peak = self.allocated
            return block
        self.reserve(size)
        try:
            return self.memory.block(size)
        except MemoryError:
            self.unreserve(size)
            self.trim()  # for the step's second try
            raise OutOfMemoryError(f"the server's device refused {format_bytes(size)}") from None

    def derive(self, size: int, forms: Forms) -> Array | None:
        """A block for one of `forms`, if that leaves as much room again as was ever in use."""
        if self.derived + size > self.room - min(self.peak, self.limit // 2):
            return None
        self._clear_spare_room(self.room - size)
        try:
            block = self.memory.block(size)
        except MemoryError:
            return None
        self.derived += size
        self._derived_in.add(forms)
        weakref.finalize(block, self._forget_derived, size).atexit = False
        return block

    def _forget_derived(self, size: int) -> None:
        with self.lock:
            self.derived -= size
            self._dropped += size

    def release(self, block: Array, owner: int) -> None:
        size = len(block)
        self.allocated -= size
        blocks = self._free[owner, size]
        fits = self.allocated + self.cached + size <= self.usable
        if fits and (size > _SMALL_BLOCK or len(blocks) < _MOST_SMALL_BLOCKS):
            self.cached += size
            blocks.append(block)
        else:
            self._dropped += size

    def reserve(self, size: int) -> None:
        """Count `size` bytes, which the caller takes elsewhere, against the limit."""
        if size > self.room:
            raise OutOfMemoryError(
                f"needs {format_bytes(size)}, more than is left of the server's "
                f"{format_bytes(self.limit)} ({format_bytes(self.limit - self.room)} is in use); "
                "delete tensors, work in smaller pieces, or raise the memory limit "
                "(OPWIRE_MEMORY_LIMIT)"
            )
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        self._clear_spare_room(self.room)

    def charge(self, overhead: int) -> None:
        """Note memory outside any block that is already taken, or has been given back."""
        self.overhead += overhead
        if self.overhead > _FREE_OVERHEAD:
            self.usable = self.limit + _FREE_OVERHEAD - self.overhead
            if overhead > 0:
                self._clear_spare_room(self.room)
        else:
            self.usable = self.limit

    def _clear_spare_room(self, room: int) -> None:
        """Drop what is only worth having, until it fits in `room`."""
        if self.cached + self._dropped <= min(room - self.derived - self.kept, _LEAST_CACHE):
            return
        while self.kept > max(room - self.derived, 0):
            max(self.keepers, key=lambda keeper: keeper.nbytes).evict()
        while self._derived_in and self.derived > room:
            self._derived_in.pop().blocks.clear()
        spare = max(room - self.derived - self.kept, 0)
        self.trim(min(spare, max(self.peak, _LEAST_CACHE)))
        if self.cached + self._dropped > spare + _MOST_DROPPED:
            self._dropped = 0
            trim_heap()

    def unreserve(self, size: int) -> None:
        self.allocated -= size

    def trim(self, keep: int = 0) -> None:
        """Give cached blocks back to the host, oldest size first, until `keep` bytes remain."""
        while self.cached > keep:
            key = next(iter(self._free))
            if blocks := self._free[key]:
                blocks.pop()
                self.cached -= key[1]
                self._dropped += key[1]
            else:
                del self._free[key]
