import math
from functools import partial
from itertools import takewhile
from typing import Any

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.dtypes import DType
from opwire.prims.layout import MAX_RANK, Layout, Shape, axes_by_stride, dense, strided
from opwire.prims.reduction import reduced_shape
from opwire_kernels.arrays import Array, array_over
from opwire_kernels.cpu.cells import LARGEST_CELL, plan_cells
from opwire_kernels.cpu.fused.fused_ops import NO_OPS
from opwire_kernels.cpu.native import GRAIN, LANES, FusedOps, ceil_div, launch, share
from opwire_kernels.cpu.nests import ALL_ELEMENT_TYPES, in_precision, lanes_of, nest
from opwire_kernels.cpu.staging import aligned, in_order
from opwire_kernels.table import Plan, Planner, plan_call, tuned

# The least that a task takes of a row of columns, so that its reads stay long.
_LEAST_COLUMNS = 1024
# A fused kernel's values are worked out this many at a time, where short runs follow each other.
_AHEAD, _SHORT_RUN = 1024, 128
_LONGEST_FOLD = 512
# Long sums are cut until there are this many pieces of work. No result depends on the threads.
_PIECES = 64
# On fewer elements, cells and a second launch cost more than they save.
_LEAST_REARRANGED = 1024
_INTEGERS = (dtypes.int32, dtypes.int64)
_PLAIN = NO_OPS._replace(arrays=2)


def plan_reduction(
    kernel: str, x: Layout, *, out: Layout, axes: Shape, divisor: float = 1, ops: FusedOps = _PLAIN
) -> Plan | None:
    """`kernel` is "sum", "max" or "min". With `ops`, it takes their values, which lie as `x`.

    Those of an integer `x` are booleans, which a sum counts.
    """
    if x.size < _LEAST_REARRANGED:
        return _by_loops(kernel, x, out, axes, divisor, ops)
    # Results in the input's order let its loops merge.
    result = in_order(out, axes_by_stride(x))
    plan = _in_order(kernel, x, result, axes, divisor, ops)
    if plan is None or result is out:
        return plan
    return _in_turn(plan, result, plan_call(prims.copy, [result], (out,), {}))


def _in_order(
    kernel: str, x: Layout, out: Layout, axes: Shape, divisor: float, ops: FusedOps
) -> Plan | None:
    cell, is_float = _cell_of(x, axes), x.dtype in dtypes.FLOATING
    others = tuple(axis for axis in axes if cell and x.shape[axis] > 1 and axis not in cell[0])
    if not cell or not (is_float or (others and x.dtype in _INTEGERS)):
        return _by_loops(kernel, x, out, axes, divisor, ops)
    cell_axes, length, width = cell
    if not others:
        return _by_cells(kernel, x, out, length, width, divisor, ops)
    # The long reads come first, and leave whole cells.
    wide = dtypes.accumulator(x.dtype)
    middle = dense(wide, reduced_shape(x.shape, others), tuple(axes_by_stride(x)))
    early = _early_divisor(divisor, wide)
    first = _by_loops(kernel, x, middle, others, early, ops)
    second = (
        _by_cells(kernel, middle, out, length, width, divisor / early, _PLAIN)
        if is_float
        else _by_loops(kernel, middle, out, tuple(cell_axes), 1, split=False)
    )
    return first and second and _in_turn(first, middle, second)


def _cell_of(x: Layout, axes: Shape) -> tuple[list[int], int, int] | None:
    """The innermost reduced axes, their size and that of what lies inside them, if all is small."""
    order = [axis for axis in axes_by_stride(x) if x.shape[axis] > 1]
    if not x.permuted(axes_by_stride(x)).contiguous:
        return None
    inside = list(takewhile(lambda axis: axis not in axes, reversed(order)))
    cell_axes = list(takewhile(lambda axis: axis in axes, order[::-1][len(inside) :]))
    length, width = (math.prod(x.shape[axis] for axis in each) for each in (cell_axes, inside))
    largest = 4 * lanes_of(x.dtype) if width == 1 else LARGEST_CELL
    is_small = length > 1 and width < 2 * LANES and length * width <= largest
    return (cell_axes, length, width) if is_small else None


def _by_cells(
    kernel: str, x: Layout, out: Layout, length: int, width: int, divisor: float, ops: FusedOps
) -> Plan:
    fields: dict[str, Any] = {"ops": ops, "out": ops.arrays - 1, "divisor": divisor}
    fields |= {"x_type": ALL_ELEMENT_TYPES[x.dtype], "out_type": ALL_ELEMENT_TYPES[out.dtype]}
    fields |= {"length": length, "width": width}
    real = x.dtype if ops is _PLAIN else ops.precision
    return plan_cells(f"{kernel}_cells", real, x.size, length * width, 2 + ops.cost, **fields)


def _in_turn(first: Plan, middle: Layout, second: Plan) -> Plan:
    """`second` on the result of `first`, which lies as `middle` in the scratch."""
    size = aligned(middle.nbytes)

    def run(*arrays: Array, out: Array, scratch: Array) -> None:
        between = array_over(scratch, middle)
        first.run(*arrays, out=between, **({"scratch": scratch[size:]} if first.scratch else {}))
        second.run(between, out=out)

    return Plan(run, size + first.scratch, max(first.temporaries, second.temporaries))


