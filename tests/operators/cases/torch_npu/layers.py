"""torch_npu's fused norms, activations, rotations and sampling."""

import numpy as np
from scipy import special

from opwire import float32, float64, int64
from tests.operators.cases.torch_npu.tensors import case
from tests.operators.table import Sample, indices, normal, uniform, values

BOOL = np.dtype(bool)
X, ROW, NOTHING = normal(3, 4), normal(4), np.zeros(0)
IMAGES = normal(2, 4, 3)


def smooth(name, reference, *samples, **more):
    return case(name, reference, *samples, dtypes=(float64,), **more)


def single(name, reference, *samples, **more):
    """For an operator of inference, or one whose results include float32 whatever it is given."""
    return case(
        name,
        reference,
        *samples,
        **{"dtypes": (float32,), "no_grad": "it is for inference", **more},
    )


def gelu(x, approximate="none"):
    if approximate == "none":
        return x * special.ndtr(x)
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def silu(x):
    return x * special.expit(x)


def gradients(function, grad, *inputs):
    """By central differences."""
    found = [np.zeros_like(x) for x in inputs]
    for x, result in zip(inputs, found, strict=True):
        for place in np.ndindex(x.shape):
            for step in (1e-5, -1e-5):
                before, x[place] = x[place], x[place] + step
                result[place] += (function(*inputs) * grad).sum() / (2 * step)
                x[place] = before
    return found


def rms(x, gamma, epsilon=1e-6):
    reciprocal = (np.mean(x * x, tuple(range(-gamma.ndim, 0)), keepdims=True) + epsilon) ** -0.5
    return x * reciprocal * gamma, reciprocal


def standardized(x, gamma, beta, epsilon):
    mean, reciprocal = x.mean(-1, keepdims=True), (x.var(-1, keepdims=True) + epsilon) ** -0.5
    return (x - mean) * reciprocal * gamma + beta, mean, reciprocal


def group_norm(x, weight, bias, groups, beta=1):
    y, mean, reciprocal = standardized(x.reshape(len(x), groups, -1), 1, 0, 1e-5)
    y = y.reshape(x.shape) * weight[:, None] + bias[:, None]
    return y * special.expit(beta * y), mean[..., 0], reciprocal[..., 0]


def clipped(x, limit, interleaved=True, group_index=(99,)):
    gate, value = (x[:, ::2], x[:, 1::2]) if interleaved else np.split(x, 2, 1)
    gate = np.minimum(gate, limit)
    y = gate * special.expit(1.702 * gate) * (np.clip(value, -limit, limit) + 1)
    y[sum(group_index) :] = 0
    return y


def rotated(x, cos, sin, mode="half"):
    if mode == "interleave":
        turned = np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    else:
        parts = np.split(x, 2 if mode == "half" else 4, -1)
        turned = np.concatenate(
            [parts[n ^ 1] * (1 if n % 2 else -1) for n in range(len(parts))], -1
        )
    return x * cos + turned * sin


def interleave_rope(x, cos, sin):
    return rotated(np.concatenate([x[..., ::2], x[..., 1::2]], -1), cos, sin)


def mrope(
    positions,
    query,
    key,
    cache,
    head_size,
    mrope_section=None,
    rotary_mode="half",
    cache_mode="default",
):
    half = cache.shape[1] // 2
    axes = (
        {"default": [0, 0, 1, 2], "interleave": [0, 1, 2, 0]}[cache_mode]
        if mrope_section
        else [0] * half
    )
    results = [x.reshape(len(x), -1, head_size).copy() for x in (query, key)]
    for x in results:
        for token, n in np.ndindex(len(x), half):
            cos, sin = cache[np.atleast_2d(positions)[axes[n], token], [n, half + n]]
            pair = [n, half + n] if rotary_mode == "half" else [2 * n, 2 * n + 1]
            x[token][:, pair] = x[token][:, pair] @ [[cos, sin], [-sin, cos]]
    return [x.reshape(len(x), -1) for x in results]


