"""Fused attention, for training and for inference."""

import math

import opwire.array_api as xp
from opwire import prims, random
from opwire.array_api.arguments import at_least, integer, real, require_choice
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.layout import Shape
from opwire.torch_npu.attention.layouts import (
    NO_BAND,
    Lengths,
    Scoring,
    by_heads,
    checked_mode,
    joined,
    laid_out,
    lengths_of,
    sequences,
)
from opwire.torch_npu.operands import only_defaults, probability, shaped

__all__ = ["npu_fused_infer_attention_score", "npu_fusion_attention"]

_STATISTIC_COPIES = 8
# The side of the triangle that stands for the mask in sparse modes 2 to 4.
_COMPRESSED_MASK = 2048


def _key_heads(key: Tensor, layout: str, query: Tensor) -> int:
    key = shaped("key", key, *layout)
    return key.shape[layout.index("N")] if "N" in layout else key.shape[2] // max(query.shape[3], 1)


def _attend_packed(
    scoring: Scoring,
    operands: list[Tensor],
    query_ends: tuple[str, Lengths],
    key_ends: tuple[str, Lengths],
) -> list[Tensor]:
    queries = sequences(query_ends[0], operands[0], query_ends[1])
    keys, values = (sequences(key_ends[0], x, key_ends[1], len(queries)) for x in operands[1:])
    parts = enumerate(zip(queries, keys, values, strict=True))
    return joined([scoring.attend(part, number=n) for n, part in parts], operands[0].shape[2])


@api("torch_npu")
@only_defaults(softmax_layout="", sink=None, dropout_mask=None, seed=0, offset=0)
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = 2147483647,
    next_tockens: int = 2147483647,
    inner_precise: int = 0,
    prefix: None = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """softmax(scale · (query · keyᵀ + pse)) · value, in layout BSH, SBH, BSND, BNSD or TND.

    `atten_mask` is true where a key is hidden. Given one, `sparse_mode` 2 and 3 are causal from
    the first and the last key, and 4 is a band; these do not read it. After the result come each
    row's largest score and sum of weights, an empty tensor, and dropout's seed, offset and length.
    """
    require_choice("input_layout", input_layout, ("BSH", "SBH", "BSND", "BNSD", "TND"))
    packed = input_layout == "TND"
    query_ends, key_ends = (
        ("actual_seq_qlen", actual_seq_qlen),
        ("actual_seq_kvlen", actual_seq_kvlen),
    )
    unused = [("padding_mask", padding_mask), ("prefix", prefix)]
    for name, given in unused if packed else [*unused, query_ends, key_ends]:
        if given is not None:
            raise ValueError(f"{name} is not supported in layout {input_layout}; expected None")
    query = by_heads("query", query, input_layout, at_least(1, "head_num", head_num))
    heads = _key_heads(key, input_layout, query)
    key = by_heads("key", key, input_layout, heads)
    operands = [query, key, by_heads("value", value, input_layout, heads)]
    band = integer("pre_tockens", pre_tockens), integer("next_tockens", next_tockens)
    dropout_p = 1 - probability("keep_prob", keep_prob)
    seed = int(random.integers(0, 2**62, device=query.device)) if dropout_p else 0
    # Here the vendor asks that mode 0's band agree with the mask, so the mask alone decides.
    mode = checked_mode(sparse_mode)
    band = band if mode else NO_BAND
    scoring = Scoring(real("scale", scale), atten_mask, mode, band, packed, pse, dropout_p, seed)
    result, *statistics = (
        _attend_packed(scoring, operands, query_ends, key_ends)
        if packed
        else scoring.attend(operands)
    )
    largest, total = (
        xp.broadcast_to(x[..., None], (*x.shape, _STATISTIC_COPIES)) for x in statistics
    )
    layout = "TND" if packed else "BNSD"
    return (
        laid_out(result, input_layout),
        laid_out(largest, layout),
        laid_out(total, layout),
        xp.empty(0, query.dtype, device=query.device),
        seed,
        0,
        math.prod(query.shape[:3]) * key.shape[2] if dropout_p else 0,
    )


def _from_pages(
    name: str, cache: Tensor, table: Tensor, lengths: Shape, block_size: int, heads: int
) -> Tensor:
    """Each sample's blocks of a cache, as (B, N, S, D). Entries past its length are not read."""
    cache = shaped(name, cache, "blocks", block_size, "H")
    starts = xp.arange(0, max(lengths, default=0), block_size, device=cache.device)
    used = starts < xp.asarray(lengths, dtypes.int64, device=cache.device)[:, None]
    ids = bind(prims.checked_ids, xp.where(used, table[:, : starts.size], 0), count=len(cache))
    rows = xp.take(cache, ids, 0).reshape(len(table), starts.size * block_size, cache.shape[2])
    return by_heads(name, rows, "BSH", heads)


