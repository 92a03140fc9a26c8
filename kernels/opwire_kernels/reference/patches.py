import math

import numpy as np

from opwire import prims
from opwire.prims.dtypes import accumulator
from opwire.prims.layout import Layout, Shape
from opwire.prims.window import Padding, window_positions
from opwire_kernels.arrays import Array, store
from opwire_kernels.reference.stoppable import checked
from opwire_kernels.reference.window import padded_bytes, windows
from opwire_kernels.table import kernel


def _padded_image_bytes(x: Layout, *, padding: Padding, **_: object) -> int:
    return padded_bytes(x, out=x, padding=padding)


@kernel(prims.im2col, temporaries=_padded_image_bytes)
def im2col(
    x: Array, *, out: Array, window: Shape, stride: Shape, padding: Padding, dilation: Shape
) -> None:
    rank = len(window)
    patches = windows(x, window, stride, padding, dilation)
    taps_first = np.moveaxis(patches, range(-rank, 0), range(2, 2 + rank))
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
