"""Softmax, losses, dropout and sampling."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

import opwire
from benchmarks.harness import normal
from benchmarks.rows.npu_operators.pairs import (
    BATCH,
    BLOCK,
    DEPTH,
    HEADS,
    SCALE,
    TOKENS,
    WIDTH,
    Backward,
    Pair,
    integers,
    normals,
    tokens,
    written,
)
from opwire import torch_npu as npu

VOCABULARY, SCORES = 32000, (1, HEADS, 512, 512)
# The tokens, their features, and one rank's share of the vocabulary.
ROWS, HIDDEN, WORDS = 128, 1024, 4000
SEQUENCES = 256
# Random results agree only in their moments.
SAMPLED = 5e-2
BITS = 1 << torch.arange(8, dtype=torch.uint8)


def mean_square(x: Any) -> Any:
    """Of enough elements to tell a distribution by, and too few to add to the time."""
    part = x.reshape(-1)[: 2**16]
    return (part * part).mean()


def score_gradients(weights: Any, grad: Any, values: Any) -> Any:
    slopes = grad @ values.mT
    return weights.mul_(slopes.sub_((slopes * weights).sum(-1, keepdim=True)))


def vocabulary_layer() -> list[np.ndarray]:
    return [normal(ROWS, HIDDEN), normal(WORDS, HIDDEN) / 32, integers(WORDS, ROWS)]


def max_and_sum(x: Any, weight: Any, target: Any) -> Any:
    logits = x @ weight.T
    peaks = logits.amax(1)
    picked = logits.sub_(peaks[:, None]).gather(1, target[:, None])[:, 0]
    return peaks, logits.exp_().sum(1), picked


def saved_for_backward() -> list[np.ndarray]:
    x, weight, target = vocabulary_layer()
    shares = torch.tensor(x @ weight.T).softmax(1).numpy()
    return [normal(ROWS), x, weight, np.zeros(ROWS // 8, np.uint8), target, shares]


def linear_loss(x: Any, weight: Any) -> Any:
    return F.cross_entropy(x @ weight.T, torch.tensor(integers(WORDS, ROWS)), reduction="none")


def softmax_and_dropout(weights: Any, dropped: Any) -> Any:
    return weights, (dropped[0, 0] != 0).sum()


def nucleus(logits: Any, p: Any, k: Any) -> Any:
    rising, order = logits.sort(stable=True)
    rising = rising.masked_fill(rising < rising.gather(1, VOCABULARY - k[:, None]), -torch.inf)
    dropped = rising.softmax(-1).cumsum(-1) <= 1 - p[:, None]
    return (
        torch.empty_like(logits).scatter_(1, order, rising.masked_fill(dropped, -torch.inf)).exp()
    )


def advance(ids: Any, sampled: Any, places: Any, lengths: Any, slots: Any, table: Any) -> None:
    ids.copy_(sampled[:, 0])
    places.copy_(lengths)
    lengths += 1
    slots.copy_(table.gather(1, places[:, None] // BLOCK)[:, 0] * BLOCK + places % BLOCK)


def sample(logits: Any, k: Any, p: Any, noise: Any) -> Any:
    best, ids = logits.topk(most := int(k.max()))
    chances = best.masked_fill_(torch.arange(most) >= k[:, None], -torch.inf).softmax(-1)
    chances *= chances.cumsum(-1) - chances < p[:, None]
    return ids.gather(1, (chances / (noise[:, :most].abs() + 1e-8)).argmax(-1, True))[:, 0]


PAIRS = {
    "scaled_masked_softmax": Pair(
        lambda: [normal(*SCORES), normal(1, 1, 512, 512) > 1],
        lambda *xs: npu.npu_scaled_masked_softmax(*xs, SCALE),
        lambda x, mask: (x * SCALE).masked_fill(mask, -1e4).softmax(-1),
    ),
    "masked_softmax_with_rel_pos_bias": Pair(
        lambda: [normal(4, 64, 4, 49, 49), normal(64, 49, 49), normal(4, 49, 49)],
        lambda *xs: npu.npu_masked_softmax_with_rel_pos_bias(*xs, SCALE),
        lambda x, mask, bias: bias.add(x, alpha=SCALE).add_(mask[:, None]).softmax(-1),
    ),
    "attn_softmax_": Pair(
        lambda: [normal(*SCORES)], npu.npu_attn_softmax_, lambda x: torch.softmax(x, -1, out=x)
    ),
    "attn_softmax_backward_ (of a copy)": Pair(
        lambda: [abs(normal(*SCORES)) / 400, *normals(2, *SCORES[:3], DEPTH)],
        lambda x, *rest: npu.npu_attn_softmax_backward_(x.copy(), *rest),
        lambda x, *rest: score_gradients(x.clone(), *rest),
    ),
    "cross_entropy_loss": Pair(
        lambda: [normal(256, VOCABULARY), integers(VOCABULARY, 256)],
        lambda *xs: npu.npu_cross_entropy_loss(*xs)[0],
        lambda *xs: F.cross_entropy(*xs)[None],
    ),
    "fused_linear_online_max_sum": Pair(
        vocabulary_layer,
        lambda *xs: npu.npu_fused_linear_online_max_sum(*xs, 0, WORDS - 1)[:3],
        max_and_sum,
    ),
    "fused_cross_entropy_loss_with_max_sum": Pair(
        lambda: [*[abs(x) + 1 for x in normals(3, TOKENS)], *tokens(1, WORDS)],
        lambda *xs: npu.npu_fused_cross_entropy_loss_with_max_sum(
            *xs[:3], vocab_parallel_logits=xs[3]
        ),
        lambda peaks, totals, picked, x: (
            totals.log() - picked,
            (x - peaks[:, None]).exp_().div_(totals[:, None]),
        ),
    ),
    "fused_linear_cross_entropy_loss_with_max_sum_backward": Pair(
        saved_for_backward,
        lambda *xs: npu.npu_fused_linear_cross_entropy_loss_with_max_sum_backward(
            *xs[:5], softmax=xs[5]
        ),
        Backward(linear_loss, 2),
    ),
    "dropout_with_byte_mask": Pair(
        tokens,
        lambda x: mean_square(npu.dropout_with_byte_mask(x, 0.1, True)),
        lambda x: mean_square(F.dropout(x, 0.1)),
        SAMPLED,
    ),
    "dropout_do_mask": Pair(
        lambda: [*tokens(), np.packbits(normal(TOKENS, WIDTH, seed=1) < 1.28, bitorder="little")],
        lambda x, bits: npu.npu_dropout_do_mask(x, bits, 0.1)[0],
        lambda x, bits: (x * (bits[:, None] & BITS).bool().view_as(x)).div_(0.9),
    ),
    "_dropout_gen_mask": Pair(
        lambda: [normal(1)],
        lambda x: npu._npu_dropout_gen_mask(x, [TOKENS, WIDTH], 0.1, 1, 0)[:4096].mean() / 255,
        lambda _: torch.empty(TOKENS, WIDTH, dtype=torch.bool).bernoulli_(0.9)[0].float().mean(),
        SAMPLED,
    ),
    "dropout_with_add_softmax": Pair(
        lambda: [normal(*SCORES), normal(1, 1, 512, 512)],
        lambda *xs: softmax_and_dropout(*npu.npu_dropout_with_add_softmax(*xs, SCALE, 0.1, -1)[1:]),
        lambda x, bias: softmax_and_dropout(
            y := bias.add(x, alpha=SCALE).softmax(-1), F.dropout(y, 0.1)
        ),
        SAMPLED,
    ),
    "sim_exponential_": Pair(
        lambda: [normal(BATCH, VOCABULARY)],
        lambda x: npu.npu_sim_exponential_(x)[0].mean(),
        lambda x: x.exponential_()[0].mean(),
        SAMPLED,
    ),
    "top_k_top_p": Pair(
        lambda: [normal(BATCH, VOCABULARY), np.full(BATCH, 0.9, np.float32), np.full(BATCH, 50)],
        lambda *xs: opwire.exp(npu.npu_top_k_top_p(*xs)),
        nucleus,
    ),
    # The table has room for every step that is timed.
    "advance_step_flashattn": Pair(
        lambda: [
            integers(VOCABULARY, SEQUENCES),
            integers(VOCABULARY, SEQUENCES, 1),
            *[integers(TOKENS, SEQUENCES) for _ in range(3)],
            integers(4096, SEQUENCES, 4096),
        ],
        written(
            lambda *xs: npu.npu_advance_step_flashattn(*xs, SEQUENCES, SEQUENCES, BLOCK), 0, 2, 3, 4
        ),
        written(advance, 0, 2, 3, 4),
    ),
    "top_k_top_p_sample": Pair(
        lambda: [
            normal(BATCH, VOCABULARY),
            np.full(BATCH, 50),
            np.full(BATCH, 0.9, np.float32),
            normal(BATCH, VOCABULARY, seed=1),
        ],
        lambda *xs: npu.npu_top_k_top_p_sample(*xs)[0],
        sample,
        0,
    ),
}
