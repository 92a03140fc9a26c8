"""torch_npu's quantisers of other functions, and its fused sampling, mixing and balancing."""

from itertools import pairwise

import numpy as np
from scipy import linalg, special

from opwire import float8_e4m3fn, uint8
from tests.operators.cases.torch_npu.layers import BOOL, NOTHING, gelu, gradients, single, smooth
from tests.operators.cases.torch_npu.quantized import INT4, dynamic, longs, owners, rounded
from tests.operators.cases.torch_npu.tensors import convolution, ints
from tests.operators.table import Sample, leaves, normal, uniform, values


def rms_norm_quant(x, gamma, scale, offset=0, beta=0, div_mode=True):
    root = np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    return rounded((x / root * gamma + beta) * scale ** (-1 if div_mode else 1) + offset), 1 / root


def quant_max(x, scale, dst_dtype, group_list=(3,)):
    groups = owners(group_list)
    largest = [abs(x[groups == n]).max(initial=0) for n in range(len(scale))]
    return rounded(x * scale[groups, None], dst_dtype), np.array(largest)


def conv2d_gradients(x, grad, weight, stride, padding, *options):
    def convolved(*operands):
        return leaves(convolution(*operands, stride, padding[:2], *options[:-1]))[0]

    return gradients(convolved, grad, x, weight, np.zeros(len(weight)))


def update_expert(ids, table, expert_scales=None, pruning_threshold=0, active_mask=None, **rank):
    chosen, kept = ids.copy(), np.ones(ids.shape, bool)
    for t, k in np.ndindex(ids.shape):
        count, *replicas = table[ids[t, k]]
        if "balance_mode" in rank:
            chosen[t, k] = replicas[t % count]
            kept[t, k] = (
                active_mask[t]
                and expert_scales[t, k] / expert_scales[t].sum() >= pruning_threshold[k]
            )
        else:
            chosen[t, k] = replicas[
                int(rank["local_rank_id"] / np.ceil(rank["world_size"] / count))
            ]
    return chosen, kept


def sample(logits, top_k, top_p, q=None, *, min_ps, input_is_logits=True, **_):
    drawn, left = [], np.full(logits.shape, -np.inf if input_is_logits else 0.0)
    for b, row in enumerate(logits):
        has_k = 1 <= top_k[b] <= len(row)
        tokens = sorted(range(len(row)), key=lambda n, row=row: -row[n])[
            : top_k[b] if has_k else None
        ]
        chances = dict(
            zip(
                tokens,
                special.softmax(row[tokens]) if input_is_logits else row[tokens],
                strict=True,
            )
        )
        kept = tokens[:1]
        for token in tokens[1:]:
            has_room = top_p[b] >= 1 or sum(map(chances.get, kept)) < top_p[b]
            if has_room and chances[token] >= min_ps[b] * chances[tokens[0]]:
                kept.append(token)
        kept = kept if has_k or top_p[b] < 1 else sorted(kept)
        drawn.append(
            kept[
                np.argmax(
                    [chances[n] / (1 if q is None else abs(q[b, i])) for i, n in enumerate(kept)]
                )
            ]
        )
        left[b, kept] = row[kept]
    return np.array(drawn), left


def mhc_pre(x, phi, alpha, bias, gamma=1):
    n, flat = x.shape[-2], (x * gamma).reshape(*x.shape[:-2], -1)
    reciprocal, mixed = ((x * x).mean((-2, -1)) + 1e-6) ** -0.5, flat @ phi.T
    parts = np.split(mixed * reciprocal[..., None], [n, 2 * n], -1)
    scores = [
        a * part + b for a, part, b in zip(alpha, parts, np.split(bias, [n, 2 * n]), strict=False)
    ]
    before = special.expit(scores[0]) + 1e-6
    residual = scores[2].reshape(*x.shape[:-1], n) if len(alpha) == 3 else NOTHING
    return (
        np.einsum("...n,...nd->...d", before, x),
        2 * special.expit(scores[1]),
        residual,
        reciprocal,
        mixed,
        before,
    )


