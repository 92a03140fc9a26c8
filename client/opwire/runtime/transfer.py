"""Moves tensor bytes between this process and the engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import count
from time import perf_counter
from typing import TypeAlias

import numpy as np

from opwire import prims
from opwire.prims.core import Primitive
from opwire.prims.dtypes import as_dtype, uint8
from opwire.prims.layout import Layout, dense, strided
from opwire.runtime.batcher import INLINE_BYTE_WEIGHT
from opwire.runtime.buffers import Buffer
from opwire.runtime.context import Context
from opwire.runtime.known_copies import KnownCopies
from opwire.runtime.progress import transfer_progress
from opwire.runtime.sites import calling_site
from opwire.runtime.transport import Landing
from opwire.wire.calls import Call, layout_message
from opwire.wire.contents import (
    LEAST_KEPT_BYTES,
    MOST_WHOLE_BYTES,
    chunk_bytes,
    chunks_of,
    digest_of,
)
from opwire.wire.errors import OpwireError
from opwire.wire.messages import (
    MAX_INLINE_BYTES,
    Operand,
    Read,
    Upload,
    encode,
)
from opwire.wire.pieces import PIECE_BYTES, Array, bytes_of, pieces_of

Advance: TypeAlias = Callable[[int], object]

# Batches are kept until they are answered, so they take no new bytes once they hold this much.
_MOST_UNANSWERED_BYTES = 16 * 2**20
# The same for bytes that the server should have already. So many go in each round trip.
_MOST_RECALLED_BYTES = 64 * 2**20

_layout_message = lru_cache(maxsize=1024)(layout_message)


def upload(context: Context, array: Array) -> Buffer:
    """Send an array of any strides and byte order into a new row-major buffer."""
    context.batcher.require_usable()
    buffer = Buffer(context, context.next_number(), dense(as_dtype(array.dtype), array.shape))
    transport, copies = context.transport, context.transport.ledger.copies
    with transfer_progress("upload", array.nbytes) as advance:
        # Over a network, going in a batch saves two round trips.
        if (
            array.nbytes <= MOST_WHOLE_BYTES
            and not transport.is_near()
            and transport.ledger.unanswered_bytes() + array.nbytes <= _MOST_UNANSWERED_BYTES
        ):
            _send_in_batches(context, array, buffer, advance)
        elif copies is None or not copies.is_worthwhile:
            _stream(context, buffer, partial(pieces_of, array), advance)
        else:
            _send_unless_kept(context, array, buffer, copies, advance)
    return buffer


def _send_unless_kept(
    context: Context, array: Array, buffer: Buffer, copies: KnownCopies, advance: Advance
) -> None:
    """Its ends decide. The rest of a new array is hashed as it goes, while the link is busy."""
    size = chunk_bytes(array.nbytes)
    last = (array.nbytes - 1) // size * size
    ends = {0, last} if array.flags.c_contiguous else {0}
    digests = {start: digest_of(next(chunks_of(array, start))) for start in ends}
    if any(digest in copies for digest in digests.values()):
        _send_in_batches(context, array, buffer, advance)
        return

    def pieces_from(start: int) -> Iterator[memoryview]:
        first = start - start % size
        for at, chunk in zip(count(first, size), chunks_of(array, first)):
            for offset in range(max(start - at, 0), len(chunk), PIECE_BYTES):
                yield chunk[offset : offset + PIECE_BYTES]
            if at not in digests:
                digests[at] = digest_of(chunk)

    _stream(context, buffer, pieces_from, advance)
    for start, digest in list(digests.items()):
        if array.nbytes - start >= LEAST_KEPT_BYTES:
            copies.note_sent(digest)


def _send_in_batches(context: Context, array: Array, buffer: Buffer, advance: Advance) -> None:
    """As constants, with no wait. The batches leave out those that the server has kept."""
    if array.nbytes <= MOST_WHOLE_BYTES:
        data = b"".join(pieces_of(array))
        _send_call(context, prims.copy, [buffer.layout], [data], [buffer.handle])
        advance(array.nbytes)
        return
    _send_call(
        context, prims.copy, [strided(uint8, (array.nbytes,), (0,))], [b"\0"], [buffer.handle]
    )
    for start, chunk in zip(count(0, chunk_bytes(array.nbytes)), chunks_of(array)):
        layouts = [dense(uint8, (len(chunk),))] * 2
        _send_call(context, prims.copy_into, layouts, [(buffer.handle, start), bytes(chunk)], [])
        advance(len(chunk))


def _send_call(
    context: Context,
    primitive: Primitive,
    layouts: list[Layout],
    operands: list[Operand],
    outputs: list[int],
) -> None:
    batcher, ledger, stream = context.batcher, context.transport.ledger, context.stream_number()
    while ledger.unanswered_bytes() > _MOST_RECALLED_BYTES:
        for oldest in [x for x in list(ledger.unanswered.values()) if x.size >= LEAST_KEPT_BYTES][
            :1
        ]:
            batcher.reply_to(oldest)
    signature = encode(Call(primitive, layouts, {}, None).signature())
    weight = layouts[-1].nbytes * INLINE_BYTE_WEIGHT
    batcher.queue(stream, signature, operands, outputs, calling_site(1), weight)
    batcher.send(stream)


def _stream(
    context: Context,
    buffer: Buffer,
    pieces: Callable[[int], Iterator[memoryview]],
    advance: Advance,
) -> None:
    def pieces_from(start: int) -> Iterator[memoryview]:
        for piece in pieces(start):
            yield piece
            advance(len(piece))

    # On a stream of its own, so that the transfer overlaps the work already queued.
    reserve = [Upload(buffer.handle, buffer.layout.nbytes)]
    context.batcher.wait(
        context.batcher.send(context.next_number(), uploads=reserve, wait="stream")
    )
    start = perf_counter()
    context.transport.upload(buffer.handle, buffer.layout.nbytes, pieces_from)
    if traffic := context.batcher.traffic:
        traffic.bytes_sent += buffer.layout.nbytes
    if copies := context.transport.ledger.copies:
        copies.note_streamed(buffer.layout.nbytes, perf_counter() - start)


def download(
    context: Context, views: Sequence[tuple[Operand, Layout]], out: Sequence[Array] = ()
) -> list[Array]:
    """The views' values, as they stand after this thread's queued work, in one wait.

    `out` may have a row-major array for each.
    """

    def array_for(position: int) -> Array:
        return (
            out[position] if out else np.empty(views[position][1].shape, views[position][1].dtype)
        )

    reads = []
    room = MAX_INLINE_BYTES
    held: dict[int, tuple[Layout, Callable[[], Array]]] = {}
    for position, (operand, layout) in enumerate(views):
        if layout.nbytes <= room:
            room -= layout.nbytes
            reads.append(Read(_layout_message(layout), operand))
        else:
            held[handle := context.next_number()] = layout, partial(array_for, position)
            reads.append(Read(_layout_message(layout), operand, handle))
    if held:
        data, fetched = _read_and_fetch(context, reads, held)
    else:
        batcher, fetched = context.batcher, {}
        data = batcher.wait(batcher.send(context.stream_number(), reads=reads)).data
    if traffic := context.batcher.traffic:
        traffic.bytes_received += sum(layout.nbytes for _, layout in views)
    arrays, inline = [], iter(data)
    for position, (_, layout) in enumerate(views):
        if (held_as := reads[position].download) is None:
            arrays.append(array := array_for(position))
            array[...] = np.ndarray(layout.shape, layout.dtype, next(inline))
        else:
            arrays.append(fetched[held_as])
    return arrays


def _read_and_fetch(
    context: Context, reads: list[Read], held: dict[int, tuple[Layout, Callable[[], Array]]]
) -> tuple[list[bytes], dict[int, Array]]:
    """The downloads are asked for ahead of the batch, which saves a round trip."""
    batcher, transport = context.batcher, context.transport
    batcher.require_usable()
    with ExitStack() as cleanup:
        cleanup.callback(context.freed.extend, held)
        fills = {
            handle: cleanup.enter_context(transport.download(handle, layout.nbytes))
            for handle, (layout, _) in held.items()
        }
        data = batcher.wait(batcher.send(context.stream_number(), reads=reads)).data
        return data, {handle: _fetch(fills[handle], make()) for handle, (_, make) in held.items()}


def _fetch(fill: Callable[[Landing], None], array: Array) -> Array:
    with transfer_progress("download", array.nbytes) as advance:
        fill(landing := Landing(bytes_of(array), advance))
    if landing.room:
        raise OpwireError(f"a download ended after {landing.filled} of its {array.nbytes} bytes")
    return array
