import math
from collections.abc import Iterator
from functools import reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape
from opwire.prims.window import Padding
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
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    out: Array,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> None:
    filters = by_group(weight, groups)
    samples = patch_columns(x, weight.shape[2:], stride, padding, dilation, groups)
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


@kernel(prims.max_pool, temporaries=padded_bytes)
def max_pool(
    x: Array, *, out: Array, window: Shape, stride: Shape, padding: Padding, dilation: Shape
) -> None:
    lowest = np.iinfo(x.dtype).min if x.dtype in dtypes.INTEGRAL else -np.inf
    patches = windows(widened(x), window, stride, padding, dilation, lowest)
    store(out, _over_taps(np.maximum, patches, window))


@kernel(prims.avg_pool, temporaries=padded_bytes)
def avg_pool(
    x: Array,
    *,
    out: Array,
    window: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    counted: Padding,
) -> None:
    sums = _over_taps(np.add, windows(widened(x), window, stride, padding, dilation), window)
    counts = counted_taps(x.shape[2:], out.shape[2:], window, stride, padding, dilation, counted)
    store(out, sums / reduce(np.multiply.outer, counts).astype(sums.dtype))
