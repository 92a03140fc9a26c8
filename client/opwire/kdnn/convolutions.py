"""Convolution and deconvolution. Each is the other's gradient, so they share every step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Concatenate

from opwire import prims
from opwire.array_api.arguments import integer
from opwire.array_api.catalog import Parameters, Result, api
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.kdnn.geometry import Geometry, parse_geometry
from opwire.kdnn.operands import (
    FLOATS,
    alike,
    laid_out_as,
    operand,
    own_or_float32,
    result_dtype,
    shape_argument,
    summed,
    working,
)
from opwire.kdnn.tags import bind_as
from opwire.nn.geometry import PerAxis
from opwire.prims.layout import Shape

__all__ = [
    "convolution", "convolution_backward_data", "convolution_backward_weights",
    "deconvolution", "deconvolution_backward_data", "deconvolution_backward_weights",
]  # fmt: skip


def _dst_shape(
    transposed: bool, src: Shape, weights: Shape, name: str, groups: int, geometry: Geometry
) -> Shape:
    """The forward result's shape. `name` is the argument to blame if the channels disagree."""
    if integer("groups", groups) < 1 or src[1] % groups or weights[0] % groups:
        raise ValueError(
            f"groups is {groups}; expected a divisor of the {src[1]} input channels "
            f"and the {weights[0]} output channels"
        )
    if weights[1] * groups != src[1]:
        raise ValueError(
            f"{name} does not fit: the source has shape {src} and the weights {weights}; "
            f"expected the first's channels to be {groups} (groups) times the second's"
        )
    extents = geometry.covered if transposed else partial(geometry.positions, name)
    return (src[0], weights[0], *extents(src[2:], weights[2:]))


def _exchanged(weights: Tensor, groups: int) -> Tensor:
    """The weights with the input and output channels of each group exchanged."""
    filters, depth, *window = weights.shape
    grouped = weights.reshape(groups, filters // groups, depth, *window)
    return grouped.swapaxes(1, 2).reshape(groups * depth, filters // groups, *window)


def _forward(
    transposed: bool,
    src: TensorLike,
    weights: TensorLike,
    bias: TensorLike | None = None,
    *,
    strides: PerAxis = 1,
    padding_l: PerAxis = 0,
    padding_r: PerAxis | None = None,
    dilation: PerAxis = 0,
    groups: int = 1,
    dst_dtype: Any = None,
) -> Tensor:
    """The {} of (N, IC, H, W) with weights of shape (OC, IC / groups, KH, KW), plus `bias`."""
    x = operand("src", src, FLOATS, 4)
    w = alike("weights", weights, x, 4)
    biases = [] if bias is None else [operand("bias", bias, own_or_float32(x), (len(w),), x)]
    dtype = result_dtype("dst_dtype", dst_dtype, x)
    geometry = parse_geometry(2, strides, padding_l, padding_r, dilation, transposed)
    shape = _dst_shape(transposed, x.shape, w.shape, "weights", groups, geometry)
    inputs = working(dtype, x, _exchanged(w, groups) if transposed else w, *biases)
    return laid_out_as(x, _slide(transposed, inputs, shape, groups, geometry), dtype)


def _slide(
    scatters: bool, inputs: Sequence[Tensor], shape: Shape, groups: int, geometry: Geometry
) -> Tensor:
    attrs = {"groups": groups, **geometry.attrs}
    if scatters:
        return bind_as(inputs[0], prims.conv_transpose, *inputs, extents=shape[2:], **attrs)
    return bind_as(inputs[0], prims.conv, *inputs, **attrs)


def _backward_data(
    transposed: bool,
    diff_dst: TensorLike,
    weights: TensorLike,
    *,
    src_shape: Sequence[int],
    strides: PerAxis = 1,
    padding_l: PerAxis = 0,
    padding_r: PerAxis | None = None,
    dilation: PerAxis = 0,
    groups: int = 1,
    diff_src_dtype: Any = None,
) -> Tensor:
    """The gradient of `{}` in `src`."""
    t = operand("diff_dst", diff_dst, FLOATS, 4)
    w = alike("weights", weights, t, 4)
    shape = shape_argument("src_shape", src_shape, 4)
    dtype = result_dtype("diff_src_dtype", diff_src_dtype, t)
    geometry = parse_geometry(2, strides, padding_l, padding_r, dilation, transposed)
    alike("diff_dst", t, t, _dst_shape(transposed, shape, w.shape, "weights", groups, geometry))
    inputs = working(dtype, t, _exchanged(w, groups) if transposed else w)
    return laid_out_as(t, _slide(not transposed, inputs, shape, groups, geometry), dtype)


def _backward_weights(
    transposed: bool,
    src: TensorLike,
    diff_dst: TensorLike,
    *,
    weights_shape: Sequence[int],
    strides: PerAxis = 1,
    padding_l: PerAxis = 0,
    padding_r: PerAxis | None = None,
    dilation: PerAxis = 0,
    groups: int = 1,
    diff_weights_dtype: Any = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `{}` in its parameters: (diff_weights, diff_bias)."""
    x = operand("src", src, FLOATS, 4)
    shape = shape_argument("weights_shape", weights_shape, 4)
    dtype = result_dtype("diff_weights_dtype", diff_weights_dtype, x)
    geometry = parse_geometry(2, strides, padding_l, padding_r, dilation, transposed)
    dst_shape = _dst_shape(transposed, x.shape, shape, "weights_shape", groups, geometry)
    t = alike("diff_dst", diff_dst, x, dst_shape)
    inputs = working(dtype, t, x) if transposed else working(dtype, x, t)
    attrs = {"window": shape[2:], "groups": groups, **geometry.attrs}
    gradient = bind(prims.conv_weight_gradient, *inputs, **attrs)
    diff_weights = laid_out_as(
        None, _exchanged(gradient, groups) if transposed else gradient, dtype
    )
    return diff_weights, summed(t, (0, 2, 3), t.dtype).reshape(-1)


def _both(
    function: Callable[Concatenate[bool, Parameters], Result], suffix: str
) -> list[Callable[Parameters, Result]]:
    """The public convolution and deconvolution forms of a function that takes `transposed`."""
    published = []
    for transposed, name in ((False, "convolution"), (True, "deconvolution")):
        form: Any = partial(function, transposed)
        form.__name__ = form.__qualname__ = name + suffix
        form.__doc__, form.__module__ = (function.__doc__ or "").format(name), __name__
        published.append(api("kdnn")(form))
    return published


convolution, deconvolution = _both(_forward, "")
convolution_backward_data, deconvolution_backward_data = _both(_backward_data, "_backward_data")
convolution_backward_weights, deconvolution_backward_weights = _both(
    _backward_weights, "_backward_weights"
)
