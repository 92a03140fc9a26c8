"""The one attention under every front end, and its weights for dropout and derivatives."""

import math

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind_all
from opwire.array_api.promotion import cast, scalar
from opwire.array_api.tensor import Tensor
from opwire.nn.activations import softmax
from opwire.nn.precision import widened
from opwire.nn.regularization import dropout
from opwire.prims import dtypes
from opwire.random.keys import Seed


def by_shared_heads(x: Tensor, shared: Tensor) -> Tensor:
    """`x @ shared`, where consecutive heads of `x` use one head of `shared`, without copying it."""
    (batch, heads, length, depth), groups = x.shape, shared.shape[1]
    product = x.reshape(batch, groups, heads // max(groups, 1) * length, depth) @ shared
    return product.reshape(batch, heads, length, shared.shape[3])


def within_limits(query: Tensor, key: Tensor, first: Tensor, end: Tensor) -> Tensor:
    """Which keys lie within each query's limits, in a shape that broadcasts to the scores."""
    places = xp.arange(key.shape[2], device=query.device)
    first, end = (xp.expand_dims(x, range(2 - x.ndim))[:, None, :, None] for x in (first, end))
    return (places >= first) & (places < end)


def attention_weights(
    query: Tensor, key: Tensor, seen: Tensor, masks: list[Tensor], total: Tensor, scale: float
) -> Tensor:
    """The (batch, heads, queries, keys) weights that the primitive, which gave `total`, used."""
    scores = by_shared_heads(query * scale, key.mT)
    for mask in masks:
        if mask.dtype is dtypes.bool_:
            seen = seen & mask
        else:
            scores = scores + mask
    # Finite scores in the rows that see nothing keep NaN out of the weights and their derivatives.
    sees = (total != 0)[..., None]
    hidden = xp.where(sees, scalar(-math.inf, scores.dtype), 0)
    return xp.where(sees, softmax(xp.where(seen & sees, scores, hidden)), 0)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    first: Tensor | None = None,
    end: Tensor | None = None,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: Seed = None,
) -> list[Tensor]:
    """`prims.attention`, whose limits default to every key, with dropout of the weights."""
    first = scalar(0, dtypes.int64) if first is None else first
    end = scalar(key.shape[2], dtypes.int64) if end is None else end
    masks = [] if mask is None else [mask]
    if mask is not None and mask.dtype is not dtypes.bool_:
        masks = [cast(mask, dtypes.accumulator(query.dtype))]
    # Dropout needs the weights themselves, so the primitive is asked only for its statistics.
    mixed = value[..., :1] if dropout_p else value
    results = bind_all(prims.attention, [query, key, mixed, first, end, *masks], {"scale": scale})
    if dropout_p:
        dtype, (query, key, value) = widened(query, key, value)
        seen = within_limits(query, key, first, end)
        weights = attention_weights(query, key, seen, masks, results[2], scale)
        results[0] = cast(by_shared_heads(dropout(weights, dropout_p, seed=seed), value), dtype)
    return results
