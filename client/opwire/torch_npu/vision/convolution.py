"""Convolutions and their transposes, which are those of `opwire.nn` in another argument order."""

from collections.abc import Sequence

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import at_least
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims.core import require_rank
from opwire.torch_npu.gradients import transposed
from opwire.torch_npu.operands import nothing, of_kind
from opwire.torch_npu.signatures import operator

__all__ = [
    "npu_conv2d",
    "npu_conv2d_backward",
    "npu_conv3d",
    "npu_conv_transpose2d",
    "npu_convolution",
    "npu_convolution_transpose",
]


def _input(input: Tensor, least: int, most: int) -> Tensor:
    x = of_kind("input", input)
    require_rank("input", x.layout.spec, least, most)
    return x


@operator()
def npu_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """A 2-D or 3-D convolution, by the rank of `input`."""
    x, groups = _input(input, 4, 5), at_least(1, "groups", groups)
    if isinstance(padding, Sequence) and len(padding) == x.ndim == 4 and len(set(padding)) == 1:
        padding = padding[:2]  # one for each side
    convolve = nn.conv2d if x.ndim == 4 else nn.conv3d
    return cast(convolve(x, weight, bias, stride, padding, dilation, groups), x.dtype)


@operator(out="out")
def npu_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Convolve (N, C, H, W) with an (O, C / groups, kh, kw) weight."""
    return npu_convolution(_input(input, 4, 4), weight, bias, stride, padding, dilation, groups)


@operator()
def npu_conv2d_backward(
    input: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `npu_conv2d` in the input, weight and bias. Those not wanted are empty."""
    x, weight = _input(input, 4, 4), of_kind("weight", weight)
    if len(output_mask) != 3:
        raise ValueError(f"output_mask is {output_mask}; expected three booleans")

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        return npu_convolution(x, weight, None, stride, padding, dilation, groups)

    grad, of_x = transposed(lambda x: convolve(x, weight), "grad_output", grad_output, x)
    _, of_weight = transposed(lambda weight: convolve(x, weight), "grad_output", grad, weight)
    return (
        of_x() if output_mask[0] else nothing(x, x.dtype),
        of_weight() if output_mask[1] else nothing(x, weight.dtype),
        cast(xp.sum(wide(grad), (0, 2, 3)) if output_mask[2] else nothing(x), weight.dtype),
    )


@operator(out="out")
def npu_conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Convolve (N, C, D, H, W) with an (O, C / groups, kd, kh, kw) weight."""
    return npu_convolution(_input(input, 5, 5), weight, bias, stride, padding, dilation, groups)


@operator()
def npu_convolution_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Sequence[int],
    output_padding: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """A 2-D or 3-D transposed convolution, by the rank of `input`."""
    x = _input(input, 4, 5)
    spread = nn.conv_transpose2d if x.ndim == 4 else nn.conv_transpose3d
    return cast(spread(x, weight, bias, stride, padding, output_padding, groups, dilation), x.dtype)


@operator()
def npu_conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Sequence[int],
    output_padding: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """The transposed convolution of (N, C, H, W) with a (C, O / groups, kh, kw) weight."""
    geometry = padding, output_padding, stride, dilation
    return npu_convolution_transpose(_input(input, 4, 4), weight, bias, *geometry, groups)
