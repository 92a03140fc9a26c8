"""Keeps prepacked weights, until their buffer is written to or the room is needed."""

from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array
from opwire_kernels.table import Packing
from opwire_service.engine.memory.allocator import Forms
from opwire_service.engine.memory.buffers import Buffer, Source, View

# One buffer may hold many weights, but endless new views of it must not pile up.
_MOST_FORMS = 4096


def prepacked_weight(source: Source, packing: Packing) -> Array | None:
    if isinstance(source, View):
        return prepacked(source.buffer, source.layout, source.offset, packing)
    return prepacked(source, source.layout, 0, packing) if isinstance(source, Buffer) else None


def prepacked(buffer: Buffer, layout: Layout, offset: int, packing: Packing) -> Array | None:
    """A view's packed bytes, from its second use on: one that is used once gains nothing."""
    forms = buffer.packed
    if forms is None or len(forms.blocks) > _MOST_FORMS:
        forms = buffer.packed = Forms()
    key = (packing.form, layout, offset)
    if (block := forms.blocks.get(key)) is not None:
        return block
    if key in forms.blocks:
        with buffer.account.pool.lock:
            block = buffer.account.pool.derive(packing.nbytes, forms)
        if block is not None:
            packing.pack(View(buffer, layout, offset).array, out=block)
    forms.blocks[key] = block
    return block