def _early_divisor(divisor: float, wide: DType) -> float:
    """Dividing float32 parts keeps them finite, and a power of two does not round them."""
    return 2.0 ** math.ceil(math.log2(divisor)) if wide is dtypes.float32 else 1


def _fold(length: int, width: int) -> int:
    """How many short rows make one. A long one is quick to add to, and slow to sum at the end."""
    return max(min(math.isqrt(8 * length * width), _LONGEST_FOLD) // width, 1)


def _by_loops(
    kernel: str,
    x: Layout,
    out: Layout,
    axes: Shape,
    divisor: float,
    ops: FusedOps = _PLAIN,
    *,
    split: bool = True,
) -> Plan | None:
    counts = x.dtype is dtypes.int64 and kernel == "sum" and ops is not _PLAIN
    order = axes_by_stride(x)
    wide = dtypes.accumulator(x.dtype)
    partial_out = dense(wide, out.shape, tuple(axes_by_stride(out)))
    kept_axes = [axis for axis in order if axis not in axes]
    kept = nest(x.shape, (x, out), kept_axes)
    reduced = nest(x.shape, (x,), (axis for axis in order if axis in axes))
    # NumPy's own call costs less than this plan saves on a few integers.
    is_integer = x.dtype in _INTEGERS and ops is _PLAIN and (x.size >= GRAIN or not split)
    if not (counts or is_integer or x.dtype in dtypes.FLOATING) or kept is None or reduced is None:
        return None
    (width, (kept_step, _)), (length, (reduced_step,)) = kept.loops[0], reduced.loops[0]
    is_short = length < min(width, LANES // 2)
    columns = width > 1 and (abs(kept_step) < abs(reduced_step) or is_short)
    follow = columns and (kept_step, reduced_step) == (1, width)
    fold = _fold(length, width) if follow and width < _SHORT_RUN else 1
    real = x.dtype if ops is _PLAIN else ops.precision
    name = in_precision(f"{kernel}_{'columns' if columns else 'rows'}", real)
    name += f"_{x.dtype.name}" if is_integer else ""
    multiple = width if fold > 1 else _LEAST_COLUMNS if columns else 1
    chunk, tasks = share(kept.size, reduced.size, multiple)
    strips = ceil_div(kept.size, multiple)
    # Each part of a wide strip costs a pass over its totals, and another to add the parts.
    shortest = 128 if columns and width >= _LEAST_COLUMNS else 16
    parts = min(_PIECES // strips, x.size // (4 * GRAIN * strips), reduced.size // shortest)
    inner = kept if columns else reduced
    run_length, (run_step, *_) = inner.loops[0]
    ahead = _AHEAD if run_length < _SHORT_RUN else 0
    if not columns and len(reduced.loops) == 1 and kept_step == length <= _AHEAD // 2:
        ahead = _AHEAD // length * length
    if follow and len(reduced.loops) > 1 and length * width < _AHEAD:
        ahead = 0
    if ops is not _PLAIN and (run_step != 1 or (ahead and len(inner.loops) > 1 and not follow)):
        return None
    fields: dict[str, Any] = {"chunk": chunk, "reduced": reduced.packed, "part_stride": out.size}
    fields |= {"fold": fold}
    if not is_integer:
        fields |= {"ops": ops, "out": ops.arrays - 1, "ahead": ahead, "counts": counts}
    cost = x.size * (1 + ops.cost)
    if parts < 2 or not split:
        fields |= {} if is_integer else {"divisor": divisor}
        return Plan(launch(name, tasks, cost, part=reduced.size, kept=kept.packed, **fields))

    # Too few results to keep the threads busy: reduce parts of each, then reduce those.
    part = ceil_div(reduced.size, parts)
    parts = ceil_div(reduced.size, part)
    stacked = (parts, *out.shape), (out.size, *partial_out.strides)
    partials = strided(wide, *stacked) if out.ndim < MAX_RANK else None
    into_partials = nest(x.shape, (x, partial_out), kept_axes)
    if partials is None or into_partials is None:
        return None
    early = _early_divisor(divisor, wide)
    fields |= {} if is_integer else {"divisor": early}
    first = launch(name, tasks * parts, cost, part=part, kept=into_partials.packed, **fields)
    lifted = strided(out.dtype, (1, *out.shape), (0, *out.strides))
    second = _by_loops(kernel, partials, lifted, (0,), divisor / early, split=False)
    if second is None:
        return None

    def run(*arrays: Array, out: Array, scratch: Array) -> None:
        first(*arrays, scratch)
        second.run(array_over(scratch, partials), out=out[None])

    return Plan(run, partials.nbytes, second.temporaries)


def _mean(x: Layout, *, out: Layout, axes: Shape, ops: FusedOps = _PLAIN) -> Plan | None:
    count = math.prod(x.shape[axis] for axis in axes)
    return plan_reduction("sum", x, out=out, axes=axes, divisor=count, ops=ops)


REDUCTIONS: dict[Primitive, Planner] = {
    prims.reduce_sum: partial(plan_reduction, "sum"),
    prims.reduce_mean: _mean,
    prims.reduce_max: partial(plan_reduction, "max"),
    prims.reduce_min: partial(plan_reduction, "min"),
}
for _primitive, _planner in REDUCTIONS.items():
    tuned(_primitive)(_planner)
