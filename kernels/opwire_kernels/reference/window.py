import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.dtypes import accumulator
from opwire.prims.layout import Layout, Shape, dense
from opwire.prims.window import Padding, window_positions
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.reference.stoppable import checked, matrix_product, reduced
from opwire_kernels.table import kernel


def windows(
    x: Array, window: Shape, stride: Shape, padding: Padding, dilation: Shape, fill: float = 0
) -> Array:
    """A (N, C, positions..., taps...) view of `x` padded with `fill`."""
    padded = np.pad(x, ((0, 0), (0, 0), *padding), constant_values=x.dtype.type(fill))
    spans = tuple((taps - 1) * gap + 1 for taps, gap in zip(window, dilation, strict=True))
    every = sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
    return every[tuple(slice(None, None, step) for step in (1, 1, *stride, *dilation))]


def by_group(x: Array, groups: int) -> Array:
    """A weight or one sample, widened, as a matrix for each group of its first axis."""
    return widened(x).reshape(groups, len(x) // groups, math.prod(x.shape[1:]))


def patch_columns(
    x: Array, window: Shape, stride: Shape, padding: Padding, dilation: Shape, groups: int
) -> Iterator[Array]:
    """For each sample, a (groups, channels · taps, positions) array of what its windows hold."""
    rank, depth = len(window), x.shape[1] // groups * math.prod(window)
    patches = windows(widened(x), window, stride, padding, dilation)
    for sample in checked(np.moveaxis(patches, range(-rank, 0), range(2, 2 + rank))):
        yield sample.reshape(groups, depth, math.prod(sample.shape[-rank:]))


def counted_taps(
    extents: Shape,
    positions: Shape,
    window: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    counted: Padding,
) -> list[Array]:
    """For each axis, its factor in the divisor of `avg_pool` at each output position."""
    counts = []
    for axis, extent in enumerate(extents):
        starts = np.arange(positions[axis]) * stride[axis] - padding[axis][0]
        edges = np.array([[-counted[axis][0]], [extent + counted[axis][1]]])
        taps_before = np.clip(-((starts - edges) // dilation[axis]), 0, window[axis])
        counts.append(taps_before[1] - taps_before[0])
    return counts


def padded_bytes(x: Layout, *_inputs: Layout, out: Layout, padding: Padding, **_: object) -> int:
    extents = (extent + sum(pair) for extent, pair in zip(x.shape[2:], padding, strict=True))
    return (math.prod((*x.shape[:2], *extents)) + x.size + 2 * out.size) * max(x.dtype.itemsize, 4)


def conv_bytes(
    x: Layout, weight: Layout, *_bias: Layout, out: Layout, padding: Padding, **_: object
) -> int:
    patches = math.prod((x.shape[1], *weight.shape[2:], *out.shape[2:]))
    extra = (patches + weight.size) * max(x.dtype.itemsize, 4)
    return padded_bytes(x, out=out, padding=padding) + extra


@kernel(prims.conv, temporaries=conv_bytes)
def conv(
    x: Array, weight: Array, bias: Array | None = None, *, out: Array, groups: int, **geometry: Any
) -> None:
    filters = by_group(weight, groups)
    samples = patch_columns(x, weight.shape[2:], groups=groups, **geometry)
    for columns, result in zip(samples, out, strict=True):
        sums = matrix_product(filters, columns).reshape(result.shape)
        if bias is not None:
            sums += widened(bias).reshape(-1, *[1] * (x.ndim - 2))
        store(result, sums)


def _over_taps(ufunc: np.ufunc, patches: Array, window: Shape) -> Array:
    """Reduce the tap axes, with the longer of the two loops inside NumPy."""
    taps = tuple(range(patches.ndim - len(window), patches.ndim))
    if math.prod(window) ** 2 > patches.size // 64:
        return reduced(ufunc, patches, taps).squeeze(taps)
    return reduce(ufunc, (patches[(..., *tap)] for tap in checked(np.ndindex(window))))


def _lowest(x: Array) -> float:
    return np.iinfo(x.dtype).min if x.dtype in dtypes.INTEGRAL else -np.inf


@kernel(prims.max_pool, temporaries=padded_bytes)
def max_pool(x: Array, *, out: Array, window: Shape, **geometry: Any) -> None:
    patches = windows(widened(x), window, fill=_lowest(x), **geometry)
    store(out, _over_taps(np.maximum, patches, window))


@kernel(prims.avg_pool, temporaries=padded_bytes)
def avg_pool(x: Array, *, out: Array, window: Shape, counted: Padding, **geometry: Any) -> None:
    sums = _over_taps(np.add, windows(widened(x), window, **geometry), window)
    counts = counted_taps(x.shape[2:], out.shape[2:], window, counted=counted, **geometry)
    store(out, sums / reduce(np.multiply.outer, counts).astype(sums.dtype))


def _tap_positions(positions: Shape, window: Shape, extents: Shape, **geometry: Any) -> Array:
    """The (positions..., taps...) row-major places in a channel. Padding is one past the last."""
    size = math.prod(extents)
    places = np.arange(size).reshape(1, 1, *extents)
    return windows(places, window, fill=size, **geometry)[0, 0].reshape(*positions, -1)  # type: ignore[no-any-return]


def _add_at(places: Array, values: Array, out: Array) -> None:
    """Sum one sample's (C, ...) values at their places in the channels of `out`, in float64."""
    pitch = out[0].size + 1
    everywhere = places + np.arange(len(out)).reshape(-1, *[1] * (values.ndim - 1)) * pitch
    sums = np.bincount(everywhere.ravel(), values.ravel(), len(out) * pitch)
    out[...] = sums.reshape(-1, pitch)[:, :-1].reshape(out.shape)


def _transpose_bytes(y: Layout, weight: Layout, *_: Layout, out: Layout, **attrs: Any) -> int:
    return 8 * conv_bytes(out, weight, out=y, **attrs)


@kernel(prims.conv_transpose, temporaries=_transpose_bytes)
def conv_transpose(
    y: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    out: Array,
    extents: Shape,
    groups: int,
    **geometry: Any,
) -> None:
    filters = by_group(weight, groups).mT
    places = _tap_positions(y.shape[2:], weight.shape[2:], extents, **geometry)
    places = np.ascontiguousarray(np.moveaxis(places, -1, 0))
    sums = np.empty(out.shape[1:], filters.dtype)
    for sample, result in checked(zip(y, out, strict=True)):
        terms = matrix_product(filters, by_group(sample, groups))
        _add_at(places, terms.reshape(-1, *places.shape), sums)
        if bias is not None:
            sums += widened(bias).reshape(-1, *[1] * len(extents))
        store(result, sums)


def _weight_gradient_bytes(x: Layout, y: Layout, *, out: Layout, **attrs: Any) -> int:
    return 2 * conv_bytes(x, out, out=y, **attrs)


@kernel(prims.conv_weight_gradient, temporaries=_weight_gradient_bytes)
def conv_weight_gradient(x: Array, y: Array, *, out: Array, groups: int, **geometry: Any) -> None:
    sums = np.zeros(out.shape, dtypes.accumulator(out.dtype))
    for columns, sample in zip(patch_columns(x, groups=groups, **geometry), y, strict=True):
        sums += matrix_product(by_group(sample, groups), columns.mT).reshape(out.shape)
    store(out, sums)


def _winners(sample: Array, places: Array) -> Array:
    """For each channel and window, the place of the first largest tap."""
    size = sample[0].size
    taps = _flat_channels(sample, _lowest(sample))[:, places]
    wins = ((taps == taps.max(-1, keepdims=True)) | (taps != taps)) & (places < size)
    return np.take_along_axis(places[None], wins.argmax(-1)[..., None], -1)[..., 0]


def _flat_channels(sample: Array, padding: float) -> Array:
    flat = widened(sample).reshape(len(sample), sample[0].size)
    return np.pad(flat, ((0, 0), (0, 1)), constant_values=flat.dtype.type(padding))


def _routing_bytes(
    x: Layout, *_: Layout, out: Layout, window: Shape, padding: Padding, **geometry: Shape
) -> int:
    positions = window_positions(x.shape[2:], window, padding=padding, **geometry)
    sample = dense(dtypes.float64, (1, *x.shape[1:]))
    taps = math.prod((x.shape[1] + 1, *positions, *window))
    return 48 * taps + 2 * padded_bytes(sample, out=sample, padding=padding)


@kernel(prims.max_pool_gather, temporaries=_routing_bytes)
def max_pool_gather(x: Array, values: Array, *, out: Array, **geometry: Any) -> None:
    places = _tap_positions(out.shape[2:], extents=x.shape[2:], **geometry)
    for sample, source, result in checked(zip(x, values, out, strict=True)):
        won = _winners(sample, places).reshape(len(sample), -1)
        store(result, np.take_along_axis(_flat_channels(source, 0), won, 1).reshape(result.shape))


@kernel(prims.max_pool_scatter, temporaries=_routing_bytes)
def max_pool_scatter(x: Array, y: Array, *, out: Array, **geometry: Any) -> None:
    places = _tap_positions(y.shape[2:], extents=x.shape[2:], **geometry)
    for sample, source, result in checked(zip(x, y, out, strict=True)):
        _add_at(_winners(sample, places), widened(source), result)


def _adaptive_bytes(x: Layout, *, out: Layout, extents: Shape) -> int:
    taps = math.prod(n + 2 * m for n, m in zip(x.shape[2:], extents, strict=True))
    return 48 * (x.shape[1] + 1) * taps


@kernel(prims.adaptive_argmax, temporaries=_adaptive_bytes)
def adaptive_argmax(x: Array, *, out: Array, extents: Shape) -> None:
    places = np.zeros((1,) * 2 * len(extents), np.int64)
    for axis, (inputs, outputs) in enumerate(zip(x.shape[2:], extents, strict=True)):
        output = np.arange(outputs)[:, None]
        first, last = output * inputs // outputs, ((output + 1) * inputs - 1) // outputs
        # A short window is filled up with its last element.
        taps = np.minimum(first + np.arange((last - first).max() + 1), last)
        others = tuple(a for a in range(places.ndim) if a % len(extents) != axis)
        places = places * inputs + np.expand_dims(taps, others)
    for sample, result in checked(zip(x, out, strict=True)):
        result[...] = _winners(sample, places.reshape(*extents, -1))


def _padded_image_bytes(x: Layout, *, padding: Padding, **_: object) -> int:
    return padded_bytes(x, out=x, padding=padding)


@kernel(prims.im2col, temporaries=_padded_image_bytes)
def im2col(x: Array, *, out: Array, **geometry: Any) -> None:
    rank = x.ndim - 2
    taps_first = np.moveaxis(windows(x, **geometry), range(-rank, 0), range(2, 2 + rank))
    out.reshape(taps_first.shape, copy=False)[...] = taps_first


def _sum_bytes(_columns: Layout, *, out: Layout, padding: Padding, **_: object) -> int:
    return _padded_image_bytes(out, padding=padding)


@kernel(prims.col2im, temporaries=_sum_bytes)
def col2im(
    columns: Array,
    *,
    out: Array,
    extents: Shape,
    window: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
) -> None:
    rank, positions = len(window), window_positions(extents, window, stride, padding, dilation)
    parts = columns.reshape(*out.shape[:2], *window, *positions)
    # Taps and positions play the same part, so the loop here runs over the fewer.
    if math.prod(window) > math.prod(positions):
        parts = np.moveaxis(parts, range(-rank, 0), range(2, 2 + rank))
        window, dilation, positions, stride = positions, stride, window, dilation
    sums = np.pad(np.zeros(out.shape, accumulator(out.dtype)), ((0, 0), (0, 0), *padding))
    for tap in checked(np.ndindex(window)):
        reached = (
            slice(index * gap, index * gap + count * step, step)
            for index, gap, count, step in zip(tap, dilation, positions, stride, strict=True)
        )
        sums[:, :, *reached] += parts[:, :, *tap]
    image = (slice(before, before + n) for (before, _), n in zip(padding, extents, strict=True))
    store(out, sums[:, :, *image])
