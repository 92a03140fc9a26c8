"""Pooling. The stride defaults to the kernel size."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.ordering import following_channels
from opwire.array_api.promotion import floating, tensor
from opwire.array_api.tensor import Tensor
from opwire.nn.geometry import (
    PaddingLike,
    PerAxis,
    for_each_rank,
    over_batch,
    padding_pairs,
    per_axis,
)
from opwire.prims.core import require_rank
from opwire.prims.layout import Shape

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d",
    "max_pool1d", "max_pool2d", "max_pool3d",
]  # fmt: skip

# As `PerAxis`, where None keeps an axis as it is.
OutputSize: TypeAlias = int | Sequence[int | None]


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


def _max_pool(
    rank: int,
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
        return bind(prims.max_pool, x, **attrs, **following_channels(x))

    return over_batch(tensor(x), rank, pool)


def _avg_pool(
    rank: int,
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
        return bind(prims.avg_pool, x, counted=counted, **attrs, **following_channels(x))

    return over_batch(floating(x), rank, pool)


def _output_extents(x: Tensor, output_size: OutputSize) -> Shape:
    extents = x.shape[2:]
    if isinstance(output_size, Sequence) and len(output_size) == len(extents):
        output_size = [old if n is None else n for n, old in zip(output_size, extents, strict=True)]
    sizes = per_axis("output_size", output_size, len(extents))
    if min(*sizes, *extents) < 1:
        raise ValueError(f"output_size is {sizes} for extents {extents}; expected positive ones")
    return sizes


def _adaptive_avg_pool(rank: int, x: Tensor, output_size: OutputSize) -> Tensor:
    """The means of windows that are placed and sized to give `output_size` of them."""

    def pool(x: Tensor) -> Tensor:
        sizes = _output_extents(x, output_size)
        window, left = zip(*map(divmod, x.shape[2:], sizes), strict=True)
        if not any(left):
            return _avg_pool(rank, x, window)
        attrs = {"mode": "area", "align_corners": False, "zooms": (0.0,) * rank}
        return bind(prims.resample, x, extents=sizes, **attrs)

    return over_batch(floating(x), rank, pool)


def maxima_places(x: Tensor, attrs: dict[str, Any]) -> Tensor:
    """The row-major place in its channel of each window's first largest element."""
    places = xp.arange(math.prod(x.shape[2:]), device=x.device).reshape(x.shape[2:])
    return bind(prims.max_pool_gather, x, xp.broadcast_to(places, x.shape), **attrs)


def _adaptive_maxima(x: Tensor, output_size: OutputSize, with_places: bool) -> list[Tensor]:
    sizes = _output_extents(x, output_size)
    window, left = zip(*map(divmod, x.shape[2:], sizes), strict=True)
    if not any(left):
        attrs = pooling_attrs(x, window, None, 0, 1, False)
        values = bind(prims.max_pool, x, **attrs, **following_channels(x))
        return [values, maxima_places(x, attrs)] if with_places else [values]
    places = bind(prims.adaptive_argmax, x, extents=sizes)
    planes, picks = (y.reshape(*y.shape[:2], math.prod(y.shape[2:])) for y in (x, places))
    return [xp.take_along_axis(planes, picks).reshape(places.shape), places]


def adaptive_max_pool_with_places(
    rank: int, x: Tensor, output_size: OutputSize
) -> tuple[Tensor, Tensor]:
    require_rank("x", x.layout.spec, rank + 1, rank + 2)
    batched = x.ndim == rank + 2
    values, places = _adaptive_maxima(x if batched else x[None], output_size, True)
    return (values, places) if batched else (values[0], places[0])


def _adaptive_max_pool(rank: int, x: Tensor, output_size: OutputSize) -> Tensor:
    """The largest element of windows that are placed and sized to give `output_size` of them."""
    return over_batch(tensor(x), rank, lambda x: _adaptive_maxima(x, output_size, False)[0])


max_pool1d, max_pool2d, max_pool3d = for_each_rank(_max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = for_each_rank(_avg_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = for_each_rank(_adaptive_max_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = for_each_rank(_adaptive_avg_pool)
