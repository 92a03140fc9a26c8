import math

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape
from opwire_kernels.cpu.native import LANES, ceil_div, launch, share
from opwire_kernels.cpu.nests import NEST_DTYPES, memory_order, nest
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.table import Plan, tuned

# As in csrc/kernels/softmax.c.
_STRIP = 16 * LANES


@tuned(prims.standardize)
def _standardize(
    x: Layout,
    mean: Layout,
    variance: Layout,
    weight: Layout,
    bias: Layout,
    *,
    out: Layout,
    eps: float,
) -> Plan | None:
    loops = nest(x.shape, (x, out, weight, bias, mean, variance), memory_order(out))
    if x.dtype not in NEST_DTYPES or loops is None:
        return None
    chunk, tasks = share(x.size, multiple=64)
    return Plan(launch("standardize", tasks, x.size, chunk=chunk, eps=eps, loops=loops.packed))


@tuned(prims.normalize)
def _normalize(
    x: Layout,
    weight: Layout,
    bias: Layout,
    *,
    out: tuple[Layout, Layout, Layout],
    axes: Shape,
    eps: float,
    center: bool,
) -> Plan | None:
    operands, order = (x, out[0], weight, bias, *out[1:]), memory_order(x)
    kept = nest(x.shape, operands, (axis for axis in order if axis not in axes))
    reduced = nest(x.shape, operands[:4], (axis for axis in order if axis in axes))
    if x.dtype not in NEST_DTYPES or kept is None or reduced is None:
        return None
    chunk, tasks = share(kept.size, 3 * reduced.size)
    loops = {"kept": kept.packed, "reduced": reduced.packed}
    return Plan(
        launch("normalize", tasks, 3 * x.size, chunk=chunk, center=center, eps=eps, **loops)
    )


@tuned(prims.softmax)
def _softmax(x: Layout, *, out: Layout, axis: int, log: bool) -> Plan | None:
    if dtypes.accumulator(x.dtype) is not dtypes.float32:
        return None
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    chunk, tasks = share(outer * ceil_div(inner, _STRIP), 4 * length * min(inner, _STRIP))
    sizes = {"outer": outer, "length": length, "inner": inner, "chunk": chunk}
    kernel = "softmax_rows" if inner == 1 else "softmax_columns"
    run = launch(kernel, tasks, 4 * x.size, log=log, **sizes)
    return staged(Plan(run), (x, out), (plain(x), plain(out)))
