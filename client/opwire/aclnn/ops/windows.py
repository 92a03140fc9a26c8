"""Convolution, pooling, im2col and upsampling."""

import math
from typing import Any

from opwire import nn, prims
from opwire.aclnn.ops.operands import (
    FLOATS,
    REALS,
    check_math_type,
    common_dtype,
    one_of,
    require_dtype_of,
)
from opwire.aclnn.table import Cast, Image, Int8, Out, OutImage, operator
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.nn.geometry import over_batch
from opwire.nn.pooling import pooling_attrs
from opwire.prims import dtypes
from opwire.prims.core import require_dtype, require_rank
from opwire.prims.layout import Shape
from opwire.prims.window import window_positions


def _numbers(name: str, values: Shape, least: int, *counts: int) -> Shape:
    if len(values) not in counts or min(values, default=least) < least:
        expected = " or ".join(map(str, counts))
        raise ValueError(
            f"{name} is {list(values)}; expected {expected} integers, each {least} or more"
        )
    return values


def _pair(name: str, values: Shape, least: int, default: Shape = ()) -> Shape:
    """One number stands for both, and none for the default if there is one."""
    given = _numbers(name, values, least, *range(0 if default else 1, 3)) or default
    return given[0], given[-1]


def columns(
    x: Tensor, kernel_size: Shape, dilation: Shape, padding: Shape, stride: Shape
) -> Tensor:
    """im2col, with its checks in the vendor's order."""
    require_dtype("self", x.layout.spec, FLOATS)
    require_rank("self", x.layout.spec, 3, 4)
    if 0 in x.shape[-3:]:
        raise ValueError(f"self has shape {x.shape}; expected C, H and W of 1 or more")
    geometry: dict[str, Any] = {
        "window": _numbers("kernelSize", kernel_size, 1, 2),
        "dilation": _numbers("dilation", dilation, 1, 2),
        "padding": tuple((amount, amount) for amount in _numbers("padding", padding, 0, 2)),
        "stride": _numbers("stride", stride, 1, 2),
    }
    positions = math.prod(window_positions(x.shape[-2:], **geometry))
    shape = (*x.shape[:-3], x.shape[-3] * math.prod(kernel_size), positions)
    return bind(prims.im2col, x if x.ndim == 4 else x[None], **geometry).reshape(shape)


@operator("im2col", FLOATS, Cast.ANY)
def Im2col(
    self: Tensor, kernelSize: Shape, dilation: Shape, padding: Shape, stride: Shape, out: Out
) -> Tensor:
    """The windows of an (N, C, H, W) image as the columns of (N, C·kh·kw, Ho·Wo)."""
    return columns(self, kernelSize, dilation, padding, stride)


@operator("convolution", FLOATS, Cast.SAFE)
def Convolution(
    input: Image,
    weight: Image,
    bias: Tensor | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    outputPadding: Shape | None,
    groups: int,
    output: OutImage,
    cubeMathType: Int8,
) -> Tensor:
    """A convolution over 1, 2 or 3 axes, or its transpose. Padding may be given for each end."""
    check_math_type(cubeMathType)
    require_rank("input", input.layout.spec, 3, 5)
    rank = input.ndim - 2
    amounts = _numbers("padding", padding, 0, rank, 2 * rank)
    options: dict[str, Any] = {
        "stride": _numbers("stride", stride, 1, rank),
        "dilation": _numbers("dilation", dilation, 1, rank),
        "padding": amounts
        if len(amounts) == rank
        else list(zip(amounts[::2], amounts[1::2], strict=True)),
        "groups": groups,
    }
    if transposed:
        require_dtype_of(input, output=output)
        options["output_padding"] = _numbers("outputPadding", outputPadding or (), 0, rank)
    convolve = getattr(nn, f"conv{'_transpose' if transposed else ''}{rank}d")
    dtype = common_dtype(*[x for x in (input, weight, bias, output) if x is not None])
    operands = [x if x is None else cast(x, dtype) for x in (input, weight, bias)]
    result: Tensor = convolve(*operands, **options)
    return result


@operator("avgpool2d", FLOATS)
def AvgPool2d(
    self: Image,
    kernelSize: Shape,
    strides: Shape,
    paddings: Shape,
    ceilMode: bool,
    countIncludePad: bool,
    divisorOverride: int,
    cubeMathType: Int8,
    out: OutImage,
) -> Tensor:
    """The mean of each window, or its sum over `divisorOverride` if that is not 0."""
    check_math_type(cubeMathType)
    require_rank("self", self.layout.spec, 3, 4)
    window = _pair("kernelSize", kernelSize, 1)
    steps, amounts = _pair("strides", strides, 1, window), _pair("paddings", paddings, 0)
    if any(2 * amount > taps for amount, taps in zip(amounts, window, strict=True)):
        raise ValueError(f"paddings is {list(paddings)}; expected at most half of {list(window)}")
    if not divisorOverride:
        return nn.avg_pool2d(self, window, steps, amounts, ceilMode, countIncludePad)

    def over_whole_windows(x: Tensor) -> Tensor:
        attrs = pooling_attrs(x, window, steps, amounts, 1, ceilMode)
        return bind(prims.avg_pool, x, counted=attrs["padding"], **attrs)

    return over_batch(wide(self), 2, over_whole_windows) * (math.prod(window) / divisorOverride)


@operator("max_pool", REALS | {dtypes.uint16})
def MaxPool(
    self: Image,
    kernelShape: Shape,
    strides: Shape,
    autoPad: int,
    pads: Shape,
    dilations: Shape,
    ceilMode: int,
    out: OutImage,
) -> Tensor:
    """The largest element of each window. Four `pads` are top, left, bottom and right."""
    require_rank("self", self.layout.spec, 3, 4)
    one_of("autoPad", autoPad, 0)
    if set(_numbers("dilations", dilations, 1, 0, 1, 2, 4)) - {1}:
        raise ValueError(f"dilations is {list(dilations)}; expected only ones")
    window, steps = _pair("kernelShape", kernelShape, 1), _pair("strides", strides, 1, (1, 1))
    top, left, bottom, right = ((_numbers("pads", pads, 0, 0, 1, 2, 4) or (0,)) * 4)[:4]
    if top + bottom > window[0] or left + right > window[1]:
        raise ValueError(f"pads is {list(pads)}; expected at most {list(window)} on each axis")
    return nn.max_pool2d(self, window, steps, [(top, bottom), (left, right)], 1, bool(ceilMode))


@operator("upsample_nearest_2d", dtypes.FLOATING | {dtypes.uint8})
def UpsampleNearest2d(self: Image, outputSize: Shape, out: OutImage) -> Tensor:
    """An (N, C, H, W) image, resized by taking the nearest pixel."""
    require_rank("self", self.layout.spec, 4, 4)
    return nn.interpolate(self, _numbers("outputSize", outputSize, 1, 2))
