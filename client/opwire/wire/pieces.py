"""Arrays as the bytes that travel: row-major and little-endian."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from opwire.prims.dtypes import as_dtype

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

PIECE_BYTES = 2**20


def bytes_of(array: Array) -> memoryview:
    """The memory of a contiguous array. Unlike `memoryview`, this takes bfloat16 and empty ones."""
    return array.reshape(-1).view(np.uint8).data


def pieces_of(array: Array, start: int = 0) -> Iterator[memoryview]:
    """An array's bytes from `start` on, in bounded pieces, copying only the pieces that need it."""
    if array.nbytes <= PIECE_BYTES:
        yield bytes_of(np.ascontiguousarray(array, as_dtype(array.dtype)))[start:]
    elif array.ndim > 1 and array.flags.c_contiguous:
        yield from pieces_of(array.reshape(-1), start)
    else:
        row_bytes = array.nbytes // len(array)
        rows = PIECE_BYTES // row_bytes
        first, start = divmod(start, row_bytes)
        for row in range(first, len(array), rows or 1):
            yield from pieces_of(array[row : row + rows] if rows else array[row], start)
            start = 0
