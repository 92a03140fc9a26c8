"""Plans copies and conversions, among them those of csrc/kernels/copying.c."""

from itertools import accumulate

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, axes_by_stride, dense, strided
from opwire_kernels.arrays import Array, constant_zero
from opwire_kernels.cpu.fused.borrowed import one_by_one
from opwire_kernels.cpu.fused.elementwise import plan_map
from opwire_kernels.cpu.native import GRAIN, Constants, ceil_div, launch, share
from opwire_kernels.cpu.nests import ELEMENT_TYPES, NEST_DTYPES, SHORT, Nest, nest, nest_of_loops
from opwire_kernels.cpu.patterns import plan_join, plan_pattern_copy
from opwire_kernels.fusion import FusedOp, Fusion
from opwire_kernels.table import WHEN_RECORDED, Plan, plan_call, tuned

_C = Constants("copying")
# For each element size, a type whose every bit pattern comes through a nest unchanged.
_CARRIERS = {1: dtypes.uint8, 2: dtypes.uint16, 4: dtypes.float32}
# A call of memcpy pays on longer runs.
_SHORT_RUN_BYTES = 256
# A recording of a concatenation has a launch for each piece.
_MOST_RECORDED_PIECES = 64


def _transposition(loops: Nest, x: Layout, out: Layout) -> Plan | None:
    (rows, (x_pitch, out_step)), *others = loops.loops
    line = next((loop for loop in others if loop[1][0] == 1), None)
    if line is None or out_step != 1 or x_pitch in (0, 1) or min(rows, line[0]) < SHORT:
        return None
    columns, (_, out_pitch) = line
    outer = nest_of_loops([loop for loop in others if loop is not line], (x.dtype, out.dtype))
    tiles = outer.size * ceil_div(rows, _C.TILE) * ceil_div(columns, _C.TILE)
    chunk, tasks = share(tiles, 2 * out.size // tiles)
    sizes = {"rows": rows, "columns": columns, "x_pitch": x_pitch, "out_pitch": out_pitch}
    return Plan(launch("transpose", tasks, 2 * out.size, chunk=chunk, outer=outer.packed, **sizes))


def _conversion(x: Layout, out: Layout) -> Plan | None:
    if (loops := nest(out.shape, (x, out), axes_by_stride(out))) is None:
        return None
    if plan := _transposition(loops, x, out):
        return plan
    return one_by_one("convert", x, out=out)


def _rearrangement(loops: Nest, x: Layout) -> Plan | None:
    """For an input that is not read in long runs, nor has each element repeated."""
    (rows, (x_step, _)), *others = loops.loops
    columns = max((extent for extent, steps in others if steps[0] == 1), default=0)
    has_tiles = x.dtype.itemsize in _CARRIERS and rows >= _C.TILE // 2 and columns >= SHORT
    return None if has_tiles or not x_step else plan_pattern_copy(loops, x)


@tuned(prims.copy)
def plan_copy(x: Layout, *, out: Layout) -> Plan | None:
    itemsize = x.dtype.itemsize
    loops = nest(out.shape, (x, out), axes_by_stride(out))
    run = loops.loops[0][0] if loops and loops.loops[0][1] == (1, 1) else 0
    if loops and run < SHORT and (plan := _rearrangement(loops, x)):
        return plan
    if loops and 1 < run <= _SHORT_RUN_BYTES // itemsize and len(loops.loops) > 1:
        runs = nest_of_loops(loops.loops[1:], (x.dtype, out.dtype))
        cost = SHORT + run * itemsize // 4
        chunk, tasks = share(runs.size, cost)
        sizes = {"chunk": chunk, "bytes": run * itemsize, "itemsize": itemsize}
        return Plan(launch("copy_short_runs", tasks, cost * runs.size, loops=runs.packed, **sizes))
    if loops and run >= SHORT:
        chunk, tasks = share(out.size, ceil_div(itemsize, 4), multiple=64)
        fields = {"chunk": chunk, "itemsize": itemsize, "loops": loops.packed}
        return Plan(launch("copy_runs", tasks, out.size, **fields))
    if loops and loops.loops[0][1] == (0, 1) and len(loops.loops) > 1 and itemsize <= 8:
        times = loops.loops[0][0]
        sources = nest_of_loops(loops.loops[1:], (x.dtype, out.dtype))
        chunk, tasks = share(sources.size, times)
        fields = {"chunk": chunk, "times": times, "loops": sources.packed}
        return Plan(launch(f"copy_repeating_{itemsize}", tasks, out.size, **fields))
    if itemsize not in _CARRIERS or (loops and loops.loops[0][1] == (0, 1)):
        return one_by_one(f"move_{itemsize}", x, out=out)
    return _conversion(*(strided(_CARRIERS[itemsize], y.shape, y.strides) for y in (x, out)))


@tuned(prims.cast)
def _cast(x: Layout, *, out: Layout, dtype: DType) -> Plan | None:
    if x.dtype is dtype:
        return plan_copy(x, out=out)
    if dtype is dtypes.bool_ and x.dtype in NEST_DTYPES:
        zero = constant_zero(x.dtype)
        plan = plan_call(prims.not_equal, [x, dense(x.dtype, ())], (out,), {})
        return plan._replace(run=lambda x, *, out: plan.run(x, zero, out=out))
    if (kinds := {x.dtype, dtype}) & dtypes.FLOAT8 and kinds & {*NEST_DTYPES}:
        return plan_map(Fusion((x,), (FusedOp(prims.cast, (0,), dtype),), out))
    return _conversion(x, out) if x.dtype in ELEMENT_TYPES and dtype in NEST_DTYPES else None


@tuned(prims.saturate)
def _saturate(x: Layout, *, out: Layout, dtype: DType) -> Plan | None:
    return _conversion(x, out) if x.dtype in ELEMENT_TYPES else None


@tuned(prims.concat)
def _concat(*inputs: Layout, out: Layout, axis: int) -> Plan | None:
    if plan := plan_join(*inputs, out=out, axis=axis):
        return plan
    # NumPy's loop over small pieces is faster than Python's.
    return _copies(*inputs, out=out, axis=axis) if out.size >= GRAIN * len(inputs) else None


def _copies(*inputs: Layout, out: Layout, axis: int) -> Plan:
    steps = []
    for x, end in zip(inputs, accumulate(x.shape[axis] for x in inputs), strict=True):
        plan = plan_call(prims.copy, [x], (strided(out.dtype, x.shape, out.strides),), {})
        steps.append((plan.run, (*[slice(None)] * axis, slice(end - x.shape[axis], end))))

    def run(*arrays: Array, out: Array) -> None:
        for x, (copy, key) in zip(arrays, steps, strict=True):
            copy(x, out=out[key])

    return Plan(run)


WHEN_RECORDED[prims.concat] = lambda *inputs, **named: (
    _copies(*inputs, **named) if len(inputs) <= _MOST_RECORDED_PIECES else None
)
