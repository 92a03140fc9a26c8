"""Attention: to prompts, to paged caches, and by the delta rule."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.harness import normal
from benchmarks.rows.npu_operators.caches import BLOCKS, PAGES, latent_caches, table
from benchmarks.rows.npu_operators.pairs import (
    BATCH,
    BLOCK,
    CONTEXT,
    DEPTH,
    HEADS,
    LATENT,
    ONE_LEVEL,
    ROPE,
    SCALE,
    SHARED,
    TOKENS,
    Backward,
    Pair,
    levels,
    normals,
    positive,
)
from opwire import torch_npu as npu

# The ends and the lengths of packed prompts, and the length of a padded one.
CUTS, SIZES, PROMPT = [100, 500, 620, TOKENS], [100, 400, 120, TOKENS - 620], 512
# The tokens of each sequence in a step that reads a prompt piece by piece.
PIECE = 32
LENGTHS = [CONTEXT] * BATCH
ATTENDED = {"num_heads": HEADS, "num_key_value_heads": SHARED}

attend = partial(F.scaled_dot_product_attention, scale=SCALE, enable_gqa=True)


def triangle() -> np.ndarray:
    """The mask that the causal modes ask for."""
    return np.triu(np.ones((2048, 2048), bool), 1)


def prompts() -> list[np.ndarray]:
    return [normal(TOKENS, HEADS, DEPTH), *normals(2, TOKENS, SHARED, DEPTH)]


def prompt() -> list[np.ndarray]:
    return [normal(1, HEADS, PROMPT, DEPTH, seed=2), *normals(2, 1, SHARED, PROMPT, DEPTH)]


def packed(*operands: Any, is_causal: bool = True) -> Any:
    parts = zip(*[x.transpose(0, 1)[None].split(SIZES, 2) for x in operands[:3]], strict=True)
    return torch.cat([attend(*x, is_causal=is_causal)[0].transpose(0, 1) for x in parts])


def fused(*operands: Any) -> Any:
    *tensors, mask = operands
    return npu.npu_fusion_attention_v2(
        *tensors, HEADS, "BNSD", atten_mask=mask, scale=SCALE, sparse_mode=2
    )


def fused_and_saved() -> list[Any]:
    operands = [*prompt(), triangle()]
    return [normal(1, HEADS, PROMPT, DEPTH), *operands, *fused(*operands)[:3]]


def fused_gradients(grad: Any, *operands: Any) -> Any:
    names = "atten_mask", "attention_in", "softmax_max", "softmax_sum"
    saved = dict(zip(names, operands[3:], strict=True))
    return npu.npu_fusion_attention_grad(
        *operands[:3], grad, HEADS, "BNSD", scale_value=SCALE, sparse_mode=2, **saved
    )[:3]


def pages(queries: int = 1) -> list[np.ndarray]:
    """Queries, both caches, their table, and room for the result."""
    query, out = normals(2, BATCH * queries, HEADS, DEPTH)
    return [query, *normals(2, *PAGES), table(), out]


def gathered(cache: Any, table: Any) -> Any:
    return (
        cache.index_select(0, table.flatten())
        .view(BATCH, CONTEXT, *cache.shape[2:])
        .transpose(1, 2)
    )


def decode(query: Any, keys: Any, values: Any) -> Any:
    """The heads that share keys are one head's queries, which is faster than `enable_gqa`."""
    rows = query.view(*keys.shape[:2], -1, query.shape[-1])
    if keys.shape[-1] == values.shape[-1]:
        return attend(rows, keys, values).flatten(1, 2)
    return (((rows * SCALE) @ keys.mT).softmax(-1) @ values).flatten(1, 2)


def paged(query: Any, keys: Any, values: Any, table: Any, *_: Any) -> Any:
    return decode(query, gathered(keys, table), gathered(values, table))


def piece_mask() -> np.ndarray:
    return np.arange(CONTEXT) > np.arange(CONTEXT - PIECE, CONTEXT)[:, None]


def paged_pieces(query: Any, keys: Any, values: Any, table: Any, _: Any, hidden: Any) -> Any:
    rows = query.view(BATCH, PIECE, HEADS, DEPTH).transpose(1, 2)
    result = attend(rows, gathered(keys, table), gathered(values, table), hidden[:PIECE] == 0)
    return result.transpose(1, 2).flatten(0, 1)


