"""Plans the calls that are one pass over their elements."""

from functools import partial

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.dtypes import DType
from opwire_kernels.cuda.maps import evaluate
from opwire_kernels.cuda.ops import OPS, is_op, spelled
from opwire_kernels.cuda.recipes import PLANNERS, Declined, Recipe, View, planner
from opwire_kernels.cuda.reductions import REDUCTIONS, reduce
from opwire_kernels.cuda.source import Operands, counter
from opwire_kernels.fusion import FusedOp, Fusion


def _single(
    primitive: Primitive, recipe: Recipe, *inputs: View, out: View, **attrs: object
) -> None:
    if not is_op(primitive, [x.layout for x in inputs], out.layout):
        raise Declined
    op = FusedOp(primitive, tuple(range(len(inputs))), out.dtype, tuple(attrs.items()))
    operands, prelude, value = spelled(inputs, [op])
    evaluate(recipe, operands, [(out, value)], prelude=prelude, real=dtypes.float64)


for _primitive in OPS - {prims.copy, prims.frozen}:
    PLANNERS[_primitive] = partial(_single, _primitive)


def fuse(recipe: Recipe, fusion: Fusion) -> None:
    """The libraries' products take no epilogue of ours."""
    (out,), reduction = recipe.outputs, fusion.reduction
    if fusion.producer or (reduction and reduction.primitive not in REDUCTIONS):
        raise Declined
    operands, prelude, value = spelled(recipe.inputs, fusion.ops)
    if reduction is None:
        evaluate(recipe, operands, [(out, value)], prelude=prelude, real=dtypes.float64)
    elif reduction.inputs[0] is fusion.result:
        axes = dict(reduction.attrs)["axes"]
        reduce(reduction.primitive, recipe, fusion.result, axes, operands, prelude, value, out)
    else:
        raise Declined


@planner(prims.saturate)
def _saturate(recipe: Recipe, x: View, *, out: View, dtype: DType) -> None:
    limits = np.iinfo(dtype)
    # The second bound is the last float32 below 2**31.
    bounds = {"low": float(limits.min), "high": float(min(limits.max, 2**31 - 128))}
    value = "x != x ? 0 : rint(fmin(fmax((float)x, low), high))"
    evaluate(recipe, {"x": x, **bounds}, [(out, value)])


@planner(prims.checked_probabilities)
def _checked_probabilities(recipe: Recipe, x: View, *, out: View) -> None:
    recipe.checks = True
    report = "fault->raise(BAD_PROBABILITY, __double_as_longlong(x), 0, op);"
    evaluate(recipe, {"x": x}, [(out, "x")], prelude=f"if (!(x >= 0 && x <= 1)) {report}")


@planner(prims.arange)
def _arange(recipe: Recipe, start: View, step: View, *, out: View, **_: object) -> None:
    if start.dtype.itemsize < 4 or {start.dtype, out.dtype} & dtypes.COMPLEX:
        raise Declined
    operands: Operands = {"start": start, "step": step, "i": counter(out.shape, {0: 1})}
    value = "i ? plus<real>(times<real>(i, step), start) : start"
    evaluate(recipe, operands, [(out, value)], real=start.dtype)


@planner(prims.addr)
def _addr(recipe: Recipe, *inputs: View, out: View) -> None:
    operands = dict(zip(("column", "line", "alpha", "base", "beta"), inputs, strict=False))
    value = "modular(alpha) * modular(column) * modular(line)"
    if "base" in operands:
        value += " + modular(beta) * modular(base)"
    evaluate(recipe, operands, [(out, value)])


_ADAM_OPERANDS = (
    *("var", "m", "v", "grad"),
    *("beta1", "beta2", "epsilon", "step_size", "grad_scale", "penalty", "decay"),
)
_ADAM = """
const real rest1 = 1 - beta1, rest2 = 1 - beta2;
const real g = (real)grad_scale * grad + ((real)penalty != 0 ? (real)penalty * var : 0);
const real new_m = (real)beta1 * m + rest1 * g, new_v = (real)beta2 * v + rest2 * g * g;
const real momentum = nesterov ? (real)beta1 * new_m + rest1 * g : new_m;
const real change = (real)step_size * momentum / (sqrt(new_v) + (real)epsilon)
    + ((real)decay != 0 ? (real)decay * var : 0);
"""


@planner(prims.adam_step)
def _adam_step(recipe: Recipe, *inputs: View, out: list[View], nesterov: bool) -> None:
    is_double = any(x.dtype is dtypes.float64 for x in inputs[:4])
    evaluate(
        recipe,
        {**dict(zip(_ADAM_OPERANDS, inputs, strict=True)), "nesterov": int(nesterov)},
        list(zip(out, ("var - change", "new_m", "new_v"), strict=True)),
        prelude=_ADAM,
        real=dtypes.float64 if is_double else dtypes.float32,
    )
