"""torch_npu's operators for choosing experts and routing tokens."""

import numpy as np
from scipy import special

from opwire import int32, int64
from tests.operators.cases.torch_npu.layers import BOOL, NOTHING, X, gradients, single, smooth
from tests.operators.cases.torch_npu.quantized import dynamic, rounded
from tests.operators.table import Sample, normal, uniform, values

CHOICES = values([[2, 0], [1, 2], [2, 3]], int32)
MAP = values([[1, 0, 1], [0, 1, 1], [1, 0, 1]], BOOL)


def best(scores, k):
    experts = np.argsort(-scores, -1, kind="stable")[..., :k]
    return np.take_along_axis(scores, experts, -1), experts.astype(int32)


def top_k_softmax(x, finished, k):
    weights, experts = best(special.softmax(x, -1), k)
    experts[finished] = x.shape[1]
    return weights, experts, np.arange(experts.size, dtype=int32).reshape(k, -1).T


def top_k_softmax_v2(x, k, renorm=0, output_softmax=False):
    weights, experts = best(special.softmax(x, -1), k)
    return (
        (weights / weights.sum(1, keepdims=True), experts, NOTHING)
        if renorm
        else (weights, experts, special.softmax(x, -1))
    )


def gating(x, k, bias=0, k_group=1, group_count=1, group_select_mode=0, norm_type=0):
    scores = special.expit(x) if norm_type else special.softmax(x, -1)
    ranked = (scores + bias).reshape(len(x), group_count, -1)
    for groups in ranked:
        groups[np.argsort(np.sort(groups)[:, -1 - group_select_mode :].sum(1))[:-k_group]] = -np.inf
    experts = best(ranked.reshape(x.shape), k)[1]
    weights = np.take_along_axis(scores, experts, 1)
    return weights / (weights.sum(1, keepdims=True) if norm_type else 1), experts, scores


def gating_gradient(scores, grad, experts, norm_type):
    def weights(x):
        chosen = np.take_along_axis(special.expit(x), experts, 1)
        return chosen / chosen.sum(1, keepdims=True)

    return gradients(weights, grad, special.logit(scores))


def queues(experts):
    """Each expert's (token, choice) pairs, by their flat numbers."""
    return [[n for n, chosen in enumerate(experts.flat) if chosen == expert] for expert in range(4)]


def init_routing(x, rows, experts, active_num):
    order = [pair for queue in queues(experts) for pair in queue]
    sources = rows.ravel()[order]
    return (
        x[sources[: 2 * active_num] % len(x)],
        np.argsort(sources).astype(int32),
        experts.ravel()[order],
    )


