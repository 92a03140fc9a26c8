"""Choosing experts, sorting tokens by them, and summing their results."""

from typing import Any

import numpy as np
import torch

from benchmarks.harness import normal
from benchmarks.rows.npu_operators.pairs import (
    CHOICES,
    EXPERTS,
    ONE_LEVEL,
    ROUTED,
    TOKENS,
    Backward,
    Pair,
    distinct,
    integers,
    quantize,
    tokens,
    written,
)
from opwire import torch_npu as npu

HIDDEN = 2048
# DeepSeek-V3's router takes 8 of 256 experts, from 4 of 8 groups.
SCORED, TAKEN, GROUPS, KEPT = 256, 8, 8, 4


def within_best_groups(scores: Any, fill: float) -> Any:
    groups = scores.view(len(scores), GROUPS, -1)
    best = groups.topk(2)[0].sum(-1).topk(KEPT)[1]
    dropped = torch.ones(len(scores), GROUPS, dtype=torch.bool).scatter_(1, best, False)
    return groups.masked_fill_(dropped[..., None], fill).flatten(1)


def shares(scores: Any, experts: Any) -> Any:
    weights = scores.gather(1, experts)
    return weights / weights.sum(-1, keepdim=True)


def gating(x: Any, bias: Any) -> Any:
    scores = x.sigmoid()
    return shares(scores, within_best_groups(scores + bias, -torch.inf).topk(TAKEN)[1])


def gated() -> list[np.ndarray]:
    x = normal(ROUTED, SCORED)
    return [normal(ROUTED, TAKEN), x, 1 / (1 + np.exp(-x)), distinct(SCORED, ROUTED, TAKEN)]


def chosen() -> list[np.ndarray]:
    return [*tokens(1, HIDDEN), integers(EXPERTS, TOKENS, CHOICES)]


def routing(x: Any, experts: Any) -> Any:
    order = experts.flatten().argsort(stable=True)
    counts = experts.flatten().bincount(minlength=EXPERTS)
    return x.index_select(0, order // CHOICES), order.argsort(), counts.cumsum(0)


def routing_by_rows(x: Any, experts: Any, rows: Any) -> Any:
    rising, order = experts.flatten().sort(stable=True)
    sources = rows.flatten()[order]
    return x.index_select(0, sources % TOKENS), sources.argsort(), rising


def re_routing(x: Any, counts: Any) -> Any:
    order = (
        torch.arange(EXPERTS)
        .repeat(len(counts))
        .repeat_interleave(counts.flatten())
        .argsort(stable=True)
    )
    return x.index_select(0, order), order


def routing_map() -> np.ndarray:
    return distinct(EXPERTS, TOKENS, EXPERTS) < CHOICES


def permute(x: Any, marks: Any, probs: Any) -> Any:
    experts, sources = marks.T.nonzero(as_tuple=True)
    return x.index_select(0, sources), probs[sources, experts], sources.argsort(stable=True)


def combine(x: Any, weights: Any, places: Any) -> Any:
    return (weights[:, None] @ x.index_select(0, places).view(TOKENS, CHOICES, -1))[:, 0]


PAIRS = {
    "moe_gating_top_k_softmax, moe_gating_top_k_softmax_v2": Pair(
        lambda: [normal(ROUTED, 128)],
        lambda x: npu.npu_moe_gating_top_k_softmax(x, k=TAKEN)[0],
        lambda x: x.softmax(-1).topk(TAKEN)[0],
    ),
    "moe_gating_top_k": Pair(
        lambda: [*tokens(1, SCORED), normal(SCORED)],
        lambda x, bias: npu.npu_moe_gating_top_k(
            x, TAKEN, bias=bias, k_group=KEPT, group_count=GROUPS, group_select_mode=1, norm_type=1
        )[0],
        gating,
    ),
    "moe_gating_top_k_backward": Pair(
        gated,
        lambda grad, _, scores, experts: npu.npu_moe_gating_top_k_backward(
            scores, grad, experts, norm_type=1
        ),
        Backward(lambda x: shares(x.sigmoid(), torch.tensor(distinct(SCORED, ROUTED, TAKEN)))),
    ),
    "_group_topk": Pair(
        lambda: [abs(normal(TOKENS, SCORED))],
        written(lambda x: npu._npu_group_topk(x, KEPT, GROUPS, 2), 0),
        lambda x: within_best_groups(x, 0),
    ),
    "moe_init_routing": Pair(
        lambda: [*chosen(), np.arange(ROUTED).reshape(CHOICES, TOKENS).T.copy()],
        lambda x, experts, rows: npu.npu_moe_init_routing(x, rows, experts, TOKENS),
        routing_by_rows,
    ),
    "moe_init_routing_v2": Pair(
        chosen, lambda *xs: npu.npu_moe_init_routing_v2(*xs, expert_num=EXPERTS)[:3], routing
    ),
    "moe_init_routing_quant": Pair(
        chosen,
        lambda *xs: npu.npu_moe_init_routing_quant(
            *xs, active_num=0, expert_num=EXPERTS, expert_tokens_num_mode=1
        )[:3],
        lambda x, experts: routing(quantize(x)[0], experts),
        ONE_LEVEL,
    ),
    "moe_compute_expert_tokens": Pair(
        lambda: [np.sort(integers(EXPERTS, ROUTED))],
        lambda x: npu.npu_moe_compute_expert_tokens(x, EXPERTS),
        lambda x: x.bincount(minlength=EXPERTS).cumsum(0),
    ),
    "moe_re_routing": Pair(
        lambda: [
            normal(ROUTED, HIDDEN),
            np.bincount(integers(8 * EXPERTS, ROUTED)).reshape(8, EXPERTS),
        ],
        lambda *xs: npu.npu_moe_re_routing(*xs)[::2],
        re_routing,
    ),
    "moe_finalize_routing": Pair(
        lambda: [normal(ROUTED, HIDDEN), normal(TOKENS, CHOICES), distinct(ROUTED, ROUTED)],
        lambda x, *rest: npu.npu_moe_finalize_routing(x, None, None, None, *rest, None, 2),
        combine,
    ),
    "moe_token_permute_with_routing_map": Pair(
        lambda: [*tokens(1, HIDDEN), routing_map(), normal(TOKENS, EXPERTS)],
        lambda x, marks, probs: npu.npu_moe_token_permute_with_routing_map(
            x, marks, probs=probs, num_out_tokens=ROUTED
        ),
        permute,
    ),
    "moe_token_unpermute_with_routing_map, _moe_token_unpermute_with_routing_map": Pair(
        lambda: [
            normal(ROUTED, HIDDEN),
            distinct(ROUTED, ROUTED),
            routing_map(),
            normal(TOKENS, EXPERTS),
        ],
        lambda x, places, marks, probs: npu.npu_moe_token_unpermute_with_routing_map(
            x, places, [TOKENS, HIDDEN], probs=probs, routing_map=marks
        ),
        lambda x, places, marks, probs: combine(x, probs[marks].view(TOKENS, CHOICES), places),
    ),
    "moe_update_expert": Pair(
        lambda: [integers(SCORED, ROUTED, TAKEN), integers(5, SCORED, 5, low=1)],
        lambda *xs: npu.npu_moe_update_expert(*xs, balance_mode=1)[0],
        lambda ids, table: table[ids, torch.arange(ROUTED)[:, None] % table[ids, 0] + 1],
    ),
}