def paged_int8(query: Any, keys: Any, values: Any, table: Any, _: Any, *scales: Any) -> Any:
    before, after = (x[:, None] for x in scales)
    return (
        decode(query * before, *[gathered(x, table).float() for x in (keys, values)]) * after
    ).half()


def latent_attention(query: Any, rope: Any, latents: Any, ropes: Any) -> Any:
    return ((query @ latents.mT + rope @ ropes.mT) * SCALE).softmax(-1) @ latents


def ring_step(query: Any, query_rope: Any, key: Any, key_rope: Any, value: Any, _: Any) -> Any:
    # PyTorch's fused kernel needs values as wide as the keys.
    padded = F.pad(value, (0, ROPE))
    return packed(torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1), padded)[
        ..., :DEPTH
    ]


def merge(first: Any, second: Any, *logs: Any) -> Any:
    whole = torch.logaddexp(*logs)
    return first.lerp(second, (logs[1] - whole).exp()[:, None]), whole


def ring_parts() -> list[np.ndarray]:
    statistics = [np.repeat(abs(x) + 1, 8, -1) for x in normals(4, TOKENS, 2 * HEADS, 1)]
    first, second = normals(2, TOKENS, 2 * HEADS, DEPTH)
    return [first, *statistics[:2], second, *statistics[2:]]


def ring_merge(first: Any, before: Any, earlier: Any, second: Any, now: Any, later: Any) -> Any:
    largest = before.maximum(now)
    later = later * (now - largest).exp()
    total = earlier * (before - largest).exp() + later
    return first.lerp(second, (later / total)[..., :1]), largest, total


def delta_tokens(count: int) -> list[np.ndarray]:
    features = [x * np.float32(SCALE) for x in normals(3, count, HEADS, DEPTH)]
    return [*features, positive(count, HEADS) * 30, -positive(count, HEADS)]


def delta_step(state: Any, query: Any, key: Any, value: Any, beta: Any, g: Any) -> Any:
    state *= g.exp()[..., None, None]
    state.addcmul_(
        (value[..., None] - state @ key[..., None]) * beta[..., None, None], key[..., None, :]
    )
    return (state @ query[..., None])[..., 0] * SCALE


def delta_rule(*operands: Any) -> Any:
    """In chunks of 64 tokens, as models' own PyTorch does it for a prompt."""
    query, key, value, beta, g = (x.transpose(0, 1).unflatten(1, (-1, 64)) for x in operands)
    logs = g.cumsum(-1)[..., None]
    decays, weighted = (logs - logs.mT).tril().exp().tril(), key * beta[..., None]
    sides = torch.cat([value * beta[..., None], weighted * logs.exp()], -1)
    solved = torch.linalg.solve_triangular(
        weighted @ key.mT * decays, sides, upper=False, unitriangular=True
    )
    state, results = torch.zeros(HEADS, DEPTH, DEPTH), []
    chunks = (x.unbind(1) for x in (query * SCALE, key, *solved.chunk(2, -1), logs, decays))
    for q, k, v, carried, log, decay in zip(*chunks, strict=True):
        new = v - carried @ state
        results.append((q * log.exp()) @ state + (q @ k.mT * decay) @ new)
        state = state * log[:, -1:].exp() + (k * (log[:, -1:] - log).exp()).mT @ new
    return torch.cat(results, 1).transpose(0, 1)


def encoder_layer(x: Any, weights: Any, biases: Any, mask: Any) -> Any:
    """The operator returns its softmax too, which a fused attention would never store."""
    query, key, value = (
        F.linear(x, weights[n], biases[n]).view(1, PROMPT, 12, 64).transpose(1, 2) for n in range(3)
    )
    softmax = (query * 64**-0.5 @ key.mT).add_(mask).softmax(-1)
    context = (softmax @ value).transpose(1, 2).reshape(PROMPT, -1)
    return F.linear(context, weights[3], biases[3]), softmax


def encoder_attention(*operands: Any) -> Any:
    return F.scaled_dot_product_attention(*operands).transpose(1, 2).reshape(PROMPT, -1)


