"""Primitives that read (N, C, H, W) images at places that other tensors give."""

import math
from typing import Literal, TypeAlias

from opwire.prims import dtypes
from opwire.prims.core import (
    primitive,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
)
from opwire.prims.layout import Layout, Shape, Spec, check_shape
from opwire.prims.window import Padding, conv, conv_work
from opwire.prims.work import PER_ELEMENT

RegionMethod: TypeAlias = Literal["bilinear", "position_sensitive"]

# Samples cost time and no memory, so nothing else would bound them.
MAX_BIN_SAMPLES = 1024


def _pooled_regions(
    x: Spec, regions: Spec, bins: Shape, method: RegionMethod, samples: int
) -> Spec:
    require_dtype("x", x, dtypes.FLOATING)
    require_rank("x", x, 4, 4)
    require_dtype("regions", regions, frozenset({dtypes.accumulator(x.dtype)}))
    require_rank("regions", regions, 2, 2)
    require_shape("regions", regions, (regions.shape[0], 5))
    if len(bins) != 2 or min(bins) < 1:
        raise ValueError(f"the pooled size is {bins}; expected two positive integers")
    if not 0 <= samples <= MAX_BIN_SAMPLES:
        raise ValueError(f"samples is {samples}; expected 0 to {MAX_BIN_SAMPLES}")
    planes = bins[0] * bins[1] if method == "position_sensitive" else 1
    if x.shape[1] % planes:
        raise ValueError(f"x has {x.shape[1]} channels; expected a multiple of {planes}")
    return Spec(x.dtype, (regions.shape[0], x.shape[1] // planes, *bins))


def _roi_work(images: Layout, pooled: Layout, samples: int) -> int:
    """A region may cover its whole image."""
    return PER_ELEMENT * (pooled.size * samples**2 + pooled.shape[0] * math.prod(images.shape[1:]))


@primitive(work=lambda x, regions, *, out, samples, **_: _roi_work(x, out, samples))
def roi_pool(x: Spec, regions: Spec, *, bins: Shape, method: RegionMethod, samples: int) -> Spec:
    """The mean of `x` over each bin of each region (image, left, top, width, height).

    "bilinear" reads `samples` evenly spaced points along each axis of a bin, or for 0 as many as
    the bin has pixels. Points more than a pixel outside count as 0, and the rest move inside.
    "position_sensitive" takes the whole pixels that a bin touches, and each bin of an output
    channel has an input channel of its own. A region that is not finite gives zeros.

    An image out of range fails the call, unless it is position-sensitive and no bin has a pixel.
    """
    return _pooled_regions(x, regions, bins, method, samples)


@primitive(work=lambda pooled, regions, *, out, samples, **_: _roi_work(out, pooled, samples))
def roi_spread(
    pooled: Spec, regions: Spec, *, shape: Shape, method: RegionMethod, samples: int
) -> Spec:
    """The transpose of `roi_pool` from images of `shape`."""
    check_shape(shape)
    require_rank("pooled", pooled, 4, 4)
    x = Spec(pooled.dtype, shape)
    expected = _pooled_regions(x, regions, pooled.shape[2:], method, samples)
    require_shape("pooled", pooled, expected.shape)
    return x


@primitive(work=lambda x, offsets, weight, *_, out, **__: conv_work(out[0], weight))
def deform_conv(
    x: Spec,
    offsets: Spec,
    weight: Spec,
    bias: Spec | None = None,
    *,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> tuple[Spec, Spec]:
    """`conv` with each tap moved and read bilinearly, and the (N, Ho, kh, Wo, kw, C) samples.

    `offsets` is (N, 2 or 3, G, kh, kw, Ho, Wo): the moves along x and along y, and then a factor,
    for each of G equal runs of channels. Pixels outside the image are 0, and so is a sample whose
    move is not finite.
    """
    require_dtype("x", x, dtypes.FLOATING - dtypes.HALF)
    require_same_dtype(x=x, offsets=offsets)
    require_rank("x", x, 4, 4)
    require_rank("offsets", offsets, 7, 7)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    (out,) = conv.infer([x, weight] if bias is None else [x, weight, bias], geometry)
    (batch, channels), (parts, runs) = x.shape[:2], offsets.shape[1:3]
    if parts not in (2, 3) or not runs or channels % runs:
        raise ValueError(
            f"offsets has shape {offsets.shape}; "
            f"expected 2 or 3 parts for each of a number of groups that divides {channels}"
        )
    (kh, kw), (height, width) = weight.shape[2:], out.shape[2:]
    require_shape("offsets", offsets, (batch, parts, runs, kh, kw, height, width))
    return out, Spec(x.dtype, (batch, height, kh, width, kw, channels))
