"""Plans reductions. CuPy's own cannot end a fused chain, nor be replayed in a graph."""

import math
from collections.abc import Sequence
from functools import partial

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape
from opwire_kernels.cuda.recipes import PLANNERS, Declined, Recipe, View
from opwire_kernels.cuda.rows import Fold, Statistic, accumulator, reduce_rows
from opwire_kernels.cuda.source import Operands, counter

REDUCTIONS: dict[Primitive, Fold] = {
    prims.reduce_sum: "plus",
    prims.reduce_mean: "plus",
    prims.reduce_prod: "times",
    prims.reduce_max: "larger",
    prims.reduce_min: "smaller",
    prims.reduce_any: "larger",
    prims.reduce_all: "smaller",
}


def reduce(
    primitive: Primitive,
    recipe: Recipe,
    lead: Layout,
    axes: Shape,
    operands: Operands,
    prelude: str,
    value: str,
    out: View,
) -> None:
    if out.dtype in dtypes.COMPLEX:
        raise Declined
    dtype = accumulator(out.dtype)
    if primitive is prims.reduce_prod and dtype is dtypes.float32:
        dtype = dtypes.float64  # part of a product may overflow where the whole does not
    reduce_rows(
        recipe,
        lead,
        axes,
        {**operands, "count": math.prod(lead.shape[axis] for axis in axes)},
        [Statistic("total", REDUCTIONS[primitive], value, dtype)],
        each_row=[(out, "total / count" if primitive is prims.reduce_mean else "total")],
        prelude=prelude,
        real=dtypes.float64,
    )


def first_extreme(fold: Fold, dtype: DType, seen: str = "true") -> Sequence[Statistic]:
    """`winner` is the least `place` at which `x` is NaN or the extreme, and else `nowhere`."""
    return (
        Statistic("peak", fold, f"{seen} ? x : peak", accumulator(dtype)),
        Statistic(
            "winner", "smaller", f"{seen} && (x == peak || x != x) ? place : nowhere", dtypes.int64
        ),
    )


def _position(fold: Fold, recipe: Recipe, x: View, *, out: View, axis: int) -> None:
    operands: Operands = {"x": x, "place": counter(x.shape, {axis: 1}), "nowhere": x.shape[axis]}
    statistics = first_extreme(fold, x.dtype)
    reduce_rows(recipe, x.layout, (axis,), operands, statistics, each_row=[(out, "winner")])


def _whole(primitive: Primitive, recipe: Recipe, x: View, *, out: View, axes: Shape) -> None:
    reduce(primitive, recipe, x.layout, axes, {"x": x}, "", "x", out)


PLANNERS[prims.argmax] = partial(_position, "larger")
PLANNERS[prims.argmin] = partial(_position, "smaller")
for _primitive in REDUCTIONS:
    PLANNERS[_primitive] = partial(_whole, _primitive)
