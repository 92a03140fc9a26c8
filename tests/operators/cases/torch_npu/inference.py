"""torch_npu's attention, quantisation and random operators."""

import numpy as np

from opwire import bfloat16, float16, float32, float64, int8, int32
from tests.operators.cases.torch_npu.tensors import X, case, ints
from tests.operators.table import Sample, indices, normal, uniform, values

BOOL = np.dtype(bool)
RANDOM = "each element of a batch draws its own numbers"


def split_heads(x, layout, depth):
    if layout.endswith("H"):
        x, layout = x.reshape(*x.shape[:2], -1, depth), layout[:2] + "ND"
    return np.einsum(f"{layout}->BNSD", x) if layout != "TND" else x.swapaxes(0, 1)[None]


def attended(query, key, value, layout, heads, sees, scale, pse=0):
    """Row by row. `sees(b, i, j)` says whether a query sees a key."""
    depth = query.shape[-1] // (heads if layout.endswith("H") else 1)
    q, k, v = (split_heads(x, layout, depth) for x in (query, key, value))
    result = np.zeros(query.shape)
    out, statistics = split_heads(result, layout, depth), np.zeros((2, *q.shape[:3], 1))
    pse = np.broadcast_to(pse, (*q.shape[:3], k.shape[2]))
    for b, h, i in np.ndindex(q.shape[:3]):
        if seen := [j for j in range(k.shape[2]) if sees(b, i, j)]:
            shared = h // (heads // k.shape[1])
            scores = scale * (k[b, shared, seen] @ q[b, h, i] + pse[b, h, i, seen])
            weights = np.exp(scores - scores.max())
            out[b, h, i] = weights @ v[b, shared, seen] / weights.sum()
            statistics[:, b, h, i, 0] = scores.max(), weights.sum()
    return result, *(statistics[:, 0].swapaxes(1, 2) if layout == "TND" else statistics)


def visible(mask, mode, band, i, j, queries, keys):
    if not (0 <= i < queries and 0 <= j < keys):
        return False
    if mask is None or mode < 2:
        return mask is None or not mask[i, j]
    ahead = j - i if mode == 2 else j - (i + keys - queries)
    return -band[0] <= ahead <= band[1] if mode == 4 else ahead <= 0


def in_sequences(query_ends, key_ends, *rule):
    def sees(_, i, j):
        n = np.searchsorted(query_ends, i, "right")
        first, start = [0, *query_ends][n], [0, *key_ends][n]
        return visible(*rule, i - first, j - start, query_ends[n] - first, key_ends[n] - start)

    return sees


def training(statistics):
    def reference(q, k, v, heads, layout, **given):
        band = given.get("pre_tockens"), given.get("next_tockens")
        rule = given.get("atten_mask"), given.get("sparse_mode", 0), band
        axis = layout.find("S")
        ends = (
            given.get("actual_seq_qlen", [q.shape[axis]]),
            given.get("actual_seq_kvlen", [k.shape[axis]]),
        )
        sees = in_sequences(*ends, *rule)
        out, *rest = attended(
            q, k, v, layout, heads, sees, given.get("scale", 1), given.get("pse", 0)
        )
        return out, *(x.repeat(8, -1).astype(statistics) for x in rest), np.zeros(0), 0, 0, 0

    return reference


def inference(statistics):
    def reference(q, k, v, *, num_heads, input_layout, actual_seq_lengths_kv, **given):
        rule = given.get("atten_mask"), given.get("sparse_mode", 0), None
        queries, keys = given.get("actual_seq_lengths", [3, 3]), actual_seq_lengths_kv
        if "block_table" in given:
            k, v = (x[given["block_table"]].reshape(2, -1, x.shape[-1]) for x in (k, v))
            if input_layout == "TND":
                k, v = (
                    np.concatenate([x[0, : keys[0]], x[1, : keys[1]]]).reshape(-1, 2, 4)
                    for x in (k, v)
                )
                keys = np.cumsum(keys)

        def padded(b, i, j):
            return visible(*rule, i, j, queries[b], keys[b])

        sees = in_sequences(queries, keys, *rule) if input_layout == "TND" else padded
        out, largest, total = attended(q, k, v, input_layout, num_heads, sees, 1)
        lse = largest + np.log(total) if given.get("softmax_lse_flag") else np.zeros(1)
        return out, lse.astype(statistics if given.get("softmax_lse_flag") else float32)

    return reference