def init_routing_v2(
    x,
    experts,
    expert_num,
    active_expert_range=(0, 4),
    expert_capacity=None,
    expert_tokens_num_type=0,
    row_idx_type=0,
    quant_mode=-1,
    scale=None,
    offset=None,
    active_num=6,
    **_,
):
    listed = queues(experts)[slice(*active_expert_range)]
    counts = np.int64([len(queue) for queue in listed])
    if expert_capacity:
        listed = [(queue + [-1] * expert_capacity)[:expert_capacity] for queue in listed]
    order = [pair for queue in listed for pair in queue]
    index = np.int32(
        order if row_idx_type else [order.index(n) if n in order else -1 for n in range(6)]
    )
    rows = np.array(
        [x[n // 2] * (n >= 0) for n in order[: None if expert_capacity else active_num]]
    )
    scales = np.zeros(len(rows))
    if quant_mode == 1:
        rows, scales = dynamic(rows * scale[experts.ravel()[order]])
    elif quant_mode == 0:
        rows = rounded(rows * scale + offset)
    pairs = [(active_expert_range[0] + n, count) for n, count in enumerate(counts) if count]
    counts = (counts.cumsum(), counts, np.int64(pairs + [(0, 0)] * (expert_num - len(pairs))))[
        expert_tokens_num_type
    ]
    return rows.reshape(4, expert_capacity, -1) if expert_capacity else rows, index, counts, scales


def init_routing_quant(x, experts, expert_tokens_num_mode, **options):
    rows, index, ends, scales = init_routing_v2(x, experts, **options)
    return rows, index, ends.astype(int32), np.int32([]), scales


def finalize(rows, skip1, skip2, bias, scales, index, experts, mode):
    index = index.reshape(3, 2) if mode > 1 else index.reshape(2, 3).T
    return skip1 + np.einsum(
        "tk,tkh->th", scales, rows[index] * (index >= 0)[..., None] + bias[experts]
    )


def re_routing(x, counts, per_token_scales):
    order = np.int32([0, 2, 1])  # rank 0 sent a token for each expert, and rank 1 one for the first
    return x[order], per_token_scales[order], order, counts.sum(0)


def permute_by_map(x, marks, probs, num_out_tokens, drop_and_pad=False):
    experts, tokens = ([0, 1, 2], [0, 1, 0]) if drop_and_pad else marks.T.nonzero()
    return (
        x[tokens],
        probs[tokens, experts],
        np.int32(tokens if drop_and_pad else np.argsort(tokens, kind="stable")),
    )


def unpermute_by_map(x, index, shape, probs, routing_map, drop_and_pad=False):
    experts, tokens = ([0, 1, 2], index) if drop_and_pad else routing_map.T.nonzero()
    return np.eye(3)[tokens].T @ (x * probs[tokens, experts][:, None])


ROUTED = X, CHOICES
RESULTS = (
    normal(6, 4),
    X,
    None,
    normal(4, 4),
    normal(3, 2),
    values([5, -1, 0, 2, 1, 4], int32),
    CHOICES,
)

CASES = [
    smooth(
        "npu_moe_gating_top_k_softmax",
        top_k_softmax,
        Sample(X, values([0, 1, 0], BOOL), 2),
        refuses=[("k is 5", Sample(X, k=5))],
    ),
    single(
        "npu_moe_gating_top_k_softmax_v2",
        top_k_softmax_v2,
        Sample(X, k=2, renorm=1),
        Sample(X, k=2, output_softmax=True),
    ),
    smooth(
        "npu_moe_gating_top_k",
        gating,
        Sample(X, 2),
        Sample(
            normal(3, 12),
            3,
            bias=normal(12),
            k_group=2,
            group_count=4,
            group_select_mode=1,
            norm_type=1,
        ),
    ),
    single(
        "npu_moe_gating_top_k_backward",
        gating_gradient,
        Sample(uniform(0.1, 0.9, 3, 4), normal(3, 2), CHOICES, norm_type=1),
    ),
    smooth(
        "npu_moe_init_routing",
        init_routing,
        Sample(X, values([[0, 3], [1, 4], [2, 5]], int32), CHOICES, 2),
    ),
    single(
        "npu_moe_compute_expert_tokens",
        lambda *_: np.int32([1, 1, 3, 3]),
        Sample(values([0, 2, 2], int32), 4),
    ),
    single(
        "npu_moe_init_routing_v2",
        init_routing_v2,
        Sample(*ROUTED, expert_num=4, row_idx_type=1),
        Sample(
            *ROUTED,
            expert_num=5,
            active_expert_range=[1, 3],
            expert_tokens_num_type=2,
            active_num=4,
        ),
        Sample(*ROUTED, expert_num=4, drop_pad_mode=1, expert_capacity=2, expert_tokens_num_type=1),
        Sample(*ROUTED, expert_num=4, quant_mode=1, scale=normal(4, 4)),
        refuses=[
            ("expert_num is -1", Sample(*ROUTED, expert_tokens_num_flag=True)),
            ("quant_mode is 2", Sample(*ROUTED, quant_mode=2)),
        ],
    ),
    single(
        "npu_moe_init_routing_quant",
        init_routing_quant,
        Sample(
            *ROUTED,
            expert_num=4,
            quant_mode=0,
            scale=values([30]),
            offset=normal(1),
            expert_tokens_num_mode=1,
        ),
    ),
    smooth("npu_moe_finalize_routing", finalize, Sample(*RESULTS, 0), Sample(*RESULTS, 2)),
    smooth(
        "npu_moe_re_routing",
        re_routing,
        Sample(X, values([[1, 1], [1, 0]], int64), per_token_scales=normal(3)),
    ),
    smooth(
        "npu_moe_token_unpermute",
        lambda x, index, probs: np.einsum(
            "tk,tkh->th", probs, np.vstack([x, [0] * 4])[index.reshape(2, 2)]
        ),
        Sample(X, values([2, 3, 0, 1], int32), normal(2, 2)),
        label="dropped",
    ),
    smooth(
        "npu_moe_token_permute_with_routing_map",
        permute_by_map,
        Sample(X, MAP, probs=normal(3, 3), num_out_tokens=6),
        Sample(X, MAP, probs=normal(3, 3), num_out_tokens=3, drop_and_pad=True),
    ),
    smooth(
        "npu_moe_token_unpermute_with_routing_map",
        unpermute_by_map,
        Sample(
            normal(6, 4),
            values([0, 3, 2, 4, 1, 5], int32),
            [3, 4],
            probs=normal(3, 3),
            routing_map=MAP,
        ),
        Sample(
            X,
            values([0, 1, 0], int32),
            [3, 4],
            probs=normal(3, 3),
            routing_map=MAP,
            drop_and_pad=True,
        ),
    ),
    single(
        "_npu_moe_token_unpermute_with_routing_map",
        lambda x, index, shape, probs, **options: (
            unpermute_by_map(x, index, shape, probs, **options),
            np.array([0, 2, 1], np.int32),
            np.array([0, 0, 1], np.int32),
            probs[index, [0, 1, 2]],
        ),
        Sample(
            X,
            values([0, 1, 0], int32),
            [3, 4],
            probs=normal(3, 3),
            routing_map=MAP,
            drop_and_pad=True,
        ),
    ),
]
