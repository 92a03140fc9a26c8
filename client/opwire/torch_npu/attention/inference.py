"""Attention for inference: `npu_fused_infer_attention_score`, and the forms that came before it."""

import math
from typing import Any, NamedTuple

import opwire.array_api as xp
from opwire.array_api.arguments import at_least, integer, integers, real, require_choice
from opwire.array_api.promotion import cast, tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.prims.dtypes import DType
from opwire.torch_npu.attention.layouts import Lengths, Packing, Sizes, by_heads, laid_out
from opwire.torch_npu.attention.pages import (
    STORED,
    attend_in_place,
    can_attend_in_place,
    gathered,
    table_of,
)
from opwire.torch_npu.attention.scoring import (
    MASK_ALONE,
    NO_BAND,
    Attended,
    Scoring,
    masked_by,
    with_rope,
)
from opwire.torch_npu.operands import among, nothing, of_kind, real_operand, shaped, spread_over
from opwire.torch_npu.quantization.formats import converted, quantized, unpack_int4, unpack_scale
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.type_codes import dtype_argument

__all__ = [
    "_npu_fused_infer_attention_score_infer_output",
    "_npu_fused_infer_attention_score_v2_infer_output",
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    "npu_incre_flash_attention",
    "npu_prompt_flash_attention",
]

_NO_LIMIT = 2147483647
# The side of the triangle that stands for the mask in sparse modes 2 to 4.
_COMPRESSED_MASK = 2048
# Each is the layout of the operands, and after any underscore that of the result.
_LAYOUTS = (
    "BSH",
    "BSND",
    "BNSD",
    "NSD",
    "TND",
    "NTD",
    "BNSD_BSND",
    "BSH_BNSD",
    "BSND_BNSD",
    "BSH_NBSD",
    "BSND_NBSD",
    "BNSD_NBSD",
    "TND_NTD",
    "NTD_TND",
)
_PER_CHANNEL, _PER_TOKEN, _PER_HEAD, _PER_HEAD_AND_TOKEN = range(4)


class _Stored(NamedTuple):
    """Keys or values, and what turns them back into floats if they are quantised."""

    name: str
    x: Tensor
    scale: Tensor | None = None
    offset: Tensor | None = None
    mode: int = _PER_CHANNEL

    def paged(self, heads: int, block_size: int) -> Tensor:
        """As (blocks, block size, N, ...)."""
        x = of_kind(self.name, self.x, STORED)
        require_rank(self.name, x.layout.spec, 3, 5)
        size: int | str = at_least(0, "block_size", block_size) or "block_size"
        if x.ndim == 3:
            return by_heads(
                self.name,
                shaped(self.name, x, "blocks", size, "H", kinds=STORED),
                "BSH",
                heads,
                STORED,
            ).transpose(0, 2, 1, 3)
        if x.ndim == 4:
            return shaped(self.name, x, "blocks", heads, size, "D", kinds=STORED).transpose(
                0, 2, 1, 3
            )
        return shaped(
            self.name, x, "blocks", heads, "pieces", size, "piece", kinds=STORED
        ).transpose(0, 3, 1, 2, 4)

    def restored(self, x: Tensor, dtype: DType) -> Tensor:
        """(B, N, S, D) floats: (x + offset) · scale."""
        if self.scale is None:
            return of_kind(self.name, x, frozenset({dtype}))
        y = converted(unpack_int4(x) if x.dtype is dtypes.int32 else x)
        if self.offset is not None:
            y = y + self._spread("offset", self.offset, y)
        return cast(y * self._spread("scale", self.scale, y), dtype)

    def _spread(self, kind: str, value: Tensor, y: Tensor) -> Tensor:
        name, (samples, heads, keys, _) = f"the {kind} of {self.name}", y.shape
        factor = cast(of_kind(name, value, beside=y), y.dtype)
        mode = among(f"the mode of {self.name}", self.mode, *range(4))
        leading = {
            _PER_CHANNEL: (heads, 1),
            _PER_TOKEN: (samples, 1),
            _PER_HEAD: (heads, 1),
            _PER_HEAD_AND_TOKEN: (samples, heads),
        }[mode]
        if factor.size == 1:
            return factor.reshape(())
        if factor.size % math.prod(leading):
            raise ValueError(
                f"{name} has shape {factor.shape}; expected one for mode {mode} and {y.shape}"
            )
        factor = factor.reshape(*leading, -1)
        return spread_over(y, name, factor[:, :, :keys, None] if mode % 2 else factor)


