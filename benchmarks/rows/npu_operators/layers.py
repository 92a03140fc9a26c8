"""Activations, norms, rotary embeddings, mixing layers and an optimiser's step."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F
from torch.optim.adamw import adamw

from benchmarks.harness import normal
from benchmarks.rows.npu_operators.pairs import (
    BATCH,
    DEPTH,
    HEADS,
    ONE_LEVEL,
    ROPE,
    SHARED,
    TOKENS,
    WIDTH,
    Backward,
    Pair,
    angles,
    integers,
    interleave_rope,
    normals,
    positive,
    rms_norm,
    rope,
    swiglu,
    tokens,
    written,
)
from opwire import torch_npu as npu

HALF, STREAMS, RANKS = WIDTH // 2, 4, 8
IMAGES = (2, 320, 64, 64)
CHANNELS, SIDE = 64, 32


def rms_norm_operands() -> list[np.ndarray]:
    x, grad = tokens(2)
    return [grad, x, normal(WIDTH), (np.square(x).mean(-1, keepdims=True) + 1e-6) ** -0.5]


def gather_statistics(_: Any, sums: Any, squares: Any, *rest: Any) -> Any:
    *running, counts = rest
    mean = sums.sum(0) / (total := counts.sum())
    variance = squares.sum(0) / total - mean.square()
    for old, new in zip(running, (mean, variance), strict=True):
        old.lerp_(new, 0.1)
    return mean, (variance + 1e-5).rsqrt()


def positioned() -> list[np.ndarray]:
    cache = np.hstack([x[:, : DEPTH // 2] for x in angles(4096, DEPTH)])
    return [integers(4096, TOKENS), *tokens(1, HEADS * DEPTH), *tokens(1, SHARED * DEPTH), cache]


def mrope(places: Any, query: Any, key: Any, cache: Any) -> Any:
    cos, sin = (x.repeat(1, 2)[:, None] for x in cache[places].chunk(2, -1))
    return tuple(rope(x.view(TOKENS, -1, DEPTH), cos, sin).flatten(1) for x in (query, key))


def causal_convolution(x: Any, taps: Any, mask: Any) -> Any:
    y = x * taps[-1]
    for delay in range(1, len(taps)):
        y[delay:].addcmul_(x[:-delay], taps[-1 - delay])
    return y.masked_fill_(~mask.T[..., None], 0)


def streams() -> list[np.ndarray]:
    shapes = (STREAMS, WIDTH), (STREAMS, STREAMS), (WIDTH,), (STREAMS,)
    return [normal(256, *shape) for shape in shapes]


def mix_streams(x: Any, mixing: Any, output: Any, shares: Any) -> Any:
    return (mixing.mT @ x).addcmul_(shares[..., None], output[:, None])


def sinkhorn(x: Any) -> Any:
    y = x.softmax(-1) + 1e-6
    for axis in [-2, *[-1, -2] * 19]:
        y = y / (y.sum(axis, keepdim=True) + 1e-6)
    return y


def first_adamw_step(grad: Any, *state: Any) -> Any:
    options = {"beta1": 0.9, "beta2": 0.999, "lr": 1e-2, "weight_decay": 0.1, "eps": 1e-8}
    var, m, v = ([x] for x in state)
    adamw(
        var,
        [grad],
        m,
        v,
        [],
        [torch.zeros(())],
        fused=True,
        amsgrad=False,
        maximize=False,
        **options,
    )
    return state


def deformable_convolution(x: Any, weight: Any, offset: Any, bias: Any) -> Any:
    across, down, masks = offset.chunk(3, 1)
    taps, places = torch.arange(9)[:, None, None], torch.arange(SIDE) - 1
    grid = torch.stack([across + taps % 3 + places, down + taps // 3 + places[:, None]], -1)
    samples = F.grid_sample(x, grid.flatten(1, 2) * (2 / (SIDE - 1)) - 1, align_corners=True)
    samples = samples.unflatten(2, (9, SIDE)) * masks[:, None]
    return F.conv2d(samples.flatten(1, 2), weight.view(CHANNELS, -1, 1, 1), bias)


def continued_convolution(x: Any, taps: Any, states: Any) -> Any:
    joined = torch.cat([states, x], 1)
    states.copy_(joined[:, x.shape[1] :])
    y = x * taps[-1]
    for start, tap in enumerate(taps[:-1]):
        y.addcmul_(joined[:, start : start + x.shape[1]], tap)
    return y


def stream_readers() -> list[np.ndarray]:
    count = STREAMS * (STREAMS + 2)
    return [streams()[0], normal(count, STREAMS * WIDTH) / 128, normal(3), normal(count)]


def read_streams(x: Any, phi: Any, alpha: Any, bias: Any) -> Any:
    rows, sizes = x.flatten(1), [STREAMS, STREAMS, STREAMS**2]
    mixed = rows @ phi.T * (rows.square().mean(-1, True) + 1e-6).rsqrt()
    before, after, mixing = (mixed * alpha.repeat_interleave(torch.tensor(sizes)) + bias).split(
        sizes, 1
    )
    return (
        ((before.sigmoid() + 1e-6)[:, None] @ x)[:, 0],
        2 * after.sigmoid(),
        mixing.unflatten(1, (STREAMS, STREAMS)),
    )


def streams_read() -> list[Any]:
    *results, reciprocal, mixed, before = npu.npu_mhc_pre(*(inputs := stream_readers()))
    return [*[normal(*x.shape) for x in results], *inputs, reciprocal, mixed, before, results[1]]


PAIRS = {
    "gelu": Pair(tokens, npu.npu_gelu, F.gelu),
    "gelu_backward": Pair(partial(tokens, 2), npu.npu_gelu_backward, Backward(F.gelu)),
    "gelu_mul": Pair(tokens, npu.npu_gelu_mul, lambda x: F.gelu(x[:, :HALF]) * x[:, HALF:]),
    "geglu": Pair(
        tokens,
        npu.npu_geglu,
        lambda x: (x[:, :HALF] * (gate := F.gelu(x[:, HALF:], approximate="tanh")), gate),
    ),
    # Repeated on one tensor, it would reach subnormal numbers.
    "silu_ (of a copy)": Pair(
        tokens, lambda x: npu.npu_silu_(x.copy()), lambda x: F.silu(x.clone(), True)
    ),
    "swiglu_backward": Pair(
        lambda: [*tokens(1, HALF), *tokens()], npu.npu_swiglu_backward, Backward(swiglu)
    ),
    "clipped_swiglu": Pair(
        tokens,
        npu.npu_clipped_swiglu,
        lambda x: (
            (gate := x[:, ::2].clamp(max=7))
            * (1.702 * gate).sigmoid()
            * (x[:, 1::2].clamp(-7, 7) + 1)
        ),
    ),
    "gemma_rms_norm": Pair(
        lambda: [*tokens(), normal(WIDTH)],
        lambda *xs: npu.npu_gemma_rms_norm(*xs)[0],
        lambda x, gamma: rms_norm(x, gamma + 1),
    ),
    "rms_norm_backward": Pair(rms_norm_operands, npu.npu_rms_norm_backward, Backward(rms_norm, 2)),
    "add_rms_norm_v2, add_rms_norm_v2_functional": Pair(
        lambda: [*tokens(2), normal(WIDTH)],
        written(npu.npu_add_rms_norm_v2, 0, 1),
        lambda x, y, gamma: (x.copy_(rms_norm(y.add_(x), gamma)), y),
    ),
    "add_rms_norm_cast": Pair(
        lambda: [x.astype(np.float16) for x in (*tokens(2), normal(WIDTH))],
        lambda *xs: npu.npu_add_rms_norm_cast(*xs)[:2],
        lambda x, y, gamma: (z := rms_norm((x + y).float(), gamma.float()), z.half()),
        ONE_LEVEL,
    ),
    "add_layer_norm": Pair(
        lambda: [*tokens(2), *normals(2, WIDTH)],
        lambda *xs: npu.npu_add_layer_norm(*xs)[0],
        lambda x, y, *rest: F.layer_norm(x + y, [WIDTH], *rest),
    ),
    "deep_norm": Pair(
        lambda: [*tokens(2), *normals(2, WIDTH)],
        lambda *xs: npu.npu_deep_norm(*xs)[2],
        lambda x, y, beta, gamma: F.layer_norm(y.add(x, alpha=0.3), [WIDTH], gamma, beta, 1e-6),
    ),
    "group_norm_silu, group_norm_swish": Pair(
        lambda: [normal(*IMAGES), *normals(2, 320)],
        lambda *xs: npu.npu_group_norm_silu(*xs, 32)[0],
        lambda x, *rest: F.silu(F.group_norm(x, 32, *rest)),
    ),
    "batch_norm_reduce": Pair(
        lambda: [normal(16, 64, 56, 56)],
        lambda x: npu.batch_norm_reduce(x, 1e-5),
        lambda x: (x.sum((0, 2, 3)), x.square().sum((0, 2, 3))),
    ),
    "batch_norm_gather_stats_update": Pair(
        lambda: [
            normal(1, 2048),
            normal(RANKS, 2048),
            positive(RANKS, 2048) * 1e4,
            *normals(2, 2048),
            np.full(RANKS, 100),
        ],
        lambda *xs: npu.batch_norm_gather_stats_update(*xs[:5], 0.1, 1e-5, xs[5]),
        gather_statistics,
    ),
    "renorm_backward": Pair(
        partial(tokens, 2),
        lambda *xs: npu.npu_renorm_backward(*xs, 2, 0, 1),
        Backward(lambda x: x.renorm(2, 0, 1)),
    ),
    "interleave_rope": Pair(
        lambda: [normal(1, 2 * HEADS, TOKENS, ROPE), *angles(TOKENS, ROPE)],
        npu.npu_interleave_rope,
        interleave_rope,
    ),
    "mrope": Pair(positioned, lambda *xs: npu.npu_mrope(*xs, DEPTH), mrope),
    "_rotary_embedding": Pair(
        positioned,
        written(lambda *xs: npu._npu_rotary_embedding(*xs[:3], DEPTH, xs[3], True), 1, 2),
        lambda *xs: [x.copy_(y) for x, y in zip(xs[1:3], mrope(*xs), strict=True)],
    ),
    "apply_rotary_pos_emb": Pair(
        lambda: [
            *[normal(1, TOKENS, n, DEPTH) for n in (HEADS, SHARED)],
            *angles(1, TOKENS, 1, DEPTH),
        ],
        npu.npu_apply_rotary_pos_emb,
        lambda *xs: [x.copy_(rope(x, *xs[2:])) for x in xs[:2]],
    ),
    "rotary_mul_backward": Pair(
        lambda: [*normals(2, 1, TOKENS, HEADS, DEPTH), *angles(1, TOKENS, 1, DEPTH)],
        npu.npu_rotary_mul_backward,
        Backward(rope, 3),
    ),
    "masked_causal_conv1d": Pair(
        lambda: [normal(TOKENS // 2, 2, WIDTH), normal(3, WIDTH), normal(2, TOKENS // 2) < 1],
        lambda x, taps, mask: npu.npu_masked_causal_conv1d(x, taps, mask=mask),
        causal_convolution,
    ),
    "mhc_post": Pair(streams, npu.npu_mhc_post, mix_streams),
    "mhc_post_backward": Pair(
        lambda: [normal(256, STREAMS, WIDTH, seed=1), *streams()],
        npu.npu_mhc_post_backward,
        Backward(mix_streams, 4),
    ),
    "mhc_sinkhorn": Pair(
        lambda: [normal(4 * TOKENS, STREAMS, STREAMS)],
        lambda x: npu.npu_mhc_sinkhorn(x)[0],
        sinkhorn,
    ),
    "apply_adam_w": Pair(
        lambda: [*tokens(3), positive(TOKENS, WIDTH)],
        lambda grad, *state: npu.npu_apply_adam_w(
            1, 1, 1e-2, 0.1, 0.9, 0.999, 1e-8, grad, None, False, False, out=state
        ),
        first_adamw_step,
    ),
    "conv2d_backward": Pair(
        lambda: [
            *normals(2, 8, CHANNELS, SIDE, SIDE),
            normal(CHANNELS, CHANNELS, 3, 3),
            normal(CHANNELS),
        ],
        lambda grad, x, weight, _: npu.npu_conv2d_backward(
            x, grad, weight, [1, 1], [1, 1], [1, 1], 1, [True] * 3
        ),
        Backward(partial(F.conv2d, padding=1), 3),
    ),
    "deformable_conv2dbk": Pair(
        lambda: [
            *normals(2, 2, CHANNELS, SIDE, SIDE),
            normal(CHANNELS, CHANNELS, 3, 3),
            # The slope jumps at a whole number, so no move is near one.
            (integers(8, 2, 27, SIDE, SIDE, low=-8) / 4 + 0.125).astype(np.float32),
            normal(CHANNELS),
        ],
        lambda grad, x, weight, offset, _: npu.npu_deformable_conv2dbk(
            x, grad, x, weight, offset, [3, 3], [1] * 4, [1] * 4
        ),
        Backward(deformable_convolution, 4),
    ),
    "fused_causal_conv1d, fused_causal_conv1d_v2": Pair(
        lambda: [normal(BATCH, TOKENS // BATCH, WIDTH), normal(3, WIDTH), normal(BATCH, 2, WIDTH)],
        npu.npu_fused_causal_conv1d,
        continued_convolution,
    ),
    "mhc_pre": Pair(stream_readers, lambda *xs: npu.npu_mhc_pre(*xs)[:3], read_streams),
    "mhc_pre_backward": Pair(
        streams_read,
        lambda *xs: npu.npu_mhc_pre_backward(*xs[3:6], *xs[:3], *xs[7:])[:4],
        Backward(read_streams, 4, results=3),
    ),
}
