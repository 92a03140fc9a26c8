"""Cuts a long stack of factorisations or transforms into calls, between which it can stop."""

from functools import partial
from typing import Any

from opwire import prims
from opwire.prims.core import Primitive
from opwire.prims.layout import Layout
from opwire_kernels.arrays import outputs_of
from opwire_kernels.cpu.pieces import in_pieces
from opwire_kernels.table import Plan, Planner

# A call gets about a tenth of a second: so many elements to transform, or so much to factorise.
_MOST_ELEMENTS, _MOST_WORK = 2**23, 2**27
# What a factorisation costs for each element, besides its side.
_OVERHEAD = 32

_TRANSFORMS = (prims.fft, prims.rfft, prims.irfft)
_FACTORISATIONS = (
    prims.solve, prims.inv, prims.pinv, prims.cholesky, prims.det, prims.slogdet, prims.adjugate,
    prims.eigh, prims.eig, prims.qr, prims.svd,
)  # fmt: skip


def _plan(
    primitive: Primitive, *inputs: Layout, out: Layout | tuple[Layout, ...], **attrs: Any
) -> Plan | None:
    x, outputs = inputs[0], outputs_of(out)
    if primitive in _TRANSFORMS:
        whole, most = attrs["axes"], _MOST_ELEMENTS
    else:
        whole, most = (x.ndim - 2, x.ndim - 1), _MOST_WORK // (min(x.shape[-2:]) + _OVERHEAD)
    free = [axis for axis in range(x.ndim) if axis not in whole and x.shape[axis] > 1]
    size = max(layout.size for layout in (*inputs, *outputs))
    if size <= most or not free or any(other.ndim > x.ndim for other in inputs):
        return None
    steps = {}
    for axis in free:
        extent = x.shape[axis]
        steps[axis] = min(max(most * extent // size, 1), extent)
        size = size // extent * steps[axis]
    # Only `solve` broadcasts stacks.
    missing = [x.ndim - y.ndim if primitive is prims.solve else 0 for y in (*inputs, *outputs)]
    return in_pieces(primitive, inputs, out, attrs, x.shape, steps, missing, threaded=False)


PLANNERS: dict[Primitive, Planner] = {
    primitive: partial(_plan, primitive) for primitive in (*_TRANSFORMS, *_FACTORISATIONS)
}
