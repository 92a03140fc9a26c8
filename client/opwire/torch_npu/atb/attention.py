"""Attention on (T, N, D) tokens, and on (blocks, block size, N, D) caches."""

import math
from typing import Any

import opwire.array_api as xp
from opwire.array_api.arguments import at_least, integer, real
from opwire.array_api.promotion import cast, tensor
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.torch_npu.attention.layouts import Lengths, Packing, Sizes, by_heads
from opwire.torch_npu.attention.pages import (
    attend_in_place,
    can_attend_in_place,
    gathered,
    table_of,
)
from opwire.torch_npu.attention.scoring import CAUSAL_FROM_LAST, MASK_ALONE, Scoring
from opwire.torch_npu.attention.workspaces import workspace_for
from opwire.torch_npu.operands import among, of_kind, shaped, target, wide_as
from opwire.torch_npu.signatures import ATB, operator, store
from opwire.torch_npu.tensors.formats import BLOCK, Format, get_npu_format
from opwire.torch_npu.type_codes import dtype_argument

__all__ = [
    "_npu_flash_attention",
    "_npu_flash_attention_qlens",
    "_npu_flash_attention_unpad",
    "_npu_flash_attention_unpad_v2",
    "_npu_flash_attention_v3",
    "_npu_paged_attention",
    "_npu_paged_attention_get_workspace",
    "_npu_paged_attention_mla",
    "_npu_paged_attention_quant",
    "_npu_paged_attention_splitfuse",
    "_npu_paged_attention_splitfuse_v2",
]

# The kinds of mask, as the library numbers them for prompts.
_NONE, _PLAIN, _ALIBI, _CAUSAL, _CAUSAL_ALIBI, _CAUSAL_ALIBI_ROOT = range(6)


def by_tokens(
    name: str, x: Tensor, heads: int, kinds: frozenset[DType] = dtypes.FLOATING
) -> Tensor:
    """(T, N, D) or (T, N · D) tokens as a batch of one."""
    x = of_kind(name, x, kinds)
    return by_heads(
        name,
        x[None] if x.ndim == 2 else x,
        "BSH" if x.ndim == 2 else "TND",
        at_least(1, f"the heads of {name}", heads),
        kinds,
    )


