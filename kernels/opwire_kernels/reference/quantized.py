import numpy as np

from opwire import prims
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.reference.stoppable import checked, matrix_product
from opwire_kernels.table import kernel

# The weight is expanded an even number of rows at a time, with about this many elements.
_BLOCK = 2**18


def _block_rows(depth: int) -> int:
    return 2 * max(_BLOCK // 2 // max(depth, 1), 1)


def _temporaries(x: Layout, *_: Layout, out: Layout, **__: object) -> int:
    rows = min(_block_rows(x.shape[1]), out.shape[1])
    return 8 * (4 * x.size + 4 * rows * x.shape[1] + 2 * rows * x.shape[0])


def _integers(weight: Array, start: int, stop: int, depth: int, bits: int) -> Array:
    if bits == 8:
        return weight[start:stop]
    axis = int(weight.shape[1] != depth)
    pairs = weight[start:stop] if axis else weight[start // 2 : stop // 2]
    return np.stack([pairs << 4 >> 4, pairs >> 4], axis + 1).reshape(stop - start, depth)


def _rounded(x: Array, size: int) -> Array:
    largest = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[1], size), 1)
    steps = largest[:, np.arange(x.shape[1]) // size] / prims.LARGEST_ACTIVATION
    whole = np.rint(x / np.where(steps == 0, 1, steps))
    return np.clip(whole, -prims.LARGEST_ACTIVATION, prims.LARGEST_ACTIVATION) * steps  # type: ignore[no-any-return]


@kernel(prims.quantized_matmul, temporaries=_temporaries)
def quantized_matmul(
    x: Array,
    weight: Array,
    *rest: Array,
    out: Array,
    bits: int,
    group_size: int,
    shift: str,
    activation_group_size: int,
) -> None:
    x, depth, outputs = widened(x), x.shape[1], out.shape[1]
    if activation_group_size and depth:
        x = _rounded(x, activation_group_size)
    count, group_of = 1 if shift == "none" else 2, np.arange(depth) // group_size
    by_group = [
        np.broadcast_to(y, (outputs, max(-(-depth // group_size), 1))) for y in rest[:count]
    ]
    for start in checked(range(0, outputs, _block_rows(depth))):
        stop = min(start + _block_rows(depth), outputs)
        values = _integers(weight, start, stop, depth, bits).astype(x.dtype)
        scales, *shifts = (y[start:stop].astype(x.dtype)[:, group_of] for y in by_group)
        if shift == "zero_points":
            values -= shifts[0]
        values *= scales
        if shift == "offsets":
            values += shifts[0]
        sums = matrix_product(x, values.T)
        for bias in rest[count:]:
            sums += bias[start:stop].astype(x.dtype)
        store(out[:, start:stop], sums)
