"""Moves tensor bytes between this process and the engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache

import numpy as np
from msgspec import Raw

from opwire import prims
from opwire.prims.dtypes import as_dtype
from opwire.prims.layout import Layout, dense
from opwire.runtime.batcher import INLINE_BYTE_WEIGHT
from opwire.runtime.buffers import Buffer
from opwire.runtime.context import Context
from opwire.runtime.progress import transfer_progress
from opwire.runtime.sites import calling_site
from opwire.runtime.transport import Landing
from opwire.wire.calls import Call, layout_message
from opwire.wire.errors import OpwireError
from opwire.wire.messages import (
    MAX_INLINE_BYTES,
    MAX_MESSAGE_BYTES,
    Instruction,
    Operand,
    Read,
    Upload,
    encode,
)
from opwire.wire.pieces import Array, bytes_of, pieces_of

# Over a network, an array of up to this size goes in a batch, which saves two round trips.
_MOST_BATCHED_BYTES = MAX_MESSAGE_BYTES - 2 * MAX_INLINE_BYTES
# Batches are kept until they are answered, so that stops when they hold this much.
_MOST_UNANSWERED_BYTES = 16 * 2**20

_layout_message = lru_cache(maxsize=1024)(layout_message)


def upload(context: Context, array: Array) -> Buffer:
    """Send an array of any strides and byte order into a new row-major buffer."""
    context.batcher.require_usable()
    buffer = Buffer(context, context.next_number(), dense(as_dtype(array.dtype), array.shape))
    transport = context.transport
    with transfer_progress("upload", array.nbytes) as advance:
        if (
            array.nbytes <= _MOST_BATCHED_BYTES
            and not transport.is_near()
            and transport.ledger.unanswered_bytes() + array.nbytes <= _MOST_UNANSWERED_BYTES
        ):
            _send_in_batch(context, array, buffer)
            advance(array.nbytes)
        else:
            _stream(context, array, buffer, advance)
    return buffer


def _send_in_batch(context: Context, array: Array, buffer: Buffer) -> None:
    signature = Raw(encode(Call(prims.copy, [buffer.layout], {}, None).signature()))
    data = b"".join(pieces_of(array))
    copy = Instruction(signature, [data], [buffer.handle], calling_site(1))
    context.batcher.queue(context.stream_number(), copy, len(data) * INLINE_BYTE_WEIGHT)
    context.batcher.send(context.stream_number())


def _stream(
    context: Context, array: Array, buffer: Buffer, advance: Callable[[int], object]
) -> None:
    def pieces_from(start: int) -> Iterator[memoryview]:
        for piece in pieces_of(array, start):
            yield piece
            advance(len(piece))

    # On a stream of its own, so that the transfer overlaps the work already queued.
    reserve = [Upload(buffer.handle, array.nbytes)]
    context.batcher.wait(
        context.batcher.send(context.next_number(), uploads=reserve, wait="stream")
    )
    context.transport.upload(buffer.handle, array.nbytes, pieces_from)


def download(context: Context, views: Sequence[tuple[Operand, Layout]]) -> list[Array]:
    """The views' values, as they stand after this thread's queued work, in one wait."""
    reads = []
    room = MAX_INLINE_BYTES
    held: dict[int, Layout] = {}
    for operand, layout in views:
        if layout.nbytes <= room:
            room -= layout.nbytes
            reads.append(Read(_layout_message(layout), operand))
        else:
            held[handle := context.next_number()] = layout
            reads.append(Read(_layout_message(layout), operand, handle))
    if held:
        data, fetched = _read_and_fetch(context, reads, held)
    else:
        batcher, fetched = context.batcher, {}
        data = batcher.wait(batcher.send(context.stream_number(), reads=reads)).data
    arrays, inline = [], iter(data)
    for position, (_, layout) in enumerate(views):
        if (held_as := reads[position].download) is None:
            arrays.append(np.ndarray(layout.shape, layout.dtype, next(inline)).copy())
        else:
            arrays.append(fetched[held_as])
    return arrays


def _read_and_fetch(
    context: Context, reads: list[Read], held: dict[int, Layout]
) -> tuple[list[bytes], dict[int, Array]]:
    """The downloads are asked for ahead of the batch, which saves a round trip."""
    batcher, transport = context.batcher, context.transport
    batcher.require_usable()
    with ExitStack() as cleanup:
        cleanup.callback(context.freed.extend, held)
        fills = {
            handle: cleanup.enter_context(transport.download(handle, layout.nbytes))
            for handle, layout in held.items()
        }
        data = batcher.wait(batcher.send(context.stream_number(), reads=reads)).data
        return data, {handle: _fetch(fills[handle], held[handle]) for handle in held}


def _fetch(fill: Callable[[Landing], None], layout: Layout) -> Array:
    array = np.empty(layout.shape, layout.dtype)
    with transfer_progress("download", layout.nbytes) as advance:
        fill(landing := Landing(bytes_of(array), advance))
    if landing.room:
        raise OpwireError(f"a download ended after {landing.filled} of its {layout.nbytes} bytes")
    return array
