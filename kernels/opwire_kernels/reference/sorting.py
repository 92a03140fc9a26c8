import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout
from opwire.prims.sorting import Side
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.table import kernel, wide_copies

_POSITION_BITS = 32


@kernel(prims.sort, temporaries=wide_copies(4))
def sort(x: Array, *, out: Array, axis: int, descending: bool) -> None:
    rows, out_rows = widened(np.moveaxis(x, axis, -1)), np.moveaxis(out, axis, -1)
    ordered = np.sort(rows)[..., :: -1 if descending else 1]
    # The fast sort is not stable, which shows only in the signs of zeros.
    if x.dtype in dtypes.FLOATING and (is_zero := rows == 0).any():
        ordered[ordered == 0] = rows[is_zero]
    store(out_rows, ordered)


def _keys(x: Array) -> Array:
    """New row-major signed integers that are ordered, and equal, as the elements of `x` are."""
    if x.dtype in (dtypes.uint32, dtypes.uint64):
        signed = np.dtype(f"i{x.itemsize}")
        flipped: Array = x.astype(signed, order="C") ^ np.iinfo(signed).min
        return flipped
    if x.dtype not in dtypes.FLOATING:
        return x.astype(np.promote_types(x.dtype, np.int32), order="C")
    values = x.astype(dtypes.accumulator(x.dtype), order="C")
    values += 0  # which turns -0.0 into 0.0
    is_nan, bits = np.isnan(values), values.view(f"i{values.itemsize}")
    highest = np.iinfo(bits.dtype).max
    bits ^= (bits >> (8 * bits.itemsize - 1)) & highest
    bits[is_nan] = highest
    return bits


def _stable_order(keys: Array) -> Array:
    """As NumPy's stable argsort of each row, from its far faster unstable sorts."""
    if keys.shape[-1] >= 2 ** (_POSITION_BITS - 1):
        return np.argsort(keys, kind="stable")
    order = np.argsort(keys)
    ordered = np.sort(keys)
    rises = ordered[:, 1:] != ordered[:, :-1]
    if not rises.all():  # sort the positions within each run of ties
        ranks = np.cumsum(rises, -1, np.int64)
        ranks <<= _POSITION_BITS
        order[:, 1:] |= ranks
        order.sort()
        order &= 2**_POSITION_BITS - 1
    return order


def _smallest_first(keys: Array, count: int) -> Array:
    """The positions in each row of its `count` smallest keys, with no full sort if that is few."""
    length = keys.shape[-1]
    is_few = 2 * count <= length
    if keys.dtype == np.int32 and length <= 2**_POSITION_BITS:
        # With its position in the low bits no two keys tie, so the fast unstable sort will do.
        packed: Array = np.left_shift(keys, _POSITION_BITS, dtype=np.int64)
        packed |= np.arange(length, like=keys)
        if is_few:
            packed.partition(count - 1)
            packed = packed[:, :count].copy()  # CuPy sorts only contiguous rows
        packed.sort()
        packed &= 2**_POSITION_BITS - 1
        return packed[:, :count]
    if not is_few:
        return _stable_order(keys)[:, :count]
    limit = np.partition(keys, count - 1)[:, [count - 1]]
    chosen, tied = keys < limit, keys == limit
    chosen |= tied & (tied.cumsum(-1) <= count - chosen.sum(-1, keepdims=True))
    positions = np.flatnonzero(chosen).reshape(-1, count) % length
    order = np.argsort(np.take_along_axis(keys, positions, -1), kind="stable")
    return np.take_along_axis(positions, order, -1)


@kernel(prims.argsort, temporaries=lambda x, **_: 44 * x.size)
def argsort(x: Array, *, out: Array, axis: int, descending: bool, count: int) -> None:
    keys = _keys(np.moveaxis(x, axis, -1)).reshape(-1, x.shape[axis])
    if descending:
        np.invert(keys, out=keys)
    rows = np.moveaxis(out, axis, -1)
    rows[...] = _smallest_first(keys, count).reshape(rows.shape)


def _search_bytes(x1: Layout, x2: Layout, **_: object) -> int:
    return 20 * x1.size + 48 * x2.size


@kernel(prims.searchsorted, temporaries=_search_bytes)
def searchsorted(x1: Array, x2: Array, *, out: Array, side: Side) -> None:
    if x1.ndim == 1:
        out[...] = np.searchsorted(widened(x1), widened(x2), side)
        return
    # Every row is searched at once, settling one bit of each answer at a time.
    keys, wanted, length = _keys(x1), _keys(x2), x1.shape[-1]
    precedes = np.less if side == "left" else np.less_equal
    out[...] = 0
    for bit in reversed(range(length.bit_length())):
        trial = np.minimum(out + (1 << bit), length)
        np.copyto(out, trial, where=precedes(np.take_along_axis(keys, trial - 1, -1), wanted))
