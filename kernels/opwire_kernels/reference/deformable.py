from itertools import product

import numpy as np

from opwire import prims
from opwire.prims.layout import Layout, Shape
from opwire.prims.window import Padding
from opwire_kernels.arrays import Array
from opwire_kernels.reference.stoppable import checked, matrix_product
from opwire_kernels.table import kernel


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
