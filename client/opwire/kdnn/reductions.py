"""Reduction and softmax."""

from collections.abc import Sequence

from opwire import prims
from opwire.array_api.arguments import integers, require_choice, wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.kdnn.operands import (
    FLOATS,
    alike,
    operand,
    require_repeats_to,
)
from opwire.kdnn.tags import bind_as

__all__ = ["reduction", "softmax", "softmax_backward"]

_REDUCTIONS = {
    "max": prims.reduce_max,
    "min": prims.reduce_min,
    "sum": prims.reduce_sum,
    "mul": prims.reduce_prod,
    "mean": prims.reduce_mean,
}


@api("kdnn")
def reduction(src: TensorLike, *, algorithm: str, dst_shape: Sequence[int]) -> Tensor:
    """Reduce the axes on which `dst_shape` has extent 1."""
    x = operand("src", src, FLOATS)
    require_choice("algorithm", algorithm, tuple(_REDUCTIONS))
    shape = integers("dst_shape", dst_shape)
    require_repeats_to("dst_shape", shape, x.shape)
    axes = tuple(axis for axis, extent in enumerate(shape) if extent != x.shape[axis])
    if not axes:
        return bind_as(x, prims.copy, x)
    return bind_as(x, _REDUCTIONS[algorithm], x, axes=axes)


@api("kdnn")
def softmax(src: TensorLike, *, axis: int) -> Tensor:
    """exp(src), scaled to sum to 1 along `axis`."""
    x = operand("src", src, FLOATS)
    return bind_as(x, prims.softmax, x, axis=wrap_axis(axis, x.shape), log=False)


@api("kdnn")
def softmax_backward(dst: TensorLike, diff_dst: TensorLike, *, axis: int) -> Tensor:
    """The gradient of `softmax`, from its output."""
    y = operand("dst", dst, FLOATS)
    t = alike("diff_dst", diff_dst, y)
    return bind_as(y, prims.softmax_jacobian, t, y, axis=wrap_axis(axis, y.shape), form="plain")