class _Call(NamedTuple):
    """What the forms share, under the names that `npu_fused_infer_attention_score` gives them."""

    num_heads: int
    num_key_value_heads: int
    scale: float
    input_layout: str
    atten_mask: Tensor | None
    pse_shift: Tensor | None
    # Each is a name, and lengths.
    queries: tuple[str, Lengths]
    keys: tuple[str, Lengths]
    quant_scale2: Tensor | None
    quant_offset2: Tensor | None
    sparse_mode: int = 0
    band: tuple[int, int] = NO_BAND
    block_table: Tensor | None = None
    block_size: int = 0
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    wants_lse: bool = False
    sinks: Tensor | None = None
    out_dtype: Any = None
    # For an int8 query: the scales of the scores, of the weights and of the weighted values.
    int8_scales: tuple[Tensor | None, ...] = (None, None, None)

    def _as_floats(
        self, query: Tensor, key: _Stored, value: _Stored
    ) -> tuple[Tensor, _Stored, _Stored]:
        """int8 operands, as a float query and quantised keys and values."""
        names = _INT8_QUERY.split()
        given = [x for x in self.int8_scales if x is not None]
        if len(given) < len(names):
            raise ValueError(f"got only some of {', '.join(names)}; expected all or none")
        if any(x is not None for x in (key.scale, value.scale, self.query_rope)):
            raise ValueError(
                f"got {names[0]} with antiquant scales or rope parts; expected neither"
            )
        query, *_ = (
            of_kind(name, x, frozenset({dtypes.int8}))
            for name, x in (("query", query), ("key", key.x), ("value", value.x))
        )
        scores, weights, values = (
            real_operand(name, unpack_scale(name, x, query)[0], dtypes.float32)
            for name, x in zip(names, given, strict=True)
        )
        return converted(query), key._replace(scale=scores), value._replace(scale=weights * values)

    def run(self, query: Tensor, key: _Stored, value: _Stored) -> tuple[Tensor, Tensor]:
        require_choice("input_layout", self.input_layout, _LAYOUTS)
        for x in (key, value):
            if x.offset is not None and x.scale is None:
                raise ValueError(f"got an offset for {x.name} without a scale; expected both")
        if any(x is not None for x in self.int8_scales):
            call = self._replace(
                int8_scales=(), out_dtype=dtypes.float16 if self.quant_scale2 is None else None
            )
            return call.run(*self._as_floats(query, key, value))
        layout, _, wanted = self.input_layout.partition("_")
        query = by_heads("query", query, layout, at_least(1, "num_heads", self.num_heads))
        if (self.query_rope is None) != (self.key_rope is None):
            raise ValueError("got one of query_rope and key_rope; expected both or neither")
        if self.query_rope is not None:
            query = with_rope(
                "query_rope", query, by_heads("query_rope", self.query_rope, layout, self.num_heads)
            )
        heads = at_least(0, "num_key_value_heads", self.num_key_value_heads) or self.num_heads
        found = (self._contiguous if self.block_table is None else self._paged)(
            query, key, value, layout, heads
        )
        result = self._stored(
            laid_out(found if isinstance(found, Tensor) else found.result, wanted or layout)
        )
        if isinstance(found, Tensor) or not self.wants_lse:
            return result, nothing(query, shape=(1,))
        return result, laid_out(found.log_sum_exp(), "TND" if "T" in layout else "BNSD")

    def _stored(self, result: Tensor) -> Tensor:
        if self.quant_scale2 is None:
            if self.quant_offset2 is not None:
                raise ValueError("got an offset for the result without a scale; expected both")
            return cast(
                result, dtype_argument("out_dtype", self.out_dtype, result.dtype, *dtypes.HALF)
            )
        y = wide(result) * spread_over(wide(result), "the result's scale", self.quant_scale2)
        y = (
            y
            if self.quant_offset2 is None
            else y + spread_over(y, "the result's offset", self.quant_offset2)
        )
        return quantized(
            y, dtype_argument("out_dtype", self.out_dtype, dtypes.int8, *dtypes.FLOAT8)
        )

    def _scoring(self, query: Tensor, is_packed: bool) -> Scoring:
        mask, mode = self.atten_mask, self.sparse_mode
        if mask is not None and not is_packed:
            mask, mode = _padded_mask(tensor(mask, query), integer("sparse_mode", mode), query)
        hidden, mode = masked_by(mask, mode)
        bias = (
            None
            if self.pse_shift is None
            else ("pse_shift", of_kind("pse_shift", self.pse_shift, beside=query))
        )
        before, after = integers("the band", self.band)
        return Scoring(
            real("scale", self.scale), hidden, mode, (before, after), bias, True, self.sinks
        )

    def _contiguous(
        self, query: Tensor, key: _Stored, value: _Stored, layout: str, heads: int
    ) -> Attended:
        keys, values = (
            x.restored(by_heads(x.name, x.x, layout, heads, STORED), query.dtype)
            for x in (key, value)
        )
        if self.key_rope is not None:
            keys = with_rope("key_rope", keys, by_heads("key_rope", self.key_rope, layout, heads))
        scoring = self._scoring(query, "T" in layout)
        if "T" in layout:
            queries = Packing.by_ends(*self.queries, query)
            return scoring.packed(
                query, keys, values, queries, Packing.by_ends(*self.keys, keys, len(queries))
            )
        counts, lengths = (
            None if given[1] is None else _sizes(*given, query, x.shape[2])
            for given, x in ((self.queries, query), (self.keys, keys))
        )
        return scoring.padded(query, keys, values, counts, lengths)

    def _paged(
        self, query: Tensor, key: _Stored, value: _Stored, layout: str, heads: int
    ) -> Attended | Tensor:
        """The result alone, if no more is wanted and the caches can be read where they lie."""
        scoring = self._scoring(query, "T" in layout)
        packing = Packing.by_ends(*self.queries, query) if "T" in layout else None
        if packing is not None:
            query, counts = packing.padded(query), packing.sizes
        else:
            counts = _sizes(*self.queries, query, query.shape[2])
        assert self.block_table is not None
        table = table_of("block_table", self.block_table, len(query), query)
        caches = [x.paged(heads, self.block_size) for x in (key, value)]
        lengths = _sizes(*self.keys, query, table.shape[1] * caches[0].shape[1])
        is_plain = not self.wants_lse and all(
            x is None for x in (self.key_rope, key.scale, value.scale)
        )
        if is_plain and can_attend_in_place(scoring, query, *caches):
            result = attend_in_place(scoring, query, caches[0], caches[1], table, counts, lengths)
            return result if packing is None else packing.packed(result)
        keys, values = (
            x.restored(gathered(cache, table, lengths, heads), query.dtype)
            for x, cache in zip((key, value), caches, strict=True)
        )
        if self.key_rope is not None:
            keys = with_rope(
                "key_rope",
                keys,
                gathered(
                    _Stored("key_rope", self.key_rope).paged(heads, self.block_size),
                    table,
                    lengths,
                    heads,
                ),
            )
        found = scoring.padded(query, keys, values, counts, lengths)
        return found if packing is None else Attended(*map(packing.packed, found))


