"""Attention to the compressed keys, which ranks the blocks of the original ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

import opwire.array_api as xp
from opwire.array_api.arguments import at_least, real
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.nn.attending import by_shared_heads
from opwire.prims import dtypes
from opwire.torch_npu.attention.layouts import Lengths, Sizes, laid_out
from opwire.torch_npu.attention.native_sparse.operands import (
    Pages,
    one_step,
    packed_operands,
    step_laid_out,
)
from opwire.torch_npu.attention.pages import gathered
from opwire.torch_npu.attention.scoring import (
    MASK_ALONE,
    Attended,
    Scoring,
    masked_by,
    softmax_parts,
)
from opwire.torch_npu.groups import ENDS, host_ends
from opwire.torch_npu.operands import shaped
from opwire.torch_npu.quantization.formats import divided
from opwire.torch_npu.signatures import operator

__all__ = ["npu_nsa_compress_attention", "npu_nsa_compress_attention_infer"]


_MASKS = dtypes.BOOLEAN | {dtypes.uint8}


class _Selection(NamedTuple):
    """How the weights of compressed keys rank the blocks of the original ones."""

    window: int
    stride: int
    block_size: int
    block_count: int

    def checked(self) -> Self:
        stride = at_least(1, "compress_stride", self.stride)
        at_least(1, "select_block_count", self.block_count)
        for name, size in (
            ("compress_block_size", self.window),
            ("select_block_size", self.block_size),
        ):
            if at_least(1, name, size) % stride:
                raise ValueError(f"{name} is {size}; expected a multiple of the stride, {stride}")
        return self

    def importances(self, weights: Tensor, heads: int, blocks: int) -> Tensor:
        """(B, heads, S, blocks) sums of (B, N, S, keys) weights, by strides shared with a block."""
        across, within = self.block_size // self.stride, self.window // self.stride
        keys = xp.arange(weights.shape[3], device=weights.device)[:, None]
        behind = (xp.arange(blocks, device=weights.device) + 1) * across - keys
        shared = xp.clip(
            xp.minimum(behind + 1, across + within - 1 - behind), 0, min(across, within)
        )
        by_groups = xp.sum(weights.reshape(len(weights), heads, -1, *weights.shape[2:]), 2)
        return by_groups @ cast(shared, weights.dtype)

    def best(self, importances: Tensor, is_forced: Tensor | None, counts: Tensor) -> Tensor:
        """The int32 numbers of blocks, the forced ones first. -1 follows a sample's last."""
        blocks, counts = importances.shape[3], counts[:, None, None, None]
        costs = -importances if is_forced is None else xp.where(is_forced, -math.inf, -importances)
        costs = xp.where(xp.arange(blocks, device=counts.device) < counts, costs, math.inf)
        order = xp.argsort(costs, -1)[..., : self.block_count]
        return xp.pad(
            cast(xp.where(order < counts, order, -1), dtypes.int32),
            [(0, 0)] * 3 + [(0, max(self.block_count - blocks, 0))],
            constant_values=-1,
        )


