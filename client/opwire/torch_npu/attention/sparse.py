"""Attention to chosen blocks of keys, and the indexer that chooses them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.arguments import at_least, real, require_choice
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.nn.quantized import reinterpreted
from opwire.prims import dtypes
from opwire.torch_npu.attention.backward import Problem, share_of_gradients
from opwire.torch_npu.attention.layouts import Lengths, Packing, Sizes, by_heads, laid_out
from opwire.torch_npu.attention.pages import STORED, attend_in_place, table_of
from opwire.torch_npu.attention.scoring import (
    CAUSAL_FROM_LAST,
    Attended,
    Scoring,
    by_element,
)
from opwire.torch_npu.groups import Groups
from opwire.torch_npu.operands import (
    among,
    as_rows,
    indices_of,
    integer_list,
    nothing,
    of_kind,
    shaped,
)
from opwire.torch_npu.products.scaling import product
from opwire.torch_npu.quantization.formats import QUANTIZED, converted
from opwire.torch_npu.signatures import operator

__all__ = [
    "npu_block_sparse_attention",
    "npu_block_sparse_attention_backward",
    "npu_kv_quant_sparse_flash_attention",
    "npu_lightning_indexer",
    "npu_quant_lightning_indexer",
    "npu_sparse_flash_attention",
]

_NO_LIMIT = 9223372036854775807


class _Blocks(NamedTuple):
    """The arguments that `npu_block_sparse_attention` and its gradient share."""

    mask: Tensor
    shape: Sequence[int] | None
    layouts: tuple[str, str]
    heads: int
    scale: float
    queries: Lengths
    keys: Lengths

    def posed(self, query: Tensor, key: Tensor, value: Tensor) -> Problem:
        layout = self.layouts[0]
        require_choice("q_input_layout", layout, ("TND", "BNSD", "BSND"))
        require_choice("kv_input_layout", self.layouts[1], (layout,))
        query, heads = (
            by_heads("query", query, layout),
            at_least(1, "num_key_value_heads", self.heads),
        )
        key, value = by_heads("key", key, layout, heads), by_heads("value", value, layout, heads)
        named = (
            ("actual_seq_lengths", self.queries, query),
            ("actual_seq_lengths_kv", self.keys, key),
        )
        if layout == "TND":
            queries, keys = (Packing.by_sizes(*each) for each in named)
            scoring = self._scoring(query, queries.sizes.longest, keys.sizes.longest)
            return Problem(scoring, (query, key, value), (queries, keys))
        counts, lengths = (Sizes.of(name, given, len(x), x.shape[2], x) for name, given, x in named)
        scoring = self._scoring(query, query.shape[2], key.shape[2])
        return Problem(scoring, (query, key, value), None, (counts, lengths))

    def _scoring(self, query: Tensor, *extents: int) -> Scoring:
        hidden = (
            shaped(
                "block_sparse_mask",
                self.mask,
                "B",
                "N",
                "rows",
                "columns",
                kinds=dtypes.BOOLEAN | dtypes.INTEGRAL,
                beside=query,
            )
            == 0
        )
        for axis, size, extent in zip(
            (2, 3),
            integer_list("block_shape", self.shape or (128, 128), 2, least=1),
            extents,
            strict=True,
        ):
            if hidden.shape[axis] * size < extent:
                raise ValueError(
                    f"block_sparse_mask has {hidden.shape[axis]} blocks of {size}; "
                    f"expected enough for {extent}"
                )
            hidden = by_element(hidden, axis, size, extent)
        return Scoring(real("scale_value", self.scale), hidden)

    @property
    def lse_layout(self) -> str:
        return "TND" if self.layouts[0] == "TND" else "BNSD"


@operator(nullable="softmax_lse_flag")
def npu_block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block_sparse_mask: Tensor,
    block_shape: Sequence[int],
    *,
    q_input_layout: str = "TND",
    kv_input_layout: str = "TND",
    num_key_value_heads: int = 1,
    scale_value: float = 0.0,
    inner_precise: int = 1,
    actual_seq_lengths: Lengths = None,
    actual_seq_lengths_kv: Lengths = None,
    softmax_lse_flag: int = 0,
) -> tuple[Tensor, Tensor]:
    """Attention within the blocks that a (B, N, rows, columns) mask marks, and the log-sum-exps.

    The lengths are not cumulative. The log-sum-exps are given whatever the flag says.
    """
    among("inner_precise", inner_precise, 0, 1, 4)
    blocks = _Blocks(
        block_sparse_mask,
        block_shape,
        (q_input_layout, kv_input_layout),
        num_key_value_heads,
        scale_value,
        actual_seq_lengths,
        actual_seq_lengths_kv,
    )
    found = blocks.posed(query, key, value).attended()
    return laid_out(found.result, q_input_layout), laid_out(found.log_sum_exp(), blocks.lse_layout)


@operator()
def npu_block_sparse_attention_backward(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_out: Tensor,
    softmax_lse: Tensor,
    block_sparse_mask: Tensor,
    block_shape: Sequence[int] | None,
    actual_seq_lengths: Lengths,
    actual_seq_lengths_kv: Lengths,
    q_input_layout: str,
    kv_input_layout: str,
    num_key_value_heads: int,
    scale_value: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `npu_block_sparse_attention` in the query, key and value."""
    require_choice("q_input_layout", q_input_layout, ("TND", "BNSD", "BSND"))
    blocks = _Blocks(
        block_sparse_mask,
        block_shape,
        (q_input_layout, kv_input_layout),
        num_key_value_heads,
        scale_value,
        actual_seq_lengths,
        actual_seq_lengths_kv,
    )
    logs = by_heads("softmax_lse", softmax_lse, blocks.lse_layout)[..., 0]
    whole = Attended(
        by_heads("attention_out", attention_out, q_input_layout), logs, xp.ones_like(logs)
    )
    inputs = (tensor(x, logs) for x in (query, key, value))
    return tuple(
        share_of_gradients(blocks.posed, whole, by_heads("d_out", d_out, q_input_layout), *inputs)
    )


