"""How uploaded bytes are named, so that a server that has kept them need not be sent them again."""

from collections.abc import Iterator

import numpy as np
from blake3 import blake3

from opwire.wire.messages import MAX_INLINE_BYTES, MAX_MESSAGE_BYTES
from opwire.wire.pieces import Array, bytes_of, pieces_of

# An upload of up to this size fits in a batch, and is kept whole. A larger one is kept in chunks.
MOST_WHOLE_BYTES = MAX_MESSAGE_BYTES - 2 * MAX_INLINE_BYTES
_CHUNK_BYTES = 2 * 2**20
LEAST_KEPT_BYTES = 4096
# For each tenant. It bounds the list that a new context is sent.
MAX_COPIES = 16384
# That list has this much of each digest.
PREFIX_BYTES = 8


def digest_of(data: bytes | memoryview) -> bytes:
    return blake3(data).digest()


def chunk_bytes(upload_bytes: int) -> int:
    return MOST_WHOLE_BYTES if upload_bytes <= MOST_WHOLE_BYTES else _CHUNK_BYTES


def chunks_of(array: Array, start: int = 0) -> Iterator[memoryview]:
    """An array's bytes from `start` on, copied only if they do not lie as they travel."""
    size = chunk_bytes(array.nbytes)
    if array.flags.c_contiguous and array.dtype.isnative and np.little_endian:
        data = bytes_of(array)
        yield from (data[at : at + size] for at in range(start, len(data), size))
        return
    chunk = bytearray()
    for piece in pieces_of(array, start):
        room = size - len(chunk)
        chunk += piece[:room]
        if len(chunk) == size:
            yield memoryview(chunk)
            chunk = bytearray(piece[room:])
    if chunk:
        yield memoryview(chunk)
