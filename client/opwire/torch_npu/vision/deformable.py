"""Deformable convolution."""

from collections.abc import Sequence

from opwire import prims
from opwire.array_api.arguments import at_least
from opwire.array_api.dispatch import bind_all
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims.layout import Shape
from opwire.prims.window import window_positions
from opwire.torch_npu.gradients import pulled_back
from opwire.torch_npu.operands import integer_list, nothing, of_kind, shaped, wide_as
from opwire.torch_npu.signatures import operator

__all__ = ["npu_deformable_conv2d", "npu_deformable_conv2dbk"]


def _spatial(name: str, values: Sequence[int]) -> Shape:
    numbers = integer_list(name, values, 4, least=1)
    if numbers[:2] != (1, 1):
        raise ValueError(f"{name} is {values}; expected [1, 1, height, width]")
    return numbers[2:]


@operator(spelled={"self": "input"})
def npu_deformable_conv2d(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1, 1, 1, 1),
    groups: int = 1,
    deformable_groups: int = 1,
    modulated: bool = True,
) -> tuple[Tensor, Tensor]:
    """Convolve with each tap moved: the output, and the (N, C, Ho·kh, Wo·kw) samples.

    The channels of `offset` are all x moves, all y moves and, if `modulated`, all masks.
    `padding` is [top, bottom, left, right].
    """
    input = shaped("input", input, "N", "C", "H", "W")
    batch, channels = input.shape[:2]
    kh, kw = window = integer_list("kernel_size", kernel_size, 2, least=1)
    steps, gaps = _spatial("stride", stride), _spatial("dilation", dilation)
    top, bottom, left, right = integer_list("padding", padding, 4, least=0)
    pairs = ((top, bottom), (left, right))
    height, width = window_positions(input.shape[2:], window, steps, pairs, gaps)
    parts, runs = 3 if modulated else 2, at_least(1, "deformable_groups", deformable_groups)
    if channels % runs:
        raise ValueError(f"deformable_groups is {runs}; expected a divisor of {channels} channels")
    offset = wide_as(input, "offset", offset, batch, parts * runs * kh * kw, height, width)
    inputs = [
        wide(input),
        offset.reshape(batch, parts, runs, kh, kw, height, width),
        wide_as(input, "weight", weight, "O", "C / groups", kh, kw),
        *([] if bias is None else [wide_as(input, "bias", bias, "O")]),
    ]
    geometry = {"stride": steps, "padding": pairs, "dilation": gaps}
    attrs = {**geometry, "groups": at_least(1, "groups", groups)}
    out, samples = (cast(x, input.dtype) for x in bind_all(prims.deform_conv, inputs, attrs))
    return out, samples.reshape(batch, height * kh, width * kw, channels).transpose(0, 3, 1, 2)


@operator()
def npu_deformable_conv2dbk(
    input: Tensor,
    grad_output: Tensor,
    offset_out: Tensor,
    weight: Tensor,
    offset: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1, 1, 1, 1),
    groups: int = 1,
    deformable_groups: int = 1,
    modulated: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `npu_deformable_conv2d` in its input, weight, offset and bias.

    The samples are taken again, so `offset_out` is not read.
    """
    x, weight = of_kind("input", input), shaped("weight", weight, "O", "C / groups", "kh", "kw")
    settings = kernel_size, stride, padding, dilation, groups, deformable_groups, modulated

    def convolve(x: Tensor, weight: Tensor, offset: Tensor, bias: Tensor) -> Tensor:
        return npu_deformable_conv2d(x, weight, offset, bias, *settings)[0]

    bias = nothing(x, x.dtype, weight.shape[:1])
    return tuple(
        pulled_back(
            convolve, "grad_output", grad_output, x, weight, of_kind("offset", offset), bias
        )
    )