class _Tokens:
    """Queries, as one list of tokens, and where each finds its keys among the rows of a cache."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        layouts: tuple[str, str],
        query_lengths: Tensor | None,
        key_lengths: Tensor | None,
        block_table: Tensor | None,
        sparse_mode: int,
    ) -> None:
        require_choice("layout_query", layouts[0], ("BSND", "TND"))
        require_choice("the keys' layout", layouts[1], (layouts[0], "PA_BSND"))
        if (block_table is not None) != (layouts[1] == "PA_BSND"):
            raise ValueError(
                f"the keys' layout is {layouts[1]}; expected block_table with PA_BSND alone"
            )
        query = by_heads("query", query, layouts[0], kinds=STORED)
        key = by_heads("key", key, layouts[1].removeprefix("PA_"), 1, STORED)
        if layouts[1] == "BSND" and len(key) != len(query):
            raise ValueError(f"key has {len(key)} samples; expected {len(query)}, as query has")
        name, self._layouts, self._size = "actual_seq_lengths_query", layouts, key.shape[2]
        is_causal = among("sparse_mode", sparse_mode, 0, CAUSAL_FROM_LAST)
        # Each token's place in its sequence and that one's count, unless each is a sequence.
        placed, self.samples = None, len(query)
        if layouts[0] == "TND":
            packing = Packing.by_ends(name, query_lengths, query)
            (self.owners, steps), self.samples = packing.places(), len(packing)
            placed = steps, xp.take(packing.sizes.values, self.owners)
        else:
            self.owners = xp.arange(len(query) * query.shape[2], device=query.device)
            if query.shape[2] != 1 or query_lengths is not None:
                self.owners, steps = divmod(self.owners, max(query.shape[2], 1))
                sizes = Sizes.of(name, query_lengths, len(query), query.shape[2], query)
                placed = steps, xp.take(sizes.values, self.owners)
        self._table = (
            None
            if block_table is None
            else table_of("block_table", block_table, self.samples, query)
        )
        self.room = self._size * (1 if self._table is None else self._table.shape[1])
        if layouts[1] == "TND":
            keys = Packing.by_ends("the keys' lengths", key_lengths, key, self.samples)
            self._starts, self.lengths = keys.starts, keys.sizes.values
        else:
            self.lengths = Sizes.of(
                "the keys' lengths", key_lengths, self.samples, self.room, query
            ).values
        seen = self.lengths
        if placed is not None:
            (steps, counts), seen = placed, xp.take(seen, self.owners)
            seen = xp.where(steps < counts, seen - (counts - 1 - steps) if is_causal else seen, 0)
        # How many keys each token sees.
        self.seen = seen[:, None]

    def named(
        self, sparse_indices: Tensor, block_size: int, query: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The rows of the keys in each token's blocks, and which of them it sees."""
        size = at_least(1, "sparse_block_size", block_size)
        places = as_rows(
            indices_of("sparse_indices", sparse_indices, *query.shape[:-2], 1, "n", beside=query)
        )
        if size > 1:
            places = (places[..., None] * size + xp.arange(size, device=query.device)).reshape(
                len(places), places.shape[1] * size
            )
        is_real = (places >= 0) & (places < self.seen)
        return self._rows(self.owners[:, None], places, is_real), is_real

    def by_samples(self, *caches: Tensor) -> list[Tensor]:
        """Each as (samples, room, D). Past a sample's length lie keys that are not its own."""
        if self._layouts[1] == "BSND":
            return [x[:, :, 0] for x in caches]
        samples, places = (xp.arange(n, device=self.seen.device) for n in (self.samples, self.room))
        rows = self._rows(samples[:, None], places, places < self.lengths[:, None])
        return [_taken(x, rows) for x in caches]

    def products(self, query: Tensor, keys: Tensor) -> Tensor:
        """Each head's products with its sample's keys."""
        rows, heads = as_rows(query), query.shape[-2]
        if self._layouts[0] == "BSND":
            rows = rows.reshape(self.samples, query.shape[1] * heads, query.shape[3])
            return product(rows, keys.mT, None)
        samples = xp.arange(self.samples, device=query.device)
        ends = xp.searchsorted(self.owners, samples, side="right") * heads
        return product(rows, keys.mT, Groups(ends, len(rows)))

    def _rows(self, samples: Tensor, places: Tensor, is_real: Tensor) -> Tensor:
        """The cache's rows for `places` of `samples`, or 0 where they are not real."""
        if self._table is not None:
            blocks, steps = divmod(xp.where(is_real, places, 0), self._size)
            rows = cast(self._table[samples, blocks], dtypes.int64) * self._size + steps
        elif self._layouts[1] == "TND":
            rows = xp.take(self._starts, samples) + places
        else:
            rows = samples * self._size + places
        return xp.where(is_real, rows, 0)


