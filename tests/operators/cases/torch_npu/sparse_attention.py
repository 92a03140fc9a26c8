"""torch_npu's native sparse attention, the lightning indexer's losses, and encoders' attention."""

import numpy as np
from scipy import special

from opwire import uint8
from tests.operators.cases.torch_npu.layers import BOOL, gradients, single, smooth
from tests.operators.cases.torch_npu.quantized import longs
from tests.operators.cases.torch_npu.tensors import ints
from tests.operators.table import Sample, normal, uniform, values


def tokens_of(query_ends, key_ends):
    """Each token, its sequence, its place there, how many follow it, and its sequence's keys."""
    for b, (start, end) in enumerate(zip([0, *query_ends], query_ends, strict=False)):
        for t in range(start, end):
            yield t, b, t - start, end - 1 - t, np.arange([0, *key_ends][b], key_ends[b])


def one_head(query, keys, values, scale):
    """The result, the weights, the largest score and the sum of exponentials."""
    scores = keys @ query * scale
    weights = special.softmax(scores)
    return weights @ values, weights, scores.max(), np.exp(scores - scores.max()).sum()


def compress(x, weight, size, stride, actual_seq_len):
    spans = zip([0, *actual_seq_len], actual_seq_len, strict=False)
    starts = [n for start, end in spans for n in range(start, end - size + 1, stride)]
    return np.array([np.einsum("tnd,tn->nd", x[n : n + size], weight) for n in starts])


def compress_step(x, weight, slots, size, stride, _, block_table, actual_seq_len, cache):
    for slot, row, length in zip(slots, block_table, actual_seq_len, strict=True):
        if length >= size and (length - size) % stride == 0:
            cache[slot] = compress(
                np.concatenate(x[row])[length - size :], weight, size, 1, [size]
            )[0]
    return cache


def ranked(weights, blocks, forced, count):
    """Of (heads, keys) weights, for windows of 2 strides and blocks of 4."""
    scores = np.zeros(blocks)
    for block, a, b in np.ndindex(blocks, 4, 2):
        if 0 <= (key := 4 * (block + 1) - a - b) < weights.shape[1]:
            scores[block] += weights[:, key].sum()
    best = sorted(range(blocks), key=lambda n: -np.inf if n in forced else -scores[n])
    return [*best, *[-1] * count][:count]


