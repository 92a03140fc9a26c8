"""Pooling. The stride defaults to the kernel size."""

from collections.abc import Callable
from typing import Any

from opwire import prims
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import floating, tensor
from opwire.array_api.tensor import Tensor
from opwire.nn.geometry import PaddingLike, PerAxis, over_batch, padding_pairs, per_axis

__all__ = ["avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d", "max_pool2d", "max_pool3d"]


def pooling_attrs(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PaddingLike,
    dilation: PerAxis,
    ceil_mode: bool,
) -> dict[str, Any]:
    """The attributes of a pooling primitive. `ceil_mode` becomes more padding at the far end."""
    rank = x.ndim - 2
    window, gaps = per_axis("kernel_size", kernel_size, rank), per_axis("dilation", dilation, rank)
    steps = window if stride is None else per_axis("stride", stride, rank)
    pairs = []
    for extent, taps, step, gap, (before, after) in zip(
        x.shape[2:], window, steps, gaps, padding_pairs(padding, rank), strict=True
    ):
        span = (taps - 1) * gap + 1
        if min(taps, gap) > 0 and max(before, after) >= span:
            raise ValueError(f"padding is {padding}; expected less than the kernel's span, {span}")
        slack = extent + before + after - span
        extra = -slack % step if ceil_mode and step > 0 else 0
        # A last window that would start in the padding is left out.
        pairs.append((before, after + (extra if slack + extra < extent + before else 0)))
    return {"window": window, "stride": steps, "padding": tuple(pairs), "dilation": gaps}


def _max_pool(rank: int) -> Callable[..., Tensor]:
    def max_pool(
        x: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PaddingLike = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
    ) -> Tensor:
        """The largest element in each window of (N, C, spatial...)."""

        def pool(x: Tensor) -> Tensor:
            attrs = pooling_attrs(x, kernel_size, stride, padding, dilation, ceil_mode)
            return bind(prims.max_pool, x, **attrs)

        return over_batch(tensor(x), rank, pool)

    max_pool.__name__ = max_pool.__qualname__ = f"max_pool{rank}d"
    return api("nn")(max_pool)


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    def avg_pool(
        x: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PaddingLike = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Tensor:
        """The mean of each window of (N, C, spatial...)."""

        def pool(x: Tensor) -> Tensor:
            attrs = pooling_attrs(x, kernel_size, stride, padding, 1, ceil_mode)
            counted = padding_pairs(padding if count_include_pad else 0, rank)
            return bind(prims.avg_pool, x, counted=counted, **attrs)

        return over_batch(floating(x), rank, pool)

    avg_pool.__name__ = avg_pool.__qualname__ = f"avg_pool{rank}d"
    return api("nn")(avg_pool)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
