import math
from functools import partial

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import MAX_RANK, Layout, Shape, dense, strided
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import GRAIN, LANES, THREADS, ceil_div, launch, share
from opwire_kernels.cpu.nests import NEST_DTYPES, memory_order, nest
from opwire_kernels.table import Plan, tuned

# The least that a task takes of a row of columns, so that its reads stay long.
_LEAST_COLUMNS = 1024


def plan_reduction(
    kernel: str, x: Layout, *, out: Layout, axes: Shape, divisor: int = 1, split: bool = True
) -> Plan | None:
    """`kernel` is "sum", "max" or "min"."""
    order = memory_order(x)
    partial_out = dense(dtypes.float32, out.shape)
    kept_axes = [axis for axis in order if axis not in axes]
    kept = nest(x.shape, (x, out), kept_axes)
    reduced = nest(x.shape, (x,), (axis for axis in order if axis in axes))
    if x.dtype not in NEST_DTYPES or kept is None or reduced is None:
        return None
    (width, (kept_step, _)), (length, (reduced_step,)) = kept.loops[0], reduced.loops[0]
    columns = width > 1 and (abs(kept_step) < abs(reduced_step) or length < min(width, LANES // 2))
    name = f"{kernel}_{'columns' if columns else 'rows'}"
    chunk, tasks = share(kept.size, reduced.size, _LEAST_COLUMNS if columns else 1)
    parts = min(4 * THREADS // tasks, x.size // (4 * GRAIN * tasks), reduced.size // 16)
    fields = {"chunk": chunk, "reduced": reduced.packed, "part_stride": out.size}
    if parts < 2 or not split:
        whole = {"part": reduced.size, "divisor": divisor, "kept": kept.packed}
        return Plan(launch(name, tasks, x.size, **whole, **fields))

    # Too few results to keep the threads busy: reduce parts of each, then reduce those.
    part = ceil_div(reduced.size, parts)
    parts = ceil_div(reduced.size, part)
    partials = dense(dtypes.float32, (parts, *out.shape)) if out.ndim < MAX_RANK else None
    into_partials = nest(x.shape, (x, partial_out), kept_axes)
    if partials is None or into_partials is None:
        return None
    first = launch(
        name, tasks * parts, x.size, part=part, divisor=divisor, kept=into_partials.packed, **fields
    )
    lifted = strided(out.dtype, (1, *out.shape), (0, *out.strides))
    second = plan_reduction(kernel, partials, out=lifted, axes=(0,), split=False)
    if second is None:
        return None

    def run(x: Array, *, out: Array, scratch: Array) -> None:
        first(x, scratch)
        second.run(scratch, out)

    return Plan(run, partials.nbytes)


@tuned(prims.reduce_mean)
def _mean(x: Layout, *, out: Layout, axes: Shape) -> Plan | None:
    count = math.prod(x.shape[axis] for axis in axes)
    return plan_reduction("sum", x, out=out, axes=axes, divisor=count)


tuned(prims.reduce_sum)(partial(plan_reduction, "sum"))
tuned(prims.reduce_max)(partial(plan_reduction, "max"))
tuned(prims.reduce_min)(partial(plan_reduction, "min"))
