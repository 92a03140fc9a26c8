"""Attention to chosen keys, and the indexer that chooses them."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.harness import normal
from benchmarks.rows.npu_operators.attention import (
    PROMPT,
    attend,
    latent_attention,
    prompt,
)
from benchmarks.rows.npu_operators.pairs import (
    BATCH,
    BLOCK,
    DEPTH,
    HEADS,
    LATENT,
    ROPE,
    SCALE,
    SHARED,
    Backward,
    Pair,
    distinct,
    levels,
    positive,
)
from opwire import torch_npu as npu

# The keys among which an indexer chooses, how many it takes, and its heads.
ROOM, TAKEN, INDEXERS = 4096, 1024, 64


def blocks() -> np.ndarray:
    """Each block of queries sees its own block of keys, and the first."""
    seen = np.eye(PROMPT // BLOCK, dtype=bool)
    seen[:, 0] = True
    return seen[None, None]


def block_sparse(*operands: Any) -> Any:
    layouts = {"q_input_layout": "BNSD", "kv_input_layout": "BNSD"}
    return npu.npu_block_sparse_attention(
        *operands, [BLOCK] * 2, num_key_value_heads=SHARED, scale_value=SCALE, **layouts
    )


def within_blocks(query: Any, key: Any, value: Any, seen: Any) -> Any:
    return attend(query, key, value, seen.repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3))


def index(query: Any, key: Any, weights: Any, key_scale: Any = None) -> Any:
    scores = (weights @ (query[:, 0] @ key[:, :, 0].mT).relu_())[:, 0]
    return (scores if key_scale is None else scores * key_scale[..., 0]).topk(TAKEN)


def named_keys() -> np.ndarray:
    return distinct(ROOM, BATCH, 1, 1, TAKEN).astype(np.int32)


def own_rows(cache: Any, named: Any) -> Any:
    places = named.view(BATCH, TAKEN) + torch.arange(BATCH)[:, None] * ROOM
    return cache.flatten(0, 2).index_select(0, places.flatten()).view(BATCH, 1, TAKEN, -1)


def int8_latents() -> np.ndarray:
    """Each row has a latent, and the bytes of its rope and of a scale for each 128 features."""
    parts = (
        levels(BATCH, ROOM, 1, LATENT),
        normal(BATCH, ROOM, 1, ROPE),
        positive(BATCH, ROOM, 1, 4),
    )
    return np.concat([x.view(np.int8) for x in parts], -1)


def sparse_int8(query: Any, cache: Any, named: Any) -> Any:
    tiles, ropes, scales = own_rows(cache, named).split([LATENT, 4 * ROPE, 16], -1)
    latents = (tiles.unflatten(-1, (4, -1)) * scales.view(torch.float32)[..., None]).flatten(-2)
    return latent_attention(*query.split([LATENT, ROPE], -1), latents, ropes.view(torch.float32))


def indexer() -> list[np.ndarray]:
    return [
        normal(1, PROMPT, HEADS, DEPTH),
        normal(1, PROMPT, 1, DEPTH),
        positive(1, PROMPT, HEADS),
    ]


def unseen(named: Any = None) -> Any:
    """The keys that come after each token, and any that it does not name."""
    everything = torch.ones(PROMPT, PROMPT, dtype=torch.bool)
    later = everything.triu(1)
    return later if named is None else later | everything.scatter_(1, named[0, :, 0], False)


def index_scores(query: Any, key: Any, weights: Any, hidden: Any) -> Any:
    scores = weights[0, :, None] @ (query[0] @ key[0, :, 0].T).relu()
    return scores.masked_fill(hidden[:, None], -torch.inf)


def attention_scores(query: Any, key: Any, hidden: Any) -> Any:
    return (query[0] * SCALE @ key[0, :, 0].T).masked_fill_(hidden[:, None], -torch.inf)


def statistics(scores: Any) -> list[Any]:
    largest = scores.amax(-1)
    return [x[None, None] for x in (largest, (scores - largest[..., None]).exp_().sum(-1))]


def index_statistics(*operands: Any) -> list[Any]:
    return statistics(index_scores(*operands, unseen())[:, 0])


def taught(*named: np.ndarray) -> list[np.ndarray]:
    """The attention's query and key, the indexer's operands, any named keys, and the statistics."""
    arrays = [*[normal(1, PROMPT, n, DEPTH, seed=1) for n in (HEADS, 1)], *indexer(), *named]
    tensors = [torch.tensor(x) for x in arrays]
    saved = statistics(attention_scores(*tensors[:2], unseen(*tensors[5:])))
    saved += [] if named else index_statistics(*tensors[2:])
    return [*arrays, *[x.numpy() for x in saved]]


def teach(query: Any, key: Any, *operands: Any, hidden: Any) -> Any:
    target = attention_scores(query, key, hidden).softmax(-1).mean(1)
    with torch.inference_mode(False):
        inputs = [x.detach().requires_grad_() for x in operands]
        logs = index_scores(*inputs, hidden.clone())[:, 0].log_softmax(-1)
        loss = F.kl_div(logs.clamp(min=-100), target.clone(), reduction="sum")
        return *torch.autograd.grad(loss, inputs), loss.detach()[None]


PAIRS = {
    "block_sparse_attention": Pair(
        lambda: [*prompt(), blocks()], lambda *xs: block_sparse(*xs)[0], within_blocks
    ),
    "block_sparse_attention_backward": Pair(
        lambda: [
            normal(1, HEADS, PROMPT, DEPTH),
            *prompt(),
            *block_sparse(*prompt(), blocks()),
            blocks(),
        ],
        lambda *xs: npu.npu_block_sparse_attention_backward(
            *xs, [BLOCK] * 2, None, None, "BNSD", "BNSD", SHARED, SCALE
        ),
        Backward(lambda *xs: within_blocks(*xs, torch.tensor(blocks())), 3),
    ),
    "lightning_indexer": Pair(
        lambda: [
            normal(BATCH, 1, INDEXERS, DEPTH),
            normal(BATCH, ROOM, 1, DEPTH),
            normal(BATCH, 1, INDEXERS),
        ],
        lambda *xs: npu.npu_lightning_indexer(*xs, sparse_count=TAKEN, return_value=True)[1][
            :, 0, 0
        ],
        lambda *xs: index(*xs)[0],
    ),
    # Keys with nearly equal scores may change places, so their numbers are summed.
    "quant_lightning_indexer": Pair(
        lambda: [
            levels(BATCH, 1, INDEXERS, DEPTH),
            levels(BATCH, ROOM, 1, DEPTH),
            normal(BATCH, 1, INDEXERS),
            positive(BATCH, 1, INDEXERS),
            positive(BATCH, ROOM, 1),
        ],
        lambda *xs: npu.npu_quant_lightning_indexer(*xs, 0, 0, sparse_count=TAKEN).sum((1, 2, 3)),
        lambda query, key, weights, *scales: index(
            query.float(), key.float(), weights * scales[0], scales[1]
        )[1].sum(1),
    ),
    "sparse_flash_attention": Pair(
        lambda: [
            *[normal(BATCH, 1, HEADS, n) for n in (LATENT, ROPE)],
            *[normal(BATCH, ROOM, 1, n) for n in (LATENT, ROPE)],
            named_keys(),
        ],
        lambda query, rope, latents, ropes, named: npu.npu_sparse_flash_attention(
            query, latents, latents, named, SCALE, query_rope=rope, key_rope=ropes
        )[0],
        lambda *xs: latent_attention(*xs[:2], *[own_rows(x, xs[4]) for x in xs[2:4]]),
    ),
    "kv_quant_sparse_flash_attention": Pair(
        lambda: [normal(BATCH, 1, HEADS, LATENT + ROPE), int8_latents(), named_keys()],
        lambda query, cache, named: npu.npu_kv_quant_sparse_flash_attention(
            query, cache, cache, named, SCALE, 2, 2
        ),
        sparse_int8,
    ),
    "dense_lightning_indexer_softmax_lse": Pair(
        indexer, npu.npu_dense_lightning_indexer_softmax_lse, index_statistics
    ),
    "dense_lightning_indexer_grad_kl_loss": Pair(
        taught,
        lambda *xs: npu.npu_dense_lightning_indexer_grad_kl_loss(*xs, SCALE),
        lambda *xs: teach(*xs[:5], hidden=unseen()),
    ),
    # Every token names the first key, so that it sees one.
    "sparse_lightning_indexer_grad_kl_loss": Pair(
        lambda: taught(np.insert(distinct(PROMPT - 1, 1, PROMPT, 1, 127) + 1, 0, 0, -1)),
        lambda *xs: npu.npu_sparse_lightning_indexer_grad_kl_loss(*xs, SCALE),
        lambda *xs: teach(*xs[:5], hidden=unseen(xs[5])),
    ),
}