def operands(query, key):
    return normal(*query), normal(*key), normal(*key)


HIDDEN = values([[0, 1, 0, 0, 1], [1, 1, 1, 1, 1], [0, 0, 1, 0, 0]], BOOL)
BNSD, TND = operands((2, 4, 3, 4), (2, 2, 5, 4)), operands((4, 4, 4), (7, 2, 4))
TRAINING = [
    Sample(*BNSD, 4, "BNSD", pse=normal(1, 4, 3, 5), atten_mask=HIDDEN, scale=0.3),
    Sample(
        *TND,
        4,
        "TND",
        atten_mask=HIDDEN,
        sparse_mode=3,
        actual_seq_qlen=[1, 4],
        actual_seq_kvlen=[5, 7],
    ),
    Sample(*operands((2, 3, 16), (2, 5, 8)), 4, "BSH", atten_mask=HIDDEN, sparse_mode=2),
    Sample(*operands((3, 2, 8), (5, 2, 8)), 2, "SBH", sparse_mode=3),
    Sample(
        *operands((2, 3, 2, 4), (2, 5, 1, 4)),
        2,
        "BSND",
        atten_mask=HIDDEN,
        sparse_mode=4,
        pre_tockens=1,
        next_tockens=1,
    ),
]
SHARED = {"num_heads": 4, "num_key_value_heads": 2, "actual_seq_lengths_kv": [3, 5]}
PAGED = {**SHARED, "block_table": ints([[4, 1, 1], [0, 3, 2]]), "block_size": 2}
CAUSAL = {"atten_mask": HIDDEN, "sparse_mode": 3, "softmax_lse_flag": True}
INFERENCE = [
    Sample(*BNSD, input_layout="BNSD", **SHARED, **CAUSAL),
    Sample(*BNSD, input_layout="BNSD", actual_seq_lengths=[1, 3], pse_shift=None, **SHARED),
    Sample(*operands((2, 3, 16), (5, 2, 8)), input_layout="BSH", **PAGED, **CAUSAL),
    Sample(
        *operands((4, 4, 4), (5, 2, 8)),
        input_layout="TND",
        actual_seq_lengths=[1, 4],
        **PAGED,
        **CAUSAL,
    ),
    Sample(*TND, input_layout="TND", actual_seq_lengths=[1, 4], **SHARED),
]


def ifmr(data, low, high, cumsum, min_percentile, max_percentile, start, end, step, with_offset):
    cdf, trials = cumsum / data.size, []
    lo, hi = (
        float(low + (high - low) * np.mean(cdf < p)) for p in (1 - min_percentile, max_percentile)
    )
    for ratio in start + step * np.arange(int((end - start) / step) + 1):
        scale = (
            (ratio * max(hi, 0) - min(lo, 0)) / 255 if with_offset else ratio * max(hi, -lo) / 127
        )
        offset = -round(min(lo, 0) / scale) - 128 if with_offset else 0
        restored = (np.clip(np.rint(data / scale) + offset, -128, 127) - offset) * scale
        trials.append((((restored - data) ** 2).sum(), scale, offset))
    return [np.float32(x) for x in min(trials)[1:]]


def dynamic_quant(x, smooth_scales=1):
    z = x * smooth_scales
    scale = np.abs(z).max(-1) / 127
    return np.nan_to_num(np.rint(z / scale[..., None])).astype(int8), scale.astype(float32)


def quant_matmul(a, b, scale, *, offset=0, pertoken_scale=1, bias, output_dtype=int8):
    before, after = (bias, 0) if bias.dtype == int32 else (0, bias)
    y = (a.astype(int) @ b.astype(int) + before) * scale * np.reshape(pertoken_scale, (-1, 1))
    y = y + after + offset
    return (np.clip(np.rint(y), -128, 127) if output_dtype == int8 else y).astype(output_dtype)


def dropout_v2(x, seed, p):
    state, mask, f = seed.astype(float32), np.zeros(x.shape), np.float32
    for i in range(x.size):
        s = state[i % state.size]
        state[i % state.size] = s = abs(
            f(509) * s + f(2**0.5) - f(1023) * np.floor(s * f(509 / 1023))
        )
        mask.flat[i] = s >= 1023 * p
    return x * mask / (1 - p), mask, np.roll(state, -8)