def cache_of(name: str, x: Tensor, heads: int, kinds: frozenset[DType] = dtypes.FLOATING) -> Tensor:
    """As (blocks, block size, N, ...), also from FRACTAL_NZ: (blocks, pieces, block size, n)."""
    x = of_kind(name, x, kinds)
    # Programs for some cards arrange the pieces by hand, and so give the tensor no label.
    is_in_pieces = x.ndim == 4 and (
        get_npu_format(x) == Format.FRACTAL_NZ or (x.shape[3] == BLOCK and x.shape[1] > heads)
    )
    if is_in_pieces and x.shape[2] != heads and not x.shape[1] % heads:
        return x.reshape(len(x), heads, x.shape[1] // heads, *x.shape[2:]).transpose(0, 3, 1, 2, 4)
    return xp.swapaxes(by_heads(name, x, "BSH" if x.ndim == 3 else "BSND", heads, kinds), 1, 2)


def _written(out: Tensor, result: Tensor) -> Tensor:
    """Write a batch of one into `out`, which is (T, N, D) or (T, N · D)."""
    rows = xp.swapaxes(result[0], 0, 1)
    return store(
        "out",
        out,
        rows.reshape(len(rows), math.prod(rows.shape[1:]))
        if target("out", out).ndim == 2
        else rows,
    )


def _room(mask: Tensor | None) -> int | None:
    """How many keys a mask has room for. No sequence may be longer."""
    return None if mask is None or not tensor(mask).ndim else tensor(mask).shape[-1]


def _plainly_masked(scale: float, mask: Tensor) -> Scoring:
    """A float16 mask is added to the scores. One of another dtype hides where it is not zero."""
    if mask.dtype is dtypes.float16:
        return Scoring(real("scale_value", scale), bias=("mask", mask), cuts=True)
    return Scoring(real("scale_value", scale), mask, cuts=True)


def _scoring(
    scale: float,
    mask_type: int,
    mask: Tensor | None,
    slopes: Tensor | None,
    heads: int,
    queries: Sizes,
    keys: Sizes,
) -> Scoring:
    kind, plain = (
        among("mask_type", mask_type, *range(6)),
        Scoring(real("scale_value", scale), cuts=True),
    )
    if (slopes is not None) != (kind >= _CAUSAL_ALIBI) or (
        mask is None and kind in (_PLAIN, _ALIBI)
    ):
        raise ValueError(
            f"mask_type is {kind}; expected a mask with 1 and 2, and slopes with 4 and 5"
        )
    if kind in (_NONE, _CAUSAL):
        return plain._replace(mode=CAUSAL_FROM_LAST if kind else MASK_ALONE)
    if slopes is None:
        given = of_kind("mask", mask, dtypes.REAL | dtypes.BOOLEAN)  # type: ignore[arg-type]
        if kind == _PLAIN:
            return _plainly_masked(scale, given[:, None] if given.ndim == 3 else given)
        return plain._replace(bias=("mask", given))
    rows, columns = (xp.arange(x.longest, device=x.values.device) for x in (queries, keys))
    distances = cast(
        xp.maximum(
            (keys.values - queries.values)[:, None, None, None] + rows[:, None] - columns, 0
        ),
        dtypes.float32,
    )
    distances = xp.sqrt(distances) if kind == _CAUSAL_ALIBI_ROOT else distances
    return plain._replace(
        mode=CAUSAL_FROM_LAST,
        bias=("slopes", distances * wide_as(distances, "slopes", slopes, heads)[:, None, None]),
    )


def _prompt(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: Lengths,
    scale: float,
    heads: int,
    shared: int,
    out: Tensor,
    mask_type: int = _NONE,
    mask: Tensor | None = None,
    slopes: Tensor | None = None,
) -> Tensor:
    query, key, value = (
        by_tokens("query", query, heads),
        by_tokens("key", key, shared or heads),
        by_tokens("value", value, shared or heads),
    )
    most = _room(mask) if mask_type in (_PLAIN, _ALIBI) else None
    queries, keys = (Packing.by_sizes("seq_len", seq_len, x, most=most) for x in (query, key))
    scoring = _scoring(scale, mask_type, mask, slopes, heads, queries.sizes, keys.sizes)
    return _written(out, scoring.packed(query, key, value, queries, keys).result)


class Paged:
    """Queries, as a padded batch, and the caches that they attend to."""

    def __init__(
        self,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        block_table: Tensor,
        context_lens: Lengths,
        seq_len: Lengths = None,
        mask: Tensor | None = None,
    ) -> None:
        """Without `seq_len`, each token is a sequence."""
        self._packing = None if seq_len is None else Packing.by_sizes("seq_len", seq_len, query)
        self.query = (
            xp.swapaxes(query, 0, 2) if self._packing is None else self._packing.padded(query)
        )
        self.queries = None if self._packing is None else self._packing.sizes
        self.caches, self.table = (
            (key_cache, value_cache),
            table_of("block_table", block_table, len(self.query), query),
        )
        room = self.table.shape[1] * key_cache.shape[1]
        self.keys = Sizes.of(
            "context_lens", context_lens, len(self.query), min(room, _room(mask) or room), query
        )

    def gathered(self, cache: Tensor) -> Tensor:
        return gathered(cache, self.table, self.keys, cache.shape[2])

    def by_rows(self, mask: Tensor) -> Tensor:
        """A mask with a row for each token, as a padded batch."""
        return (
            mask[:, None, None] if self._packing is None else self._packing.padded(mask[None, None])
        )

    def packed(self, x: Tensor) -> Tensor:
        return xp.swapaxes(x, 0, 2) if self._packing is None else self._packing.packed(x)

    def attend(self, scoring: Scoring) -> Tensor:
        if can_attend_in_place(scoring, self.query, *self.caches):
            return self.packed(
                attend_in_place(
                    scoring, self.query, *self.caches, self.table, self.queries, self.keys
                )
            )
        keys, values = (cast(self.gathered(x), self.query.dtype) for x in self.caches)
        return self.packed(scoring.padded(self.query, keys, values, self.queries, self.keys).result)


def _paged(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, heads: int, shared: int, *rest: Any
) -> Paged:
    query = by_tokens("query", query, heads)
    keys, values = (
        cache_of(name, x, shared or heads, frozenset({query.dtype}))
        for name, x in (("key_cache", key_cache), ("value_cache", value_cache))
    )
    return Paged(query, keys, values, *rest)


@operator(writes="out")
def _npu_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Tensor,
) -> None:
    """Attention within sequences of the lengths `seq_len`, each under the top left of `mask`."""
    _prompt(query, key, value, seq_len, scale_value, num_heads, num_kv_heads, out, _PLAIN, mask)


