"""Native sparse attention: compressed keys rank the blocks that are then attended to."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.harness import normal
from benchmarks.rows.npu_operators.attention import (
    LENGTHS,
    PROMPT,
    attend,
    decode,
    gathered,
)
from benchmarks.rows.npu_operators.caches import PAGES, table
from benchmarks.rows.npu_operators.pairs import (
    BATCH,
    BLOCK,
    CONTEXT,
    DEPTH,
    HEADS,
    SCALE,
    SHARED,
    TOKENS,
    Backward,
    Pair,
    distinct,
    normals,
)
from opwire import torch_npu as npu

# The tokens that make a compressed key, how far apart those start, and the tokens of a block.
WINDOW, STRIDE, SELECTED = 32, 16, 64
# A long prompt's tokens and compressed keys, and how many blocks are ranked or attended to.
LONG, COMPRESSED, RANKED, PICKED = 4 * TOKENS, 256, 16, 4
ENDS = {"actual_seq_qlen": [PROMPT], "actual_seq_kvlen": [TOKENS]}


def windows() -> list[np.ndarray]:
    return [normal(LONG, SHARED, DEPTH), normal(WINDOW, SHARED)]


def compress(x: Any, weight: Any) -> Any:
    return (weight.T[:, None] @ x.unfold(0, WINDOW, STRIDE).mT)[:, :, 0]


def compress_last(x: Any, weight: Any, slots: Any, table: Any, cache: Any) -> Any:
    places = torch.tensor(LENGTHS)[:, None] + torch.arange(-WINDOW, 0)
    rows = x[table.gather(1, places // BLOCK), places % BLOCK]
    return cache.index_copy_(0, slots, (rows * weight[..., None]).sum(1))


def sequence(keys: int) -> list[np.ndarray]:
    return [normal(PROMPT, HEADS, DEPTH), *normals(2, keys, SHARED, DEPTH)]


def step() -> list[np.ndarray]:
    return [normal(BATCH, HEADS, DEPTH), *normals(2, *PAGES), table()]


def importances(weights: Any, blocks: int) -> Any:
    """A compressed key counts for a block by the strides that they share."""
    rows = F.pad(weights.flatten(0, -2), (0, 4 * blocks + 1 - weights.shape[-1]))
    return rows.unfold(1, 5, 4) @ torch.tensor([1.0, 2, 2, 2, 1])


def ranked(result: Any, best: Any, *_: Any) -> Any:
    """Blocks of nearly equal weight may change places, so their numbers are summed."""
    return result, best.sum()


def rank(query: Any, key: Any, value: Any) -> Any:
    rows = (query * SCALE).view(PROMPT, SHARED, -1, DEPTH).transpose(0, 1).flatten(1, 2)
    weights = (rows @ key.permute(1, 2, 0)).softmax(-1)
    result, weights = (
        x.unflatten(1, (PROMPT, -1)) for x in (weights @ value.transpose(0, 1), weights)
    )
    best = importances(weights.sum(2), COMPRESSED // 4).topk(RANKED)[1]
    return ranked(result.transpose(0, 1).flatten(1, 2), best)


def rank_step(query: Any, keys: Any, values: Any, table: Any) -> Any:
    weights = ((query * SCALE).view(BATCH, SHARED, -1, DEPTH) @ gathered(keys, table).mT).softmax(
        -1
    )
    merits = importances(weights.sum(2), CONTEXT // 4 + 1)
    merits[:, [0, -2, -1]] = torch.inf
    return ranked((weights @ gathered(values, table)).flatten(1, 2), merits.topk(RANKED)[1])


def picks(count: int) -> np.ndarray:
    return distinct(TOKENS // SELECTED, count, SHARED, PICKED)


def selected(*operands: Any) -> Any:
    return npu.npu_nsa_select_attention(*operands, SCALE, HEADS, SELECTED, PICKED, **ENDS)


def select(query: Any, key: Any, value: Any, named: Any) -> Any:
    seen = torch.zeros(PROMPT, SHARED, TOKENS // SELECTED, dtype=torch.bool).scatter_(
        2, named, True
    )
    seen = seen.repeat_interleave(HEADS // SHARED, 1).repeat_interleave(SELECTED, 2)
    return attend(*[x.transpose(0, 1)[None] for x in (query, key, value, seen)])[0].transpose(0, 1)


def select_step(query: Any, keys: Any, values: Any, table: Any, named: Any) -> Any:
    starts = named * SELECTED
    blocks = table.gather(1, starts.flatten(1) // BLOCK).view(named.shape)
    places = blocks, starts % BLOCK // SELECTED, slice(None), torch.arange(SHARED)[:, None]
    return decode(
        query, *[x.unflatten(1, (-1, SELECTED))[places].flatten(2, 3) for x in (keys, values)]
    )


PAIRS = {
    "nsa_compress": Pair(
        windows,
        lambda *xs: npu.npu_nsa_compress(*xs, WINDOW, STRIDE, actual_seq_len=[LONG]),
        compress,
    ),
    "nsa_compress_grad": Pair(
        lambda: [normal(LONG // STRIDE - 1, SHARED, DEPTH), *windows()],
        lambda *xs: npu.npu_nsa_compress_grad(*xs, WINDOW, STRIDE, actual_seq_len=[LONG]),
        Backward(compress, 2),
    ),
    "nsa_compress_infer": Pair(
        lambda: [
            normal(*PAGES),
            normal(WINDOW, SHARED),
            distinct(COMPRESSED, BATCH),
            table(),
            normal(COMPRESSED, SHARED, DEPTH),
        ],
        lambda *xs: npu.npu_nsa_compress_infer(
            *xs[:3], WINDOW, STRIDE, BLOCK, block_table=xs[3], actual_seq_len=LENGTHS, cache=xs[4]
        ),
        compress_last,
    ),
    "nsa_compress_attention": Pair(
        partial(sequence, COMPRESSED),
        lambda *xs: ranked(
            *npu.npu_nsa_compress_attention(
                *xs,
                SCALE,
                HEADS,
                WINDOW,
                STRIDE,
                SELECTED,
                RANKED,
                actual_seq_qlen=[PROMPT],
                actual_cmp_seq_kvlen=[COMPRESSED],
                actual_sel_seq_kvlen=[COMPRESSED // 4],
            )
        ),
        rank,
    ),
    "nsa_compress_attention_infer": Pair(
        step,
        lambda *xs: ranked(
            *npu.npu_nsa_compress_attention_infer(
                *xs[:3],
                SCALE,
                HEADS,
                SHARED,
                SELECTED,
                RANKED,
                BLOCK,
                WINDOW,
                STRIDE,
                block_table=xs[3],
                actual_cmp_seq_kvlen=LENGTHS,
            )
        ),
        rank_step,
    ),
    "nsa_select_attention": Pair(
        lambda: [*sequence(TOKENS), picks(PROMPT)], lambda *xs: selected(*xs)[0], select
    ),
    "nsa_select_attention_grad": Pair(
        lambda: [
            normal(PROMPT, HEADS, DEPTH, seed=1),
            *sequence(TOKENS),
            *selected(*sequence(TOKENS), picks(PROMPT)),
            picks(PROMPT),
        ],
        lambda *xs: npu.npu_nsa_select_attention_grad(*xs, SCALE, HEADS, SELECTED, PICKED, **ENDS),
        Backward(lambda *xs: select(*xs, torch.tensor(picks(PROMPT))), 3),
    ),
    "nsa_select_attention_infer": Pair(
        lambda: [*step(), picks(BATCH)],
        lambda *xs: npu.npu_nsa_select_attention_infer(
            *xs[:3],
            xs[4],
            SCALE,
            HEADS,
            SHARED,
            SELECTED,
            PICKED,
            BLOCK,
            layout="TND",
            block_table=xs[3],
            actual_seq_kvlen=LENGTHS,
        ),
        select_step,
    ),
}
