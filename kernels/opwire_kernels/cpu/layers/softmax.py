"""Plans softmax.c."""

import math

from opwire import prims
from opwire.prims.layout import Layout, axes_by_stride
from opwire.prims.normalization import SoftmaxForm
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.cells import LARGEST_CELL, plan_cells
from opwire_kernels.cpu.native import GRAIN, LANES, Constants, ceil_div, launch, share
from opwire_kernels.cpu.nests import ALL_ELEMENT_TYPES, in_precision, lanes_of
from opwire_kernels.cpu.staging import in_order, staged, wide_in_order
from opwire_kernels.table import Plan, tuned

_C = Constants("softmax")
# How many moves an element costs.
_COST = 4
# Long lines are cut until there are this many pieces of work. No result depends on the threads.
_PIECES = 16
# Unless they are this many, and fit the second-level cache.
_MANY_ROWS, _CACHED_ROW = 8, 2**16


def _sizes(out: Layout, axis: int) -> tuple[int, int, int]:
    """The extents before, along and after the axis, as `out` lies in memory."""
    order = axes_by_stride(out)
    x, axis = out.permuted(order), order.index(axis)
    return math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])


@tuned(prims.softmax)
def _softmax(x: Layout, *, out: Layout, axis: int, log: bool) -> Plan:
    outer, length, inner = _sizes(out, axis)
    lanes, fields = lanes_of(x.dtype), {"log": log, "type": ALL_ELEMENT_TYPES[x.dtype]}
    stays_whole = outer >= _MANY_ROWS and length <= _CACHED_ROW and (log or x.dtype.itemsize > 2)
    if inner < 2 * lanes and length * inner <= (3 * lanes if inner == 1 else LARGEST_CELL):
        fields |= {"length": length, "inner": inner}
        plan = plan_cells("softmax_cells", x.dtype, x.size, length * inner, _COST, **fields)
    elif inner == 1 and (stays_whole or length <= _C.KEPT * lanes // LANES):
        chunk, tasks = share(outer, _COST * length)
        fields |= {"outer": outer, "length": length, "chunk": chunk}
        plan = Plan(launch(in_precision("softmax_rows", x.dtype), tasks, _COST * x.size, **fields))
    else:
        plan = _by_columns(x, outer, length, inner, **fields)
    order = axes_by_stride(out)
    return staged(plan, (x, out), (in_order(x, order), in_order(out, order)))


def _by_columns(x: Layout, outer: int, length: int, inner: int, **fields: int) -> Plan:
    lanes, plane = lanes_of(x.dtype), length * inner
    strip, fold = _C.STRIP * lanes, 1
    if inner < 4 * lanes:
        # A wider row takes longer to join at the end, and a narrower one leaves more lanes empty.
        most = min(max(min(math.isqrt(4 * plane), strip) // inner, 1), length)
        fold = max(range(most // 2 + 1, most + 1), key=lambda n: n / ceil_div(n * inner, lanes))
    pitch, rows = fold * inner, ceil_div(length, fold)
    strips, width = outer * ceil_div(pitch, strip), min(pitch, strip)
    part = ceil_div(rows, max(1, min(_PIECES // strips, rows * width // GRAIN)))
    parts = ceil_div(rows, part)
    chunk, tasks = share(strips * parts, _COST * part * width)
    fields |= {"outer": outer, "plane": plane, "inner": inner, "pitch": pitch}
    fields |= {"part": part, "parts": parts, "chunk": chunk}
    kernel = in_precision("softmax_columns", x.dtype)
    finish = launch(kernel, tasks, _COST * x.size, measures=False, **fields)
    if parts == 1:  # which needs no tallies
        return Plan(lambda x, *, out: finish(x, out, out))
    measure = launch(kernel, tasks, _COST * x.size, measures=True, **fields)

    def run(x: Array, *, out: Array, scratch: Array) -> None:
        measure(x, out, scratch)
        finish(x, out, scratch)

    return Plan(run, strips * parts * 2 * strip * max(x.dtype.itemsize, 4))


@tuned(prims.softmax_jacobian)
def _softmax_jacobian(t: Layout, y: Layout, *, out: Layout, axis: int, form: SoftmaxForm) -> Plan:
    outer, length, inner = _sizes(out, axis)
    strip, order = _C.STRIP * lanes_of(out.dtype), axes_by_stride(out)
    chunk, tasks = share(outer * ceil_div(inner, strip), _COST * length * min(inner, strip))
    fields = {"outer": outer, "length": length, "inner": inner, "chunk": chunk, "form": _C.of(form)}
    run = launch(in_precision("softmax_jacobian", y.dtype), tasks, _COST * y.size, **fields)
    return staged(Plan(run), (t, y, out), [wide_in_order(x, order) for x in (t, y, out)])