@operator(writes="out")
def _npu_flash_attention_unpad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Tensor,
) -> None:
    """`_npu_flash_attention`, with no mask."""
    _prompt(query, key, value, seq_len, scale_value, num_heads, num_kv_heads, out)


@operator(writes="out", nullable="kernel_type")
def _npu_flash_attention_unpad_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    *,
    kernel_type: int = 0,
    out: Tensor,
) -> None:
    """`_npu_flash_attention_unpad`. Sums are float32 whatever `kernel_type` is."""
    among("kernel_type", kernel_type, 0, 1, 2)
    _prompt(query, key, value, seq_len, scale_value, num_heads, num_kv_heads, out)


@operator(ATB, writes="out")
def _npu_flash_attention_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: Lengths,
    *,
    mask: Tensor | None = None,
    slopes: Tensor | None = None,
    kernel_type: int = 0,
    mask_type: int = 2,
    scale_value: float = 1,
    num_heads: int = 0,
    num_kv_heads: int = 0,
    out: Tensor,
) -> Tensor:
    """`_npu_flash_attention`, with other kinds of mask.

    Type 0 has none, 1 is plain, and 2 is added for each head. Types 3 to 5 are causal and do not
    read `mask`: 4 adds `slopes` times a key's distance, and 5 times the root of that.
    """
    among("kernel_type", kernel_type, 0, 1, 2)
    return _prompt(
        query,
        key,
        value,
        seq_len,
        scale_value,
        num_heads,
        num_kv_heads,
        out,
        mask_type,
        mask,
        slopes,
    )


@operator(writes="out", nullable="mask_type")
def _npu_flash_attention_v3(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    *,
    mask_type: int = 3,
    out: Tensor,
) -> None:
    """`_npu_flash_attention`, with the masks of `atb._npu_flash_attention_v2`. It is causal."""
    _prompt(query, key, value, seq_len, scale_value, num_heads, num_kv_heads, out, mask_type, mask)


@operator(ATB, writes="out")
def _npu_flash_attention_prefix_v2(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    mask: Tensor,
    seq_len: Lengths,
    context_lens: Lengths,
    *,
    slopes: Tensor | None = None,
    kernel_type: int = 1,
    mask_type: int = 3,
    num_kv_heads: int = 0,
    num_heads: int = 0,
    scale_value: float = 1,
    out: Tensor,
) -> Tensor:
    """`_npu_flash_attention_v2` on paged caches. The queries are their sequences' last tokens."""
    among("kernel_type", kernel_type, 0, 1, 2)
    paged = _paged(
        query, key_cache, value_cache, num_heads, num_kv_heads, block_table, context_lens, seq_len
    )
    if paged.queries is None:
        raise ValueError("seq_len is None; expected each sequence's count of queries")
    return _written(
        out,
        paged.attend(
            _scoring(scale_value, mask_type, mask, slopes, num_heads, paged.queries, paged.keys)
        ),
    )


@operator(writes="out")
def _npu_flash_attention_qlens(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    context_lens: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: Tensor,
) -> None:
    """Causal attention of each sequence's last `seq_len` tokens. `mask` is not read."""
    paged = _paged(
        query, key_cache, value_cache, num_heads, num_kv_heads, block_table, context_lens, seq_len
    )
    _written(out, paged.attend(Scoring(real("scale_value", scale_value), mode=CAUSAL_FROM_LAST)))


@operator(writes="out")
def _npu_paged_attention_splitfuse(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: Tensor,
) -> None:
    """`_npu_flash_attention_qlens`, under a mask that has a row for each token."""
    paged = _paged(
        query,
        key_cache,
        value_cache,
        num_heads,
        num_kv_heads,
        block_table,
        context_lens,
        seq_len,
        mask,
    )
    mask = shaped("mask", mask, len(tensor(query)), "keys", beside=paged.query)
    _written(out, paged.attend(_plainly_masked(scale_value, paged.by_rows(mask))))


