import numpy as np

from opwire import prims
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.table import kernel

# Queries are taken a block at a time, with about this many scores.
_BLOCK_SCORES = 2**21


def _temporaries(query: Layout, key: Layout, value: Layout, *_: Layout, **__: object) -> int:
    batch, heads, queries, _depth = query.shape
    row = batch * heads * key.shape[2]
    scores = min(row * queries, max(row, _BLOCK_SCORES))
    results = batch * heads * queries * value.shape[3]
    elements = 4 * scores + 2 * (query.size + key.size + value.size + results)
    return elements * max(query.dtype.itemsize, 4)


@kernel(prims.attention, temporaries=_temporaries)
def attention(*inputs: Array, out: tuple[Array, Array, Array], scale: float) -> None:
    query, key, value, first, end, *masks = inputs
    (batch, heads, queries, depth), (_, groups, keys, _) = query.shape, key.shape
    first, end = (np.broadcast_to(x, (batch, queries))[:, None, :, None] for x in (first, end))
    masks = [np.broadcast_to(x, (batch, heads, queries, keys)) for x in masks]
    key, value = widened(key), widened(value)
    step = max(1, _BLOCK_SCORES // max(batch * heads * keys, 1))
    for start in range(0, queries, step):
        block, count = np.s_[:, :, start : start + step], min(step, queries - start)
        grouped = (batch, groups, heads // groups * count)
        scores = widened(query[block]).reshape(*grouped, depth) @ key.swapaxes(2, 3)
        scores = scores.reshape(batch, heads, count, keys) * scale
        for mask in masks:
            is_boolean = mask.dtype == np.bool_
            scores = np.where(mask[block], scores, -np.inf) if is_boolean else scores + mask[block]
        seen = (np.arange(keys) >= first[block]) & (np.arange(keys) < end[block])
        scores = np.where(seen, scores, -np.inf)
        largest = scores.max(-1, keepdims=True, initial=-np.inf)
        largest[largest == -np.inf] = 0
        weights = np.exp(scores - largest)
        total = weights.sum(-1, keepdims=True)
        largest[np.isnan(total)] = np.nan
        # Past a sample's length a cache may hold anything, and 0 · NaN is NaN.
        used = np.swapaxes(seen.any(2, keepdims=True), 2, 3)
        mixed = weights.reshape(*grouped, keys) @ np.where(used, value, 0)
        mixed = mixed.reshape(batch, heads, count, value.shape[3])
        store(out[0][block], np.where(total == 0, 0, mixed / total))
        out[1][block], out[2][block] = largest[..., 0], total[..., 0]
