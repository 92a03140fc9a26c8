"""A device's memory: its blocks, and the ways in and out of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opwire.prims.layout import Layout
from opwire.wire.pieces import pieces_of
from opwire_kernels.arrays import Array, array_over
from opwire_kernels.host import usable_memory

ALIGNMENT = 64
# NumPy copies rows of up to this many bytes faster as single elements, if the array is this large.
_SHORT_ROW_BYTES, _LARGE_BYTES = 64, 2**15


def _has_short_rows(array: Array) -> bool:
    is_adjacent = array.strides[-1] == array.itemsize
    return is_adjacent and array.shape[-1] * array.itemsize <= _SHORT_ROW_BYTES


class Memory:
    """The host's own. A block is a uint8 array, and all arrays are NumPy's."""

    # Removes and returns one of the freed blocks that this thread's work may write to, if any.
    reuse: Callable[[list[Array]], Array | None] = staticmethod(list.pop)
    array_over: Callable[[Array, Layout, int], Array] = staticmethod(array_over)
    # As `array_over`, for bytes that came in a message.
    constant: Callable[[Any, Layout, int], Array] = staticmethod(array_over)
    _new: Callable[..., Array] = staticmethod(np.empty)

    def share(self) -> None:
        """From now on new blocks are cleared, since their memory may have been another tenant's."""
        self._new = np.zeros

    def default_limit(self) -> int:
        return usable_memory() * 3 // 4

    def block(self, size: int) -> Array:
        """Raises MemoryError."""
        memory = self._new(size + ALIGNMENT, np.uint8)
        start = -memory.__array_interface__["data"][0] % ALIGNMENT
        return memory[start : start + size]

    def assign(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        """Copy each source to its target, which has its dtype and shape. None of them overlap."""
        for target, source in zip(targets, sources, strict=True):
            if target.nbytes >= _LARGE_BYTES and all(map(_has_short_rows, (target, source))):
                row = f"V{target.shape[-1] * target.itemsize}"
                target.view(row)[...] = source.view(row)
            else:
                target[...] = source

    def copy(self, array: Array) -> Array:
        """A row-major copy, for which the caller has reserved room."""
        return array.copy()

    def can_stream(self, array: Array) -> bool:
        """Whether `pieces` takes this array as it lies. It takes any that is row-major."""
        return True

    def settle(self) -> None:
        """Wait for this stream's work, before a transfer is given one of its blocks."""

    def pieces(self, array: Array, start: int) -> Iterator[memoryview]:
        """An array's row-major bytes from `start` on, each piece valid until the next."""
        return pieces_of(array, start)

    def write(self, target: Array, piece: Array) -> None:
        """Fill a run of a block with the host's bytes."""
        target[...] = piece

    def to_host(self, array: Array) -> Array:
        return array

    def from_host(self, array: Array) -> Array:
        """A row-major array that has the same values, and that kernels can read."""
        return array
