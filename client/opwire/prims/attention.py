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
from opwire.prims.layout import Layout, Spec
from opwire.prims.work import PER_ELEMENT


def _attention_work(query: Layout, key: Layout, value: Layout, *_: Layout, **__: Any) -> int:
    scores = math.prod(query.shape[:3]) * key.shape[2]
    return scores * (query.shape[3] + value.shape[3] + PER_ELEMENT)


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
    if len(mask) > 1:
        raise TypeError(f"got {len(mask)} masks; expected one at most")
    wide = dtypes.accumulator(query.dtype)
    for x in mask:
        require_dtype("mask", x, dtypes.BOOLEAN | {wide})
        require_broadcasts_to("mask", x, (batch, heads, queries, keys))
    statistic = Spec(wide, (batch, heads, queries))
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
