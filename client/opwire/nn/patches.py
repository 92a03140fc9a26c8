"""Sliding windows as columns, and back."""

from typing import Any

from opwire import prims
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor
from opwire.nn.geometry import PaddingLike, PerAxis, over_batch, padding_pairs, per_axis

__all__ = ["fold", "unfold"]


def _windows(
    kernel_size: PerAxis, dilation: PerAxis, padding: PaddingLike, stride: PerAxis
) -> dict[str, Any]:
    return {
        "window": per_axis("kernel_size", kernel_size, 2),
        "dilation": per_axis("dilation", dilation, 2),
        "padding": padding_pairs(padding, 2),
        "stride": per_axis("stride", stride, 2),
    }


@api("nn")
def unfold(
    x: Tensor,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PaddingLike = 0,
    stride: PerAxis = 1,
) -> Tensor:
    """The windows of (N, C, H, W) as the columns of (N, C·taps, positions)."""
    attrs = _windows(kernel_size, dilation, padding, stride)
    return over_batch(tensor(x), 2, lambda x: bind(prims.im2col, x, **attrs))


@api("nn")
def fold(
    x: Tensor,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PaddingLike = 0,
    stride: PerAxis = 1,
) -> Tensor:
    """The columns that `unfold` makes, summed back into (N, C, output_size...)."""
    attrs = _windows(kernel_size, dilation, padding, stride)
    extents = per_axis("output_size", output_size, 2)
    return over_batch(tensor(x), 1, lambda x: bind(prims.col2im, x, extents=extents, **attrs))
