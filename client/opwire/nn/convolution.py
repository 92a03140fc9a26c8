"""Convolution, and the linear layer."""

from collections.abc import Callable
from typing import Literal

from opwire import prims
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.products import matmul
from opwire.array_api.promotion import promoted
from opwire.array_api.tensor import Tensor
from opwire.nn.geometry import PaddingLike, PerAxis, over_batch, padding_pairs, per_axis
from opwire.prims.core import require_rank, require_shape
from opwire.prims.layout import Shape
from opwire.prims.window import Padding

__all__ = ["conv1d", "conv2d", "conv3d", "linear"]


def _operands(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    return promoted(*((x, weight) if bias is None else (x, weight, bias)), to_inexact=True)


@api("nn")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x · weightᵀ + bias, for a weight of shape (outputs, inputs)."""
    x, weight, *biases = _operands(x, weight, bias)
    require_rank("weight", weight.layout.spec, 2, 2)
    if x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"x has shape {x.shape} and weight has shape {weight.shape}; "
            f"expected the last axis of x to have {weight.shape[1]} elements"
        )
    if not biases:
        return matmul(x, weight.T)
    require_shape("bias", biases[0].layout.spec, weight.shape[:1])
    return matmul(x, weight.T) + biases[0]


def _same_padding(extents: Shape, kernel: Shape, stride: Shape, dilation: Shape) -> Padding:
    """Enough for ceil(extent / stride) outputs, with the odd element after."""
    totals = (
        max((taps - 1) * gap - (extent - 1) % max(step, 1), 0)
        for extent, taps, step, gap in zip(extents, kernel, stride, dilation, strict=True)
    )
    return tuple((total // 2, total - total // 2) for total in totals)


def _convolution(rank: int) -> Callable[..., Tensor]:
    def conv(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: PaddingLike | Literal["valid", "same"] = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Tensor:
        """Cross-correlate (N, C, spatial...) with an (O, C / groups, kernel...) weight."""
        x, weight, *biases = _operands(x, weight, bias)
        require_rank("weight", weight.layout.spec, rank + 2, rank + 2)
        steps, gaps = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
        if isinstance(padding, str) and padding not in ("valid", "same"):
            raise ValueError(f"padding is {padding!r}; expected integers, 'valid' or 'same'")

        def convolve(x: Tensor) -> Tensor:
            if not isinstance(padding, str):
                pairs = padding_pairs(padding, rank)
            elif padding == "same":
                pairs = _same_padding(x.shape[2:], weight.shape[2:], steps, gaps)
            else:
                pairs = ((0, 0),) * rank
            geometry = {"stride": steps, "padding": pairs, "dilation": gaps}
            return bind(prims.conv, x, weight, *biases, groups=groups, **geometry)

        return over_batch(x, rank, convolve)

    conv.__name__ = conv.__qualname__ = f"conv{rank}d"
    return api("nn")(conv)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
