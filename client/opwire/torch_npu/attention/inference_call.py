"""The computation under every form of attention for inference."""

from typing import Any, NamedTuple

import opwire.array_api as xp
from opwire.array_api.arguments import at_least, integer, integers, real, require_choice
from opwire.array_api.promotion import cast, tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.attention.layouts import Lengths, Packing, Sizes, by_heads, laid_out
from opwire.torch_npu.attention.pages import (
    STORED,
    attend_in_place,
    can_attend_in_place,
    gathered,
    table_of,
)
from opwire.torch_npu.attention.scoring import (
    NO_BAND,
    Attended,
    Scoring,
    masked_by,
    with_rope,
)
from opwire.torch_npu.attention.stored import Stored
from opwire.torch_npu.operands import nothing, of_kind, real_operand, shaped, spread_over
from opwire.torch_npu.quantization.formats import converted, quantized, unpack_scale
from opwire.torch_npu.type_codes import dtype_argument

NO_LIMIT = 2147483647
# The side of the triangle that stands for the mask in sparse modes 2 to 4.
_COMPRESSED_MASK = 2048
# Each is the layout of the operands, and after any underscore that of the result.
LAYOUTS = (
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
_INT8_QUERY = "dequant_scale1 quant_scale1 dequant_scale2"


class InferenceCall(NamedTuple):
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
    # How far the last query and the last key lie from the end, if samples are padded on the left.
    paddings: tuple[Tensor | None, Tensor | None] = (None, None)
    # The keys and the values that come before every sample's own, and how many of them count.
    prefix: tuple[Tensor | None, Tensor | None, Lengths] = (None, None, None)

    def _as_floats(
        self, query: Tensor, key: Stored, value: Stored
    ) -> tuple[Tensor, Stored, Stored]:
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

    def run(self, query: Tensor, key: Stored, value: Stored) -> tuple[Tensor, Tensor]:
        require_choice("input_layout", self.input_layout, LAYOUTS)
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
        has_prefix = any(x is not None for x in self.prefix)
        has_padding = any(x is not None for x in self.paddings)
        if has_prefix + has_padding + ("T" in layout or self.block_table is not None) > 1:
            raise ValueError(
                "got more than one of a shared prefix, padding sizes, and packed or paged keys; "
                "expected at most one"
            )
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
        self, query: Tensor, key: Stored, value: Stored, layout: str, heads: int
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
        if any(x is not None for x in self.prefix):
            before = [
                self._shared(*pair, layout, keys)
                for pair in zip((key, value), self.prefix[:2], strict=True)
            ]
            keys, values = (xp.concat(pair, 2) for pair in zip(before, (keys, values), strict=True))
            if lengths is not None:
                lengths = Sizes(lengths.values + before[0].shape[2], keys.shape[2], None)
        if query.shape[2] > 1:
            counts = _left_padded("query_padding_size", self.paddings[0], counts, query)
        lengths = _left_padded("kv_padding_size", self.paddings[1], lengths, keys)
        return scoring.padded(query, keys, values, counts, lengths)

    def _shared(self, stored: Stored, x: Tensor | None, layout: str, like: Tensor) -> Tensor:
        """The prefix's keys or values, for each sample of `like`."""
        name, is_per_token = f"{stored.name}_shared_prefix", stored.mode % 2
        if x is None or self.key_rope is not None or (stored.scale is not None and is_per_token):
            raise ValueError(f"expected {name}, and no rope parts or scales for each token")
        x = by_heads(name, x, layout, like.shape[1], STORED)
        x = stored.restored(shaped(name, x, 1, "N", "S", "D", kinds=STORED), like.dtype)
        name, lengths = "actual_shared_prefix_len", self.prefix[2]
        count = Sizes.of(
            name, None if lengths is None else integers(name, lengths), 1, x.shape[2], x
        )
        return xp.broadcast_to(x, (len(like), *x.shape[1:]))[:, :, : count.longest]

    def _paged(
        self, query: Tensor, key: Stored, value: Stored, layout: str, heads: int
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
                    Stored("key_rope", self.key_rope).paged(heads, self.block_size),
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


def _left_padded(name: str, padding: Tensor | None, sizes: Sizes | None, x: Tensor) -> Sizes | None:
    """The sizes of sequences that end `padding` places before their samples in `x` do."""
    if padding is None:
        return sizes
    if sizes is None:
        raise ValueError(f"got {name} without the lengths; expected both")
    spare = xp.maximum(real_operand(name, padding, dtypes.int64), 0)
    return sizes._replace(starts=x.shape[2] - spare - sizes.values)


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