@operator(writes="out", nullable="mask_type", unsupported="mask_type")
def _npu_paged_attention_splitfuse_v2(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    *,
    mask_type: int = 5,
    out: Tensor,
) -> None:
    """Another form of `_npu_flash_attention_qlens`."""
    _npu_flash_attention_qlens(
        query,
        key_cache,
        value_cache,
        block_table,
        mask,
        seq_len,
        context_lens,
        num_kv_heads,
        num_heads,
        scale_value,
        out,
    )


@operator(writes="out")
def _npu_paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
    *,
    workspace: Tensor | None = None,
) -> None:
    """Attention of one token of each sequence to its first `context_lens` keys."""
    paged = _paged(
        query, key_cache, value_cache, num_heads, num_kv_heads, block_table, context_lens
    )
    _written(out, paged.attend(Scoring(real("scale_value", scale_value))))


@operator(ATB, writes="out")
def _npu_paged_attention_v2(
    query: Tensor,
    key_cache: Tensor,
    block_table: Tensor,
    context_lens: Lengths,
    *,
    value_cache: Tensor | None = None,
    mask: Tensor | None = None,
    num_kv_heads: int = 0,
    num_heads: int = 0,
    scale_value: float = 1.0,
    mask_type: int = 0,
    workspace: Tensor | None = None,
    out: Tensor,
) -> Tensor:
    """`_npu_paged_attention`, with a mask: type 1 is plain, and type 2 is added for each head."""
    if value_cache is None or (mask is None) != (
        among("mask_type", mask_type, _NONE, _PLAIN, _ALIBI) == _NONE
    ):
        raise ValueError(
            f"mask_type is {mask_type}; expected a value_cache, and a mask unless it is 0"
        )
    paged = _paged(
        query,
        key_cache,
        value_cache,
        num_heads,
        num_kv_heads,
        block_table,
        context_lens,
        None,
        mask,
    )
    return _written(
        out,
        paged.attend(
            _scoring(scale_value, mask_type, mask, None, num_heads, paged.keys, paged.keys)
        ),
    )


@operator(writes="out")
def _npu_paged_attention_mla(
    query: Tensor,
    key_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    mla_vheadsize: int,
    out: Tensor,
) -> None:
    """`_npu_paged_attention`, whose values are the first `mla_vheadsize` features of its keys."""
    keys = cache_of("key_cache", key_cache, num_kv_heads)
    _npu_paged_attention(
        query,
        keys,
        keys[..., : at_least(1, "mla_vheadsize", mla_vheadsize)],
        num_kv_heads,
        num_heads,
        scale_value,
        block_table,
        context_lens,
        out,
    )


@operator(writes="out")
def _npu_paged_attention_quant(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    quant_type: int,
    outdata_type: int,
    k_descale: Tensor,
    v_descale: Tensor,
    out: Tensor,
) -> None:
    """`_npu_paged_attention` of int8, with scales for each head's scores and results."""
    among("quant_type", quant_type, 3)
    kinds = frozenset({dtypes.int8})
    # These are the toolkit's numbers for dtypes.
    dtype = dtype_argument(
        "outdata_type", 256 + integer("outdata_type", outdata_type), *dtypes.HALF
    )
    rows = cast(by_tokens("query", query, num_heads, kinds), dtypes.float32)
    before, after = (
        wide_as(rows, name, x, num_heads)[:, None, None]
        for name, x in (("k_descale", k_descale), ("v_descale", v_descale))
    )
    paged = Paged(
        rows * before,
        cache_of("key_cache", key_cache, num_kv_heads, kinds),
        cache_of("value_cache", value_cache, num_kv_heads, kinds),
        block_table,
        context_lens,
    )
    _written(out, cast(paged.attend(Scoring(real("scale_value", scale_value))) * after, dtype))


_npu_paged_attention_get_workspace = workspace_for(
    _npu_paged_attention, "_npu_paged_attention_get_workspace"
)
_npu_paged_attention_v2_get_workspace = workspace_for(
    _npu_paged_attention_v2, "_npu_paged_attention_v2_get_workspace", ATB
)
