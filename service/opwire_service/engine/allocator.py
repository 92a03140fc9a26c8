"""A caching allocator of aligned blocks, under a limit."""

import threading
import weakref
from collections.abc import Hashable

from opwire.wire.errors import OutOfMemoryError
from opwire.wire.units import format_bytes
from opwire_kernels.arrays import Array
from opwire_kernels.memory import ALIGNMENT, Memory

_COARSEST_STEP = 2**20
_LEAST_CACHE = 256 * 2**20


def block_size(nbytes: int) -> int:
    """Round up by at most a sixteenth, so that results of nearly one size share blocks."""
    step = ALIGNMENT if nbytes <= 1024 else min(1 << (nbytes.bit_length() - 5), _COARSEST_STEP)
    return (nbytes + step - 1) & -step


class Forms:
    """What has been made from one buffer's contents. None marks a form that was asked for once."""

    __slots__ = ("__weakref__", "blocks")

    def __init__(self) -> None:
        self.blocks: dict[Hashable, Array | None] = {}


class Allocator:
    """Hands out uint8 arrays, and keeps returned ones so that their pages stay mapped.

    A returned block is kept for its own tenant. Another gets that memory only in a new block, and
    those are cleared, so that a kernel which failed to fill its result would show nobody's values.

    Callers hold `lock`. It is reentrant, because a finalizer may release a block at any point.
    """

    def __init__(self, memory: Memory, limit: int) -> None:
        self.memory = memory
        self.limit = limit
        self.allocated = 0
        self.peak = 0
        self.cached = 0
        self.allocations = 0
        self.lock = threading.RLock()
        self._owners = 0
        # By owner and size.
        self._free: dict[tuple[int, int], list[Array]] = {}
        # Bytes in forms. Like cached blocks, they fill spare room and give way to tensors.
        self.derived = 0
        self._derived_in: weakref.WeakSet[Forms] = weakref.WeakSet()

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
        if self.allocated + self.derived + size > self.limit - min(self.peak, self.limit // 2):
            return None
        self.trim(self.limit - self.allocated - self.derived - size)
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

    def release(self, block: Array, owner: int) -> None:
        size = len(block)
        self.allocated -= size
        self.cached += size
        self._free.setdefault((owner, size), []).append(block)

    def reserve(self, size: int) -> None:
        """Count `size` bytes, which the caller takes elsewhere, against the limit."""
        if self.allocated + size > self.limit:
            raise OutOfMemoryError(
                f"needs {format_bytes(size)}, more than is left of the server's "
                f"{format_bytes(self.limit)} ({format_bytes(self.allocated)} is in use); delete "
                "tensors, work in smaller pieces, or raise the memory limit (OPWIRE_MEMORY_LIMIT)"
            )
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        while self._derived_in and self.allocated + self.derived > self.limit:
            self._derived_in.pop().blocks.clear()
        spare = max(self.limit - self.allocated - self.derived, 0)
        self.trim(min(spare, max(self.peak, _LEAST_CACHE)))

    def unreserve(self, size: int) -> None:
        self.allocated -= size

    def trim(self, keep: int = 0) -> None:
        """Give cached blocks back to the host, oldest size first, until `keep` bytes remain."""
        while self.cached > keep:
            key = next(iter(self._free))
            if blocks := self._free[key]:
                blocks.pop()
                self.cached -= key[1]
            else:
                del self._free[key]
