import math
from functools import partial
from typing import Any

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.layout import MAX_RANK, Layout, Shape, axes_by_stride, dense, strided
from opwire_kernels.arrays import Array, array_over
from opwire_kernels.cpu.fused.formulas import NO_FORMULA
from opwire_kernels.cpu.native import GRAIN, LANES, THREADS, Formula, ceil_div, launch, share
from opwire_kernels.cpu.nests import in_precision, nest
from opwire_kernels.table import Plan, Planner, plan_call, tuned

# The least that a task takes of a row of columns, so that its reads stay long.
_LEAST_COLUMNS = 1024
# A formula's values are worked out this many at a time, where short runs follow each other.
_AHEAD, _SHORT_RUN = 1024, 128
_PLAIN = NO_FORMULA._replace(arrays=2)


def plan_reduction(
    kernel: str,
    x: Layout,
    *,
    out: Layout,
    axes: Shape,
    divisor: float = 1,
    split: bool = True,
    terms: Formula = _PLAIN,
) -> Plan | None:
    """`kernel` is "sum", "max" or "min". With `terms`, it takes their values, which lie as `x`.

    Those of an integer `x` are booleans, which a sum counts.
    """
    counts = x.dtype is dtypes.int64 and kernel == "sum" and terms is not _PLAIN
    order = axes_by_stride(x)
    wide = dtypes.accumulator(x.dtype)
    partial_out = dense(wide, out.shape)
    kept_axes = [axis for axis in order if axis not in axes]
    kept = nest(x.shape, (x, out), kept_axes)
    reduced = nest(x.shape, (x,), (axis for axis in order if axis in axes))
    if not (counts or x.dtype in dtypes.FLOATING) or kept is None or reduced is None:
        return None
    (width, (kept_step, _)), (length, (reduced_step,)) = kept.loops[0], reduced.loops[0]
    is_short = length < min(width, LANES // 2)
    columns = width > 1 and (abs(kept_step) < abs(reduced_step) or is_short)
    # Vectors of two results would be nearly empty, and every other element is quick to load.
    columns &= not (reduced_step == 2 and length >= _SHORT_RUN)
    real = x.dtype if terms is _PLAIN else terms.precision
    name = in_precision(f"{kernel}_{'columns' if columns else 'rows'}", real)
    chunk, tasks = share(kept.size, reduced.size, _LEAST_COLUMNS if columns else 1)
    parts = min(4 * THREADS // tasks, x.size // (4 * GRAIN * tasks), reduced.size // 16)
    inner = kept if columns else reduced
    run_length, (run_step, *_) = inner.loops[0]
    ahead = _AHEAD if run_length < _SHORT_RUN else 0
    if terms is not _PLAIN and (run_step != 1 or (ahead and len(inner.loops) > 1)):
        return None
    fields: dict[str, Any] = {"chunk": chunk, "reduced": reduced.packed, "part_stride": out.size}
    fields |= {"terms": terms, "out": terms.arrays - 1, "ahead": ahead, "counts": counts}
    cost = x.size * (1 + terms.cost)
    if parts < 2 or not split:
        whole = {"part": reduced.size, "divisor": divisor, "kept": kept.packed}
        return Plan(launch(name, tasks, cost, **whole, **fields))

    # Too few results to keep the threads busy: reduce parts of each, then reduce those.
    part = ceil_div(reduced.size, parts)
    parts = ceil_div(reduced.size, part)
    partials = dense(wide, (parts, *out.shape)) if out.ndim < MAX_RANK else None
    into_partials = nest(x.shape, (x, partial_out), kept_axes)
    if partials is None or into_partials is None:
        return None
    # Dividing float32 parts keeps them finite, and a power of two does not round them.
    early = 2 ** math.ceil(math.log2(divisor)) if wide is dtypes.float32 else 1
    first = launch(
        name, tasks * parts, cost, part=part, divisor=early, kept=into_partials.packed, **fields
    )
    lifted = strided(out.dtype, (1, *out.shape), (0, *out.strides))
    second = plan_reduction(
        kernel, partials, out=lifted, axes=(0,), divisor=divisor / early, split=False
    )
    if counts:
        second = plan_call(prims.reduce_sum, [partials], (lifted,), {"axes": (0,)})
    if second is None:
        return None

    def run(*arrays: Array, out: Array, scratch: Array) -> None:
        first(*arrays, scratch)
        second.run(array_over(scratch, partials), out=out[None])

    return Plan(run, partials.nbytes, second.temporaries)


def _mean(x: Layout, *, out: Layout, axes: Shape, terms: Formula = _PLAIN) -> Plan | None:
    count = math.prod(x.shape[axis] for axis in axes)
    return plan_reduction("sum", x, out=out, axes=axes, divisor=count, terms=terms)


REDUCTIONS: dict[Primitive, Planner] = {
    prims.reduce_sum: partial(plan_reduction, "sum"),
    prims.reduce_mean: _mean,
    prims.reduce_max: partial(plan_reduction, "max"),
    prims.reduce_min: partial(plan_reduction, "min"),
}
for _primitive, _planner in REDUCTIONS.items():
    tuned(_primitive)(_planner)
