"""Keeps prepacked weights, until their buffer is written to or the room is needed."""

from opwire_kernels.arrays import Array
from opwire_kernels.table import Packing
from opwire_service.engine.memory.allocator import Forms
from opwire_service.engine.memory.buffers import Buffer, Source, View

# One buffer may hold many weights, but endless new views of it must not pile up.
_MOST_FORMS = 4096


def prepacked_weight(source: Source, packing: Packing) -> Array | None:
    """The packed bytes, from the second use on: an operand that is used once gains nothing."""
    if not isinstance(source, Buffer | View):
        return None
    buffer = source.buffer
    forms = buffer.packed
    if forms is None or len(forms.blocks) > _MOST_FORMS:
        forms = buffer.packed = Forms()
    key = (packing.form, source.layout, source.offset if isinstance(source, View) else 0)
    block = forms.blocks.get(key)
    if block is None and key in forms.blocks:
        with buffer.account.pool.lock:
            block = buffer.account.pool.derive(packing.nbytes, forms)
        if block is not None:
            packing.pack(source.array, out=block)
    forms.blocks[key] = block
    return block
