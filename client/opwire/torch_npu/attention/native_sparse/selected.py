"""Attention to the blocks that were picked."""

from collections.abc import Sequence
from typing import NamedTuple

import opwire.array_api as xp
from opwire.array_api.arguments import at_least, real
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor
from opwire.torch_npu.attention.backward import Problem, share_of_gradients
from opwire.torch_npu.attention.layouts import Lengths, by_heads, laid_out
from opwire.torch_npu.attention.native_sparse.operands import (
    Pages,
    one_step,
    packed_operands,
    step_laid_out,
)
from opwire.torch_npu.attention.scoring import (
    Attended,
    Scoring,
    by_element,
)
from opwire.torch_npu.operands import indices_of
from opwire.torch_npu.signatures import operator

__all__ = [
    "npu_nsa_select_attention",
    "npu_nsa_select_attention_grad",
    "npu_nsa_select_attention_infer",
]


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    """From one for each of the keys' heads, on axis 1."""
    return x if x.shape[1] in (1, heads) else xp.repeat(x, heads // x.shape[1], axis=1)


class _Selected(NamedTuple):
    """The arguments that `npu_nsa_select_attention` and its gradient share."""

    topk_indices: Tensor
    scale: float
    heads: int
    block_size: int
    block_count: int
    ends: Lengths
    key_ends: Lengths

    def posed(self, query: Tensor, key: Tensor, value: Tensor) -> Problem:
        query, key, value, queries, keys = packed_operands(
            (query, key, value), self.heads, self.ends, ("actual_seq_kvlen", self.key_ends)
        )
        shape = queries.total, key.shape[1], self.block_count
        named = indices_of("topk_indices", self.topk_indices, *shape, beside=query)
        named = queries.padded(xp.swapaxes(named, 0, 1)[None])
        size, longest = at_least(1, "select_block_size", self.block_size), keys.sizes.longest
        blocks = xp.arange(-(-longest // size), device=query.device)
        unnamed = _for_each_head(xp.all(named[..., None] != blocks, -2), self.heads)
        scoring = Scoring(real("scale_value", self.scale), by_element(unnamed, 3, size, longest))
        return Problem(scoring, (query, key, value), (queries, keys))


@operator(unsupported="atten_mask")
def npu_nsa_select_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    topk_indices: Tensor,
    scale_value: float,
    head_num: int,
    select_block_size: int,
    select_block_count: int,
    *,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Packed attention to the blocks that each token names, and its statistics."""
    found = (
        _Selected(
            topk_indices,
            scale_value,
            head_num,
            select_block_size,
            select_block_count,
            actual_seq_qlen,
            actual_seq_kvlen,
        )
        .posed(query, key, value)
        .attended()
    )
    return laid_out(found.result, "TND"), *found.statistics("TND")


@operator(unsupported="atten_mask")
def npu_nsa_select_attention_grad(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_out: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    topk_indices: Tensor,
    scale_value: float,
    head_num: int,
    select_block_size: int,
    select_block_count: int,
    *,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `npu_nsa_select_attention` in the query, key and value."""
    selected, grad = (
        _Selected(
            topk_indices,
            scale_value,
            head_num,
            select_block_size,
            select_block_count,
            actual_seq_qlen,
            actual_seq_kvlen,
        ),
        by_heads("grad", grad, "TND"),
    )
    whole = Attended(
        by_heads("attention_out", attention_out, "TND"),
        by_heads("softmax_max", softmax_max, "TND")[..., 0],
        by_heads("softmax_sum", softmax_sum, "TND")[..., 0],
    )
    inputs = (tensor(x, grad) for x in (query, key, value))
    return tuple(share_of_gradients(selected.posed, whole, grad, *inputs))


@operator(unsupported="atten_mask")
def npu_nsa_select_attention_infer(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    topk_indices: Tensor,
    scale_value: float,
    head_num: int,
    key_value_head_num: int,
    select_block_size: int,
    select_block_count: int,
    page_block_size: int,
    *,
    layout: str = "BSND",
    atten_mask: Tensor | None = None,
    block_table: Tensor | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Lengths = None,
) -> Tensor:
    """One step of `npu_nsa_select_attention` on paged caches, whose lengths are not ends."""
    query = one_step(query, layout, head_num, actual_seq_qlen)
    heads = at_least(1, "key_value_head_num", key_value_head_num)
    pages = Pages.of(block_table, page_block_size, ("actual_seq_kvlen", actual_seq_kvlen), query)
    named = tensor(topk_indices, query)
    shape = len(query), *[1] * (named.ndim == 4), heads, select_block_count
    size = at_least(1, "select_block_size", select_block_size)
    starts = indices_of("topk_indices", named, *shape, beside=query) * size
    places = (starts[..., None] + xp.arange(size, device=query.device)).reshape(shape[0], heads, -1)
    is_real = (places >= 0) & (places < pages.lengths.values[:, None, None])
    key, value = pages.cache("key", key, heads), pages.cache("value", value, heads)
    rows = *pages.located(key, places, is_real), xp.arange(heads, device=query.device)[:, None]
    hidden = _for_each_head(~is_real, head_num)[:, :, None]
    found = Scoring(real("scale_value", scale_value), hidden).padded(query, key[rows], value[rows])
    return step_laid_out(found.result, layout)
