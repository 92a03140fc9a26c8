import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.indexing import ScatterMode
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.errors import id_error, index_error
from opwire_kernels.reference.memory import check_ids
from opwire_kernels.table import kernel

_COMBINE = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def checked_key(x: Array, indices: tuple[Array, ...], axis: int) -> tuple[slice | Array, ...]:
    """The NumPy index that selects what the primitive does."""
    for extent, index in zip(x.shape[axis:], indices, strict=False):
        # NumPy would wrap a huge unsigned index round to a negative one.
        for value in (int(index.min()), int(index.max())) if index.size else ():
            if not -extent <= value < extent:
                raise index_error(value, extent)
    return (*[slice(None)] * axis, *indices)


def _gather_bytes(_x: Layout, *indices: Layout, out: Layout, **_: object) -> int:
    return out.nbytes + sum(8 * index.size for index in indices)


@kernel(prims.gather, temporaries=_gather_bytes)
def gather(x: Array, *indices: Array, out: Array, axis: int) -> None:
    key = checked_key(x, indices, axis)
    if len(indices) == 1 and x.flags.c_contiguous:
        # In any mode but "raise", `take` writes straight to `out`.
        x.take(indices[0].astype(np.intp, copy=False), axis, out, mode="wrap")
    else:
        out[...] = x[key]


def _scatter_bytes(x: Layout, updates: Layout, *indices: Layout, **_: object) -> int:
    widening = 2 * (x.nbytes + updates.nbytes) if x.dtype in dtypes.HALF else 0
    return widening + sum(8 * index.size for index in indices)


@kernel(prims.scatter, temporaries=_scatter_bytes)
def scatter(
    x: Array, updates: Array, *indices: Array, out: Array, axis: int, mode: ScatterMode
) -> None:
    # NumPy visits indices in memory order, which decides the winner among repeats.
    key = checked_key(x, tuple(np.asarray(index, order="C") for index in indices), axis)
    out[...] = x
    if mode == "set":
        out[key] = updates
        return
    totals = widened(out)
    _COMBINE[mode].at(totals, key, widened(updates))  # type: ignore[arg-type]
    if totals is not out:
        store(out, totals)


def _grid(x: Array, ids: Array, axis: int) -> list[Array]:
    """Indices in which `ids` picks along `axis`, and every other axis counts itself off."""
    check_ids(ids, x.shape[axis])
    counts = np.ix_(*(np.arange(1 if a == axis else n) for a, n in enumerate(x.shape)))
    return [*counts[:axis], ids, *counts[axis + 1 :]]


def _grid_bytes(x: Layout, ids: Layout, axis: int) -> int:
    return 8 * (sum(x.shape) - x.shape[axis] + ids.size)


@kernel(
    prims.gather_along,
    temporaries=lambda x, ids, *, out, axis: out.nbytes + _grid_bytes(x, ids, axis),
)
def gather_along(x: Array, ids: Array, *, out: Array, axis: int) -> None:
    gather(x, *_grid(x, ids, axis), out=out, axis=0)


def _scatter_along_bytes(x: Layout, updates: Layout, ids: Layout, *, axis: int, **_: object) -> int:
    return _scatter_bytes(x, updates) + _grid_bytes(x, ids, axis)


@kernel(prims.scatter_along, temporaries=_scatter_along_bytes)
def scatter_along(
    x: Array, updates: Array, ids: Array, *, out: Array, axis: int, mode: ScatterMode
) -> None:
    scatter(x, updates, *_grid(x, ids, axis), out=out, axis=0, mode=mode)


def check_unless_negative(ids: Array, count: int) -> None:
    if (highest := int(ids.max(initial=-1))) >= count:
        raise id_error(highest, count)


def _real_slots(cache: Array, slots: Array) -> tuple[Array, tuple[Array, Array]]:
    """Which slots are not negative, and the blocks and offsets of those."""
    check_unless_negative(slots, cache.shape[0] * cache.shape[1])
    return (is_real := slots >= 0), np.divmod(slots[is_real], cache.shape[1])


@kernel(prims.gather_slots, temporaries=lambda _, slots, *, out: out.nbytes + 4 * slots.nbytes)
def gather_slots(cache: Array, slots: Array, *, out: Array) -> None:
    is_real, places = _real_slots(cache, slots)
    out[is_real] = cache[places]
    out[~is_real] = 0


@kernel(prims.scatter_slots, temporaries=lambda _, rows, ids, *, out: rows.nbytes + 4 * ids.nbytes)
def scatter_slots(cache: Array, rows: Array, slots: Array, *, out: Array) -> None:
    is_real, places = _real_slots(cache, slots)
    kept = rows[is_real]
    out[...] = cache
    out[places] = kept


def _bag_bytes(_table: Layout, _weights: Layout, ids: Layout, *, out: Layout) -> int:
    return 3 * ids.shape[1] * out.nbytes + 2 * ids.nbytes


@kernel(prims.embedding_bag, temporaries=_bag_bytes)
def embedding_bag(table: Array, weights: Array, ids: Array, *, out: Array) -> None:
    check_unless_negative(ids, len(table))
    terms = widened(table[np.maximum(ids, 0)]) * weights[..., None]
    np.sum(terms, 1, where=ids[..., None] >= 0, out=out)


@kernel(prims.flat_nonzero, temporaries=lambda mask, *, out, count: mask.nbytes + out.nbytes)
def flat_nonzero(mask: Array, *, out: Array, count: int) -> None:
    positions = np.flatnonzero(mask)[:count]
    out[: len(positions)] = positions
    out[len(positions) :] = 0
