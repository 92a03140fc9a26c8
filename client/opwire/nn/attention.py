"""Attention."""

import math

import opwire.array_api as xp
from opwire.array_api.catalog import api
from opwire.array_api.promotion import promoted, tensor
from opwire.array_api.tensor import Tensor
from opwire.nn.attending import attend
from opwire.prims import dtypes
from opwire.prims.core import require_broadcasts_to, require_dtype, require_rank
from opwire.prims.layout import Shape
from opwire.random.keys import Seed

__all__ = ["scaled_dot_product_attention"]


def _heads(x: Tensor) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


def _stacked(x: Tensor, samples: Shape, heads: int) -> Tensor:
    """`x` as (batch, heads, length, features), with the axes of `samples` made into one."""
    x = xp.expand_dims(x, range(max(2 - x.ndim, 0)))
    rest = (heads, *x.shape[-2:])
    return xp.broadcast_to(x, (*samples, *rest)).reshape(math.prod(samples), *rest)


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> Shape:
    if not enable_gqa:
        return xp.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    for name, x in (("query", query), ("key", key), ("value", value)):
        require_rank(name, x.layout.spec, 3)
        if _heads(query) % max(_heads(x), 1):
            raise ValueError(
                f"{name} has {_heads(x)} heads; expected a divisor of the query's {_heads(query)}"
            )
    return (*xp.broadcast_shapes(*(x.shape[:-3] for x in (query, key, value))), _heads(query))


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
    query, key, value = promoted(query, key, value, to_inexact=True)
    for name, x in (("query", query), ("key", key), ("value", value)):
        require_rank(name, x.layout.spec, 2)
    if key.shape[-1] != query.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(
            f"key has shape {key.shape}; expected the length of value, {value.shape[-2]}, "
            f"and the {query.shape[-1]} features of query"
        )
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; expected a probability from 0 to 1")
    leading = _leading_shape(query, key, value, enable_gqa)
    samples, (queries, depth), mask = leading[:-1], query.shape[-2:], None
    if attn_mask is not None:
        mask = tensor(attn_mask, query)
        require_dtype("attn_mask", mask.layout.spec, dtypes.BOOLEAN | dtypes.FLOATING)
        require_broadcasts_to("attn_mask", mask.layout.spec, (*leading, queries, key.shape[-2]))
        mask = _stacked(mask, samples, _heads(mask)) if len(samples) > 1 else mask
    groups = math.lcm(_heads(key), _heads(value))
    key, value = (
        _stacked(
            x if _heads(x) in (1, groups) else x.repeat(groups // _heads(x), -3), samples, groups
        )
        for x in (key, value)
    )
    result, *_ = attend(
        _stacked(query, samples, leading[-1] if leading else 1),
        key,
        value,
        scale=max(depth, 1) ** -0.5 if scale is None else float(scale),
        end=xp.arange(1, queries + 1, device=query.device) if is_causal else None,
        mask=mask,
        dropout_p=dropout_p,
        seed=seed,
    )
    return result.reshape(*leading, queries, value.shape[-1])
