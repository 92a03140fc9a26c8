"""Primitives that apply a sparse matrix along each spatial axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy.sparse import csr_array

from opwire import prims
from opwire.prims.core import Primitive
from opwire.prims.layout import Layout, Shape
from opwire.prims.resampling import ResamplingMode, Zooms
from opwire.prims.window import Padding
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.reference.window import counted_taps
from opwire_kernels.table import kernel

# A sparse (outputs, inputs) array of float64.
Matrix: TypeAlias = Any
# The slope of the cubic convolution kernel at distance 1, as PyTorch and OpenCV choose it.
_CUBIC_SLOPE = -0.75


def _matrix(taps: Array, weights: Any, inputs: int) -> Matrix:
    """From the (outputs, taps) inputs that are read. Taps of no weight are dropped."""
    rows, taps, weights = np.broadcast_arrays(np.arange(len(taps))[:, None], taps, weights)
    used = weights != 0
    return csr_array((weights[used], (rows[used], taps[used])), (len(taps), inputs))


def _nearest(inputs: int, outputs: int, mode: ResamplingMode, zoom: float) -> Array:
    halves = 2 * np.arange(outputs) + (mode == "nearest-exact")
    read = halves / (2 * zoom) if zoom else halves * inputs // (2 * outputs)
    return np.asarray(np.minimum(read, inputs - 1), np.int64)


def _cubic(distance: Array) -> Any:
    near = ((_CUBIC_SLOPE + 2) * distance - (_CUBIC_SLOPE + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, _CUBIC_SLOPE * (distance - 1) * (distance - 2) ** 2)


def _interpolation(
    inputs: int, outputs: int, mode: ResamplingMode, align_corners: bool, zoom: float
) -> Matrix:
    if mode.startswith("nearest"):
        return _matrix(_nearest(inputs, outputs, mode, zoom)[:, None], 1.0, inputs)
    output = np.arange(outputs)[:, None]
    if mode == "area":
        first, end = output * inputs // outputs, -((output + 1) * inputs // -outputs)
        covered = first + np.arange((end - first).max())
        return _matrix(covered, (covered < end) / (end - first), inputs)
    if align_corners:
        place = output * (inputs - 1) / max(outputs - 1, 1)
    else:
        place = ((output + 0.5) / zoom if zoom else (output + 0.5) * inputs / outputs) - 0.5
    taps = np.floor(place) + ((0, 1) if mode == "linear" else (-1, 0, 1, 2))
    weights = 1 - abs(taps - place) if mode == "linear" else _cubic(abs(taps - place))
    return _matrix(np.clip(taps, 0, inputs - 1).astype(np.int64), weights, inputs)


def _resampling(
    source: Shape, *, extents: Shape, mode: ResamplingMode, align_corners: bool, zooms: Zooms
) -> list[Matrix]:
    return [
        _interpolation(inputs, outputs, mode, align_corners, zoom)
        for inputs, outputs, zoom in zip(source, extents, zooms, strict=True)
    ]


def _resampling_transposed(source: Shape, *, extents: Shape, **attrs: Any) -> list[Matrix]:
    return [matrix.T.tocsr() for matrix in _resampling(extents, extents=source, **attrs)]


def _averaging_transposed(
    source: Shape,
    *,
    extents: Shape,
    window: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    counted: Padding,
) -> list[Matrix]:
    matrices = []
    counts = counted_taps(extents, source, window, stride, padding, dilation, counted)
    for axis, extent in enumerate(extents):
        starts = np.arange(source[axis]) * stride[axis] - padding[axis][0]
        taps = starts[:, None] + np.arange(window[axis]) * dilation[axis]
        weights = ((taps >= 0) & (taps < extent)) / np.maximum(counts[axis], 1)[:, None]
        matrices.append(_matrix(taps, weights, extent).T.tocsr())
    return matrices


# Called as `matrices(spatial extents of the input, **attrs)`.
MATRICES: dict[Primitive, Callable[..., list[Matrix]]] = {
    prims.resample: _resampling,
    prims.resample_transpose: _resampling_transposed,
    prims.avg_pool_transpose: _averaging_transposed,
}


def most_terms(x: Layout, out: Layout, window: Shape | None) -> int:
    """A bound on the size of the matrices."""
    if window:
        return sum(map(math.prod, zip(x.shape[2:], window, strict=True))) + sum(out.shape[2:])
    return 4 * sum((*x.shape[2:], *out.shape[2:]))


def shrinking_first(source: Shape, target: Shape) -> list[int]:
    """An order of the axes in which no step is larger than both the input and the result."""
    return sorted(range(len(source)), key=lambda axis: target[axis] / source[axis])


def _separable_bytes(x: Layout, *, out: Layout, window: Shape | None = None, **_: object) -> int:
    return 4 * max(x.size, out.size) * max(x.dtype.itemsize, 4) + 96 * most_terms(x, out, window)


def _apply(matrices: Sequence[Matrix], x: Array, out: Array) -> None:
    x = widened(x)
    for axis in shrinking_first(x.shape[2:], out.shape[2:]):
        lines = np.moveaxis(x, axis + 2, 0)
        mixed = matrices[axis].astype(x.dtype) @ lines.reshape(len(lines), -1)
        x = np.moveaxis(mixed.reshape(-1, *lines.shape[1:]), 0, axis + 2)
    store(out, x)


@kernel(prims.resample, temporaries=_separable_bytes)
def resample(x: Array, *, out: Array, mode: ResamplingMode, zooms: Zooms, **attrs: Any) -> None:
    if not mode.startswith("nearest"):
        return _apply(_resampling(x.shape[2:], mode=mode, zooms=zooms, **attrs), x, out)
    for axis in shrinking_first(x.shape[2:], out.shape[2:]):
        read = _nearest(x.shape[axis + 2], out.shape[axis + 2], mode, zooms[axis])
        # `take` is the quicker, but begins by copying all of any other array.
        x = (
            x.take(read, axis + 2)
            if x.flags.c_contiguous
            else x[(slice(None),) * (axis + 2) + (read,)]
        )
    return store(out, x)


@kernel(prims.resample_transpose, temporaries=_separable_bytes)
def resample_transpose(y: Array, *, out: Array, **attrs: Any) -> None:
    _apply(_resampling_transposed(y.shape[2:], **attrs), y, out)


@kernel(prims.avg_pool_transpose, temporaries=_separable_bytes)
def avg_pool_transpose(y: Array, *, out: Array, **attrs: Any) -> None:
    _apply(_averaging_transposed(y.shape[2:], **attrs), y, out)
