"""Element-by-element oracles for quantised products and paged attention."""

import numpy as np
from scipy import special


def integers_of(weight, depth, bits):
    if bits == 8:
        return weight.astype(float)
    codes = weight.astype(int) % 256
    along_inputs = weight.shape[1] != depth
    values = np.zeros((len(weight) * (1 if along_inputs else 2), depth))
    for half, code in enumerate([codes % 16, codes // 16]):
        values[np.s_[:, half::2] if along_inputs else np.s_[half::2]] = code
    return np.where(values > 7, values - 16, values) if weight.dtype == np.int8 else values


def quantized_linear(
    x,
    weight,
    scales,
    zero_points=None,
    bias=None,
    *,
    bits=8,
    group_size=None,
    offsets=None,
    activation_group_size=None,
):
    depth = x.shape[-1]

    def spread(y):
        y = np.zeros((1, 1)) if y is None else np.asarray(y, float).reshape(len(y), -1)
        return y if y.shape[1] == 1 else y.repeat(group_size or depth // y.shape[1], 1)[:, :depth]

    x = np.array(x, float)
    for start in range(0, depth, activation_group_size) if activation_group_size else ():
        group = x[..., start : start + activation_group_size].astype(np.float32)
        step = abs(group).max(-1, keepdims=True) / np.float32(127)
        rounded = np.round(np.divide(group, step, where=step != 0, out=group))
        x[..., start : start + activation_group_size] = rounded.astype(float) * step
    w = (integers_of(weight, depth, bits) - spread(zero_points)) * spread(scales) + spread(offsets)
    return x @ w.T + (0 if bias is None else np.asarray(bias, float))


def paged_attention(
    query, keys, values, tables, lengths, attn_mask=None, *, is_causal=True, scale=None, window=None
):
    (batch, queries, heads, depth), size = query.shape, keys.shape[1]
    result = np.zeros((batch, queries, heads, values.shape[3]))
    for b, q, h in np.ndindex(batch, queries, heads):
        end = lengths[b, q] if lengths.ndim == 2 else lengths[b] - is_causal * (queries - 1 - q)
        seen, added = np.arange(max(end - (window or end), 0), end), 0
        if attn_mask is not None:
            row = np.broadcast_to(attn_mask, (batch, heads, queries, tables.shape[1] * size))[
                b, h, q
            ]
            seen, added = (seen[row[seen]], 0) if row.dtype == bool else (seen, row[seen])
        if len(seen):
            where = tables[b, seen // size], seen % size, h * keys.shape[2] // heads
            scores = keys[where].astype(float) @ query[b, q, h].astype(float)
            weights = special.softmax(scores * (scale or depth**-0.5) + added)
            result[b, q, h] = weights @ values[where].astype(float)
    return result
