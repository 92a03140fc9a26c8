"""Cuts a long stack of factorisations or transforms into calls, between which it can stop."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

from opwire import prims
from opwire.prims.core import Primitive
from opwire.prims.layout import Layout, strided
from opwire_kernels.arrays import Array
from opwire_kernels.cancellation import check
from opwire_kernels.table import REFERENCE, Plan, Planner

# A call gets about a tenth of a second: so many elements to transform, or so much to factorise.
_MOST_ELEMENTS, _MOST_WORK = 2**23, 2**27
# What a factorisation costs for each element, besides its side.
_OVERHEAD = 32

_TRANSFORMS = (prims.fft, prims.rfft, prims.irfft)
_FACTORISATIONS = (
    prims.solve, prims.inv, prims.pinv, prims.cholesky, prims.det, prims.slogdet, prims.adjugate,
    prims.eigh, prims.eig, prims.qr, prims.svd,
)  # fmt: skip


def _cuts(x: Layout, free: Sequence[int], size: int, most: int) -> list[list[slice]]:
    """The slices of each axis up to the last `free` one, for pieces of `most` out of `size`."""
    cuts = [[slice(None)] for _ in range(max(free) + 1)]
    for axis in free:
        extent = x.shape[axis]
        step = min(max(most * extent // size, 1), extent)
        cuts[axis] = [slice(start, start + step) for start in range(0, extent, step)]
        size = size // extent * step
    return cuts


def _plan(
    primitive: Primitive, *inputs: Layout, out: Layout | tuple[Layout, ...], **attrs: Any
) -> Plan | None:
    x, outputs = inputs[0], out if isinstance(out, tuple) else (out,)
    if primitive in _TRANSFORMS:
        whole, most = attrs["axes"], _MOST_ELEMENTS
    else:
        whole, most = (x.ndim - 2, x.ndim - 1), _MOST_WORK // (min(x.shape[-2:]) + _OVERHEAD)
    free = [axis for axis in range(x.ndim) if axis not in whole and x.shape[axis] > 1]
    size = max(layout.size for layout in (*inputs, *outputs))
    if size <= most or not free or any(other.ndim > x.ndim for other in inputs):
        return None
    cuts = _cuts(x, free, size, most)
    operands, count = (*inputs, *outputs), len(inputs)

    def own_key(layout: Layout, key: Sequence[slice]) -> Any:
        missing = x.ndim - layout.ndim if primitive is prims.solve else 0  # it broadcasts stacks
        parts = zip(key[missing:], layout.shape, strict=False)
        return (*(part if extent > 1 else slice(None) for part, extent in parts), ...)

    def first_piece(layout: Layout) -> Layout:
        key = own_key(layout, [parts[0] for parts in cuts])[:-1]
        cut = [len(range(extent)[part]) for extent, part in zip(layout.shape, key, strict=False)]
        return strided(layout.dtype, (*cut, *layout.shape[len(cut) :]), layout.strides)

    def packed(results: list[Any]) -> Any:
        return tuple(results) if isinstance(out, tuple) else results[0]

    firsts = list(map(first_piece, operands))
    plan = REFERENCE[primitive](*firsts[:count], out=packed(firsts[count:]), **attrs)
    assert plan is not None

    def run(*arrays: Array, out: Array | tuple[Array, ...]) -> None:
        arrays += out if isinstance(out, tuple) else (out,)
        for key in product(*cuts):
            check()
            parts = [a[own_key(layout, key)] for a, layout in zip(arrays, operands, strict=True)]
            plan.run(*parts[:count], out=packed(parts[count:]))

    return plan._replace(run=run)


PLANNERS: dict[Primitive, Planner] = {
    primitive: partial(_plan, primitive) for primitive in (*_TRANSFORMS, *_FACTORISATIONS)
}