def _sizes(name: str, lengths: Lengths, query: Tensor, most: int) -> Sizes:
    """A length for each sample. The vendor allows more, as from a list for the largest batch."""
    if isinstance(lengths, list | tuple) or getattr(lengths, "ndim", None):
        lengths = lengths[: len(query)]  # type: ignore[index]
    return Sizes.of(name, lengths, len(query), most, query)


def _padded_mask(mask: Tensor, mode: int, query: Tensor) -> tuple[Tensor, int]:
    """The mask of a padded batch with its samples on axis 0, and the sparse mode that applies."""
    samples, _, queries, _ = query.shape
    if mode >= 2 and (queries > 1 or mask.shape[-2:] == (_COMPRESSED_MASK,) * 2 or mode > 4):
        return mask, mode
    if mask.ndim == 3:
        mask = mask[:, None]
    elif mask.ndim == 2 and queries == 1 and len(mask) == samples:
        mask = mask[:, None, None]
    # A single query has no mode and no band, if the mask has just its row.
    return mask, 1 if queries == 1 and mask.shape[-2:-1] in ((), (1,)) else mode


def _jointly(
    key: Tensor, value: Tensor, scale: Tensor | None, offset: Tensor | None, mode: int
) -> list[_Stored]:
    """Keys and values whose scales, and whose offsets, are the two halves of one tensor."""
    halves: list[Any] = []
    for name, given in (("antiquant_scale", scale), ("antiquant_offset", offset)):
        x = None if given is None else of_kind(name, given)
        if x is not None and x.shape[:1] != (2,):
            raise ValueError(f"{name} has shape {x.shape}; expected (2, ...), for keys and values")
        halves.append((None, None) if x is None else xp.unstack(x))
    scales, offsets = halves
    return [
        _Stored("key", key, scales[0], offsets[0], mode),
        _Stored("value", value, scales[1], offsets[1], mode),
    ]


_INT8_QUERY = "dequant_scale1 quant_scale1 dequant_scale2"


