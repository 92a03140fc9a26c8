"""Plans csrc/kernels/fused/borrowed.c, casts.c and moving.c: what no fused kernel can hold."""

from collections.abc import Callable
from functools import partial

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, axes_by_stride, dense
from opwire_kernels.arrays import constant_zero
from opwire_kernels.cpu.native import GRAIN, Constants, ceil_div, launch, share, ufunc_loop
from opwire_kernels.cpu.nests import Nest, long_runs, nest, nest_of_loops
from opwire_kernels.cpu.patterns import NO_PATTERN, folded
from opwire_kernels.reference.elementwise import ADJACENT_ONLY, PLAIN_UFUNCS
from opwire_kernels.table import WHEN_RECORDED, Plan, Planner

# The rest cost several times as much for an element as moving it does.
_CHEAP = {
    *("abs", "negative", "sign", "square", "conj", "ceil", "floor", "trunc", "round", "relu"),
    *("isfinite", "isinf", "isnan", "signbit"),
    *("add", "subtract", "multiply", "maximum", "minimum", "copysign"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
}
_C_TYPES = {dtypes.bool_: "_Bool", dtypes.float32: "float", dtypes.float64: "double"}
_C_TYPES |= {dtype: f"{dtype.name}_t" for dtype in dtypes.INTEGRAL}
_CAST_TYPES = {dtype: getattr(Constants("casts"), f"AT_{name}") for dtype, name in _C_TYPES.items()}


def _launch(
    kernel: str, loops: Nest, x: Layout, out: Layout, weight: int, **fields: object
) -> Callable[..., None]:
    cost = ceil_div(out.size * weight * max(x.dtype.itemsize, out.dtype.itemsize), 4)
    chunk = ceil_div(out.size, 64 * share(cost)[1]) * 64
    sizes = {"x_size": x.dtype.itemsize, "out_size": out.dtype.itemsize, "chunk": chunk}
    return launch(kernel, ceil_div(out.size, chunk), cost, loops=loops.packed, **sizes, **fields)


def _code(dtype: DType) -> str:
    return dtypes.accumulator(dtype).char


def _by_ufunc(primitive: Primitive, *inputs: Layout, out: Layout) -> Plan | None:
    # NumPy's own call costs less than this plan saves on a few elements.
    return _by_loop(primitive, *inputs, out=out) if out.size >= GRAIN // 16 else None


def _by_exact_loop(primitive: Primitive, *inputs: Layout, out: Layout) -> Plan | None:
    """Only where nothing is rounded is the loop sure to give the bits of NumPy's own call."""
    is_exact = all(x.dtype not in dtypes.INEXACT for x in (*inputs, out))
    return _by_loop(primitive, *inputs, out=out) if is_exact else None


def _by_loop(primitive: Primitive, *inputs: Layout, out: Layout) -> Plan | None:
    ufunc, accepted = PLAIN_UFUNCS[primitive]
    x, types = inputs[0], f"{''.join(_code(x.dtype) for x in inputs)}->{_code(out.dtype)}"
    if x.dtype not in accepted or types not in ufunc.types:
        return None
    if (loops := long_runs(out, (*inputs, out))) is None:
        return None
    if primitive in ADJACENT_ONLY and loops.loops[0][1][-1] != 1:
        return None
    loop, data = ufunc_loop(ufunc, ufunc.types.index(types))
    weight = 1 if primitive.name in _CHEAP or primitive.name.startswith("bitwise") else 8
    is_binary = len(inputs) == 2 and x.dtype not in dtypes.HALF
    if is_binary and (rows := _in_patterns(*inputs, out)):
        return Plan(
            _launch("ufunc_patterns", rows[0], x, out, weight, loop=loop, data=data, **rows[1])
        )
    run = _launch("ufunc", loops, x, out, weight, loop=loop, data=data, inputs=len(inputs))
    return Plan(run if len(inputs) == 2 else lambda x, *, out: run(x, x, out))


def _in_patterns(*operands: Layout) -> tuple[Nest, dict[str, object]] | None:
    """Long loops in place of short ones, and the fields for their patterns."""
    out = operands[-1]
    short = nest(out.shape, operands, axes_by_stride(out))
    loops, patterns = folded(short.loops if short else [], operands)
    if not patterns:
        return None
    first, second = (patterns.get(number, NO_PATTERN) for number in (0, 1))
    return nest_of_loops(loops, [x.dtype for x in operands]), {"first": first, "second": second}


def _relu(x: Layout, *, out: Layout) -> Plan | None:
    plan, zero = _by_ufunc(prims.maximum, x, dense(x.dtype, ()), out=out), constant_zero(x.dtype)
    return plan and Plan(lambda x, *, out: plan.run(x, zero, out=out))


def _cast(x: Layout, *, out: Layout, dtype: DType) -> Plan | None:
    loops = long_runs(out, (x, out))
    kinds = dtypes.accumulator(x.dtype), dtypes.accumulator(dtype)
    if loops is None or loops.loops[0][1] != (1, 1) or not {*kinds} <= {*_CAST_TYPES}:
        return None
    # Compilers differ on a float that such an integer cannot hold, so it is left to NumPy's.
    if x.dtype in dtypes.FLOATING and dtype in dtypes.INTEGRAL - {dtypes.int32, dtypes.int64}:
        return None
    source, target = (_CAST_TYPES[kind] for kind in kinds)
    return Plan(_launch("cast", loops, x, out, 1, source=source, target=target))


def one_by_one(kernel: str, *inputs: Layout, out: Layout) -> Plan | None:
    """For a kernel that takes each element by itself, and needs only its loops."""
    if (loops := long_runs(out, (*inputs, out))) is None:
        return None
    chunk, tasks = share(out.size, ceil_div(out.dtype.itemsize, 4), multiple=64)
    return Plan(launch(kernel, tasks, out.size, chunk=chunk, loops=loops.packed))


def _where(*inputs: Layout, out: Layout) -> Plan | None:
    return one_by_one(f"select_{out.dtype.itemsize}", *inputs, out=out)


PLANNERS: dict[Primitive, Planner] = {
    **{primitive: partial(_by_ufunc, primitive) for primitive in PLAIN_UFUNCS},
    prims.relu: _relu,
    prims.cast: _cast,
    prims.where: _where,
}
WHEN_RECORDED.update({primitive: partial(_by_exact_loop, primitive) for primitive in PLAIN_UFUNCS})
