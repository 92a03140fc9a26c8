"""Plans softmax, normalisation and their derivatives."""

import math
from typing import Any

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Shape
from opwire.prims.normalization import SoftmaxForm
from opwire_kernels.cuda.recipes import Recipe, View, planner
from opwire_kernels.cuda.rows import Statistic, reduce_rows

_STANDARDIZED = "const real scale = rsqrt(variance + eps), z = (x - mean) * scale;"


def _count(x: View, axes: Shape) -> float:
    return float(math.prod(x.shape[axis] for axis in axes))


@planner(prims.softmax)
def _softmax(recipe: Recipe, x: View, *, out: View, axis: int, log: bool) -> None:
    real = dtypes.accumulator(x.dtype)
    statistics = [
        Statistic("peak", "larger", "x", real),
        Statistic("total", "plus", "exp(x - peak)", real),
    ]
    value = "x - peak - log(total)" if log else "exp(x - peak) * (1 / total)"
    reduce_rows(recipe, x.layout, (axis,), {"x": x}, statistics, each_element=[(out, value)])


@planner(prims.softmax_jacobian)
def _softmax_jacobian(
    recipe: Recipe, t: View, y: View, *, out: View, axis: int, form: SoftmaxForm
) -> None:
    term, value = {
        "plain": ("t * y", "y * (t - total)"),
        "log": ("t * exp(y)", "t - total"),
        "log_transposed": ("t", "t - exp(y) * total"),
    }[form]
    total = Statistic("total", "plus", term, dtypes.accumulator(y.dtype))
    reduce_rows(recipe, y.layout, (axis,), {"t": t, "y": y}, [total], each_element=[(out, value)])


@planner(prims.normalize)
def _normalize(
    recipe: Recipe,
    x: View,
    weight: View,
    bias: View,
    *,
    out: list[View],
    axes: Shape,
    eps: float,
    center: bool,
) -> None:
    real = dtypes.accumulator(x.dtype)
    # Measured from the row's first element, so that a constant row has exactly no variance.
    first = x.strided([1 if axis in axes else n for axis, n in enumerate(x.shape)], x.strides)
    mean = "(isfinite(lead) ? lead + total / count : total)" if center else "(real)0"
    statistics = [
        Statistic("total", "plus", "isfinite(lead) ? x - lead : x", real),
        Statistic("squares", "plus", f"(x - {mean}) * (x - {mean})", real),
    ]
    reduce_rows(
        recipe,
        x.layout,
        axes,
        {
            "x": x,
            "lead": first,
            "weight": weight,
            "bias": bias,
            "count": _count(x, axes),
            "eps": eps,
        },
        statistics[not center :],
        each_row=[(out[1], mean), (out[2], "squares / count")],
        each_element=[(out[0], f"(x - {mean}) * rsqrt(squares / count + eps) * weight + bias")],
        real=real,
    )


@planner(prims.normalize_jacobian)
def _normalize_jacobian(
    recipe: Recipe,
    *inputs: View,
    out: View,
    axes: Shape,
    eps: float,
    center: bool,
    transposed: bool,
) -> None:
    operands = dict(zip(("t", "x", "mean", "variance", "weight"), inputs, strict=True))
    real, given = dtypes.accumulator(out.dtype), "t * weight" if transposed else "t"
    statistics = [
        Statistic("total", "plus", given, real),
        Statistic("along", "plus", f"{given} * z", real),
    ]
    projected = f"{given} - z * (along / count)" + (" - total / count" if center else "")
    reduce_rows(
        recipe,
        operands["x"].layout,
        axes,
        {**operands, "count": _count(out, axes), "eps": eps},
        statistics[not center :],
        each_element=[(out, f"({projected}) * scale" + ("" if transposed else " * weight"))],
        prelude=_STANDARDIZED,
        real=real,
    )


@planner(prims.standardize_transpose)
def _standardize_transpose(
    recipe: Recipe, *inputs: View, out: list[View], axes: Shape, eps: float
) -> None:
    operands, real = dict(zip(("t", "x", "mean", "variance"), inputs, strict=True)), out[0].dtype
    reduce_rows(
        recipe,
        operands["x"].layout,
        axes,
        {**operands, "eps": eps},
        [Statistic("along", "plus", "t * z", real), Statistic("total", "plus", "t", real)],
        each_row=[(out[0], "along"), (out[1], "total")],
        prelude=_STANDARDIZED,
        real=real,
    )


@planner(prims.normalize_backward)
def _normalize_backward(
    recipe: Recipe, *inputs: View, out: list[View], shared: Shape, eps: float, **attrs: Any
) -> None:
    _normalize_jacobian(recipe, *inputs, out=out[0], eps=eps, transposed=True, **attrs)
    _standardize_transpose(recipe, *inputs[:4], out=out[1:], axes=shared, eps=eps)
