"""Runs reference kernels on cache-sized pieces of large operands, shared among threads.

NumPy releases the GIL while it computes. The cut depends on the layouts alone, and never crosses
an axis that a kernel works along, so the threads do not change a result.
"""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import product
from typing import Any

from opwire import prims
from opwire.prims.core import PRIMITIVES, Attrs, Kind, Primitive
from opwire.prims.layout import Layout, Shape, axes_by_stride, strided
from opwire_kernels.arrays import Array, outputs_of
from opwire_kernels.cancellation import check
from opwire_kernels.cpu.fused.ops import LAYER_OPS
from opwire_kernels.cpu.helpers import WORKERS, for_each
from opwire_kernels.table import REFERENCE, Plan, Planner

# Elements in a piece: enough to hide the hand-overs of the GIL.
PIECE = 2**16
# Less than this is done before another thread has woken.
LEAST_CUT = 4 * PIECE
# A cut leaves runs of at least this many elements, so that NumPy's inner loops stay long.
_LEAST_RUN = 512

# These keep up with memory, so they have to be larger to gain.
_QUICK = frozenset(
    {
        prims.reduce_max,
        prims.reduce_min,
        prims.reduce_all,
        prims.reduce_any,
        prims.argmax,
        prims.argmin,
    }
)


def _steps(whole: Layout, uncut: Collection[int]) -> dict[int, int]:
    """How long a piece is on each axis that is cut, from the outermost in memory."""
    steps, size = {}, whole.size
    for axis in axes_by_stride(whole):
        extent, stride = whole.shape[axis], abs(whole.strides[axis])
        if size <= PIECE or axis in uncut:
            continue
        step = max(PIECE * extent // size, _LEAST_RUN // stride if stride else 1, 1)
        if step < extent:
            steps[axis], size = step, size // extent * step
    return steps


def in_pieces(
    primitive: Primitive,
    inputs: Sequence[Layout],
    out: Layout | tuple[Layout, ...],
    attrs: Attrs,
    shape: Shape,
    steps: dict[int, int],
    missing: Sequence[int],
    *,
    threaded: bool = True,
) -> Plan:
    """The reference kernel, run on each piece of `shape` that is `steps[axis]` long on each axis.

    Each input, then each output, lacks its `missing` number of the leading axes.
    """

    def key(x: Layout, lacks: int, starts: tuple[int, ...]) -> tuple[Any, ...]:
        parts = [slice(None)] * x.ndim
        for (axis, step), start in zip(steps.items(), starts, strict=True):
            if 0 <= (own := axis - lacks) < x.ndim and x.shape[own] > 1:
                parts[own] = slice(start, start + step)
        return (*parts, ...)

    def first_piece(x: Layout, lacks: int) -> Layout:
        parts = zip(x.shape, key(x, lacks, (0,) * len(steps)), strict=False)
        return strided(x.dtype, tuple(len(range(n)[part]) for n, part in parts), x.strides)

    def packed(results: list[Any]) -> Any:
        return tuple(results) if isinstance(out, tuple) else results[0]

    operands, count = (*inputs, *outputs_of(out)), len(inputs)
    firsts = list(map(first_piece, operands, missing))
    plan = REFERENCE[primitive](*firsts[:count], out=packed(firsts[count:]), **attrs)
    assert plan is not None
    grid = [range(0, shape[axis], step) for axis, step in steps.items()]

    def run(*arrays: Array, out: Array | tuple[Array, ...]) -> None:
        arrays += outputs_of(out)

        def run_piece(starts: tuple[int, ...]) -> None:
            each = zip(arrays, operands, missing, strict=True)
            parts = [array[key(x, lacks, starts)] for array, x, lacks in each]
            plan.run(*parts[:count], out=packed(parts[count:]))

        if threaded:
            for_each(product(*grid), run_piece)
            return
        for starts in product(*grid):
            check()
            run_piece(starts)

    return Plan(run, temporaries=(WORKERS if threaded else 1) * plan.temporaries)


def _plan_pieces(
    primitive: Primitive, *inputs: Layout, out: Layout | tuple[Layout, ...], **attrs: Any
) -> Plan | None:
    outputs = outputs_of(out)
    uncut = (attrs["axis"],) if "axis" in attrs else attrs.get("axes")
    whole = outputs[0] if primitive.kind is Kind.ELEMENTWISE else inputs[0]
    least = LEAST_CUT * (8 // min(whole.dtype.itemsize, 8) * 2 if primitive in _QUICK else 1)
    if whole.size < least or not (steps := _steps(whole, uncut or ())):
        return None
    missing = [whole.ndim - x.ndim for x in (*inputs, *outputs)]
    return in_pieces(primitive, inputs, out, attrs, whole.shape, steps, missing)


PLANNERS: dict[Primitive, Planner] = {
    primitive: partial(_plan_pieces, primitive)
    for primitive in PRIMITIVES.values()
    if primitive.kind in (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.ALONG_AXIS)
    and primitive not in LAYER_OPS
}