def cross_entropy(x, target, weight=None, reduction="mean", ignore_index=-100, label_smoothing=0):
    logs, weight = special.log_softmax(x, 1), np.ones(4) if weight is None else weight
    wanted = np.eye(4)[target] * (1 - label_smoothing) + label_smoothing / 4
    losses = -(wanted * logs * weight).sum(1) * (target != ignore_index)
    mean = losses.sum(keepdims=True) / weight[target[target != ignore_index]].sum()
    return losses if reduction == "none" else mean, logs, NOTHING, NOTHING


def nucleus(logits, p=None, k=None):
    result = logits.copy()
    for number, row in enumerate(result):
        if k is not None:
            row[row < np.sort(row)[-k[number]]] = -np.inf
        if p is not None:
            order = np.argsort(row, kind="stable")
            row[order[:-1][special.softmax(row[order]).cumsum()[:-1] <= 1 - p[number]]] = -np.inf
    return result


def scatter_update(x, starts, updates, axis):
    for number, start in enumerate(starts):
        sample, start = start if start.ndim else (number, start)  # noqa: PLW2901
        np.moveaxis(x, axis, 1)[sample, start : start + updates.shape[axis]] = np.moveaxis(
            updates, axis, 1
        )[number]
    return x


def mhc_post(x, h_res, h_out, h_post):
    return np.einsum("tij,tid->tjd", h_res, x) + np.einsum("tj,td->tjd", h_post, h_out)


def sinkhorn(x, num_iters):
    y = special.softmax(x, -1) + 1e-6
    for turn in range(2 * num_iters - 1):
        y = y / (y.sum(turn % 2 - 2, keepdims=True) + 1e-6)
    return y, NOTHING, NOTHING


def causal_conv(x, weight, mask):
    taps = [
        np.convolve(line, weight[::-1, n % 4])[: len(x)]
        for n, line in enumerate(x.reshape(len(x), -1).T)
    ]
    return np.array(taps).T.reshape(x.shape) * mask.T[..., None]


def deformable_gradients(x, grad, _, weight, offset, *__):
    """One tap, moved by less than a pixel, so that it mixes a pixel with three after it."""

    def moved(x, weight, offset, bias):
        (across, down, mask), padded = offset[0], np.pad(x[0], [(0, 0), (0, 1), (0, 1)])
        upper, lower = (
            rows[..., :-1] * (1 - across) + rows[..., 1:] * across
            for rows in (padded[:, :-1], padded[:, 1:])
        )
        return (
            np.einsum("oc,chw->ohw", weight[..., 0, 0], (upper * (1 - down) + lower * down) * mask)
            + bias[:, None, None]
        )

    return gradients(moved, grad[0], x, weight, offset, np.zeros(len(weight)))


STREAMS = normal(2, 3, 4), normal(2, 3, 3), normal(2, 4), normal(2, 3)
HEADS = normal(1, 3, 2, 4), normal(1, 3, 1, 4), normal(1, 3, 1, 4)
TABLE = normal(3, 20), normal(3, 10), normal(6, 8), 10
UPDATES = (
    Sample(normal(2, 2, 5, 3), values([3, 0], int64), normal(2, 2, 2, 3), -2),
    Sample(normal(3, 5), values([[2, 1], [0, 4]], int64), normal(2, 1), 1),
)
SCORES = normal(1, 2, 3, 3)
HIDDEN = values(np.eye(3)[None, None], BOOL)

