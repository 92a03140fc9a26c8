"""Attention."""

import math

import opwire.array_api as xp
from opwire.array_api.catalog import api
from opwire.array_api.promotion import cast, scalar, tensor
from opwire.array_api.tensor import Tensor
from opwire.nn.activations import softmax
from opwire.nn.precision import widened
from opwire.nn.regularization import dropout
from opwire.prims import dtypes
from opwire.prims.core import require_broadcasts_to, require_dtype, require_rank
from opwire.random.keys import Seed

__all__ = ["scaled_dot_product_attention"]


def _by_shared_heads(name: str, x: Tensor, shared: Tensor) -> Tensor:
    """`x @ shared`, where consecutive heads of `x` use one head of `shared`, without copying it."""
    require_rank("query", x.layout.spec, 3)
    require_rank(name, shared.layout.spec, 3)
    (*batch, heads, length, depth), groups = x.shape, shared.shape[-3]
    if not groups or heads % groups:
        raise ValueError(f"{name} has {groups} heads; expected a divisor of the query's {heads}")
    product = xp.reshape(x, (*batch, groups, heads // groups * length, depth)) @ shared
    return xp.reshape(product, (*product.shape[:-3], heads, length, shared.shape[-1]))


def _additive(mask: Tensor, scores: Tensor) -> Tensor:
    require_dtype("attn_mask", mask.layout.spec, dtypes.BOOLEAN | dtypes.FLOATING)
    require_broadcasts_to("attn_mask", mask.layout.spec, scores.shape)
    if mask.dtype is dtypes.bool_:
        return xp.where(mask, scalar(0, scores.dtype), -math.inf)
    return cast(mask, scores.dtype)


@api("nn")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    seed: Seed = None,
) -> Tensor:
    """softmax(query · keyᵀ · scale + mask) · value, for (..., heads, length, features) operands.

    A boolean mask is true where a key takes part. With `is_causal`, query i sees keys 0 to i.
    A query that sees no key gives zeros. `enable_gqa` lets key and value have fewer heads.
    """
    dtype, (query, key, value) = widened(query, key, value)
    for name, x in (("query", query), ("key", key), ("value", value)):
        require_rank(name, x.layout.spec, 2)
    if key.shape[-1] != query.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(
            f"key has shape {key.shape}; expected the length of value, {value.shape[-2]}, "
            f"and the {query.shape[-1]} features of query"
        )
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; expected a probability from 0 to 1")
    query = query * (max(query.shape[-1], 1) ** -0.5 if scale is None else float(scale))
    scores = _by_shared_heads("key", query, key.mT) if enable_gqa else query @ key.mT

    mask = blind = None
    if is_causal:
        rows, columns = (xp.arange(n, device=scores.device) for n in scores.shape[-2:])
        mask = _additive(rows[:, None] >= columns, scores)
    if attn_mask is not None:
        given = _additive(tensor(attn_mask, scores), scores)
        mask = given if mask is None else given + mask
        # Unmasking these rows keeps NaN out of the weights and out of their derivatives.
        blind = xp.all(mask == -math.inf, -1 if mask.ndim else None, keepdims=True)
        mask = xp.where(blind, 0, mask)
    weights = softmax(scores if mask is None else scores + mask)
    if dropout_p:
        weights = dropout(weights, dropout_p, seed=seed)
    result = _by_shared_heads("value", weights, value) if enable_gqa else weights @ value
    return cast(result if blind is None else xp.where(blind, 0, result), dtype)
