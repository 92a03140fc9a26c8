import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout
from opwire.prims.sorting import Side
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.reference.stoppable import checked, sort_rows
from opwire_kernels.table import kernel, wide_copies


@kernel(prims.sort, temporaries=wide_copies(4))
def sort(x: Array, *, out: Array, axis: int, descending: bool) -> None:
    rows, out_rows = widened(np.moveaxis(x, axis, -1)), np.moveaxis(out, axis, -1)
    in_place = out_rows.flags.c_contiguous and rows.dtype == out.dtype and not descending
    ascending = out_rows if in_place else np.empty_like(rows, order="C")
    ascending[...] = rows
    has_zeros = x.dtype in dtypes.FLOATING and (is_zero := ascending == 0).any()
    sort_rows(ascending)
    ordered = ascending[..., :: -1 if descending else 1]
    if has_zeros:  # the fast sort is not stable, which shows only in their signs
        ordered[ordered == 0] = rows[is_zero]
    if not in_place:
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


def _packed_order(keys: Array, count: int) -> Array:
    """The first `count` positions of each row's stable order, for int64 keys with room for those.

    With its position in the low bits no two keys tie, so the fast unstable sort will do.
    """
    length, bits = keys.shape[-1], (keys.shape[-1] - 1).bit_length()
    keys <<= bits
    keys |= np.arange(length, like=keys)
    if 2 * count <= length:
        keys.partition(count - 1)
        keys = keys[:, :count].copy()  # CuPy sorts only contiguous rows
    sort_rows(keys)
    keys &= 2**bits - 1
    return keys[:, :count]


def _stable_order(keys: Array, spare: int) -> Array:
    """By the keys' top bits, less `spare` of them, and again by the rest where those matter."""
    length = keys.shape[-1]
    order = _packed_order(keys >> spare, length)
    ordered = keys.ravel()[order + np.arange(0, keys.size, length, like=keys)[:, None]]
    if (ordered[:, 1:] >= ordered[:, :-1]).all():
        return order
    # Runs with the same top bits are in place already. Their ranks and the rest fit side by side.
    top, rest = ordered >> spare, ordered & (2**spare - 1)
    rest[:, 1:] |= np.cumsum(top[:, 1:] != top[:, :-1], -1, np.int64) << spare
    fits = spare + 2 * (length - 1).bit_length() < 64
    again = _packed_order(rest, length) if fits else np.argsort(ordered, kind="stable")
    return np.take_along_axis(order, again, -1)


def _smallest_first(keys: Array, count: int) -> Array:
    """The positions in each row of its `count` smallest keys, with no full sort if that is few."""
    length = keys.shape[-1]
    reach = 2**31 - 1 if keys.dtype == np.int32 else max(int(keys.max()), ~int(keys.min()))
    spare = reach.bit_length() + (length - 1).bit_length() - 63
    keys = keys.astype(np.int64, copy=False)
    if spare <= 0:
        return _packed_order(keys, count)
    if 2 * count > length:
        return _stable_order(keys, spare)[:, :count]
    limit = np.partition(keys, count - 1)[:, [count - 1]]
    chosen, tied = keys < limit, keys == limit
    chosen |= tied & (tied.cumsum(-1) <= count - chosen.sum(-1, keepdims=True))
    positions = np.flatnonzero(chosen).reshape(-1, count) % length
    order = _stable_order(np.take_along_axis(keys, positions, -1), spare)
    return np.take_along_axis(positions, order, -1)


@kernel(prims.argsort, temporaries=lambda x, **_: 60 * x.size)
def argsort(x: Array, *, out: Array, axis: int, descending: bool, count: int) -> None:
    keys = _keys(np.moveaxis(x, axis, -1)).reshape(-1, x.shape[axis])
    if descending:
        np.invert(keys, out=keys)
    rows = np.moveaxis(out, axis, -1)
    rows[...] = _smallest_first(keys, count).reshape(rows.shape)


@kernel(prims.top_k, temporaries=lambda x, **_: 60 * x.size)
def top_k(x: Array, *, out: tuple[Array, Array], axis: int, descending: bool, count: int) -> None:
    values, positions = out
    argsort(x, out=positions, axis=axis, descending=descending, count=count)
    values[...] = np.take_along_axis(x, positions, axis)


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
    for bit in checked(reversed(range(length.bit_length()))):
        trial = np.minimum(out + (1 << bit), length)
        np.copyto(out, trial, where=precedes(np.take_along_axis(keys, trial - 1, -1), wanted))
