"""Region pooling as two sparse products: one over the rows of the images, one over the columns."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from opwire import prims
from opwire.prims.layout import Layout, Shape
from opwire.prims.regions import RegionMethod
from opwire.prims.window import Padding
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.errors import image_error
from opwire_kernels.reference.stoppable import checked, matrix_product
from opwire_kernels.table import kernel

_LEAST_CHUNK_ELEMENTS = 2**18


def _pixel_ranges(start: Array, size: Array, bins: int, extent: int) -> tuple[Array, Array]:
    """The first pixel of each bin, and the one after its last."""
    edges = start[:, None] + np.arange(bins + 1, dtype=start.dtype) * (size / bins)[:, None]
    return np.floor(edges[:, :-1]).clip(0, extent), np.ceil(edges[:, 1:]).clip(0, extent)


def checked_regions(
    regions: Array, shape: Shape, bins: Shape, method: RegionMethod
) -> tuple[Array, Array]:
    """The image of each region, or -1 if it reads none, and a private copy of the regions."""
    regions = np.array(regions, order="C")
    reads = np.isfinite(regions[:, 1:]).all(1) & all(shape[2:])
    outside = ~((regions[:, 0] >= 0) & (regions[:, 0] < np.float64(shape[0])))
    if method == "position_sensitive" and outside.any():
        for count, extent, column in zip(bins, shape[2:], (2, 1), strict=True):
            first, end = _pixel_ranges(regions[:, column], regions[:, column + 2], count, extent)
            reads &= (first < end).any(1)
        outside &= reads
    if outside.any():
        raise image_error(regions[outside.argmax(), 0], shape[0])
    return np.where(reads, regions[:, 0], -1).astype(np.int64), regions


def _pixel_weights(start: Array, size: Array, bins: int, extent: int) -> Array:
    first, end = (edge[..., None] for edge in _pixel_ranges(start, size, bins, extent))
    pixels = np.arange(extent)
    return np.where((first <= pixels) & (pixels < end), 1 / (end - first), 0)


def _bilinear_weights(start: Array, size: Array, bins: int, extent: int, samples: int) -> Array:
    step = size.astype(np.float64)[:, None, None] / bins
    low = start[:, None, None] + np.arange(bins)[:, None] * step
    count = np.full_like(step, samples) if samples else np.ceil(size / bins)[:, None, None]
    gap = step / count
    # However large the bin, adaptive samples are over half a pixel apart, so few fall inside.
    skipped = 0 if samples else np.floor((-1 - low) / gap - 0.5).clip(0)
    numbers = skipped + np.arange(samples or int(count.max().clip(0, 2 * extent + 6)))
    points = low + (numbers + 0.5) * gap
    region, bin_, _ = inside = np.nonzero((numbers < count) & (points >= -1) & (points <= extent))
    fraction, whole = np.modf(points[inside].clip(0, extent - 1))
    weights = np.zeros((len(start), bins, extent + 1))
    for pixel, share in ((whole, 1 - fraction), (whole + 1, fraction)):
        np.add.at(weights, (region, bin_, pixel.astype(np.intp)), share / count[region, 0, 0])
    return weights[..., :extent]


def _region_elements(shape: Shape, bins: Shape, samples: int) -> int:
    """Roughly the most elements of a temporary that one region accounts for."""
    rows = bins[0] * max(shape[1], 4 * bins[1]) * max(shape[3], bins[1])
    return rows + 4 * max(bins) * (2 * max(shape[2:]) + 6 + samples)


def _region_bytes(images: Layout, regions: Layout, pooled: Layout, samples: int) -> int:
    each = _region_elements(images.shape, pooled.shape[2:], samples)
    chunk = min(max(images.size, _LEAST_CHUNK_ELEMENTS, each), each * regions.shape[0])
    return 16 * (images.size + 2 * chunk + regions.size) + 8 * regions.size * max(pooled.shape[2:])


def _planes(bins: Shape, method: RegionMethod) -> Shape:
    """How many input channels a channel of the result has for its rows, and for its columns."""
    return bins if method == "position_sensitive" else (1, 1)


def _products(
    regions: Array, shape: Shape, bins: Shape, method: RegionMethod, samples: int
) -> Iterator[tuple[Array, Any, Any]]:
    """For each chunk of regions, their numbers and the matrices that pool rows and columns."""

    def weights(start: Array, size: Array, axis: int) -> Array:
        if method == "bilinear":
            return _bilinear_weights(start, size, bins[axis], shape[2 + axis], samples)
        return _pixel_weights(start, size, bins[axis], shape[2 + axis])

    def matrix(blocks: Array, starts: Array, width: int) -> Any:
        """Row k holds blocks[k] from column starts[k] on."""
        row, pixel = np.nonzero(blocks)
        values = blocks[row, pixel].astype(regions.dtype)
        return csr_array((values, (row, starts.ravel()[row] + pixel)), (len(blocks), width))

    images, regions = checked_regions(regions, shape, bins, method)
    batch, _, height, width = shape
    tall, wide = _planes(bins, method)
    reading = np.flatnonzero(images >= 0)
    room = max(math.prod(shape), _LEAST_CHUNK_ELEMENTS)
    chunk = max(room // _region_elements(shape, bins, samples), 1)
    for at in checked(range(0, len(reading), chunk)):
        chosen = reading[at : at + chunk]
        _, left, top, across, down = regions[chosen].T
        starts = (images[chosen, None] * tall + np.arange(bins[0]) % tall) * height
        rows = matrix(weights(top, down, 0).reshape(-1, height), starts, batch * tall * height)
        lines = len(chosen) * bins[0]
        starts = (np.arange(lines)[:, None] * wide + np.arange(bins[1]) % wide) * width
        blocks = weights(left, across, 1).repeat(bins[0], 0).reshape(-1, width)
        yield chosen, rows, matrix(blocks, starts, lines * wide * width)


@kernel(
    prims.roi_pool,
    temporaries=lambda x, regions, *, out, samples, **_: _region_bytes(x, regions, out, samples),
)
def roi_pool(
    x: Array, regions: Array, *, out: Array, bins: Shape, method: RegionMethod, samples: int
) -> None:
    channels = out.shape[1]
    split = x.reshape(len(x), channels, *_planes(bins, method), *x.shape[2:])
    pixels = np.ascontiguousarray(widened(split).transpose(0, 2, 4, 3, 5, 1))
    out[...] = 0
    for chosen, rows, columns in _products(regions, x.shape, bins, method, samples):
        lines = rows @ pixels.reshape(rows.shape[1], -1)
        pooled = columns @ lines.reshape(-1, channels)
        out[chosen] = pooled.reshape(-1, *bins, channels).transpose(0, 3, 1, 2)


@kernel(
    prims.roi_spread,
    temporaries=lambda y, regions, *, out, samples, **_: _region_bytes(out, regions, y, samples),
)
def roi_spread(
    pooled: Array, regions: Array, *, out: Array, shape: Shape, method: RegionMethod, samples: int
) -> None:
    channels, bins = pooled.shape[1], pooled.shape[2:]
    tall, wide = _planes(bins, method)
    pixels = np.zeros((shape[0], tall, shape[2], wide, shape[3], channels), regions.dtype)
    for chosen, rows, columns in _products(regions, shape, bins, method, samples):
        lines = columns.T @ widened(pooled[chosen]).transpose(0, 2, 3, 1).reshape(-1, channels)
        pixels += (rows.T @ lines.reshape(rows.shape[0], -1)).reshape(pixels.shape)
    store(out, pixels.transpose(0, 5, 1, 3, 2, 4).reshape(shape))


def _neighbours(
    moves: Array, extent: int, step: int, before: int, gap: int
) -> list[tuple[Array, Array]]:
    """The two pixels that (..., position, tap) moves lead to, as (index, weight).

    Those outside the image get the index `extent`.
    """
    positions, taps = moves.shape[-2:]
    unmoved = np.arange(positions)[:, None] * step + np.arange(taps) * gap - before
    whole = np.floor(moves)
    fraction, first = np.nan_to_num(moves - whole), unmoved + whole.astype(np.float64)
    return [
        (np.where((pixel >= 0) & (pixel < extent), pixel, extent).astype(np.intp), weight)
        for pixel, weight in ((first, 1 - fraction), (first + 1, fraction))
    ]


def _deform_bytes(
    x: Layout, offsets: Layout, weight: Layout, *_: Layout, out: tuple[Layout, ...], **__: object
) -> int:
    bordered = x.dtype.itemsize * x.shape[0] * x.shape[1] * (x.shape[2] + 1) * (x.shape[3] + 1)
    return bordered + 64 * offsets.size + weight.nbytes + out[0].nbytes + 3 * out[1].nbytes


@kernel(prims.deform_conv, temporaries=_deform_bytes)
def deform_conv(
    x: Array,
    offsets: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    out: tuple[Array, Array],
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> None:
    result, samples = out
    batch, channels, height, width = x.shape
    runs = offsets.shape[2]
    bordered = np.zeros((batch, runs, height + 1, width + 1, channels // runs), x.dtype)
    split = x.reshape(batch, runs, channels // runs, height, width)
    bordered[:, :, :-1, :-1] = split.transpose(0, 1, 3, 4, 2)
    # Each is (N, G, Ho, kh, Wo, kw).
    across, down, *factor = offsets.transpose(1, 0, 2, 5, 3, 6, 4)
    down = down.transpose(0, 1, 4, 5, 2, 3)
    rows = [
        [part.transpose(0, 1, 4, 5, 2, 3) for part in neighbour]
        for neighbour in _neighbours(down, height, stride[0], padding[0][0], dilation[0])
    ]
    columns = _neighbours(across, width, stride[1], padding[1][0], dilation[1])
    image, run = np.indices((batch, runs, 1, 1, 1, 1), sparse=True)[:2]
    total = np.zeros((*across.shape, channels // runs), x.dtype)
    for (row, row_weight), (column, column_weight) in checked(product(rows, columns)):
        total += bordered[image, run, row, column] * (row_weight * column_weight)[..., None]
    if factor:
        total *= factor[0][..., None]
    samples[...] = np.moveaxis(total, 1, -2).reshape(samples.shape)
    weigh_samples(samples, weight, bias, result=result, groups=groups)


def weigh_samples(
    samples: Array, weight: Array, bias: Array | None = None, *, result: Array, groups: int
) -> None:
    terms, positions = weight[:1].size, result.shape[2] * result.shape[3]
    if result.size:
        patches = samples.transpose(0, 5, 2, 4, 1, 3).reshape(len(result), groups, terms, positions)
        filters = weight.reshape(groups, len(weight) // groups, terms)
        result[...] = matrix_product(filters, patches).reshape(result.shape)
    if bias is not None:
        result += bias[:, None, None]
