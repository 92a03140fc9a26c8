"""Sorting tokens by expert and back, as training does it."""

import math
from collections.abc import Sequence

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import at_least, integer
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.experts.routing import from_the_front, inverse, weighted_rows
from opwire.torch_npu.operands import indices_of, integer_list, nothing, of_kind, shaped
from opwire.torch_npu.signatures import operator

__all__ = [
    "_npu_moe_token_unpermute_with_routing_map",
    "npu_moe_token_permute",
    "npu_moe_token_permute_with_routing_map",
    "npu_moe_token_unpermute",
    "npu_moe_token_unpermute_with_routing_map",
]


@operator(unsupported="padded_mode")
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """Each token once for each of its experts, grouped by expert; and the row where each went.

    `num_out_tokens` keeps the first rows, as the end of a slice does. 0 keeps them all.
    """
    tokens = shaped("tokens", tokens, "T", "H", kinds=dtypes.REAL)
    indices = of_kind("indices", indices, dtypes.INTEGRAL, beside=tokens)
    if indices.ndim > 2 or indices.shape[:1] != tokens.shape[:1]:
        raise ValueError(f"indices has shape {indices.shape}; expected ({len(tokens)}, k) or 1-D")
    order = xp.argsort(indices.reshape(indices.size), stable=True)
    kept = 0 if num_out_tokens is None else integer("num_out_tokens", num_out_tokens)
    sources = order[: kept or None] // max(math.prod(indices.shape[1:]), 1)
    return xp.take(tokens, sources, 0), inverse(order)


@operator(unsupported="padded_mode restore_shape")
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """Put permuted rows back in order and, given (T, k) `probs`, sum each token's by weight.

    Rows that `num_out_tokens` cut off count as zeros. So does the index -1, which
    `npu_moe_init_routing_v2` gives for an expert outside its range.
    """
    x = shaped("permuted_tokens", permuted_tokens, "P", "H")
    places = shaped("sorted_indices", sorted_indices, "T·k", kinds=dtypes.INTEGRAL, beside=x)
    if len(x) < places.size:
        places = cast(places, dtypes.int64)
        places = xp.where(places < len(x), places, -1)
    else:
        rows = from_the_front(places, x)
        places = xp.where(places < 0, -1, rows)
    if probs is None:
        return bind(prims.gather_slots, x[None], places)
    probs = shaped("probs", probs, "T", "k", beside=x)
    if probs.size != places.size:
        raise ValueError(f"probs has shape {probs.shape}; expected {places.size} elements")
    return cast(weighted_rows(x, places.reshape(probs.shape), probs), x.dtype)


def _routing_map(routing_map: Tensor, tokens: int, like: Tensor) -> Tensor:
    return (
        shaped(
            "routing_map",
            routing_map,
            tokens,
            "E",
            kinds=dtypes.BOOLEAN | {dtypes.int8},
            beside=like,
        )
        != 0
    )


@operator()
def npu_moe_token_permute_with_routing_map(
    tokens: Tensor,
    routing_map: Tensor,
    *,
    probs: Tensor | None = None,
    num_out_tokens: int | None = None,
    drop_and_pad: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens grouped by the experts that a (T, E) map marks, their `probs`, and an index.

    The map must have `num_out_tokens` marks, as many for each token, and the index has the row of
    each. With `drop_and_pad`, each expert gets as many rows, and the index has tokens.
    """
    x = shaped("tokens", tokens, "T", "H", kinds=dtypes.REAL)
    unmarked = ~_routing_map(routing_map, len(x), x).T
    rows = len(x) if num_out_tokens is None else at_least(0, "num_out_tokens", num_out_tokens)
    if drop_and_pad:
        sources = xp.argsort(unmarked, -1)[:, : rows // max(len(unmarked), 1)]
        cells = (sources + xp.arange(len(unmarked), device=x.device)[:, None] * len(x)).reshape(
            sources.size
        )
    else:
        cells = xp.argsort(unmarked.reshape(unmarked.size))[: rows - rows % max(len(x), 1)]
    sources = cells % max(len(x), 1)
    weights = (
        nothing(x, x.dtype)
        if probs is None
        else xp.take(shaped("probs", probs, *unmarked.shape[::-1], beside=x).T, cells)
    )
    return (
        xp.take(x, sources, 0),
        weights,
        cast(sources if drop_and_pad else xp.argsort(sources), dtypes.int32),
    )


@operator()
def npu_moe_token_unpermute_with_routing_map(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: Sequence[int],
    *,
    probs: Tensor | None = None,
    routing_map: Tensor | None = None,
    drop_and_pad: bool = False,
) -> Tensor:
    """Undoes `npu_moe_token_permute_with_routing_map`, summing each token's rows by `probs`."""
    return _unpermuted(
        permuted_tokens, sorted_indices, restore_shape, probs, routing_map, drop_and_pad
    )[0]


@operator()
def _npu_moe_token_unpermute_with_routing_map(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: Sequence[int],
    *,
    probs: Tensor | None = None,
    routing_map: Tensor | None = None,
    drop_and_pad: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The tokens; the order that sorts `sorted_indices`, and them sorted; and the `probs` used."""
    y, weights = _unpermuted(
        permuted_tokens, sorted_indices, restore_shape, probs, routing_map, drop_and_pad
    )
    index = tensor(sorted_indices, y)
    order = xp.argsort(index, stable=True)
    return (
        y,
        cast(order, index.dtype),
        xp.take(index, order),
        nothing(y) if weights is None else weights.reshape(index.shape),
    )


def _unpermuted(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: Sequence[int],
    probs: Tensor | None,
    routing_map: Tensor | None,
    drop_and_pad: bool,
) -> tuple[Tensor, Tensor | None]:
    """The tokens, and those of `probs` that weighted them."""
    x = shaped("permuted_tokens", permuted_tokens, "P", "H")
    tokens, width = integer_list("restore_shape", restore_shape, 2, least=1)
    index = indices_of("sorted_indices", sorted_indices, len(x), beside=x)
    weights = None if probs is None else shaped("probs", probs, tokens, "E", beside=x)
    if width != x.shape[1] or (not drop_and_pad and len(x) % tokens):
        raise ValueError(f"restore_shape is {restore_shape}; expected equal shares of {x.shape}")
    if drop_and_pad:
        y = wide(x)
        if weights is not None:
            weights = xp.take_along_axis(weights.T, index.reshape(weights.shape[1], -1))
            y = y * cast(weights, y.dtype).reshape(len(x), 1)
        y = xp.scatter(nothing(x, y.dtype, (tokens, width)), index, y, mode="add")
        return cast(y, x.dtype), weights
    places = index.reshape(tokens, len(x) // tokens)
    if weights is not None:
        if routing_map is None:
            raise ValueError("got probs without routing_map; expected the map that picks them")
        weights = xp.take_along_axis(
            weights, xp.argsort(~_routing_map(routing_map, tokens, x), -1)[:, : places.shape[1]]
        )
    return cast(weighted_rows(x, from_the_front(places, x), weights), x.dtype), weights