def _softmax(
    scoring: Scoring, query: Tensor, key: Tensor, keys: Sizes
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights of `Scoring.padded`, and its statistics with a last axis of 1."""
    seen = xp.arange(key.shape[2], device=key.device) < keys.values[:, None, None, None]
    if (mask := scoring.mask(query, key.shape[2])) is not None:
        seen = seen & mask
    weights, largest, total = softmax_parts(
        by_shared_heads(wide(query), wide(key).mT) * scoring.scale, seen
    )
    return divided(weights, total), largest, total


@operator()
def npu_nsa_compress_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale_value: float,
    head_num: int,
    compress_block_size: int,
    compress_stride: int,
    select_block_size: int,
    select_block_count: int,
    *,
    topk_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: Lengths = None,
    actual_cmp_seq_kvlen: Lengths = None,
    actual_sel_seq_kvlen: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Packed attention to compressed keys, the blocks that it weights most, and its statistics.

    The blocks are (T, the keys' heads, `select_block_count`). Those that `topk_mask` marks come
    first. The lengths are ends, and `actual_sel_seq_kvlen` counts blocks.
    """
    selection = _Selection(
        compress_block_size, compress_stride, select_block_size, select_block_count
    ).checked()
    query, key, value, queries, keys = packed_operands(
        (query, key, value),
        head_num,
        actual_seq_qlen,
        ("actual_cmp_seq_kvlen", actual_cmp_seq_kvlen),
    )
    query, key, value = queries.padded(query), keys.padded(key), keys.padded(value)
    scoring = Scoring(
        real("scale_value", scale_value), *masked_by(atten_mask, MASK_ALONE), cuts=True
    )
    weights, largest, total = _softmax(scoring, query, key, keys.sizes)
    result = cast(by_shared_heads(weights, wide(value)), query.dtype)
    counts = np.diff(host_ends("actual_sel_seq_kvlen", actual_sel_seq_kvlen, ENDS, keys.total))
    blocks = Sizes.of("actual_sel_seq_kvlen", counts.tolist(), len(queries), keys.total, query)
    importances = selection.importances(weights, key.shape[1], blocks.longest)
    if topk_mask is not None:
        marks = shaped("topk_mask", topk_mask, "S", "blocks", kinds=_MASKS, beside=query)
        topk_mask = marks[: query.shape[2], : blocks.longest] != 0
        shaped("topk_mask", topk_mask, *importances.shape[2:], kinds=_MASKS)
    best = queries.packed(selection.best(importances, topk_mask, blocks.values))
    found = Attended(*map(queries.packed, (result, largest[..., 0], total[..., 0])))
    return laid_out(found.result, "TND"), laid_out(best, "TND"), *found.statistics("TND")


@operator(unsupported="atten_mask topk_mask actual_sel_seq_kvlen")
def npu_nsa_compress_attention_infer(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale_value: float,
    head_num: int,
    key_value_head_num: int,
    select_block_size: int,
    select_block_count: int,
    page_block_size: int,
    compress_block_size: int,
    compress_stride: int,
    *,
    layout: str = "TND",
    atten_mask: Tensor | None = None,
    block_table: Tensor | None = None,
    topk_mask: Tensor | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_cmp_seq_kvlen: Lengths = None,
    actual_sel_seq_kvlen: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """One step of `npu_nsa_compress_attention` on paged caches, whose lengths are not ends.

    The first block and the last two are always picked.
    """
    selection = _Selection(
        compress_block_size, compress_stride, select_block_size, select_block_count
    ).checked()
    query = one_step(query, layout, head_num, actual_seq_qlen)
    heads = at_least(1, "key_value_head_num", key_value_head_num)
    pages = Pages.of(
        block_table, page_block_size, ("actual_cmp_seq_kvlen", actual_cmp_seq_kvlen), query
    )
    key, value = (
        gathered(pages.cache(name, x, heads), pages.table, pages.lengths, heads)
        for name, x in (("key", key), ("value", value))
    )
    scoring = Scoring(real("scale_value", scale_value))
    found = scoring.padded(query, key, value, None, pages.lengths)
    # The original keys reach this far past the compressed ones' strides.
    tail = compress_block_size - compress_stride + select_block_size - 1
    most = (pages.lengths.longest * compress_stride + tail) // select_block_size
    counts = (pages.lengths.values * compress_stride + tail) // select_block_size
    blocks = xp.arange(most, device=query.device)
    is_forced = (blocks == 0) | (blocks >= counts[:, None, None, None] - 2)
    weights = _softmax(scoring, query, key, pages.lengths)[0]
    best = selection.best(selection.importances(weights, heads, most), is_forced, counts)
    return step_laid_out(found.result, layout), step_laid_out(best, layout.replace("H", "ND"))
