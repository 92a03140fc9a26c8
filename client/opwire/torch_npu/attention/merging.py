"""Joining the attention of the same queries to separate sets of keys."""

import math
from collections.abc import Sequence

import opwire.array_api as xp
from opwire.array_api.arguments import require_choice
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.torch_npu.attention.layouts import by_heads, laid_out
from opwire.torch_npu.operands import shaped, tensor_list, wide_as, zero_or_one
from opwire.torch_npu.quantization.formats import divided
from opwire.torch_npu.signatures import operator

__all__ = ["npu_attention_update", "npu_ring_attention_update"]


def merged(results: Sequence[Tensor], logs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The whole result and its log-sum-exp, from the parts'. The logs have a last axis of 1."""
    stacked = xp.stack(logs)
    whole = xp.logsumexp(stacked, 0)
    shares = xp.exp(stacked - xp.where(whole == -math.inf, 0, whole))
    parts = [wide(x) * share for x, share in zip(results, xp.unstack(shares), strict=True)]
    return cast(sum(parts[1:], parts[0]), results[0].dtype), whole


@operator()
def npu_attention_update(
    lse: Sequence[Tensor], local_out: Sequence[Tensor], update_type: int
) -> tuple[Tensor, Tensor]:
    """Join (rows, D) results by their log-sum-exps. Either type gives the whole one too."""
    zero_or_one("update_type", update_type)
    results, logs = tensor_list("local_out", local_out), tensor_list("lse", lse)
    first = shaped("local_out", results[0], "rows", "D")
    if len(logs) != len(results):
        raise ValueError(f"lse has {len(logs)} tensors; expected {len(results)}, as local_out has")
    result, whole = merged(
        [shaped("local_out", x, *first.shape) for x in results],
        [wide_as(first, "lse", x, len(first))[:, None] for x in logs],
    )
    return result, whole[:, 0]


@operator()
def npu_ring_attention_update(
    prev_attn_out: Tensor,
    prev_softmax_max: Tensor,
    prev_softmax_sum: Tensor,
    cur_attn_out: Tensor,
    cur_softmax_max: Tensor,
    cur_softmax_sum: Tensor,
    *,
    actual_seq_qlen: Tensor | None = None,
    input_layout: str = "SBH",
    input_softmax_layout: str = "",
) -> tuple[Tensor, Tensor, Tensor]:
    """Join two results of `npu_fusion_attention`, and their statistics.

    In layout TND those are (T, N, 8), as opwire gives them, so `actual_seq_qlen` is not needed.
    """
    require_choice("input_layout", input_layout, ("SBH", "TND"))
    require_choice("input_softmax_layout", input_softmax_layout, ("", input_layout))
    layout = "TND" if input_layout == "TND" else "BNSD"
    before = by_heads("prev_softmax_max", prev_softmax_max, layout)
    named = {
        "prev_softmax_sum": prev_softmax_sum,
        "cur_softmax_max": cur_softmax_max,
        "cur_softmax_sum": cur_softmax_sum,
    }
    earlier, now, later = (
        shaped(name, by_heads(name, x, layout), *before.shape) for name, x in named.items()
    )
    first = by_heads("prev_attn_out", prev_attn_out, input_layout, before.shape[1])
    first = shaped("prev_attn_out", first, *before.shape[:3], "D")
    second = by_heads("cur_attn_out", cur_attn_out, input_layout, before.shape[1])
    second = shaped("cur_attn_out", second, *first.shape)
    # A part that saw no key has no largest score, and its 0 could make the other's sum vanish.
    largest = xp.where(earlier == 0, now, xp.where(later == 0, before, xp.maximum(before, now)))
    earlier = earlier * xp.exp(xp.minimum(before - largest, 0))
    later = later * xp.exp(xp.minimum(now - largest, 0))
    total = earlier + later
    shares = [divided(x[..., :1], total[..., :1]) for x in (earlier, later)]
    result = wide(first) * shares[0] + wide(second) * shares[1]
    return (
        laid_out(cast(result, first.dtype), input_layout),
        laid_out(largest, layout),
        laid_out(total, layout),
    )
