"""Writing to caches of keys and values, and reading from them."""

from typing import Any

import numpy as np
import torch

from benchmarks.harness import normal
from benchmarks.rows.npu_operators.pairs import (
    BATCH,
    BLOCK,
    CONTEXT,
    DEPTH,
    HEADS,
    LATENT,
    ONE_LEVEL,
    ROPE,
    SHARED,
    TOKENS,
    WIDTH,
    Pair,
    angles,
    distinct,
    int8_product,
    integers,
    interleave_rope,
    levels,
    normals,
    positive,
    quantize,
    rms_norm,
    rope,
    to_int8,
    written,
)
from opwire import torch_npu as npu

BLOCKS, PROMPTS = 64, 4 * TOKENS
PAGES = (BLOCKS, BLOCK, SHARED, DEPTH)
# DeepSeek-V2-Lite's features, DeepSeek-V3's for a query's latent, and the tokens of a large step.
HIDDEN, QUERY_LATENT, STEP = 2048, 1536, 32


def table() -> np.ndarray:
    return distinct(BLOCKS, BLOCKS).reshape(BATCH, CONTEXT // BLOCK).astype(np.int32)


def slotted(count: int) -> list[np.ndarray]:
    """Tokens for so many caches, the caches, and the slots."""
    return [
        *normals(count, PROMPTS, SHARED, DEPTH),
        *normals(count, *PAGES),
        distinct(BLOCKS * BLOCK, PROMPTS),
    ]


def store(cache: Any, slots: Any, rows: Any) -> Any:
    cache.flatten(0, 1).index_copy_(0, slots, rows.reshape(len(slots), *cache.shape[2:]))
    return cache


def load(keys: Any, values: Any, table: Any, _: Any, *targets: Any) -> Any:
    for cache, target in zip((keys, values), targets, strict=True):
        torch.index_select(cache, 0, table.flatten(), out=target.view(PAGES))
    return targets


def append(cache: Any, starts: Any, updates: Any) -> Any:
    for sample, start, update in zip(cache, starts.tolist(), updates, strict=True):
        sample[:, start : start + update.shape[1]] = update
    return cache


def latent_caches() -> list[np.ndarray]:
    return [normal(BLOCKS, BLOCK, 1, n) for n in (LATENT, ROPE)]


def store_latents(kv: Any, gamma: Any, cos: Any, sin: Any, slots: Any, *caches: Any) -> Any:
    parts = rms_norm(kv[..., :LATENT], gamma, 1e-5), interleave_rope(kv[..., LATENT:], cos, sin)
    return [store(cache, slots, x) for cache, x in zip(caches, parts, strict=True)]


def prolog_operands() -> list[np.ndarray]:
    shapes = (
        (HIDDEN, QUERY_LATENT),
        (QUERY_LATENT, HEADS * (DEPTH + ROPE)),
        (HEADS, DEPTH, LATENT),
        (HIDDEN, LATENT + ROPE),
        (QUERY_LATENT,),
        (LATENT,),
    )
    weights = [normal(*shape) for shape in shapes]
    return [
        normal(STEP, HIDDEN),
        *weights,
        *angles(STEP, ROPE),
        distinct(BLOCKS * BLOCK, STEP),
        *latent_caches(),
    ]


def prolog(x: Any, down: Any, up: Any, absorbed: Any, joint: Any, *rest: Any) -> Any:
    query_gamma, key_gamma, sin, cos, *places = rest
    both = (rms_norm(x @ down, query_gamma, 1e-5) @ up).view(len(x), HEADS, -1)
    query = (both[..., :DEPTH].transpose(0, 1) @ absorbed).transpose(0, 1)
    turned = interleave_rope(both[..., DEPTH:], cos[:, None], sin[:, None])
    return query, turned, *store_latents(x @ joint, key_gamma, cos, sin, *places)


def int8_prolog_operands() -> list[np.ndarray]:
    layers = (HIDDEN, LATENT + ROPE + QUERY_LATENT), (QUERY_LATENT, HEADS * (DEPTH + ROPE))
    weights = [x for k, n in layers for x in (*normals(2, k), levels(n, k), positive(n))]
    return [
        normal(STEP, HIDDEN),
        *weights,
        normal(LATENT),
        *angles(STEP, ROPE),
        normal(HEADS, DEPTH, LATENT),
        *latent_caches(),
        distinct(BLOCKS * BLOCK, STEP),
    ]


def int8_projection(x: Any, gamma: Any, beta: Any, weight: Any, columns: Any) -> Any:
    x, rows = quantize(rms_norm(x, gamma, 1e-5) + beta)
    return int8_product(x, weight.T) * columns * rows[:, None]


def int8_prolog(x: Any, *rest: Any) -> Any:
    gamma, cos, sin, absorbed, latents, ropes, slots = rest[8:]
    key, key_rope, query = int8_projection(x, *rest[:4]).split([LATENT, ROPE, QUERY_LATENT], 1)
    both = int8_projection(query, *rest[4:8]).view(len(x), HEADS, -1)
    return (
        (both[..., :DEPTH].transpose(0, 1) @ absorbed).transpose(0, 1),
        store(latents, slots, rms_norm(key, gamma, 1e-5)),
        rope(both[..., DEPTH:], cos[:, None], sin[:, None]),
        store(ropes, slots, rope(key_rope, cos, sin)),
    )


PAIRS = {
    "scatter_pa_kv_cache, _reshape_and_cache": Pair(
        lambda: slotted(2),
        written(npu.npu_scatter_pa_kv_cache, 2, 3),
        lambda key, value, keys, values, slots: (
            store(keys, slots, key),
            store(values, slots, value),
        ),
    ),
    "scatter_pa_cache, _reshape_and_cache_siso": Pair(
        lambda: slotted(1),
        lambda key, keys, slots: npu.npu_scatter_pa_cache(key, slots, key_cache=keys),
        lambda key, keys, slots: store(keys, slots, key),
    ),
    "gather_pa_kv_cache, gather_pa_kv_cache_functional, atb.paged_cache_load": Pair(
        lambda: [
            *normals(2, *PAGES),
            table(),
            np.full(BATCH, CONTEXT),
            *normals(2, BATCH * CONTEXT, SHARED, DEPTH),
        ],
        written(npu.npu_gather_pa_kv_cache, 4, 5),
        load,
    ),
    "gather_sparse_index": Pair(
        lambda: [normal(2 * TOKENS, WIDTH), integers(2 * TOKENS, TOKENS)],
        npu.npu_gather_sparse_index,
        lambda x, ids: x.index_select(0, ids),
    ),
    "scatter_update_, scatter_update": Pair(
        lambda: [
            normal(BATCH, SHARED, 2 * CONTEXT, DEPTH),
            integers(CONTEXT, BATCH),
            normal(BATCH, SHARED, CONTEXT, DEPTH),
        ],
        lambda *xs: npu.scatter_update_(*xs, -2),
        append,
    ),
    "quant_scatter_, quant_scatter": Pair(
        lambda: [
            levels(BATCH, SHARED, 2 * CONTEXT, DEPTH),
            integers(CONTEXT, BATCH),
            normal(BATCH, SHARED, CONTEXT, DEPTH),
            positive(DEPTH),
        ],
        npu.npu_quant_scatter_,
        lambda cache, starts, updates, scale: append(cache, starts, to_int8(updates / scale)),
        ONE_LEVEL,
    ),
    "kv_rmsnorm_rope_cache": Pair(
        lambda: [
            normal(1, 1, PROMPTS, LATENT + ROPE),
            normal(LATENT),
            *angles(1, 1, PROMPTS, ROPE),
            distinct(BLOCKS * BLOCK, PROMPTS),
            *latent_caches(),
        ],
        written(
            lambda *xs: npu.npu_kv_rmsnorm_rope_cache(*xs[:5], xs[6], xs[5], cache_mode="PA"), 5, 6
        ),
        store_latents,
    ),
    "mla_prolog, mla_prolog_v2, mla_prolog_v3, mla_prolog_v3_functional": Pair(
        prolog_operands, npu.npu_mla_prolog, prolog
    ),
    "atb.mla_preprocess": Pair(
        int8_prolog_operands, npu.atb.npu_mla_preprocess, int8_prolog, ONE_LEVEL
    ),
}
