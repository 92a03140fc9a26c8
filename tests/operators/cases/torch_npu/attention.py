"""torch_npu's further forms of attention, and what surrounds them."""

import numpy as np
from scipy import special

from opwire import float32, int8, int32
from tests.operators.cases.torch_npu.layers import (
    BOOL,
    NOTHING,
    interleave_rope,
    rms,
    single,
    smooth,
)
from tests.operators.cases.torch_npu.quantized import longs, rounded, scales, whole
from tests.operators.table import Input, Sample, normal, uniform, values


def attended(query, key, value, seen=True, bias=0, sinks=None):
    """Of (..., N, S, D) arrays, with a scale of 1: the result, and each row's log-sum-exp."""
    key, value = (np.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = np.where(seen, query @ key.swapaxes(-1, -2) + bias, -np.inf)
    logs = special.logsumexp(scores, -1, keepdims=True)
    logs = logs if sinks is None else np.logaddexp(logs, sinks[:, None, None])
    return np.exp(scores - logs) @ value, logs


def paged(cache, table):
    """(blocks, N, size, D) as (B, N, S, D)."""
    return np.array([np.concatenate(cache[row], 1) for row in table])


def within(lengths, keys):
    return np.arange(keys) < np.reshape(lengths, (-1, 1, 1, 1))


def training(query, key, value, *_, query_rope=None, key_rope=None, sink=None, pse=0, **__):
    if query_rope is not None:
        query, key = np.concatenate([query, query_rope], -1), np.concatenate([key, key_rope], -1)
    scores = query @ key.swapaxes(-1, -2) + pse
    result, logs = attended(query, key, value, bias=pse, sinks=sink)
    largest = np.maximum(
        scores.max(-1, keepdims=True), -np.inf if sink is None else sink[:, None, None]
    )
    return result, largest.repeat(8, -1), np.exp(logs - largest).repeat(8, -1), NOTHING


def ring_gradients(query, key, value, dy, *_, softmax_max, softmax_sum, attention_in):
    """From the textbook's formulas, with statistics that these keys alone would not give."""
    weights = np.exp(query @ key.swapaxes(2, 3) - softmax_max[..., :1]) / softmax_sum[..., :1]
    of_scores = weights * (dy @ value.swapaxes(2, 3) - (dy * attention_in).sum(-1, keepdims=True))
    shared = of_scores.swapaxes(2, 3) @ query, weights.swapaxes(2, 3) @ dy
    return of_scores @ key, *[x.sum(1, keepdims=True) for x in shared], NOTHING, NOTHING


def inference(
    query,
    key,
    value,
    block_table=None,
    actual_seq_kvlen=(9,),
    query_rope=None,
    key_rope=None,
    pse_shift=0,
    learnable_sink=None,
    dequant_scale_key=None,
    dequant_scale_value=None,
    quant_scale_out=None,
    return_softmax_lse=False,
    input_layout="",
    **_,
):
    if query_rope is not None:
        query, key = np.concatenate([query, query_rope], -1), np.concatenate([key, key_rope], -1)
    if block_table is not None:
        key, value = paged(key, block_table), paged(value, block_table)
    if dequant_scale_key is not None:
        key, value = key * dequant_scale_key, value * dequant_scale_value[:, None, :, None]
    result, logs = attended(
        query, key, value, within(actual_seq_kvlen, key.shape[2]), pse_shift, learnable_sink
    )
    result = result if quant_scale_out is None else rounded(result * quant_scale_out)
    return result.swapaxes(0, 1) if input_layout.endswith(
        "NBSD"
    ) else result, logs if return_softmax_lse else np.zeros(1)


def ring_update(*inputs, input_layout):
    results, largest, totals = (np.array(inputs[n::3]) for n in range(3))
    weights = totals * np.exp(largest - largest.max(0))
    return (
        (results * weights[..., :1]).sum(0) / weights.sum(0)[..., :1],
        largest.max(0),
        weights.sum(0),
    )


def block_sparse(query, key, value, mask, shape, **_):
    return attended(query, key, value, np.kron(mask, np.ones(shape))[..., :3, :4] > 0)


def block_gradients(dy, query, key, value, result, logs, mask, shape, *_):
    hidden = np.where(np.kron(mask, np.ones(shape))[..., :3, :4], 0, np.inf)
    weights = np.exp(query @ key.swapaxes(2, 3) - logs - hidden)
    of_scores = weights * (dy @ value.swapaxes(2, 3) - (dy * result).sum(-1, keepdims=True))
    return of_scores @ key, *[
        (x.swapaxes(2, 3) @ y).sum(1, keepdims=True) for x, y in ((of_scores, query), (weights, dy))
    ]


def indexer(query, key, weights, sparse_count, key_scale=1):
    scores = (
        np.einsum(
            "bsn,bsnk->bsk",
            weights,
            np.maximum(np.einsum("bsnd,bkd->bsnk", query * 1.0, key[:, :, 0] * 1.0), 0),
        )
        * key_scale
    )
    scores = np.where(np.tri(3, 4, 1), scores, -np.inf)
    order = np.argsort(-scores, -1, kind="stable")[..., :sparse_count]
    return np.where(np.take_along_axis(scores, order, -1) > -np.inf, order, -1).astype(int32)[
        :, :, None
    ]


def sparse(query, key, value, chosen, _, **__):
    seen = (chosen[..., 0, :, None] == np.arange(4)).any(-2) & (np.tri(3, 4, 1) > 0)
    return attended(*(x.swapaxes(1, 2) for x in (query, key, value)), seen[:, None])[0].swapaxes(
        1, 2
    )


def latent_bytes(rng, _):
    """Four int8 features, one of rope, and a scale for each two."""
    floats = rng.uniform(0.01, 0.03, (1, 4, 1, 3)).astype(float32)
    return np.concatenate([rng.integers(-99, 99, (1, 4, 1, 4), int8), floats.view(int8)], -1)


def sparse_quantized(query, key, _, chosen, *__, **___):
    floats = key[..., 4:].copy().view(float32)
    value = key[..., :4] * floats[..., 1:].repeat(2, -1)
    return sparse(query, np.concatenate([value, floats[..., :1]], -1), value, chosen, 1)


def cached(cache, slots, rows):
    cache.reshape(-1, cache.shape[-1])[slots[slots >= 0]] = rows.reshape(len(slots), -1)[slots >= 0]
    return cache


def norm_rope_cache(kv, gamma, cos, sin, index, k_cache, ckv_cache, cache_mode):
    key, latent = interleave_rope(kv[..., 3:], cos, sin), rms(kv[..., :3], gamma, 1e-5)[0]
    if cache_mode == "Norm":
        slots = (index + np.array([[0], [3]])).ravel()
    else:
        slots = index if cache_mode == "PA" else (index[:, None] + np.arange(2)).ravel()
    return cached(k_cache, slots, key), cached(ckv_cache, slots, latent), key, latent


def prolog(x, dq, uq, uk, dkv, gamma_q, gamma_kv, sin, cos, cache_index, kv_cache, kr_cache):
    latent = rms(x @ dq, gamma_q, 1e-5)[0]
    query, joint = (latent @ uq).reshape(2, 2, 7), x @ dkv
    return (
        np.einsum("tnd,ndh->tnh", query[..., :3], uk),
        interleave_rope(query[..., 3:], cos[:, None], sin[:, None]),
        cached(kv_cache, cache_index, rms(joint[:, :3], gamma_kv, 1e-5)[0]),
        cached(kr_cache, cache_index, interleave_rope(joint[:, 3:], cos, sin)),
        latent,
    )


def prolog_v3(*inputs, cache_index, query_norm_flag):
    query, rope, *_, latent = prolog(*inputs[:9], cache_index, *inputs[9:])
    return query, rope, NOTHING, latent, NOTHING


def delta_steps(query, key, value, state, beta, g, tokens):
    for t in tokens:
        faded = state * np.exp(g[t])[:, None, None]
        state = faded + np.einsum("h,hv,k->hvk", beta[t], value[t] - faded @ key[t, 0], key[t, 0])
        yield state @ query[t, 0] / np.sqrt(3), state


def chunk_delta(query, key, value, beta, g, initial_state, actual_seq_lengths):
    first, second = (
        list(delta_steps(query, key, value, state, beta, g, tokens))
        for state, tokens in zip(initial_state, ([0, 1], [2]), strict=True)
    )
    return np.array([y for y, _ in first + second]), np.array([first[-1][1], second[-1][1]])


def recurrent_delta(query, key, value, state, beta, g, ssm_state_indices, **_):
    starts = state[ssm_state_indices[[1, 2]]]
    steps = [
        x
        for start, tokens in zip(starts, ([0, 1], [2]), strict=True)
        for x in delta_steps(query, key, value, start, beta, g, tokens)
    ]
    state[ssm_state_indices] = [x for _, x in steps]
    return np.array([y for y, _ in steps]), state


def gathered(key_cache, value_cache, table, lengths, *_, seq_offset):
    return [
        np.concatenate(
            [
                np.concatenate(cache[row[start // 2 :]])[:n]
                for row, n, start in zip(table, lengths, seq_offset, strict=True)
            ]
        )
        for cache in (key_cache, value_cache)
    ]


def copies(*shape):
    """A statistic, eight times over."""
    return Input(lambda rng, _: rng.uniform(2, 4, (*shape, 1)).repeat(8, -1))


QKV = normal(1, 2, 3, 4), normal(1, 1, 4, 4), normal(1, 1, 4, 2)
RESULT, HEADS = normal(1, 2, 3, 2), {"num_key_value_heads": 1, "input_layout": "BNSD"}
RING = Sample(
    *QKV,
    RESULT,
    2,
    "BNSD",
    softmax_max=copies(1, 2, 3),
    softmax_sum=copies(1, 2, 3),
    attention_in=RESULT,
)
TABLE = values([[3, 0], [1, 2]], int32)
STEP = normal(2, 2, 1, 4), normal(4, 1, 2, 4), normal(4, 1, 2, 2)
PAGED = {"block_table": TABLE, "actual_seq_kvlen": longs(3, 2), "num_query_heads": 2, **HEADS}
BLOCKS = values([[[[1, 0], [1, 1]], [[0, 1], [1, 0]]]], int8), [2, 2]
SPARSE = normal(1, 3, 2, 4), normal(1, 4, 1, 4)
CHOSEN = values([[[[1, 3]], [[2, -1]], [[0, 3]]]], int32)
LATENTS = normal(2, 1, 2, 7), normal(3), normal(2, 1, 2, 4), normal(2, 1, 2, 4)
CACHES = normal(2, 3, 1, 4), normal(2, 3, 1, 3)
PROLOG = (
    *[
        normal(*shape)
        for shape in ((2, 5), (5, 3), (3, 14), (2, 3, 3), (5, 7), (3,), (3,), (2, 4), (2, 4))
    ],
)
TOKENS = normal(3, 1, 3), normal(3, 1, 3), normal(3, 2, 2)
GATES = {"beta": uniform(0, 1, 3, 2), "g": uniform(-1, 0, 3, 2), "actual_seq_lengths": longs(2, 1)}
RECURRENT = Sample(
    *TOKENS,
    normal(4, 2, 2, 3),
    ssm_state_indices=longs(3, 0, 1),
    num_accepted_tokens=longs(2, 1),
    **GATES,
)
BLOCK_CACHES = normal(4, 2, 1, 3), normal(4, 2, 1, 2)

CASES = [
    smooth(
        "npu_fusion_attention_v2",
        lambda *args, **kwargs: (*training(*args, **kwargs), 0, 0, 0),
        Sample(
            *QKV,
            2,
            "BNSD",
            query_rope=RESULT,
            key_rope=QKV[2],
            sink=normal(2),
            pse=normal(1, 2, 3, 4),
            pse_type=0,
        ),
    ),
    smooth(
        "npu_fusion_attention_v3",
        lambda *args: (*training(*args), np.int64([0]), np.int64([0])),
        Sample(*QKV, 2, "BNSD"),
    ),
    single("npu_fusion_attention_grad", ring_gradients, RING),
    single(
        "npu_fusion_attention_grad_v2",
        lambda *args, **kwargs: (*ring_gradients(*args, **kwargs), NOTHING, NOTHING),
        RING,
    ),
    single("npu_fusion_attention_grad_v3", ring_gradients, RING),
    single(
        "npu_fused_infer_attention_score_v2",
        inference,
        Sample(*STEP, **PAGED),
        Sample(
            *STEP, query_rope=normal(2, 2, 1, 2), key_rope=STEP[2], return_softmax_lse=True, **PAGED
        ),
        Sample(
            STEP[0],
            whole(4, 1, 2, 4),
            whole(4, 1, 2, 2),
            dequant_scale_key=scales(4),
            dequant_scale_value=scales(2, 4),
            value_quant_mode=1,
            **PAGED,
        ),
        Sample(
            *QKV,
            pse_shift=normal(1, 2, 3, 4),
            learnable_sink=normal(2),
            quant_scale_out=values([40]),
            num_query_heads=2,
            num_key_value_heads=1,
            input_layout="BNSD_NBSD",
        ),
        refuses=[
            ("query_rope and key_rope", Sample(*QKV, query_rope=RESULT, num_query_heads=2, **HEADS))
        ],
    ),
    single(
        "npu_prompt_flash_attention",
        lambda query, key, value, atten_mask, **_: attended(
            query, key, value, np.tri(3, 4) > atten_mask
        )[0],
        Sample(*QKV, atten_mask=values(np.eye(3, 4, -1), BOOL), num_heads=2, **HEADS),
    ),
    single(
        "npu_incre_flash_attention",
        lambda *inputs, block_table, actual_seq_lengths, **_: inference(
            *inputs, block_table, actual_seq_lengths
        )[0],
        Sample(
            *STEP, block_table=TABLE, actual_seq_lengths=[4, 1], num_heads=2, block_size=2, **HEADS
        ),
    ),
    smooth(
        "npu_attention_update",
        lambda logs, results, _: (
            np.einsum("pr,prd->rd", special.softmax(logs, 0), results),
            special.logsumexp(logs, 0),
        ),
        Sample([normal(3)] * 2, [normal(3, 4)] * 2, 1),
    ),
    single(
        "npu_ring_attention_update",
        ring_update,
        Sample(*[normal(3, 2, 4), copies(3, 2), copies(3, 2)] * 2, input_layout="TND"),
    ),
    smooth(
        "npu_block_sparse_attention",
        block_sparse,
        Sample(*QKV, *BLOCKS, q_input_layout="BNSD", kv_input_layout="BNSD", scale_value=1),
    ),
    single(
        "npu_block_sparse_attention_backward",
        block_gradients,
        Sample(
            RESULT,
            *QKV,
            RESULT,
            uniform(2, 3, 1, 2, 3, 1),
            *BLOCKS,
            None,
            None,
            "BNSD",
            "BNSD",
            1,
            1,
        ),
    ),
    single(
        "npu_lightning_indexer",
        lambda *inputs, sparse_count: (indexer(*inputs, sparse_count), NOTHING),
        Sample(*SPARSE, normal(1, 3, 2), sparse_count=3),
    ),
    single(
        "npu_quant_lightning_indexer",
        lambda query, key, weights, rows, columns, *_, sparse_count: indexer(
            query, key, weights * rows, sparse_count, columns[0, :, 0]
        ),
        Sample(
            whole(1, 3, 2, 4),
            whole(1, 4, 1, 4),
            normal(1, 3, 2),
            scales(1, 3, 2),
            scales(1, 4, 1),
            0,
            0,
            sparse_count=3,
        ),
    ),
    single(
        "npu_sparse_flash_attention",
        lambda *inputs: (sparse(*inputs), NOTHING, NOTHING),
        Sample(*SPARSE, normal(1, 4, 1, 2), CHOSEN, 1),
    ),
    single(
        "npu_kv_quant_sparse_flash_attention",
        sparse_quantized,
        Sample(
            normal(1, 3, 2, 5),
            *[Input(latent_bytes, int8)] * 2,
            CHOSEN,
            1,
            2,
            2,
            tile_size=2,
            rope_head_dim=1,
        ),
        no_vmap="it reads the bytes of its keys",
    ),
    single(
        "npu_kv_rmsnorm_rope_cache",
        norm_rope_cache,
        Sample(*LATENTS, longs(4, -1, 0, 2), *CACHES, cache_mode="PA"),
        Sample(*LATENTS, longs(3, 0), *CACHES, cache_mode="PA_BLK_BNSD"),
        Sample(
            *LATENTS,
            longs([2, 0], [1, 2]),
            normal(2, 1, 3, 4),
            normal(2, 1, 3, 3),
            cache_mode="Norm",
        ),
    ),
    single(
        "npu_mla_prolog",
        lambda *inputs: prolog(*inputs)[:4],
        Sample(*PROLOG, longs(4, 1), *CACHES[::-1]),
    ),
    single(
        "npu_mla_prolog_v2",
        lambda *inputs: (*prolog(*inputs)[:4], NOTHING),
        Sample(*PROLOG, longs(4, 1), *CACHES[::-1]),
    ),
    single(
        "npu_mla_prolog_v3",
        prolog_v3,
        Sample(*PROLOG, *CACHES[::-1], cache_index=longs(4, 1), query_norm_flag=True),
    ),
    single(
        "npu_mla_prolog_v3_functional",
        lambda *inputs, cache_index, query_norm_flag: (
            *prolog_v3(*inputs, cache_index=cache_index, query_norm_flag=query_norm_flag),
            *prolog(*inputs[:9], cache_index, *inputs[9:])[2:4],
        ),
        Sample(*PROLOG, *CACHES[::-1], cache_index=longs(4, 1), query_norm_flag=True),
    ),
    single(
        "npu_scatter_pa_cache",
        lambda key, slots, key_cache: cached(key_cache, slots, key),
        Sample(normal(3, 1, 4), longs(-1, 5, -1), key_cache=CACHES[0]),
        edges=[Sample(normal(2, 1, 4), longs(-1, -1), key_cache=CACHES[0])],
        refuses=[("key_cache has dtype", Sample(normal(1, 1, 3), longs(0), key_cache=CACHES[0]))],
    ),
    single(
        "npu_gather_pa_kv_cache_functional",
        gathered,
        Sample(
            *BLOCK_CACHES,
            TABLE,
            longs(3, 1),
            normal(4, 1, 3),
            normal(4, 1, 2),
            seq_offset=longs(0, 2),
        ),
        no_vmap="the check would shuffle integers whose order matters",
    ),
    smooth(
        "npu_chunk_gated_delta_rule",
        chunk_delta,
        Sample(*TOKENS, initial_state=normal(2, 2, 2, 3), **GATES),
    ),
    single(
        "npu_recurrent_gated_delta_rule",
        lambda *args, **kwargs: recurrent_delta(*args, **kwargs)[0],
        RECURRENT,
    ),
    single("npu_recurrent_gated_delta_rule_functional", recurrent_delta, RECURRENT),
]