def _taken(cache: Tensor, rows: Tensor) -> Tensor:
    flat = as_rows(cache)
    return xp.take(flat, bind(prims.checked_ids, rows, count=len(flat)), 0)


def _by_tokens(query: Tensor) -> Tensor:
    """As (tokens, N, 1, D), so that each token is a sample."""
    return query.reshape(math.prod(query.shape[:-2]), query.shape[-2], 1, query.shape[-1])


def _own_scoring(
    scale: float, is_real: Tensor, ropes: tuple[Tensor, Tensor] | None, sinks: Tensor | None
) -> Scoring:
    """For each token's own keys. Adding the ropes' scores spares a copy of the keys with ropes."""
    scale, bias = real("scale_value", scale), None
    if ropes is not None:
        scores = wide(_by_tokens(ropes[0]))[:, :, 0] @ wide(ropes[1]).mT * scale
        bias = "key_rope", scores[:, :, None]
    return Scoring(scale, ~is_real[:, None, None], bias=bias, sinks=sinks)


def _to_own_keys(scoring: Scoring, query: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
    """Attention to (tokens, n, D) keys and values, shaped as the query is."""
    found = scoring.padded(_by_tokens(query), keys[:, None], values[:, None])
    return [x.reshape(*query.shape[:-1], *x.shape[3:]) for x in found]


def _to_own_rows(
    scoring: Scoring, query: Tensor, rows: Tensor, is_real: Tensor, *caches: Tensor
) -> Tensor:
    """The result of `_to_own_keys`, with each row of the caches read in place as a block."""
    count = rows.shape[1]
    ends = xp.max(xp.where(is_real, xp.arange(1, count + 1, device=rows.device), 0), -1)
    keys, values = (as_rows(x)[:, None, None] for x in caches)
    result = attend_in_place(
        scoring, _by_tokens(query), keys, values, rows, None, Sizes(ends, count, None)
    )
    return result.reshape(*query.shape[:-1], values.shape[3])


def _indexed(
    tokens: _Tokens,
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    key_scale: Tensor | None,
    sparse_count: int,
) -> tuple[Tensor, Tensor]:
    *leading, heads, _ = query.shape
    count, places = math.prod(leading), xp.arange(tokens.room, device=query.device)
    keys, *scales = tokens.by_samples(key, *([] if key_scale is None else [key_scale[..., None]]))
    scores = nn.relu(cast(tokens.products(query, keys), dtypes.float32)).reshape(
        count, heads, tokens.room
    )
    scores = (cast(weights, dtypes.float32).reshape(count, 1, heads) @ scores)[:, 0]
    if scales:
        scores = scores * xp.take(scales[0][..., 0], tokens.owners, 0)
    kept = min(at_least(1, "sparse_count", sparse_count), tokens.room)
    values, best = xp.top_k(xp.where(places < tokens.seen, scores, -math.inf), kept)
    best = cast(xp.where(best < tokens.seen, best, -1), dtypes.int32)
    if kept < sparse_count:
        padding = [(0, 0), (0, sparse_count - kept)]
        best = xp.pad(best, padding, constant_values=-1)
        values = xp.pad(values, padding, constant_values=-math.inf)
    return best.reshape(*leading, 1, sparse_count), values.reshape(*leading, 1, sparse_count)


@operator(unsupported="pre_tokens next_tokens")
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    """For each token, the keys with the largest Σ over heads of weights · relu(query · key).

    -1 fills the places for which it sees no key. With `return_value`, those sums come second.
    """
    query, key = of_kind("query", query), of_kind("key", key)
    tokens = _Tokens(
        query,
        key,
        (layout_query, layout_key),
        actual_seq_lengths_query,
        actual_seq_lengths_key,
        block_table,
        sparse_mode,
    )
    best, values = _indexed(
        tokens, query, key, shaped("weights", weights, *query.shape[:-1]), None, sparse_count
    )
    return best, cast(values, query.dtype) if return_value else nothing(query, query.dtype)


@operator(unsupported="pre_tokens next_tokens query_dtype key_dtype")
def npu_quant_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    query_quant_mode: int,
    key_quant_mode: int,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
    query_dtype: Any = None,
    key_dtype: Any = None,
) -> Tensor:
    """The keys that `npu_lightning_indexer` picks, for 8-bit operands with scales."""
    among("query_quant_mode", query_quant_mode, 0)
    among("key_quant_mode", key_quant_mode, 0)
    query = of_kind("query", query, QUANTIZED - {dtypes.int32})
    key = of_kind("key", key, frozenset({query.dtype}))
    tokens = _Tokens(
        query,
        key,
        (layout_query, layout_key),
        actual_seq_lengths_query,
        actual_seq_lengths_key,
        block_table,
        sparse_mode,
    )
    weights, scale = (
        wide(shaped(name, x, *query.shape[:-1]))
        for name, x in (("weights", weights), ("query_dequant_scale", query_dequant_scale))
    )
    return _indexed(
        tokens,
        query,
        key,
        weights * scale,
        shaped("key_dequant_scale", key_dequant_scale, *key.shape[:-1]),
        sparse_count,
    )[0]


