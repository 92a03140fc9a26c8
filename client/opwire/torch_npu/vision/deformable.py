"""Deformable convolution."""

from collections.abc import Sequence

from opwire import prims
from opwire.array_api.arguments import at_least
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind_all
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims.layout import Shape
from opwire.prims.window import window_positions
from opwire.torch_npu.operands import integer_list, shaped, wide_as

__all__ = ["npu_deformable_conv2d"]


def _spatial(name: str, values: Sequence[int]) -> Shape:
    numbers = integer_list(name, values, 4, least=1)
    if numbers[:2] != (1, 1):
        raise ValueError(f"{name} is {values}; expected [1, 1, height, width]")
    return numbers[2:]


@api("torch_npu")
def npu_deformable_conv2d(
    self: Tensor,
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
    self = shaped("self", self, "N", "C", "H", "W")
    batch, channels = self.shape[:2]
    kh, kw = window = integer_list("kernel_size", kernel_size, 2, least=1)
    steps, gaps = _spatial("stride", stride), _spatial("dilation", dilation)
    top, bottom, left, right = integer_list("padding", padding, 4, least=0)
    pairs = ((top, bottom), (left, right))
    height, width = window_positions(self.shape[2:], window, steps, pairs, gaps)
    parts, runs = 3 if modulated else 2, at_least(1, "deformable_groups", deformable_groups)
    if channels % runs:
        raise ValueError(f"deformable_groups is {runs}; expected a divisor of {channels} channels")
    offset = wide_as(self, "offset", offset, batch, parts * runs * kh * kw, height, width)
    inputs = [
        wide(self),
        offset.reshape(batch, parts, runs, kh, kw, height, width),
        wide_as(self, "weight", weight, "O", "C / groups", kh, kw),
        *([] if bias is None else [wide_as(self, "bias", bias, "O")]),
    ]
    geometry = {"stride": steps, "padding": pairs, "dilation": gaps}
    attrs = {**geometry, "groups": at_least(1, "groups", groups)}
    out, samples = (cast(x, self.dtype) for x in bind_all(prims.deform_conv, inputs, attrs))
    return out, samples.reshape(batch, height * kh, width * kw, channels).transpose(0, 3, 1, 2)
