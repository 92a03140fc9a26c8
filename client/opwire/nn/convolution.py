"""Convolution, and the linear layer."""

from typing import Literal

from opwire import prims
from opwire.array_api.arguments import integer
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.functions.affine import product_plus
from opwire.array_api.functions.padding import pad
from opwire.array_api.functions.products import matmul
from opwire.array_api.promotion import promoted
from opwire.array_api.tensor import Tensor
from opwire.nn.geometry import (
    PaddingLike,
    PerAxis,
    for_each_rank,
    order_like,
    over_batch,
    padding_pairs,
    per_axis,
    same_padding,
)
from opwire.prims.core import require_rank, require_shape

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "linear",
]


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
    if x.ndim == 1:
        return product_plus(x[None], weight.T, biases[0]).reshape(weight.shape[:1])
    return product_plus(x, weight.T, biases[0])


def _conv(
    rank: int,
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
            pairs = same_padding(x.shape[2:], weight.shape[2:], steps, gaps)
        else:
            pairs = ((0, 0),) * rank
        geometry = {"stride": steps, "padding": pairs, "dilation": gaps}
        return bind(prims.conv, x, weight, *biases, groups=groups, order=order_like(x), **geometry)

    return over_batch(x, rank, convolve)


def _conv_transpose(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PaddingLike = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """The transpose of a convolution, with a (C, O / groups, kernel...) weight.

    `padding` crops the result, and `output_padding` lengthens it at the far end.
    """
    x, weight, *biases = _operands(x, weight, bias)
    require_rank("weight", weight.layout.spec, rank + 2, rank + 2)
    steps, gaps = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    pairs, extras = padding_pairs(padding, rank), per_axis("output_padding", output_padding, rank)
    if min(steps) < 1 or min(gaps) < 1:
        raise ValueError(f"stride is {stride} and dilation is {dilation}; expected at least 1")
    if any(not 0 <= n < max(limits) for n, *limits in zip(extras, steps, gaps, strict=True)):
        raise ValueError(
            f"output_padding is {output_padding}; expected 0 up to below the stride or the dilation"
        )
    if integer("groups", groups) < 1 or weight.shape[0] % groups:
        raise ValueError(
            f"groups is {groups}; expected a divisor of the {weight.shape[0]} channels"
        )

    def spread(x: Tensor) -> Tensor:
        if x.shape[1] != weight.shape[0]:
            raise ValueError(
                f"x has {x.shape[1]} channels; expected weight.shape[0], which is {weight.shape[0]}"
            )
        extents = tuple(
            (extent - 1) * step + (taps - 1) * gap + 1 - sum(pair) + extra
            for extent, taps, step, gap, pair, extra in zip(
                x.shape[2:], weight.shape[2:], steps, gaps, pairs, extras, strict=True
            )
        )
        if min(extents) < 1:
            raise ValueError(f"padding is {padding} and leaves extents {extents}; expected less")
        # A whole stride of output padding makes room for more windows, which hold zeros.
        beyond = [(0, extra // step) for extra, step in zip(extras, steps, strict=True)]
        x = pad(x, [(0, 0), (0, 0), *beyond]) if any(map(any, beyond)) else x
        geometry = {"extents": extents, "stride": steps, "padding": pairs, "dilation": gaps}
        return bind(
            prims.conv_transpose, x, weight, *biases, groups=groups, order=order_like(x), **geometry
        )

    return over_batch(x, rank, spread)


conv1d, conv2d, conv3d = for_each_rank(_conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = for_each_rank(_conv_transpose)