@operator(
    out="attention_out softmax_lse",
    workspace=True,
    unsupported="query_padding_size kv_padding_size key_shared_prefix "
    "value_shared_prefix actual_shared_prefix_len",
)
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    actual_seq_lengths_kv: Lengths = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None,
    value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: Lengths = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    """softmax(scale · query · keyᵀ + pse_shift) · value, and each row's log-sum-exp if asked for.

    Each sample may have its own lengths. With `block_table`, key and value are paged caches of
    shape (blocks, block_size, heads · depth) or (blocks, heads, block_size, depth). Masks are as in
    `npu_fusion_attention`. In mode 0 with a mask, query i also sees only keys i - `pre_tokens` to
    i + `next_tokens`. A single query obeys its mask, whatever the mode.

    The antiquant scales turn int8 or int4 keys and values into floats. `quant_scale2` makes the
    result int8. Sums are float32 whatever `inner_precise` is.

    With int8 queries, keys and values, `dequant_scale1` multiplies the scores, and `quant_scale1`
    and `dequant_scale2` the result, which is float16. `key_rope_antiquant_scale` is reserved by
    the vendor, and changes no value.
    """
    among("inner_precise", inner_precise, *range(4))
    stored = _jointly(
        key, value, antiquant_scale, antiquant_offset, among("antiquant_mode", antiquant_mode, 0, 1)
    )
    apart = key_antiquant_scale, key_antiquant_offset, value_antiquant_scale, value_antiquant_offset
    if any(x is not None for x in apart):
        stored = [
            _Stored("key", key, key_antiquant_scale, key_antiquant_offset, key_antiquant_mode),
            _Stored(
                "value", value, value_antiquant_scale, value_antiquant_offset, value_antiquant_mode
            ),
        ]
    call = _Call(
        num_heads,
        num_key_value_heads,
        scale,
        input_layout,
        atten_mask,
        pse_shift,
        ("actual_seq_lengths", actual_seq_lengths),
        ("actual_seq_lengths_kv", actual_seq_lengths_kv),
        quant_scale2,
        quant_offset2,
        sparse_mode,
        (pre_tokens, next_tokens),
        block_table,
        block_size,
        query_rope,
        key_rope,
        softmax_lse_flag,
        int8_scales=(dequant_scale1, quant_scale1, dequant_scale2),
    )
    return call.run(query, *stored)


@operator(
    out="attention_out softmax_lse",
    workspace=True,
    unsupported="dequant_scale_query dequant_scale_key_rope quant_scale_p query_quant_mode "
    "query_dtype key_dtype value_dtype query_rope_dtype key_rope_dtype "
    "key_shared_prefix_dtype value_shared_prefix_dtype dequant_scale_query_dtype "
    "dequant_scale_key_dtype dequant_scale_value_dtype dequant_scale_key_rope_dtype",
)
def npu_fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    block_table: Tensor | None = None,
    dequant_scale_query: Tensor | None = None,
    dequant_scale_key: Tensor | None = None,
    dequant_offset_key: Tensor | None = None,
    dequant_scale_value: Tensor | None = None,
    dequant_offset_value: Tensor | None = None,
    dequant_scale_key_rope: Tensor | None = None,
    quant_scale_out: Tensor | None = None,
    quant_offset_out: Tensor | None = None,
    quant_scale_p: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    value_quant_mode: int = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
    query_dtype: Any = None,
    key_dtype: Any = None,
    value_dtype: Any = None,
    query_rope_dtype: Any = None,
    key_rope_dtype: Any = None,
    key_shared_prefix_dtype: Any = None,
    value_shared_prefix_dtype: Any = None,
    dequant_scale_query_dtype: Any = None,
    dequant_scale_key_dtype: Any = None,
    dequant_scale_value_dtype: Any = None,
    dequant_scale_key_rope_dtype: Any = None,
    out_dtype: Any = None,
) -> tuple[Tensor, Tensor]:
    """`npu_fused_infer_attention_score` under newer names, with a sink's score for each head."""
    among("inner_precise", inner_precise, *range(4))
    call = _Call(
        num_query_heads,
        num_key_value_heads,
        softmax_scale,
        input_layout,
        atten_mask,
        pse_shift,
        ("actual_seq_qlen", actual_seq_qlen),
        ("actual_seq_kvlen", actual_seq_kvlen),
        quant_scale_out,
        quant_offset_out,
        sparse_mode,
        (pre_tokens, next_tokens),
        block_table,
        block_size,
        query_rope,
        key_rope,
        return_softmax_lse,
        learnable_sink,
        out_dtype,
    )
    return call.run(
        query,
        _Stored("key", key, dequant_scale_key, dequant_offset_key, key_quant_mode),
        _Stored("value", value, dequant_scale_value, dequant_offset_value, value_quant_mode),
    )