def dropout_extremes(x, p):
    return x * (1 - p), np.array([255 * (1 - p)] * 3 + [0] * 13, np.uint8)


def all_chosen(x, count):
    found = np.argwhere(x).astype(int32)
    return np.pad(found, [(0, count - len(found)), (0, 0)]), np.arange(count) < len(found)


DATA = np.linspace(-1, 1.3, 200) ** 3
HISTOGRAM = (
    values(DATA),
    values(DATA[0]),
    values(DATA[-1]),
    ints(np.histogram(DATA, 32)[0].cumsum()),
)
# The sums pass 2²⁴, where float32 stops counting in ones, and the bias brings them back.
LONG = values(np.full((2, 3001), 127), int8), values(np.full((3001, 2), 127), int8)
SMALL = normal(2, 3, 9, dtype=int8), normal(9, 4, dtype=int8)
CASES = [
    case(
        "npu_fusion_attention",
        training(float64),
        *TRAINING,
        dtypes=(float64, float32),
        refuses=[
            ("input_layout is", Sample(*BNSD, 4, "NBSD")),
            ("sparse_mode is 5", Sample(*BNSD, 4, "BNSD", sparse_mode=5)),
            ("query has shape", Sample(*BNSD, 3, "BNSD")),
            ("atten_mask has", Sample(*BNSD, 4, "BNSD", atten_mask=values([0, 1], BOOL))),
        ],
    ),
    case(
        "npu_fusion_attention",
        training(float32),
        edges=TRAINING,
        dtypes=(float16, bfloat16),
        label="half",
    ),
    case(
        "npu_fused_infer_attention_score",
        inference(float64),
        *INFERENCE,
        dtypes=(float64, float32),
        refuses=[
            (
                "kv_padding_size without",
                Sample(
                    *BNSD,
                    input_layout="BNSD",
                    num_heads=4,
                    num_key_value_heads=2,
                    kv_padding_size=X,
                ),
            )
        ],
    ),
    case(
        "npu_fused_infer_attention_score",
        inference(float32),
        edges=INFERENCE,
        dtypes=(float16, bfloat16),
        label="half",
    ),
    case(
        "npu_ifmr",
        ifmr,
        *(Sample(*HISTOGRAM, 0.9, 0.99, 0.7, 1.3, 0.07, flag) for flag in (False, True)),
        dtypes=(float32, float16),
        no_grad="it is a search",
        refuses=[("search_step is 0", Sample(*HISTOGRAM, 1, 1, 0.7, 1.3, 0, True))],
    ),
    case(
        "npu_dynamic_quant",
        dynamic_quant,
        Sample(X),
        Sample(X, smooth_scales=normal(4)),
        edges=[Sample(values([[0, 0], [1, 3]]))],
        dtypes=(float32, float16, bfloat16),
        no_grad="it rounds",
    ),
    case(
        "npu_quant_matmul",
        quant_matmul,
        Sample(
            *SMALL,
            uniform(0, 2, 4, dtype=float32),
            bias=indices(9, 4, dtype=int32),
            offset=normal(1, dtype=float32),
        ),
        Sample(
            *SMALL,
            values([0.1], float32),
            bias=normal(4, dtype=float32),
            pertoken_scale=normal(3, dtype=float32),
            output_dtype=float16,
        ),
        edges=[Sample(*LONG, values([1], float32), bias=ints([-3001 * 127**2 + 1] * 2))],
        dtypes=(int8,),
    ),
    *(
        case(
            name,
            dropout_extremes,
            Sample(X, 0),
            Sample(X, 1),
            no_vmap=RANDOM,
            refuses=[("p is 2", Sample(X, 2))],
        )
        for name in ("_npu_dropout", "_npu_dropout_inplace")
    ),
    case(
        "npu_dropoutV2",
        dropout_v2,
        *(Sample(normal(5, 13), uniform(1, 1023, n, dtype=float32), 0.3) for n in (19, 100)),
    ),
    case(
        "npu_random_choice_with_mask",
        all_chosen,
        *(Sample(values([[0, 1, 1], [1, 0, 1]], BOOL), n) for n in (4, 9)),
        edges=[Sample(normal(0, 2), 2)],
        dtypes=(BOOL,),
        no_vmap=RANDOM,
    ),
]