def compress_attention(query, key, value, scale, heads, *sizes, atten_mask, topk_mask, **ends):
    out, statistics = (
        np.zeros((len(query), heads, value.shape[2])),
        np.zeros((2, len(query), heads, 8)),
    )
    best, blocks = (
        np.zeros((len(query), 2, sizes[3]), np.int32),
        np.diff([0, *ends["actual_sel_seq_kvlen"]]),
    )
    for t, b, place, _, keys in tokens_of(ends["actual_seq_qlen"], ends["actual_cmp_seq_kvlen"]):
        seen, weights = ~atten_mask[place, : len(keys)], np.zeros((heads, len(keys)))
        for h in range(heads):
            own = key[keys[seen], h // 2], value[keys[seen], h // 2]
            out[t, h], weights[h, seen], *pair = one_head(query[t, h], *own, scale)
            statistics[:, t, h] = np.array(pair)[:, None]
        forced = np.flatnonzero(topk_mask[place])
        best[t] = [ranked(x, blocks[b], forced, sizes[3]) for x in np.split(weights, 2)]
    return out, best, *statistics


def compress_attention_step(query, key, value, scale, *sizes, block_table, actual_cmp_seq_kvlen):
    outs, best = [], []
    for heads, row, length in zip(query, block_table, actual_cmp_seq_kvlen, strict=True):
        own = [np.concatenate(x[row])[:length] for x in (key, value)]
        out, weights, *_ = zip(*(one_head(x, *own, scale) for x in heads), strict=True)
        blocks = -(-(length + 1) // 4)
        outs.append(out)
        best.append([ranked(np.array(weights), blocks, (0, blocks - 2, blocks - 1), sizes[3])])
    return np.array(outs), np.array(best, np.int32)


def select(query, key, value, named, scale, heads, *sizes, actual_seq_qlen, actual_seq_kvlen):
    out, statistics = (
        np.zeros((len(query), heads, value.shape[2])),
        np.zeros((2, len(query), heads, 8)),
    )
    for t, *_, keys in tokens_of(actual_seq_qlen, actual_seq_kvlen):
        for h in range(heads):
            seen = [n for n in keys if (n - keys[0]) // sizes[0] in named[t, h // 2]]
            out[t, h], _, *pair = one_head(
                query[t, h], key[seen, h // 2], value[seen, h // 2], scale
            )
            statistics[:, t, h] = np.array(pair)[:, None]
    return out, *statistics


def select_gradients(grad, query, key, value, out, largest, total, named, scale, *_, **ends):
    found = [np.zeros_like(x) for x in (query, key, value)]
    for t, *_, keys in tokens_of(*ends.values()):
        for h, n in np.ndindex(4, len(keys)):
            if n // 2 in named[t, h // 2]:
                at = keys[n], h // 2
                weight = np.exp(query[t, h] @ key[at] * scale - largest[t, h, 0]) / total[t, h, 0]
                of_score = weight * grad[t, h] @ (value[at] - out[t, h]) * scale
                found[0][t, h] += of_score * key[at]
                found[1][at] += of_score * query[t, h]
                found[2][at] += weight * grad[t, h]
    return found


def select_step(query, key, value, named, scale, *_, block_table, actual_seq_kvlen):
    pairs = list(zip(block_table, actual_seq_kvlen, strict=True))
    key, value = (
        np.concatenate([np.concatenate(x[row])[:n] for row, n in pairs]) for x in (key, value)
    )
    ends = {"actual_seq_qlen": [1, 2], "actual_seq_kvlen": np.cumsum(actual_seq_kvlen)}
    return select(query[:, 0], key, value, named, scale, 4, 2, **ends)[0][:, None]


def indexer_scores(query, key, weights, t, keys):
    return weights[t] @ np.maximum(query[t] @ key[keys, 0].T, 0)


def causal_tokens(actual_seq_qlen=(2, 4), actual_seq_klen=(3, 6), layout=None):
    for t, *_, later, keys in tokens_of(actual_seq_qlen, actual_seq_klen):
        yield t, keys[: len(keys) - later]


def flat(x, rank):
    return x.reshape(-1, *x.shape[x.ndim - rank + 1 :])


def indexer_statistics(query, key, weights, **ends):
    operands = flat(query, 3), flat(key, 3), flat(weights, 2)
    rows = [indexer_scores(*operands, *token) for token in causal_tokens(**ends)]
    pairs = np.array([(x.max(), np.exp(x - x.max()).sum()) for x in rows]).T
    return [x.reshape(*query.shape[:-3], 1, -1) for x in pairs]


def indexer_loss(query, key, operands, statistics, scale, tokens, given=None):
    """In layout TND, with one head of keys."""
    found, loss = [np.zeros_like(x) for x in operands], 0
    for t, keys in tokens:
        largest, total = (x[0, t, :, None] for x in statistics)
        target = (np.exp(query[t] @ key[keys, 0].T * scale - largest) / total).mean(0)
        scores = indexer_scores(*operands, t, keys)
        chances = (
            np.exp(scores - given[0][0, t]) / given[1][0, t] if given else special.softmax(scores)
        )
        loss += special.rel_entr(target, chances).sum()
        slopes = gradients(
            lambda *xs, at=(t, keys): indexer_scores(*xs, *at), chances - target, *operands
        )
        found = [x + y for x, y in zip(found, slopes, strict=True)]
    return *found, np.array([loss])


def dense_loss(query, key, *more, query_rope, key_rope, **ends):
    query, key = np.concatenate([query, query_rope], -1), np.concatenate([key, key_rope], -1)
    return indexer_loss(query, key, more[:3], more[3:5], more[7], causal_tokens(**ends), more[5:7])


def sparse_loss(query, key, *more, **ends):
    tokens = [
        (t, [keys[n] for n in more[3][t, 0] if 0 <= n < len(keys)])
        for t, keys in causal_tokens(**ends)
    ]
    return indexer_loss(query, key, more[:3], more[4:6], more[6], tokens)


def encoder_attention(query, key, value, mask, scale, _):
    weights = special.softmax(np.einsum("bnid,bnjd->bnij", query, key) * scale + mask, -1)
    return np.einsum("bnij,bnjd->bind", weights, value).reshape(6, -1)


def multi_head(*operands):
    tokens, weights, (mask, last), biases = (
        operands[:3],
        operands[3:6],
        operands[6:8],
        operands[8:12],
    )
    bits, p = operands[12], operands[17]
    q, k, v = (
        (x @ w.T + b).reshape(2, -1, 2, 2).swapaxes(1, 2)
        for x, w, b in zip(tokens, weights, biases, strict=False)
    )
    softmax = special.softmax(np.einsum("bnid,bnjd->bnij", q, k) / 2**0.5 + mask, -1)
    kept = np.unpackbits(bits, bitorder="little")[:24].reshape(softmax.shape) if p else 1
    context = np.einsum("bnij,bnjd->bind", softmax * kept / (1 - p), v).reshape(-1, 4)
    bits = np.pad(bits, (0, 13)) if p else np.full(16, 255, uint8)
    return (
        context @ last.T + biases[3],
        bits,
        q / 2**0.5,
        k,
        v,
        softmax,
        softmax * kept / (1 - p),
        context,
    )


WINDOWS = normal(9, 2, 2), normal(3, 2), 3, 2
PACKED = normal(3, 4, 2), normal(8, 2, 2), normal(8, 2, 3)
NAMED = ints([[[2, 0], [1, -1]], [[0, 1], [1, -1]], [[1, -1], [0, -1]]]), 0.5, 4, 2, 2
ENDS = {"actual_seq_qlen": [1, 3], "actual_seq_kvlen": [5, 8]}
TABLE = ints([[3, 0, 1], [2, 1, 3]])
INDEXER = normal(3, 2, 2), normal(7, 1, 2), normal(3, 2)
INDEXED = {"actual_seq_qlen": [1, 3], "actual_seq_klen": [4, 7], "layout": "TND"}
ATTENTION, STATISTICS = (
    (normal(3, 2, 3), normal(7, 1, 3)),
    (normal(1, 3, 2), uniform(1, 2, 1, 3, 2)),
)
PROJECTIONS = (
    *(normal(n, 3) for n in (4, 6, 6, 4, 4, 4)),
    normal(2, 1, 2, 3),
    normal(4, 4),
    *[normal(4)] * 4,
)

CASES = [
    smooth(
        "npu_nsa_compress",
        compress,
        Sample(*WINDOWS, actual_seq_len=[1, 6, 9]),
        Sample(normal(13, 2, 2), normal(4, 2), 4, 2, actual_seq_len=[2, 6, 13]),
        refuses=[("actual_seq_len is", Sample(*WINDOWS, actual_seq_len=[10]))],
    ),
    single(
        "npu_nsa_compress_grad",
        lambda grad, x, weight, *sizes, **ends: gradients(
            lambda *xs: compress(*xs, *sizes, **ends), grad, x, weight
        ),
        Sample(normal(3, 2, 2), *WINDOWS, actual_seq_len=[1, 6, 9]),
    ),
    single(
        "npu_nsa_compress_infer",
        compress_step,
        Sample(
            normal(4, 2, 2, 2),
            normal(3, 2),
            longs(2, 0),
            3,
            2,
            2,
            block_table=TABLE,
            actual_seq_len=[5, 4],
            cache=normal(3, 2, 2),
        ),
    ),
    smooth(
        "npu_nsa_compress_attention",
        compress_attention,
        Sample(
            normal(3, 4, 2),
            normal(19, 2, 2),
            normal(19, 2, 3),
            0.5,
            4,
            2,
            1,
            4,
            3,
            atten_mask=values(np.eye(2, 14, 1), BOOL),
            topk_mask=values(np.eye(2, 4), BOOL),
            actual_seq_qlen=[1, 3],
            actual_cmp_seq_kvlen=[14, 19],
            actual_sel_seq_kvlen=[4, 6],
        ),
    ),
    single(
        "npu_nsa_compress_attention_infer",
        compress_attention_step,
        Sample(
            normal(2, 2, 2),
            normal(4, 8, 2),
            normal(4, 8, 3),
            0.5,
            2,
            1,
            4,
            4,
            8,
            2,
            1,
            block_table=TABLE,
            actual_cmp_seq_kvlen=[24, 7],
        ),
    ),
    smooth("npu_nsa_select_attention", select, Sample(*PACKED, *NAMED, **ENDS)),
    single(
        "npu_nsa_select_attention_grad",
        select_gradients,
        Sample(
            normal(3, 4, 3),
            *PACKED,
            normal(3, 4, 3),
            normal(3, 4, 8),
            uniform(1, 2, 3, 4, 8),
            *NAMED,
            **ENDS,
        ),
    ),
    single(
        "npu_nsa_select_attention_infer",
        select_step,
        Sample(
            normal(2, 1, 4, 2),
            normal(4, 3, 2, 2),
            normal(4, 3, 2, 3),
            ints([[[3, 0], [1, -1]], [[0, 1], [1, -1]]]),
            0.5,
            4,
            2,
            2,
            2,
            3,
            block_table=TABLE,
            actual_seq_kvlen=[7, 3],
        ),
    ),
    single(
        "npu_dense_lightning_indexer_softmax_lse",
        indexer_statistics,
        Sample(*INDEXER, **INDEXED),
        Sample(normal(2, 2, 2, 2), normal(2, 3, 1, 2), normal(2, 2, 2)),
        refuses=[("sparse_mode is 0", Sample(*INDEXER, sparse_mode=0))],
    ),
    single(
        "npu_dense_lightning_indexer_grad_kl_loss",
        dense_loss,
        Sample(
            *ATTENTION,
            *INDEXER,
            *STATISTICS,
            normal(1, 3),
            uniform(1, 2, 1, 3),
            0.5,
            query_rope=normal(3, 2, 1),
            key_rope=normal(7, 1, 1),
            **INDEXED,
        ),
    ),
    single(
        "npu_sparse_lightning_indexer_grad_kl_loss",
        sparse_loss,
        Sample(
            *ATTENTION,
            *INDEXER,
            ints([[[3, 0, -1]], [[1, 2, 0]], [[2, 2, 1]]]),
            *STATISTICS,
            0.5,
            **INDEXED,
        ),
    ),
    smooth(
        "npu_fused_attention_score",
        encoder_attention,
        Sample(
            normal(2, 2, 3, 2), normal(2, 2, 4, 2), normal(2, 2, 4, 3), normal(2, 1, 3, 4), 0.5, 1.0
        ),
    ),
    smooth(
        "npu_multi_head_attention",
        multi_head,
        Sample(*PROJECTIONS, values([0xB7, 0x5E, 0xED], uint8), 2, 2, 3, 2, 0.25, True),
        edges=[Sample(*PROJECTIONS, None, 2, 2, 3, 2, 0.0, False)],
    ),
]
