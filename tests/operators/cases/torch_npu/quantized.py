"""torch_npu's quantisers, and its quantised and grouped products."""

import struct

import numpy as np

from opwire import bfloat16, float8_e4m3fn, float16, float32, int8, int32, int64
from tests.operators.cases.torch_npu.layers import (
    ROW,
    X,
    clipped,
    gelu,
    rms,
    scatter_update,
    silu,
    single,
    smooth,
)
from tests.operators.table import Input, Sample, normal, uniform, values

INT4 = 16
PACKED = {"no_vmap": "it reads the bits of packed numbers"}


def whole(*shape, bound=128, dtype=int8):
    return Input(lambda rng, _: rng.integers(-bound, bound, shape), dtype)


def words(*shape):
    return whole(*shape, bound=2**31, dtype=int32)


def scales(*shape):
    return uniform(0.01, 0.03, *shape, dtype=float32)


def longs(*numbers):
    return values(numbers, int64)


def packed(x):
    nibbles = (x.astype(np.int64) % 16).reshape(*x.shape[:-1], -1, 8)
    return (nibbles @ 16 ** np.arange(8)).astype(np.uint32).view(np.int32)


def unpacked(x):
    nibbles = x[..., None].astype(np.int64) // 16 ** np.arange(8) % 16
    return ((nibbles + 8) % 16 - 8).reshape(*x.shape[:-1], -1)


def rounded(x, dtype=None):
    if dtype == INT4:
        return packed(np.clip(np.rint(x), -8, 7))
    return (
        np.clip(x, -448, 448).astype(dtype)
        if dtype
        else np.clip(np.rint(x), -128, 127).astype(int8)
    )


def dynamic(x, dtype=None, axis=-1):
    scale = abs(x).max(axis, keepdims=True) / (7 if dtype == INT4 else 448 if dtype else 127)
    return rounded(x / scale, dtype), scale.squeeze(axis)


def owners(ends):
    return np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))


def asymmetric(x, smooth_scales, group_index):
    x = x * smooth_scales[owners(group_index)]
    scale = np.ptp(x, 1) / 255
    offset = 127 - x.max(1) / scale
    return rounded(x / scale[:, None] + offset[:, None]), scale, offset


def by_blocks(x, col_block_size):
    found = [dynamic(x[:, start : start + col_block_size]) for start in range(0, 4, col_block_size)]
    return np.hstack([y for y, _ in found]), np.stack([scale for _, scale in found], 1)


def scale_bits(scale, offset):
    bits = [struct.unpack("<I", struct.pack("<f", x))[0] >> 13 << 13 for x in scale]
    return np.int64([x + 2**46 + round(y) % 512 * 2**37 for x, y in zip(bits, offset, strict=True)])