# The backward operator is given what the forward one saved for these.
MIXED = [
    np.cos(np.arange(np.prod(shape)) ** 2).reshape(shape)
    for shape in ((3, 2, 2), (8, 4), (3,), (8,), (2, 2))
]
_, H_POST, _, *SAVED = mhc_pre(*MIXED)


def mhc_pre_gradients(*operands, gamma, grad_x_post):
    def flat(arrays):
        return np.concatenate([x.ravel() for x in arrays[:3]])

    of_x, *others = gradients(
        lambda *xs: flat(mhc_pre(*xs)), flat(operands[3:]), *[x.copy() for x in MIXED]
    )
    return of_x + grad_x_post, *others


def causal_convolution(x, weight, states, **given):
    """The result, and the states afterwards."""
    rows, y, later = x.reshape(-1, 2), x.reshape(-1, 2).copy(), states.copy()
    starts = given.get("query_start_loc", range(0, len(rows) + 1, x.shape[1]))
    for b, (start, end) in enumerate(pairwise(starts)):
        read = written = blocks = given.get("cache_indices", range(9))[b]
        if np.ndim(blocks):
            read, written = (
                blocks[given["initial_state_idx"][b]],
                blocks[given["block_idx_last_scheduled_token"][b]],
            )
        if read == -1:
            continue
        computed = given.get("num_computed_tokens", [9] * 9)[b]
        held = given["num_accepted_tokens"][b] + 1 if "num_accepted_tokens" in given else None
        tokens = list(states[read, :held] if computed else np.zeros((2, 2)))
        for t in range(start, end):
            tokens.append(rows[t])
            computed += 1
            is_early = given.get("conv_mode") == "pangu" and computed < 3
            y[t] = (0 if is_early else (weight * tokens[-3:]).sum(0)) + given.get(
                "residual_connection", 0
            ) * rows[t]
            if "block_size" in given and computed % 2 == 0 and t < end - 1:
                later[blocks[computed // 2 - 1], -2:] = tokens[-2:]
        kept = tokens[-states.shape[1] :]
        later[written, -len(kept) :] = kept
    return y.reshape(x.shape), later


TAPS = normal(3, 2)
CONVOLUTIONS = [
    Sample(normal(2, 1, 2), TAPS, normal(2, 3, 2)),
    Sample(
        normal(7, 2),
        TAPS,
        normal(4, 4, 2),
        query_start_loc=ints([0, 1, 3, 4, 7]),
        cache_indices=ints([2, 0, -1, 3]),
        num_computed_tokens=ints([0, 7, 4, 1]),
        num_accepted_tokens=ints([1, 2, 1, 3]),
        residual_connection=1,
        conv_mode="pangu",
    ),
    Sample(
        normal(8, 2),
        TAPS,
        normal(8, 2, 2),
        query_start_loc=ints([0, 5, 8]),
        cache_indices=ints([[7, 1, 3, 5], [0, 2, 4, 6]]),
        num_computed_tokens=ints([3, 0]),
        block_idx_first_scheduled_token=ints([1, 0]),
        block_idx_last_scheduled_token=ints([3, 1]),
        initial_state_idx=ints([1, 0]),
        block_size=2,
    ),
    # Long enough for most tokens to need no cache.
    Sample(
        normal(19, 2),
        TAPS,
        normal(4, 4, 2),
        query_start_loc=ints([0, 1, 9, 12, 19]),
        cache_indices=ints([2, 0, -1, 3]),
        num_computed_tokens=ints([5, 0, 4, 1]),
        num_accepted_tokens=ints([2, 1, 1, 3]),
        residual_connection=1,
        conv_mode="pangu",
    ),
    Sample(normal(2, 5, 2), TAPS, normal(2, 2, 2)),
]
REPLICAS = ints([[0, 2], [1, 0], [2, 1]]), ints([[1, 5, 0, 0], [2, 3, 4, 0], [3, 0, 1, 2]])
FILTERS = longs(3, 0, 99, 6, 0), values([1, 0.7, 1, 0, 1])
LEAST = {"min_ps": values([0, 0.1, 0.2, 0, 1]), "is_need_logits": True}
ORDERED = "the check would shuffle integers whose order matters"

CASES = [
    smooth(
        "npu_dropout_do_mask",
        lambda x, mask, p: (x * [[1, 0, 1], [0, 0, 1]] / (1 - p), mask),
        Sample(normal(2, 3), values([0b100101], uint8), 0.25),
        refuses=[("mask has 1 bytes", Sample(normal(9), values([0], uint8), 0.25))],
    ),
    single(
        "npu_conv2d_backward",
        conv2d_gradients,
        Sample(
            normal(2, 2, 3, 3),
            normal(2, 3, 2, 2),
            normal(3, 2, 2, 2),
            [2, 2],
            [1, 1, 1, 1],
            [1, 1],
            1,
            [True] * 3,
        ),
    ),
    single(
        "npu_gelu_quant",
        lambda x, input_scale=1, approximate="none": dynamic(gelu(x, approximate) * input_scale),
        Sample(normal(3, 8)),
        Sample(normal(3, 8), input_scale=normal(8), approximate="tanh"),
        refuses=[("expected an input_scale", Sample(normal(3, 8), quant_mode="static"))],
    ),
    single(
        "npu_rms_norm_quant_v2",
        rms_norm_quant,
        Sample(normal(3, 4), normal(4), values([0.03]), offset=values([2]), beta=normal(4)),
        Sample(normal(3, 4), normal(4), values([30]), div_mode=False),
    ),
    single(
        "npu_rotate_quant",
        lambda x, turn, dst_dtype=None: dynamic(x @ linalg.block_diag(turn, turn), dst_dtype),
        Sample(normal(3, 8), normal(4, 4)),
        edges=[Sample(normal(3, 8), normal(4, 4), dst_dtype=INT4)],
        refuses=[("rotation has shape", Sample(normal(3, 8), normal(3, 3)))],
    ),
    single(
        "npu_quant_max",
        quant_max,
        Sample(normal(3, 4), values([300]), dst_dtype=float8_e4m3fn),
        Sample(
            normal(3, 4), values([2, 9, 30]), dst_dtype=float8_e4m3fn, group_list=longs(1, 1, 3)
        ),
        no_vmap=ORDERED,
    ),
    single(
        "npu_moe_update_expert",
        update_expert,
        Sample(*REPLICAS, local_rank_id=3, world_size=5),
        Sample(
            *REPLICAS,
            expert_scales=uniform(0, 1, 3, 2),
            pruning_threshold=values([0.2, 0.5]),
            active_mask=values([1, 1, 0], BOOL),
            balance_mode=1,
        ),
        refuses=[("local_rank_id is", Sample(*REPLICAS))],
        no_vmap=ORDERED,
    ),
    single(
        "npu_top_k_top_p_sample",
        sample,
        Sample(normal(5, 8), *FILTERS, normal(5, 8), **LEAST),
        Sample(uniform(0, 0.3, 5, 8), *FILTERS, input_is_logits=False, **LEAST),
    ),
    smooth(
        "npu_mhc_pre",
        mhc_pre,
        Sample(normal(3, 2, 2), normal(8, 4), normal(3), normal(8), gamma=normal(2, 2)),
        Sample(normal(1, 2, 2, 2), normal(4, 4), normal(2), normal(4)),
    ),
    single(
        "npu_mhc_pre_backward",
        mhc_pre_gradients,
        Sample(
            *map(values, MIXED[:3]),
            normal(3, 2),
            normal(3, 2),
            normal(3, 2, 2),
            *map(values, (*SAVED, H_POST)),
            gamma=values(MIXED[4]),
            grad_x_post=normal(3, 2, 2),
        ),
    ),
    single(
        "npu_fused_causal_conv1d",
        lambda *args, **kwargs: causal_convolution(*args, **kwargs)[0],
        *CONVOLUTIONS,
        refuses=[("bias is not supported", Sample(*CONVOLUTIONS[0].args, bias=normal(2)))],
        no_vmap=ORDERED,
    ),
]
