"""The transposes of convolution and of max pooling."""

import math
from typing import Any

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape, dense
from opwire.prims.window import Padding, window_positions
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.reference.stoppable import checked, matrix_product
from opwire_kernels.reference.window import (
    by_group,
    conv_bytes,
    padded_bytes,
    patch_columns,
    windows,
)
from opwire_kernels.table import kernel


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
    lowest = np.iinfo(sample.dtype).min if sample.dtype in dtypes.INTEGRAL else -np.inf
    taps = _flat_channels(sample, lowest)[:, places]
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