@operator(unsupported="padding_mask")
def npu_prompt_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    deq_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    deq_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    actual_seq_lengths_kv: Lengths = None,
    sparse_mode: int = 0,
) -> Tensor:
    """The result of `npu_fused_infer_attention_score`. With a mask, it is causal by default."""
    call = _Call(
        num_heads,
        num_key_value_heads,
        scale_value,
        input_layout,
        atten_mask,
        pse_shift,
        ("actual_seq_lengths", actual_seq_lengths),
        ("actual_seq_lengths_kv", actual_seq_lengths_kv),
        quant_scale2,
        quant_offset2,
        sparse_mode,
        (pre_tokens, next_tokens),
        int8_scales=(deq_scale1, quant_scale1, deq_scale2),
    )
    return call.run(query, _Stored("key", key), _Stored("value", value))[0]


@operator(unsupported="padding_mask kv_padding_size")
def npu_incre_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    inner_precise: int = 1,
) -> Tensor:
    """The result of `npu_fused_infer_attention_score` for one step. The lengths count the keys."""
    among("inner_precise", inner_precise, 0, 1)
    call = _Call(
        num_heads,
        num_key_value_heads,
        scale_value,
        input_layout,
        atten_mask,
        pse_shift,
        ("", None),
        ("actual_seq_lengths", actual_seq_lengths),
        quant_scale2,
        quant_offset2,
        MASK_ALONE,
        NO_BAND,
        block_table,
        block_size,
        int8_scales=(dequant_scale1, quant_scale1, dequant_scale2),
    )
    return call.run(query, *_jointly(key, value, antiquant_scale, antiquant_offset, _PER_CHANNEL))[
        0
    ]


def _blank_results(
    query: Tensor,
    value: Tensor,
    input_layout: str,
    heads: int,
    shared: int,
    is_paged: bool,
    wants_lse: bool,
    dtype: DType | None,
) -> tuple[Tensor, Tensor]:
    require_choice("input_layout", input_layout, _LAYOUTS)
    layout, _, wanted = input_layout.partition("_")
    query, shared = (
        by_heads("query", query, layout, at_least(1, "num_heads", heads)),
        shared or heads,
    )
    stored = (
        _Stored("value", value).paged(shared, 0)
        if is_paged
        else by_heads("value", value, layout, shared, STORED)
    )
    width = math.prod(stored.shape[3:]) * (8 if stored.dtype is dtypes.int32 else 1)
    logs = (
        laid_out(nothing(query, shape=(*query.shape[:3], 1)), "TND" if "T" in layout else "BNSD")
        if wants_lse
        else nothing(query, shape=(1,))
    )
    return laid_out(
        nothing(query, dtype or query.dtype, (*query.shape[:3], width)), wanted or layout
    ), logs


@operator(served=False)
def _npu_fused_infer_attention_score_infer_output(
    query: Tensor,
    value: Tensor,
    *,
    input_layout: str = "BSH",
    quant_scale2: Tensor | None = None,
    block_table: Tensor | None = None,
    num_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_lse_flag: bool = False,
    query_rope: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Tensors to pass to `npu_fused_infer_attention_score` as `out`."""
    dtype = None if quant_scale2 is None else dtypes.int8
    return _blank_results(
        query,
        value,
        input_layout,
        num_heads,
        num_key_value_heads,
        block_table is not None,
        softmax_lse_flag,
        dtype,
    )


@operator(served=False, unsupported="query_dtype value_dtype")
def _npu_fused_infer_attention_score_v2_infer_output(
    query: Tensor,
    value: Tensor,
    *,
    query_dtype: Any = None,
    value_dtype: Any = None,
    input_layout: str = "BSH",
    quant_scale_out: Tensor | None = None,
    block_table: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    return_softmax_lse: bool = False,
    query_rope: Tensor | None = None,
    out_dtype: Any = None,
) -> tuple[Tensor, Tensor]:
    """Tensors to pass to `npu_fused_infer_attention_score_v2` as `out`."""
    dtype = (
        dtype_argument("out_dtype", out_dtype)
        if out_dtype is not None
        else None
        if quant_scale_out is None
        else dtypes.int8
    )
    return _blank_results(
        query,
        value,
        input_layout,
        num_query_heads,
        num_key_value_heads,
        block_table is not None,
        return_softmax_lse,
        dtype,
    )