CASES = [
    smooth("npu_gelu", gelu, Sample(X, approximate="tanh")),
    smooth("npu_silu_", silu, Sample(X)),
    smooth(
        "npu_gelu_mul",
        lambda x: gelu(x[:, :2]) * x[:, 2:],
        Sample(X),
        refuses=[("even length", Sample(normal(3)))],
    ),
    smooth(
        "npu_clipped_swiglu",
        clipped,
        Sample(X, limit=0.5),
        Sample(X, limit=0.5, interleaved=False, group_index=values([1, 1], int64)),
    ),
    single(
        "npu_gelu_backward",
        lambda grad, x, **form: gradients(lambda x: gelu(x, **form), grad, x),
        Sample(X, X),
        Sample(normal(3, 4), X, approximate="tanh"),
    ),
    single(
        "npu_swiglu_backward",
        lambda grad, x: gradients(lambda x: silu(x[:, :2]) * x[:, 2:], grad, x),
        Sample(normal(3, 2), X),
    ),
    single(
        "npu_rotary_mul_backward",
        lambda *inputs, rotary_mode="half": gradients(
            lambda *xs: rotated(*xs, rotary_mode), *inputs
        ),
        Sample(HEADS[0], *HEADS),
        Sample(uniform(-1, 1, 1, 3, 2, 4), *HEADS),
        Sample(
            uniform(-1, 1, 1, 3, 2, 4), HEADS[0], normal(4), normal(2, 4), rotary_mode="interleave"
        ),
    ),
    single(
        "npu_mhc_post_backward",
        lambda *inputs: gradients(mhc_post, *inputs),
        Sample(STREAMS[0], *STREAMS),
    ),
    single(
        "npu_rms_norm_backward",
        lambda grad, x, gamma, _: gradients(lambda *xs: rms(*xs, 0)[0], grad, x, gamma),
        Sample(normal(1, 4), values([[1, -1, 3, 5]]), ROW, values([[1 / 3]])),
    ),
    single(
        "npu_deformable_conv2dbk",
        deformable_gradients,
        Sample(
            normal(1, 2, 2, 3),
            normal(1, 1, 2, 3),
            normal(1, 2, 2, 3),
            normal(1, 2, 1, 1),
            uniform(0.2, 0.8, 1, 3, 2, 3),
            [1, 1],
            [1] * 4,
            [0] * 4,
        ),
        no_vmap="it is a gradient",
    ),
    smooth("npu_gemma_rms_norm", lambda x, gamma: rms(x, gamma + 1), Sample(X, ROW)),
    smooth("npu_add_rms_norm_v2", lambda x1, x2, gamma: rms(x1 + x2, gamma)[1], Sample(X, X, ROW)),
    smooth(
        "npu_add_rms_norm_v2_functional",
        lambda x1, x2, gamma: (*rms(x1 + x2, gamma)[::-1], x1 + x2),
        Sample(X, X, ROW),
    ),
    smooth(
        "npu_add_rms_norm_cast",
        lambda x1, x2, gamma: (rms(x1 + x2, gamma)[0], *rms(x1 + x2, gamma), x1 + x2),
        Sample(X, X, ROW),
    ),
    smooth(
        "npu_add_layer_norm",
        lambda x1, x2, *rest: (*standardized(x1 + x2, *rest), x1 + x2),
        Sample(X, X, ROW, ROW, 0.1),
        refuses=[("gamma has shape", Sample(X, X, normal(3), ROW))],
    ),
    smooth(
        "npu_deep_norm",
        lambda x, gx, beta, gamma: [
            standardized(0.3 * x + gx, gamma, beta, 1e-6)[n] for n in (1, 2, 0)
        ],
        Sample(X, X, ROW, ROW),
    ),
    smooth(
        "npu_group_norm_silu",
        group_norm,
        Sample(IMAGES, ROW, ROW, 2),
        refuses=[("multiple of 3", Sample(IMAGES, ROW, ROW, 3))],
    ),
    smooth(
        "npu_group_norm_swish",
        lambda x, groups, weight, bias, swish_scale: group_norm(
            x, weight, bias, groups, swish_scale
        ),
        Sample(IMAGES, 2, ROW, ROW, swish_scale=0.5),
    ),
    smooth(
        "npu_scaled_masked_softmax",
        lambda x, mask, scale, above: special.softmax(
            np.where(np.tri(3) == 0 if above else mask, -1e4, x * scale), -1
        ),
        *(Sample(SCORES, HIDDEN, 0.5, above) for above in (False, True)),
    ),
    smooth(
        "npu_masked_softmax_with_rel_pos_bias",
        lambda x, mask, bias: special.softmax(x + np.tile(mask, (2, 1, 1))[:, None] + bias, -1),
        Sample(normal(4, 1, 2, 3), normal(2, 2, 3), normal(1, 2, 3)),
    ),
    smooth("npu_attn_softmax_", lambda x: special.softmax(x, -1), Sample(X)),
    smooth(
        "npu_attn_softmax_backward_",
        lambda p, grad, v: np.einsum(
            "ij,ijk->ik", grad @ v.T, [np.diag(row) - np.outer(row, row) for row in p]
        ),
        Sample(X, normal(3, 2), normal(4, 2)),
        no_grad="it overwrites what its gradient would need",
    ),
    smooth(
        "npu_dropout_with_add_softmax",
        lambda x, x1, alpha, *_: (
            np.uint8([255, 15] + [0] * 14),
            *[special.softmax(x1 + alpha * x, 0)] * 2,
        ),
        Sample(X, X, 0.5, 0, 0),
        no_vmap="it draws",
    ),
    single(
        "_npu_dropout_gen_mask",
        lambda *_: np.uint8([255, 3] + [0] * 14),
        Sample(X, [2, 5], 0, 7, 1),
        no_vmap="it draws",
    ),
    single(
        "npu_sim_exponential_",
        lambda x, _: 0 * x,
        Sample(X, np.inf),
        no_vmap="it draws",
        refuses=[("lambd is 0", Sample(X, 0))],
    ),
    smooth(
        "npu_cross_entropy_loss",
        cross_entropy,
        Sample(X, indices(4, 3)),
        Sample(X, values([1, 2, 0], int64), uniform(1, 2, 4), ignore_index=2, label_smoothing=0.2),
        Sample(X, indices(4, 3), reduction="none"),
        refuses=[("return_zloss is not", Sample(X, indices(4, 3), return_zloss=True))],
    ),
    smooth(
        "npu_rotary_mul",
        lambda x, cos, sin, rotate: x * cos + x @ rotate * sin,
        Sample(*HEADS, rotate=normal(4, 4)),
        label="matrix",
    ),
    smooth("npu_interleave_rope", interleave_rope, Sample(*HEADS)),
    smooth(
        "npu_apply_rotary_pos_emb",
        lambda q, k, cos, sin, rotary_mode: [rotated(x, cos, sin, rotary_mode) for x in (q, k)],
        *(Sample(HEADS[0], *HEADS, rotary_mode=mode) for mode in ("quarter", "interleave")),
        no_grad="it overwrites what its gradient would need",
    ),
    smooth(
        "npu_mrope",
        mrope,
        Sample(indices(6, 3), *TABLE, rotary_mode="interleave"),
        *(
            Sample(indices(6, 3, 3), *TABLE, mrope_section=[2, 1, 1], cache_mode=mode)
            for mode in ("default", "interleave")
        ),
        refuses=[("mrope_section is None", Sample(indices(6, 3, 3), *TABLE))],
    ),
    single(
        "npu_top_k_top_p",
        nucleus,
        Sample(normal(3, 9), uniform(0.3, 0.9, 3), values([2, 9, 5], int64)),
        Sample(normal(2, 9), k=values([1, 4], int64)),
        edges=[Sample(values([[1, 2, 1, 1, 1]] * 2), values([0.6, 0]))],
    ),
    smooth("npu_gather_sparse_index", lambda x, index: x[index], Sample(X, indices(3, 2, 2))),
    smooth(
        "scatter_update",
        scatter_update,
        *UPDATES,
        no_vmap="the check would shuffle integers whose order matters",
        refuses=[("axis is 0", Sample(X, indices(1, 3), X, 0))],
    ),
    smooth("scatter_update_", scatter_update, UPDATES[0]),
    smooth("npu_mhc_post", mhc_post, Sample(*STREAMS)),
    single("npu_mhc_sinkhorn", sinkhorn, Sample(normal(2, 3, 3), num_iters=3)),
    smooth(
        "npu_masked_causal_conv1d",
        causal_conv,
        Sample(normal(5, 2, 4), X, mask=values(np.eye(2, 5) == 0, BOOL)),
    ),
]
