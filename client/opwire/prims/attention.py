"""Attention, without the matrix of scores."""

import math
from typing import Any

from opwire.prims import dtypes
from opwire.prims.core import (
    primitive,
    require_broadcasts_to,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
)
from opwire.prims.layout import Layout, Shape, Spec
from opwire.prims.work import PER_ELEMENT, one_pass


def _attention_work(query: Layout, key: Layout, value: Layout, *_: Layout, **__: Any) -> int:
    scores = math.prod(query.shape[:3]) * key.shape[2]
    return scores * (query.shape[3] + value.shape[3] + PER_ELEMENT)


def _require_mask(masks: tuple[Spec, ...], query: Spec, scores: Shape) -> None:
    if len(masks) > 1:
        raise TypeError(f"got {len(masks)} masks; expected one at most")
    for x in masks:
        require_dtype("mask", x, dtypes.BOOLEAN | {dtypes.accumulator(query.dtype)})
        require_broadcasts_to("mask", x, scores)


@primitive(work=_attention_work)
def attention(
    query: Spec, key: Spec, value: Spec, first: Spec, end: Spec, *mask: Spec, scale: float
) -> tuple[Spec, Spec, Spec]:
    """softmax(scale · query · keyᵀ + mask) · value, for (batch, heads, length, depth) operands.

    Consecutive query heads share a head of key and value. A query sees the keys from `first` up
    to `end`, which broadcast to (batch, queries). The one optional mask is added, or if boolean,
    is true where a key is seen. Each row's largest score and its sum of exp(score - largest)
    are returned too. A query that sees no key gives zeros in all three, and one with a score of
    NaN or +inf gives NaN.
    """
    require_dtype("query", query, dtypes.FLOATING)
    require_same_dtype(query=query, key=key, value=value)
    for name, x in (("query", query), ("key", key), ("value", value)):
        require_rank(name, x, 4, 4)
    (batch, heads, queries, depth), (_, groups, keys, _) = query.shape, key.shape
    if heads and (not groups or heads % groups):
        raise ValueError(f"key has {groups} heads; expected a divisor of the query's {heads}")
    require_shape("key", key, (batch, groups, keys, depth))
    require_shape("value", value, (batch, groups, keys, value.shape[3]))
    for name, x in (("first", first), ("end", end)):
        require_dtype(name, x, frozenset({dtypes.int64}))
        require_broadcasts_to(name, x, (batch, queries))
    _require_mask(mask, query, (batch, heads, queries, keys))
    statistic = Spec(dtypes.accumulator(query.dtype), (batch, heads, queries))
    return Spec(query.dtype, (*statistic.shape, value.shape[3])), statistic, statistic


@primitive(work=lambda *inputs, **_: 3 * _attention_work(*inputs[4:]))
def attention_backward(
    t: Spec, result: Spec, largest: Spec, total: Spec, *inputs: Spec, scale: float
) -> tuple[Spec, Spec, Spec]:
    """The gradients of `attention` in its query, key and value, in float32 or float64.

    `inputs` are that call's, and `t` is the cotangent of the first of its three results.
    """
    results = attention.infer(inputs, {"scale": scale})
    require_dtype("query", inputs[0], dtypes.FLOATING - dtypes.HALF)
    given = {"t": t, "result": result, "largest": largest, "total": total}
    require_same_dtype(query=inputs[0], **given)
    for (name, x), expected in zip(given.items(), (results[0], *results), strict=True):
        require_shape(name, x, expected.shape)
    return inputs[0], inputs[1], inputs[2]


def _paged_work(
    query: Layout, keys: Layout, values: Layout, tables: Layout, *_: Layout, **__: Any
) -> int:
    scores = math.prod(query.shape[:3]) * tables.shape[1] * keys.shape[1]
    return scores * (query.shape[3] + values.shape[3] + PER_ELEMENT)


@primitive(work=_paged_work)
def paged_attention(
    query: Spec,
    key_cache: Spec,
    value_cache: Spec,
    block_tables: Spec,
    lengths: Spec,
    *mask: Spec,
    scale: float,
    causal: bool,
    window: int,
) -> Spec:
    """`attention` of (batch, queries, heads, depth) on (blocks, block size, heads, depth) caches.

    Row b of `block_tables` lists the blocks that hold sample b's keys, in order. `lengths`
    broadcasts to (batch, queries). A query sees that many keys, less one for each later query if
    `causal`, and only the last `window` of them unless that is 0. The optional mask broadcasts to
    (batch, heads, queries, keys that a row of the table has room for).

    A length past that room, or below 0, is an error. So is a block outside the caches, if a query
    sees it. Entries before the first key that a sample's queries see, or past the last, are unread.
    """
    require_dtype("query", query, dtypes.FLOATING)
    require_same_dtype(query=query, key_cache=key_cache, value_cache=value_cache)
    for name, x in (("query", query), ("key_cache", key_cache), ("value_cache", value_cache)):
        require_rank(name, x, 4, 4)
    (batch, queries, heads, depth), (blocks, block_size, groups, _) = query.shape, key_cache.shape
    if not groups or heads % groups:
        raise ValueError(f"key_cache has {groups} heads; expected a divisor of the query's {heads}")
    if not blocks or not block_size:
        raise ValueError(f"key_cache has shape {key_cache.shape}; expected room for a key")
    require_shape("key_cache", key_cache, (blocks, block_size, groups, depth))
    require_shape("value_cache", value_cache, (blocks, block_size, groups, value_cache.shape[3]))
    for name, x in (("block_tables", block_tables), ("lengths", lengths)):
        require_dtype(name, x, frozenset({dtypes.int32, dtypes.int64}))
    require_rank("block_tables", block_tables, 2, 2)
    require_shape("block_tables", block_tables, (batch, block_tables.shape[1]))
    require_broadcasts_to("lengths", lengths, (batch, queries))
    if not 0 <= window < 2**31:
        raise ValueError(f"window is {window}; expected a count of keys below 2**31")
    _require_mask(mask, query, (batch, heads, queries, block_tables.shape[1] * block_size))
    return Spec(query.dtype, (batch, queries, heads, value_cache.shape[3]))


@primitive(work=one_pass)
def rotary_embedding(x: Spec, cos: Spec, sin: Spec, *, interleaved: bool) -> Spec:
    """x · cos + turned · sin, where each pair (a, b) of x turns into (-b, a).

    A pair is two neighbours along the last axis if `interleaved`, and else lies half of that axis
    apart. Both products are rounded, so this has the bits of the calls that `compile` replaces.
    """
    require_dtype("x", x, dtypes.FLOATING)
    require_same_dtype(x=x, cos=cos, sin=sin)
    require_rank("x", x, 1)
    if x.shape[-1] % 2:
        raise ValueError(f"x has shape {x.shape}; expected an even last axis")
    require_broadcasts_to("cos", cos, x.shape)
    require_broadcasts_to("sin", sin, x.shape)
    return x