def swiglu(x):
    return silu(x[:, : x.shape[1] // 2]) * x[:, x.shape[1] // 2 :]


def swiglu_quant(x, smooth_scales, group_index, quant_mode, activate_left, offsets=None):
    y = swiglu(x) * smooth_scales[owners(group_index)]
    return (
        (dynamic(y)[0], 1 / dynamic(y)[1])
        if quant_mode
        else (rounded(y + offsets[owners(group_index)]), np.zeros(3))
    )


def dequant_swiglu_quant(x, weight_scale, activation_scale, group_index, swiglu_mode=0, **_):
    y = x * weight_scale[owners(group_index.cumsum())] * activation_scale[:, None]
    return dynamic(clipped(y, 7) if swiglu_mode else swiglu(y))


def by_groups(x, weight, ends):
    """With zeros for the rows after the last group."""
    rows = [row.astype(float) @ weight[n] for row, n in zip(x, owners(ends), strict=False)]
    return np.pad(rows, [(0, len(x) - len(rows)), (0, 0)])


def outer_products(x, y, ends):
    return np.array(
        [x[start:end].T @ y[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    )


def grouped(x, weight, group_list, group_type=0, group_list_type=0, bias=None, act_type=0, **_):
    ends = np.cumsum(group_list) if group_list_type else group_list
    if group_type == 2:
        return outer_products(x[0].T, weight[0], ends)
    y = by_groups(x[0], weight[0], ends)
    if bias:
        y[: ends[-1]] += bias[0][owners(ends)]
    return silu(y) if act_type else y


def grouped_quantized(
    x,
    weight,
    group_list,
    scale=None,
    per_token_scale=None,
    bias=None,
    antiquant_scale=None,
    antiquant_offset=None,
    **_,
):
    weight = unpacked(weight[0]) if weight[0].dtype == int32 else weight[0]
    if antiquant_scale:
        offset, scale = (np.repeat(y[0], 2, 1) for y in (antiquant_offset, antiquant_scale))
        return by_groups(x[0], (weight + offset) * scale, group_list)
    y = by_groups(x[0], weight, group_list) + (bias[0][owners(group_list)] if bias else 0)
    return y * scale[0][owners(group_list)] * per_token_scale[0][:, None]


def weight_quant(
    x, weight, scale, offset=0, quant_scale=None, quant_offset=None, bias=0, antiquant_group_size=0
):
    weight = (
        weight
        if weight.dtype == int8
        else unpacked(weight)
        if len(weight) == 8
        else unpacked(weight.T).T
    )
    if antiquant_group_size:
        scale, offset = (np.repeat(y, antiquant_group_size, 0)[:8] for y in (scale, offset))
    y = x @ ((weight + offset) * scale) + bias
    return y if quant_scale is None else rounded(y * quant_scale + quant_offset)


def quant_matmul(x1, x2, scale, pertoken_scale=None, **_):
    x1, x2 = (unpacked(x) if x.dtype == int32 else x.astype(float) for x in (x1, x2))
    if scale.ndim == 2:
        return (x1 * np.repeat(pertoken_scale, 4, 1)) @ (x2 * np.kron(scale, np.ones((4, 4))))
    return x1 @ x2 * scale


def ffn(x, weight1, weight2, activation, expert_tokens=None, bias1=None):
    if expert_tokens:
        ends = np.cumsum(expert_tokens)
        return by_groups(swiglu(by_groups(x, weight1, ends) + bias1[owners(ends)]), weight2, ends)
    return gelu(x @ weight1) @ weight2


def scaled_groups(x, weight, ends, weight_scale, x_scale):
    return by_groups(x, weight, ends) * weight_scale[owners(ends)] * x_scale[:, None]


def finalized(
    x,
    w,
    sizes,
    scale,
    pertoken_scale,
    logit,
    row_index,
    shared_input,
    shared_input_offset,
    output_bs,
):
    y = scaled_groups(x, w, sizes.cumsum(), scale, pertoken_scale * logit)
    y = np.eye(output_bs)[row_index].T @ y
    y[shared_input_offset:] += shared_input
    return y


def kronecker(x, p1, p2):
    y, scale = dynamic((p1 @ x @ p2).reshape(len(x), -1), INT4)
    return y.reshape(*x.shape[:2], -1), scale


ENDS, ROWS, EXPERTS = longs(2, 2, 3), whole(3, 8), whole(3, 8, 4)
STACKED = {"split_item": 2}
SCALED = {"group_list": ENDS, "per_token_scale": [scales(3)], "output_dtype": float32, **STACKED}
CACHE = Sample(whole(2, 3, 4), longs(2, 0), normal(2, 1, 4), scales(4))
ADDED = Sample(normal(3, 4, 2), X, normal(3, 2), ENDS)
ACTIVATIONS = {"smooth_scales": uniform(9, 30, 3, 2), "group_index": ENDS, "activate_left": True}
SUMS = {
    "weight_scale": scales(2, 4),
    "activation_scale": uniform(1, 2, 3),
    "group_index": longs(1, 2),
    "quant_mode": 1,
}
EIGHT_BITS = normal(2, 3, 4, dtype=float8_e4m3fn), normal(3, 4, 2, dtype=float8_e4m3fn)

CASES = [
    single(
        "npu_quantize",
        lambda x, scale, zero, dtype, axis, div_mode=True: rounded(
            (x.T / scale if div_mode else x.T * scale).T + zero if axis == 0 else x / scale + zero,
            None if dtype is int8 else dtype,
        ),
        Sample(normal(3, 8), scales(3), normal(1), int8, 0),
        Sample(normal(3, 8), uniform(1, 9, 3), normal(1), int8, 0, False),
        Sample(X, scales(4), ROW, float8_e4m3fn, 1),
    ),
    single(
        "npu_group_quant",
        lambda x, scale, ends, offset: rounded(x * scale[owners(ends)] + offset),
        Sample(X, uniform(9, 99, 3, 4), ENDS, offset=normal(1)),
    ),
    single(
        "npu_anti_quant",
        lambda x, scale, offset: ((unpacked(x) + offset) * scale).astype(float16),
        Sample(words(2, 1), scales(8), offset=normal(8)),
        **PACKED,
    ),
    single(
        "npu_convert_weight_to_int4pack",
        packed,
        Sample(whole(2, 16, bound=8, dtype=int32)),
        refuses=[("multiple of 8", Sample(whole(2, 4, dtype=int32)))],
        **PACKED,
    ),
    single("npu_trans_quant_param", scale_bits, Sample(ROW, uniform(-200, 200, 4)), **PACKED),
    *(
        single(
            name,
            lambda x, starts, updates, scale: scatter_update(
                x, starts, rounded(updates / scale), -2
            ),
            CACHE,
        )
        for name in ("npu_quant_scatter", "npu_quant_scatter_")
    ),
    single(
        "npu_dynamic_quant",
        lambda x, dst_type=None, quant_mode="": dynamic(x, dst_type, 0 if quant_mode else -1),
        Sample(normal(2, 8), dst_type=INT4),
        Sample(X, dst_type=float8_e4m3fn),
        Sample(X, quant_mode="perchannel"),
        label="types",
        **PACKED,
    ),
    single(
        "npu_dynamic_quant_asymmetric", asymmetric, Sample(X, smooth_scales=X, group_index=ENDS)
    ),
    single("npu_dynamic_block_quant", by_blocks, Sample(X, col_block_size=3)),
    single(
        "npu_kronecker_quant",
        kronecker,
        Sample(normal(2, 3, 8), normal(3, 3), normal(8, 8)),
        **PACKED,
    ),
    single(
        "npu_rms_norm_quant",
        lambda x, gamma, beta, scale, offset: rounded((rms(x, gamma)[0] + beta) / scale + offset),
        Sample(X, ROW, ROW, values([0.0625]), whole(1, bound=5)),
    ),
    single(
        "npu_add_rms_norm_quant",
        lambda x1, x2, gamma, scale, zero: (
            rounded(rms(x1 + x2, gamma)[0] / scale + zero),
            rounded(rms(x1 + x2, gamma)[0]),
            x1 + x2,
        ),
        Sample(X, X, ROW, scales(4), ROW),
    ),
    single(
        "npu_add_rms_norm_dynamic_quant",
        lambda x1, x2, gamma, smooth_scale2: (
            *[dynamic(rms(x1 + x2, gamma * y)[0])[0] for y in (1, smooth_scale2)],
            x1 + x2,
            *[dynamic(rms(x1 + x2, gamma * y)[0])[1] for y in (1, smooth_scale2)],
        ),
        Sample(X, X, ROW, smooth_scale2=ROW),
    ),
    single(
        "npu_swiglu_quant",
        swiglu_quant,
        Sample(X, quant_mode=1, **ACTIVATIONS),
        Sample(X, quant_mode=0, offsets=normal(3, 2), **ACTIVATIONS),
    ),
    single(
        "npu_dequant_swiglu_quant",
        dequant_swiglu_quant,
        Sample(whole(3, 4, dtype=int32), activate_left=True, **SUMS),
        Sample(whole(3, 4, dtype=int32), swiglu_mode=1, **SUMS),
    ),
    single(
        "npu_quant_matmul",
        quant_matmul,
        Sample(words(3, 1), words(8, 1), scales(8), output_dtype=float32),
        Sample(
            normal(3, 8, dtype=float8_e4m3fn),
            normal(8, 4, dtype=float8_e4m3fn),
            scales(2, 1),
            pertoken_scale=scales(3, 2),
            group_sizes=[1, 4, 4],
            output_dtype=float32,
        ),
        label="formats",
        **PACKED,
    ),
    single(
        "npu_quant_matmul_gelu",
        lambda x1, x2, rows, columns: gelu(x1.astype(int) @ x2 * rows[:, None] * columns).astype(
            float16
        ),
        Sample(ROWS, whole(8, 4), scales(3), scales(4)),
    ),
    single(
        "npu_quant_matmul_reduce_sum",
        lambda x1, x2, x1_scale, x2_scale: np.einsum(
            "bmk,bkn,bm,n->mn", x1.astype(int), x2, x1_scale, x2_scale
        ).astype(bfloat16),
        Sample(whole(3, 2, 8), EXPERTS, x1_scale=scales(3, 2), x2_scale=scales(4)),
    ),
    single(
        "npu_weight_quant_batchmatmul",
        weight_quant,
        Sample(normal(3, 8), whole(8, 4), scales(4), ROW, bias=ROW),
        Sample(normal(3, 8), words(8, 1), scales(3, 8), normal(3, 8), antiquant_group_size=3),
        Sample(normal(3, 8), words(1, 4), scales(1)),
        Sample(normal(3, 8), whole(8, 4), scales(1, 4), ROW, uniform(2, 9, 4), ROW),
        refuses=[("expected 4 rows", Sample(X, whole(8, 4), scales(4)))],
        **PACKED,
    ),
    smooth(
        "npu_fused_matmul",
        lambda x1, x2, bias, fused_op_type, x3=None: (
            gelu(x1 @ x2 + bias) if x3 is None else (x1 @ x2 + bias) * x3
        ),
        Sample(X, normal(4, 4), bias=ROW, fused_op_type="gelu_erf"),
        Sample(X, normal(4, 4), bias=ROW, fused_op_type="mul", x3=X),
    ),
    smooth(
        "npu_transpose_batchmatmul",
        lambda x, weight, perm_x1, batch_split_factor=1: (
            np.einsum("mbk,bkn->mbn", x, weight)
            if batch_split_factor == 1
            else np.einsum("mbk,bkn->bmn", x, weight)
        ),
        *(
            Sample(normal(3, 2, 4), normal(2, 4, 2), perm_x1=[1, 0, 2], batch_split_factor=n)
            for n in (1, 2)
        ),
    ),
    single(
        "npu_transpose_quant_batchmatmul",
        lambda x1, x2, _, x1_scale, x2_scale: np.einsum(
            "mbk,bkn,m,n->mbn", x1.astype(float), x2.astype(float), x1_scale, x2_scale
        ).astype(float16),
        Sample(*EIGHT_BITS, float16, x1_scale=normal(2), x2_scale=normal(2)),
    ),
    smooth(
        "npu_grouped_matmul",
        grouped,
        Sample(
            [X],
            [normal(3, 4, 2)],
            group_list=longs(1, 0, 1),
            group_list_type=1,
            bias=[normal(3, 2)],
            act_type=5,
            **STACKED,
        ),
        Sample([normal(4, 3)], [normal(3, 2)], group_list=ENDS, group_type=2, **STACKED),
        no_vmap="the check would shuffle integers whose order matters",
        label="on the device",
    ),
    single(
        "npu_grouped_matmul",
        grouped_quantized,
        Sample([ROWS], [EXPERTS], scale=[scales(3, 4)], bias=[whole(3, 4, dtype=int32)], **SCALED),
        Sample([ROWS], [words(3, 8, 1)], scale=[scales(3, 8)], **SCALED),
        Sample(
            [X],
            [whole(3, 4, 2)],
            antiquant_scale=[scales(3, 2, 2)],
            antiquant_offset=[normal(3, 2, 2)],
            group_list=ENDS,
            **STACKED,
        ),
        label="quantised",
        **PACKED,
    ),
    *(
        smooth(
            name,
            lambda total, x, y, ends: total + outer_products(x, y, ends),
            ADDED,
            no_vmap="the check would shuffle integers whose order matters",
        )
        for name in ("npu_grouped_matmul_add", "npu_grouped_matmul_add_")
    ),
    smooth(
        "npu_ffn",
        ffn,
        Sample(X, normal(4, 2), normal(2, 4), "gelu"),
        Sample(
            X, normal(2, 4, 4), normal(2, 2, 3), "swiglu", expert_tokens=[1, 2], bias1=normal(2, 4)
        ),
    ),
    single(
        "npu_grouped_matmul_swiglu_quant",
        lambda *inputs: (*dynamic(swiglu(scaled_groups(*inputs))), np.zeros(())),
        Sample(ROWS, EXPERTS, ENDS, scales(3, 4), scales(3)),
        no_vmap="the check would shuffle integers whose order matters",
    ),
    single(
        "npu_grouped_matmul_swiglu_quant_v2",
        lambda x, weight, columns, rows, ends: dynamic(
            swiglu(scaled_groups(x, weight[0], ends, columns[0], rows))
        ),
        Sample(ROWS, [EXPERTS], [scales(3, 4)], scales(3), ENDS),
        no_vmap="the check would shuffle integers whose order matters",
    ),
    single(
        "npu_grouped_matmul_finalize_routing",
        finalized,
        Sample(
            ROWS,
            EXPERTS,
            longs(1, 0, 2),
            scale=scales(3, 4),
            pertoken_scale=scales(3),
            logit=normal(3),
            row_index=longs(1, 0, 1),
            shared_input=normal(1, 4),
            shared_input_offset=1,
            output_bs=2,
        ),
    ),
    single(
        "npu_quant_matmul_dequant",
        lambda x, weight, scale: (
            dynamic(x)[0].astype(int) @ weight.T * scale * dynamic(x)[1][:, None]
        ),
        Sample(X, whole(2, 4), scales(2)),
    ),
    single(
        "npu_quant_grouped_matmul_dequant",
        lambda x, weight, scale, ends: scaled_groups(
            dynamic(x)[0], weight.swapaxes(1, 2), ends, scale, dynamic(x)[1]
        ),
        Sample(X, whole(3, 2, 4), scales(3, 2), ENDS),
        no_vmap="the check would shuffle integers whose order matters",
    ),
]