def _inference_mask(mask: Tensor, mode: int, query: Tensor) -> tuple[Tensor, int]:
    """The mask of a padded batch with its samples on axis 0, and the sparse mode that applies."""
    mask, (samples, _, queries, _) = tensor(mask, query), query.shape
    if mode >= 2 and (queries > 1 or mask.shape[-2:] == (_COMPRESSED_MASK,) * 2):
        return mask, mode
    if mask.ndim == 3:
        mask = mask[:, None]
    elif mask.ndim == 2 and queries == 1 and len(mask) == samples:
        mask = mask[:, None, None]
    # A single query has no mode and no band, if the mask has just its row.
    return mask, 1 if queries == 1 and mask.shape[-2:-1] in ((), (1,)) else mode


@api("torch_npu")
@only_defaults(
    **dict.fromkeys(("inner_precise", "antiquant_mode"), 0),
    **dict.fromkeys(("key_antiquant_mode", "value_antiquant_mode"), 0),
    **dict.fromkeys(
        ("pse_shift", "query_padding_size", "kv_padding_size", "query_rope", "key_rope")
    ),
    **dict.fromkeys(("dequant_scale1", "quant_scale1", "dequant_scale2", "quant_scale2")),
    **dict.fromkeys(("quant_offset2", "antiquant_scale", "antiquant_offset")),
    **dict.fromkeys(("key_antiquant_scale", "key_antiquant_offset", "key_rope_antiquant_scale")),
    **dict.fromkeys(("value_antiquant_scale", "value_antiquant_offset")),
    **dict.fromkeys(("key_shared_prefix", "value_shared_prefix", "actual_shared_prefix_len")),
)
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    actual_seq_lengths_kv: Lengths = None,
    block_table: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    block_size: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    """`npu_fusion_attention` for inference, and each row's log-sum-exp if the flag asks for it.

    Each sample may have its own lengths. With `block_table`, key and value are paged caches of
    shape (blocks, block_size, heads · depth). In mode 0 with a mask, query i also sees only keys
    i - `pre_tokens` to i + `next_tokens`. A single query obeys its mask, whatever the mode.
    """
    require_choice("input_layout", input_layout, ("BSH", "BSND", "BNSD", "TND"))
    packed, paged = input_layout == "TND", block_table is not None
    query = by_heads("query", query, input_layout, at_least(1, "num_heads", num_heads))
    heads = at_least(0, "num_key_value_heads", num_key_value_heads) or num_heads
    band = integer("pre_tokens", pre_tokens), integer("next_tokens", next_tokens)
    mode = checked_mode(sparse_mode)
    if atten_mask is not None and not packed:
        atten_mask, mode = _inference_mask(atten_mask, mode, query)
    scoring = Scoring(real("scale", scale), atten_mask, mode, band, packed or paged)
    for_queries = "actual_seq_lengths", actual_seq_lengths
    for_keys = "actual_seq_lengths_kv", actual_seq_lengths_kv
    queries = sequences(for_queries[0], query, for_queries[1]) if packed and paged else []
    samples, stores = len(queries) or len(query), (("key", key), ("value", value))
    if block_table is None:
        key, value = (by_heads(name, x, input_layout, heads) for name, x in stores)
        lengths = None if packed else lengths_of(*for_keys, samples, key.shape[2])
    else:
        table = shaped(
            "block_table", block_table, samples, "blocks", kinds=dtypes.INTEGRAL, beside=query
        )
        lengths = lengths_of(
            *for_keys, samples, table.shape[1] * at_least(1, "block_size", block_size)
        )

    def pages(rows: slice) -> list[Tensor]:
        assert lengths is not None
        own = lengths[rows]
        found = (_from_pages(name, x, table[rows], own, block_size, heads) for name, x in stores)
        return [x[:, :, : max(own, default=0)] for x in found]

    if packed and paged:
        parts = [scoring.attend([x, *pages(slice(n, n + 1))]) for n, x in enumerate(queries)]
        result, largest, total = joined(parts, query.shape[2])
    elif packed:
        result, largest, total = _attend_packed(scoring, [query, key, value], for_queries, for_keys)
    else:
        valid = (
            None
            if actual_seq_lengths is None
            else lengths_of(*for_queries, samples, query.shape[2])
        )
        operands = [query, *(pages(slice(None)) if paged else (key, value))]
        result, largest, total = scoring.attend(operands, valid, lengths)
    if not softmax_lse_flag:
        return laid_out(result, input_layout), xp.zeros(1, dtypes.float32, device=query.device)
    # The logarithm of an empty row's 0 would count as an overflow in the float status.
    lse = xp.where(total == 0, -math.inf, largest + xp.log(xp.maximum(total, 1)))[..., None]
    return laid_out(result, input_layout), laid_out(lse, "TND" if packed else "BNSD")