@operator(unsupported="pre_tokens next_tokens")
def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's attention to the blocks of keys that it names. -1 names none.

    With `return_softmax_lse`, each row's largest score and sum of weights follow.
    """
    among("attention_mode", attention_mode, 0, 2)
    query, key, value = of_kind("query", query), of_kind("key", key), of_kind("value", value)
    tokens = _Tokens(
        query,
        key,
        (layout_query, layout_kv),
        actual_seq_lengths_query,
        actual_seq_lengths_kv,
        block_table,
        sparse_mode,
    )
    if (query_rope is None) != (key_rope is None):
        raise ValueError("got only one of query_rope and key_rope; expected both or neither")
    rows, is_real = tokens.named(sparse_indices, sparse_block_size, query)
    kinds, ropes = frozenset({query.dtype}), None
    caches = [
        shaped(name, x, *key.shape[:-1], width, kinds=kinds)
        for name, x, width in (("key", key, query.shape[-1]), ("value", value, value.shape[-1]))
    ]
    if query_rope is not None and key_rope is not None:
        query_rope = shaped("query_rope", query_rope, *query.shape[:-1], "D", kinds=kinds)
        key_rope = shaped("key_rope", key_rope, *key.shape[:-1], query_rope.shape[-1], kinds=kinds)
        ropes = query_rope, _taken(key_rope, rows)
    scoring = _own_scoring(scale_value, is_real, ropes, sinks)
    if sinks is None and not return_softmax_lse and rows.size:
        return _to_own_rows(scoring, query, rows, is_real, *caches), nothing(query), nothing(query)
    result, *statistics = _to_own_keys(scoring, query, *[_taken(x, rows) for x in caches])
    largest, total = (
        xp.expand_dims(x, -3) if return_softmax_lse else nothing(query) for x in statistics
    )
    return result, largest, total


@operator(unsupported="pre_tokens next_tokens quant_scale_repo_mode key_dtype value_dtype")
def npu_kv_quant_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    key_quant_mode: int,
    value_quant_mode: int,
    *,
    key_dequant_scale: Tensor | None = None,
    value_dequant_scale: Tensor | None = None,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
    attention_mode: int = 0,
    quant_scale_repo_mode: int = 1,
    tile_size: int = 128,
    rope_head_dim: int = 64,
    key_dtype: Any = None,
    value_dtype: Any = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`npu_sparse_flash_attention` on 8-bit latents, which are both the keys and the values.

    The bytes of a row of `key` are the latent, its rope in the query's dtype, and a float32 scale
    for each `tile_size` features. So `value` and the two further scales are not read.
    """
    among("key_quant_mode", key_quant_mode, 2)
    among("value_quant_mode", value_quant_mode, 2)
    among("attention_mode", attention_mode, 0, 2)
    query, key = of_kind("query", query), of_kind("key", key, QUANTIZED - {dtypes.int32})
    tokens = _Tokens(
        query,
        key,
        (layout_query, layout_kv),
        actual_seq_lengths_query,
        actual_seq_lengths_kv,
        block_table,
        sparse_mode,
    )
    width = query.shape[-1] - at_least(0, "rope_head_dim", rope_head_dim)
    tiles, scaled = (
        width // at_least(1, "tile_size", tile_size),
        width + rope_head_dim * query.itemsize,
    )
    if width <= 0 or width % tile_size or key.shape[-1] != scaled + 4 * tiles:
        raise ValueError(
            f"key has shape {key.shape}; "
            f"expected whole tiles, and rows of {scaled + 4 * tiles} bytes"
        )
    rows, is_real = tokens.named(sparse_indices, sparse_block_size, query)
    stored = _taken(key, rows)
    ropes = query[..., width:], reinterpreted(stored[..., width:scaled], query.dtype)
    scoring = _own_scoring(scale_value, is_real, ropes if rope_head_dim else None, sinks)
    # The scales come first, so that the conversion and the product are one pass.
    scales = reinterpreted(stored[..., scaled:], dtypes.float32)[..., None]
    tiled = stored[..., :width].reshape(*rows.shape, tiles, tile_size)
    latents = cast(converted(tiled) * scales, query.dtype).reshape(*rows.shape, width)
    return _to_own_keys(scoring, query[..., :width], latents, latents)[0]
