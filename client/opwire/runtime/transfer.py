"""Moves tensor bytes between this process and the engine."""

from collections.abc import Iterator, Sequence

import numpy as np

from opwire.prims.dtypes import as_dtype
from opwire.prims.layout import Layout, dense
from opwire.runtime.buffers import Buffer
from opwire.runtime.context import Context
from opwire.runtime.progress import transfer_progress
from opwire.wire.calls import layout_message
from opwire.wire.errors import OpwireError
from opwire.wire.messages import MAX_INLINE_BYTES, Operand, Read, Upload
from opwire.wire.pieces import Array, bytes_of, pieces_of


def upload(context: Context, array: Array) -> Buffer:
    """Stream an array of any strides and byte order into a new row-major buffer."""
    buffer = Buffer(context, context.next_number(), dense(as_dtype(array.dtype), array.shape))
    # On a stream of its own, so that the transfer overlaps the work already queued.
    reserve = [Upload(buffer.handle, array.nbytes)]
    context.batcher.wait(
        context.batcher.send(context.next_number(), uploads=reserve, wait="stream")
    )
    with transfer_progress("upload", array.nbytes) as advance:

        def pieces_from(start: int) -> Iterator[memoryview]:
            for piece in pieces_of(array, start):
                yield piece
                advance(len(piece))

        context.transport.upload(buffer.handle, array.nbytes, pieces_from)
    return buffer


def download(context: Context, views: Sequence[tuple[Operand, Layout]]) -> list[Array]:
    """The views' values, as they stand after this thread's queued work, in one wait."""
    reads = []
    room = MAX_INLINE_BYTES
    for operand, layout in views:
        inline = layout.nbytes <= room
        room -= layout.nbytes if inline else 0
        reads.append(
            Read(layout_message(layout), operand, None if inline else context.next_number())
        )
    try:
        reply = context.batcher.wait(context.batcher.send(context.stream_number(), reads=reads))
        data = iter(reply.data)
        return [
            np.ndarray(layout.shape, layout.dtype, next(data)).copy()
            if read.download is None
            else _fetch(context, read.download, layout)
            for read, (_, layout) in zip(reads, views, strict=True)
        ]
    finally:
        context.freed.extend(read.download for read in reads if read.download is not None)


def _fetch(context: Context, handle: int, layout: Layout) -> Array:
    pieces = context.transport.download(handle)  # first, since it may refuse
    array = np.empty(layout.shape, layout.dtype)
    memory, filled = bytes_of(array), 0
    with transfer_progress("download", layout.nbytes) as advance:
        for piece in pieces:
            memory[filled : filled + len(piece)] = piece
            filled += len(piece)
            advance(len(piece))
    if filled != layout.nbytes:
        raise OpwireError(f"a download ended after {filled} of its {layout.nbytes} bytes")
    return array