PAIRS = {
    "prompt_flash_attention": Pair(
        lambda: [*prompt(), triangle()],
        lambda *xs: npu.npu_prompt_flash_attention(
            *xs[:3],
            atten_mask=xs[3],
            sparse_mode=2,
            input_layout="BNSD",
            scale_value=SCALE,
            **ATTENDED,
        ),
        lambda *xs: attend(*xs[:3], is_causal=True),
    ),
    "fused_infer_attention_score_v2, fused_infer_attention_score (packed prompts)": Pair(
        lambda: [*prompts(), triangle()],
        lambda *xs: npu.npu_fused_infer_attention_score_v2(
            *xs[:3],
            atten_mask=xs[3],
            sparse_mode=3,
            input_layout="TND",
            actual_seq_qlen=CUTS,
            actual_seq_kvlen=CUTS,
            softmax_scale=SCALE,
            num_query_heads=HEADS,
            num_key_value_heads=SHARED,
        )[0],
        packed,
    ),
    "fusion_attention_v2, fusion_attention_v3": Pair(
        lambda: [*prompt(), triangle()],
        lambda *xs: fused(*xs)[0],
        lambda *xs: attend(*xs[:3], is_causal=True),
    ),
    "fusion_attention_grad, fusion_attention_grad_v2, fusion_attention_grad_v3": Pair(
        fused_and_saved, fused_gradients, Backward(partial(attend, is_causal=True), 3)
    ),
    "_flash_attention": Pair(
        lambda: [*prompts(), triangle()[:PROMPT, :PROMPT].copy(), normal(TOKENS, HEADS, DEPTH)],
        lambda *xs: npu._npu_flash_attention(*xs[:4], SIZES, SCALE, HEADS, SHARED, xs[4]) or xs[4],
        packed,
    ),
    "_flash_attention_v3, atb._flash_attention_v2": Pair(
        lambda: [*prompts(), triangle(), normal(TOKENS, HEADS, DEPTH)],
        lambda *xs: (
            npu._npu_flash_attention_v3(*xs[:4], SIZES, SCALE, HEADS, SHARED, out=xs[4]) or xs[4]
        ),
        packed,
    ),
    "_flash_attention_unpad, _flash_attention_unpad_v2": Pair(
        lambda: [*prompts(), normal(TOKENS, HEADS, DEPTH)],
        lambda *xs: (
            npu._npu_flash_attention_unpad(*xs[:3], SIZES, SCALE, HEADS, SHARED, xs[3]) or xs[3]
        ),
        partial(packed, is_causal=False),
    ),
    "atb.ring_mla": Pair(
        lambda: [
            *[
                normal(TOKENS, HEADS, n, seed=seed)
                for seed, n in enumerate((DEPTH, ROPE, DEPTH, ROPE, DEPTH))
            ],
            triangle(),
        ],
        lambda *xs: npu.atb.npu_ring_mla(
            *xs, SIZES, HEADS, HEADS, qk_scale=SCALE, calc_type="calc_type_first_ring"
        )[0],
        ring_step,
    ),
    "incre_flash_attention (paged)": Pair(
        lambda: [
            normal(BATCH, HEADS, 1, DEPTH),
            *normals(2, BLOCKS, BLOCK, SHARED * DEPTH),
            table(),
        ],
        lambda *xs: npu.npu_incre_flash_attention(
            *xs[:3],
            block_table=xs[3],
            actual_seq_lengths=[CONTEXT],
            input_layout="BNSD",
            scale_value=SCALE,
            **ATTENDED,
        ),
        lambda query, keys, values, table: paged(
            query, keys.view(PAGES), values.view(PAGES), table
        )[:, :, None],
    ),
    "_paged_attention, atb._paged_attention_v2": Pair(
        pages,
        lambda *xs: (
            npu._npu_paged_attention(*xs[:3], SHARED, HEADS, SCALE, xs[3], LENGTHS, xs[4]) or xs[4]
        ),
        paged,
    ),
    "_paged_attention_quant": Pair(
        lambda: [
            levels(BATCH, HEADS, DEPTH),
            levels(*PAGES),
            -levels(*PAGES),
            table(),
            np.zeros((BATCH, HEADS, DEPTH), np.float16),
            positive(HEADS) / 100,
            positive(HEADS),
        ],
        lambda *xs: (
            npu._npu_paged_attention_quant(
                *xs[:3], SHARED, HEADS, SCALE, xs[3], LENGTHS, 3, 1, *xs[5:], xs[4]
            )
            or xs[4]
        ),
        paged_int8,
        ONE_LEVEL,
    ),
    "_paged_attention_mla": Pair(
        lambda: [
            normal(BATCH, HEADS, LATENT + ROPE),
            normal(BLOCKS, BLOCK, 1, LATENT + ROPE),
            table(),
            normal(BATCH, HEADS, LATENT),
        ],
        lambda *xs: (
            npu._npu_paged_attention_mla(*xs[:2], 1, HEADS, SCALE, xs[2], LENGTHS, LATENT, xs[3])
            or xs[3]
        ),
        lambda query, cache, table, _: decode(
            query, keys := gathered(cache, table), keys[..., :LATENT]
        ),
    ),
    "atb.multi_head_latent_attention": Pair(
        lambda: [
            normal(BATCH, HEADS, LATENT),
            normal(BATCH, HEADS, ROPE),
            *latent_caches(),
            table(),
        ],
        lambda *xs: npu.atb.npu_multi_head_latent_attention(*xs, LENGTHS, HEADS, SCALE, 1),
        lambda *xs: latent_attention(*xs[:2], *[gathered(x, xs[4])[:, 0] for x in xs[2:4]]),
    ),
    "_flash_attention_qlens, _paged_attention_splitfuse_v2, atb._flash_attention_prefix_v2": Pair(
        lambda: [*pages(PIECE), piece_mask()],
        lambda *xs: (
            npu._npu_flash_attention_qlens(
                *xs[:4], xs[5], [PIECE] * BATCH, LENGTHS, SHARED, HEADS, SCALE, xs[4]
            )
            or xs[4]
        ),
        paged_pieces,
    ),
    "_paged_attention_splitfuse": Pair(
        lambda: [*pages(PIECE), np.tile(piece_mask(), (BATCH, 1)).astype(np.float32)],
        lambda *xs: (
            npu._npu_paged_attention_splitfuse(
                *xs[:4], LENGTHS, xs[5], [PIECE] * BATCH, SHARED, HEADS, SCALE, xs[4]
            )
            or xs[4]
        ),
        paged_pieces,
    ),
    "attention_update": Pair(
        lambda: [*normals(2, 2 * HEADS * TOKENS, DEPTH), *normals(2, 2 * HEADS * TOKENS)],
        lambda *xs: npu.npu_attention_update(xs[2:], xs[:2], 1),
        merge,
    ),
    "ring_attention_update": Pair(
        ring_parts, partial(npu.npu_ring_attention_update, input_layout="TND"), ring_merge
    ),
    "chunk_gated_delta_rule": Pair(
        partial(delta_tokens, 256),
        lambda *xs: npu.npu_chunk_gated_delta_rule(*xs[:3], beta=xs[3], g=xs[4])[0],
        delta_rule,
    ),
    "recurrent_gated_delta_rule, recurrent_gated_delta_rule_functional": Pair(
        lambda: [normal(BATCH, HEADS, DEPTH, DEPTH), *delta_tokens(BATCH)],
        lambda state, *xs: npu.npu_recurrent_gated_delta_rule(
            *xs[:3], state, beta=xs[3], g=xs[4], actual_seq_lengths=[1] * BATCH
        ),
        delta_step,
    ),
    "fused_attention_score": Pair(
        lambda: [*normals(3, 1, 12, PROMPT, 64), normal(1, 1, PROMPT, PROMPT)],
        lambda *xs: npu.npu_fused_attention_score(*xs, 64**-0.5, 1),
        encoder_attention,
    ),
    "multi_head_attention": Pair(
        lambda: [
            normal(PROMPT, 768),
            normal(4, 768, 768) / 32,
            normal(4, 768),
            normal(1, 1, PROMPT, PROMPT),
        ],
        lambda x, weights, biases, mask: npu.npu_multi_head_attention(
            x, x, x, *weights[:3], mask, weights[3], *biases, None, 12, 64, PROMPT, PROMPT, 0, True
        )[::5],
        encoder_layer,
    ),
}
