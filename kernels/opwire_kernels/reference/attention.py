from collections.abc import Iterator, Sequence

import numpy as np

from opwire import prims
from opwire.prims.dtypes import accumulator
from opwire.prims.layout import Layout, dense
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.reference.stoppable import checked, matrix_product
from opwire_kernels.table import kernel, wide_copies

# Queries are taken a block at a time, with about this many scores.
_BLOCK_SCORES = 2**21


def _temporaries(query: Layout, key: Layout, value: Layout, *_: Layout, **__: object) -> int:
    batch, heads, queries, _depth = query.shape
    row = batch * heads * key.shape[2]
    scores = min(row * queries, max(row, _BLOCK_SCORES))
    results = batch * heads * queries * value.shape[3]
    elements = 4 * scores + 2 * (query.size + key.size + value.size + results)
    return elements * max(query.dtype.itemsize, 4)


def _blocks_of_scores(
    inputs: Sequence[Array], scale: float
) -> Iterator[tuple[tuple[slice, ...], Array, Array]]:
    """The index of each block of queries, its masked scores, and which keys are within limits."""
    query, key, _, first, end, *masks = inputs
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    first, end = (np.broadcast_to(x, (batch, queries))[:, None, :, None] for x in (first, end))
    masks = [np.broadcast_to(x, (batch, heads, queries, keys)) for x in masks]
    key, places = widened(key), np.arange(keys, like=key)
    step = max(1, _BLOCK_SCORES // max(batch * heads * keys, 1))
    for start in checked(range(0, queries, step)):
        block = np.s_[:, :, start : start + step]
        scores = _by_shared_heads(widened(query[block]), key.swapaxes(2, 3)) * scale
        for mask in masks:
            is_boolean = mask.dtype == np.bool_
            scores = np.where(mask[block], scores, -np.inf) if is_boolean else scores + mask[block]
        seen = (places >= first[block]) & (places < end[block])
        yield block, np.where(seen, scores, -np.inf), seen


def _grouped(x: Array, groups: int) -> Array:
    """With the rows of the heads that share a head of keys in one matrix."""
    batch, heads, rows, columns = x.shape
    return x.reshape(batch, groups, heads // max(groups, 1) * rows, columns)


def _by_shared_heads(x: Array, shared: Array) -> Array:
    product = matrix_product(_grouped(x, shared.shape[1]), shared)
    return product.reshape(*x.shape[:3], shared.shape[3])


@kernel(prims.attention, temporaries=_temporaries)
def attention(*inputs: Array, out: tuple[Array, Array, Array], scale: float) -> None:
    value = widened(inputs[2])
    for block, scores, seen in _blocks_of_scores(inputs, scale):
        largest = scores.max(-1, keepdims=True, initial=-np.inf)
        largest[largest == -np.inf] = 0
        weights = np.exp(scores - largest)
        total = weights.sum(-1, keepdims=True)
        largest[np.isnan(total)] = np.nan
        # Past a sample's length a cache may hold anything, and 0 · NaN is NaN.
        used = np.swapaxes(seen.any(2, keepdims=True), 2, 3)
        mixed = _by_shared_heads(weights, np.where(used, value, 0))
        store(out[0][block], np.where(total == 0, 0, mixed / total))
        out[1][block], out[2][block] = largest[..., 0], total[..., 0]


@kernel(prims.attention_backward, temporaries=lambda *inputs, **_: 2 * _temporaries(*inputs[4:]))
def attention_backward(*inputs: Array, out: tuple[Array, Array, Array], scale: float) -> None:
    t, result, largest, total, query, key, value = inputs[:7]
    (of_query, of_key, of_value), groups = out, key.shape[1]
    of_key[...] = of_value[...] = 0
    for block, scores, _ in _blocks_of_scores(inputs[4:], scale):
        hidden = scores == -np.inf
        weights = np.exp(scores - largest[block][..., None]) / total[block][..., None]
        weights = np.where(hidden, 0, weights)
        mean = np.sum(t[block] * result[block], -1, keepdims=True)
        of_weights = _by_shared_heads(t[block], value.swapaxes(2, 3))
        of_scores = np.where(hidden, 0, weights * (of_weights - mean) * scale)
        of_query[block] = _by_shared_heads(of_scores, key)
        of_key += matrix_product(_grouped(of_scores, groups).mT, _grouped(query[block], groups))
        of_value += matrix_product(_grouped(weights, groups).mT, _grouped(t[block], groups))


def paged_limits(
    shape: tuple[int, ...], cache: Array, tables: Array, lengths: Array, causal: bool, window: int
) -> tuple[Array, Array, Array]:
    """Each query's first and end key, and the tables with 0 for each entry that is not read.

    `shape` is the query's. Raises if a length or a block is out of range.
    """
    (blocks, block_size), room = cache.shape[:2], tables.shape[1] * cache.shape[1]
    end = np.broadcast_to(lengths, shape[:2]).astype(np.int64)
    for length in (end.min(), end.max()):
        if not 0 <= length <= room:
            raise IndexError(
                f"length {length} is out of range; expected 0 to {room}, which is what "
                f"{tables.shape[1]} blocks of {block_size} hold"
            )
    if causal:
        end = np.maximum(end - np.arange(shape[1])[::-1], 0)
    first = np.maximum(end - window, 0) if window else np.zeros_like(end)
    starts, lowest = np.arange(0, room, block_size), np.where(end, first, room).min(1)
    is_read = (starts < end.max(1)[:, None]) & (starts + block_size > lowest[:, None])
    tables = np.where(is_read, tables, 0)
    for block in (tables.min(initial=0), tables.max(initial=0)):
        if not 0 <= block < blocks:
            raise IndexError(f"block {block} is out of range; expected 0 to {blocks - 1}")
    return first, end, tables


def _paged_temporaries(
    query: Layout, keys: Layout, values: Layout, tables: Layout, *_: Layout, **__: object
) -> int:
    (batch, queries, heads, depth), room = query.shape, tables.shape[1] * keys.shape[1]
    one = [(1, heads, queries, depth), *[(1, x.shape[2], room, x.shape[3]) for x in (keys, values)]]
    limits = 8 * (4 * batch * queries + 3 * tables.size)
    return limits + 2 * _temporaries(*[dense(query.dtype, shape) for shape in one])


@kernel(prims.paged_attention, temporaries=_paged_temporaries)
def paged_attention(
    query: Array, *inputs: Array, out: Array, scale: float, causal: bool, window: int
) -> None:
    *caches, tables, lengths = inputs[:4]
    first, end, tables = paged_limits(query.shape, caches[0], tables, lengths, causal, window)
    (batch, queries, heads, _), block_size = query.shape, caches[0].shape[1]
    scores = (batch, heads, queries, tables.shape[1] * block_size)
    masks = [np.broadcast_to(x, scores) for x in inputs[4:]]
    statistic = np.empty((1, heads, queries), accumulator(query.dtype))
    for sample in checked(range(batch)):
        places, one = np.arange(end[sample].max()), np.s_[sample : sample + 1]
        slots = tables[one, places // block_size], places % block_size
        attention(
            *[x.swapaxes(1, 2) for x in (query[one], caches[0][slots], caches[1][slots])],
            first[one],
            end[one],
            *[x[one, ..., : len(places)] for x in masks],
            out=(out[one].swapaxes(1, 2), statistic, statistic),
            scale=scale,
        )


@kernel(prims.rotary_embedding, temporaries=wide_copies(4))
def rotary_embedding(x: Array, cos: Array, sin: Array, *, out: Array, interleaved: bool) -> None:
    half, turned = x.shape[-1] // 2, np.empty_like(x)
    a, b = (np.s_[::2], np.s_[1::2]) if interleaved else (np.s_[:half], np.s_[half:])
    turned[..., a], turned[..., b] = -x[..., b], x[..., a]
    np.add(x * cos, turned * sin, out=out)
