"""Quantisers, alone and after a norm or an activation."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.harness import normal
from benchmarks.rows.npu_operators.pairs import (
    EXPERTS,
    ONE_LEVEL,
    TOKENS,
    WIDTH,
    Pair,
    ends,
    integers,
    levels,
    normals,
    positive,
    quantize,
    rms_norm,
    swiglu,
    to_int8,
    tokens,
)
from opwire import torch_npu as npu


def by_group(x: Any, scales: Any, ends: Any) -> Any:
    return to_int8(x * scales.repeat_interleave(ends.diff(prepend=ends[:1] * 0), 0))


def asymmetric(x: Any) -> Any:
    high = x.amax(-1)
    scale = (high - x.amin(-1)) / 255
    offset = 127 - high / scale
    return to_int8(x / scale[:, None] + offset[:, None]), scale, offset


def by_block(x: Any) -> Any:
    y, scale = quantize(x.view(TOKENS, -1, 128))
    return y.view(x.shape), scale


def pack_int4(x: Any) -> Any:
    x = x.to(torch.int8)
    return ((x[..., ::2] & 15) | (x[..., 1::2] << 4)).view(torch.int32)


def kronecker(x: Any, left: Any, right: Any) -> Any:
    y = left @ (x @ right)
    scale = y.abs().amax((1, 2)) / 7
    return pack_int4((y / scale[:, None, None]).round()), scale


PAIRS = {
    "quantize": Pair(
        lambda: [*tokens(), positive(WIDTH)],
        lambda *xs: npu.npu_quantize(*xs, None, np.int8),
        lambda x, scale: to_int8(x / scale),
        ONE_LEVEL,
    ),
    "_quantize_per_tensor": Pair(
        lambda: [*tokens(), positive(1), levels(1), levels(TOKENS, WIDTH)],
        lambda *xs: npu._npu_quantize_per_tensor(*xs) or xs[3],
        lambda x, scale, zero, y: y.copy_((x / scale).round_().add_(zero).clamp_(-128, 127)),
        ONE_LEVEL,
    ),
    "group_quant": Pair(
        lambda: [*tokens(), 1 / positive(EXPERTS, WIDTH), ends(TOKENS)],
        npu.npu_group_quant,
        by_group,
        ONE_LEVEL,
    ),
    "anti_quant": Pair(
        lambda: [levels(TOKENS, WIDTH), positive(WIDTH), normal(WIDTH)],
        lambda x, scale, offset: npu.npu_anti_quant(x, scale, offset=offset),
        lambda x, scale, offset: (x + offset).mul_(scale).half(),
        ONE_LEVEL,
    ),
    "dynamic_quant_asymmetric": Pair(
        tokens, npu.npu_dynamic_quant_asymmetric, asymmetric, ONE_LEVEL
    ),
    "dynamic_block_quant": Pair(tokens, npu.npu_dynamic_block_quant, by_block, ONE_LEVEL),
    # Small whole numbers have exact sums, so that both sides round and pack the same bits.
    "kronecker_quant": Pair(
        lambda: [x.round() for x in (normal(TOKENS // 2, 64, 64), *normals(2, 64, 64))],
        npu.npu_kronecker_quant,
        kronecker,
        1e-9,
    ),
    "convert_weight_to_int4pack": Pair(
        lambda: [integers(8, TOKENS, WIDTH, low=-8, dtype=np.int32)],
        npu.npu_convert_weight_to_int4pack,
        pack_int4,
        0,
    ),
    "trans_quant_param": Pair(
        lambda: [positive(WIDTH)],
        npu.npu_trans_quant_param,
        lambda scale: scale.view(torch.int32).long() & 0xFFFFE000 | 1 << 46,
        0,
    ),
    "rms_norm_quant, rms_norm_quant_v2, _quant_rms_norm": Pair(
        lambda: [*tokens(), *normals(2, WIDTH), positive(1), levels(1)],
        npu.npu_rms_norm_quant,
        lambda x, gamma, beta, scale, offset: to_int8(
            rms_norm(x, gamma).add_(beta).div_(scale).add_(offset)
        ),
        ONE_LEVEL,
    ),
    "add_rms_norm_quant": Pair(
        lambda: [*tokens(2), normal(WIDTH), positive(WIDTH)],
        lambda *xs: npu.npu_add_rms_norm_quant(*xs, None)[0],
        lambda x, y, gamma, scale: to_int8(rms_norm(x + y, gamma) / scale),
        ONE_LEVEL,
    ),
    "add_rms_norm_dynamic_quant": Pair(
        lambda: [*tokens(2), normal(WIDTH)],
        lambda *xs: npu.npu_add_rms_norm_dynamic_quant(*xs)[::3],
        lambda x, y, gamma: quantize(rms_norm(x + y, gamma)),
        ONE_LEVEL,
    ),
    "swiglu_quant": Pair(
        tokens,
        lambda x: npu.npu_swiglu_quant(x, activate_left=True, quant_mode=1)[0],
        lambda x: quantize(swiglu(x))[0],
        ONE_LEVEL,
    ),
    "dequant_swiglu_quant": Pair(
        lambda: [levels(TOKENS, WIDTH).astype(np.int32), positive(WIDTH), positive(TOKENS)],
        lambda x, columns, rows: npu.npu_dequant_swiglu_quant(
            x, weight_scale=columns, activation_scale=rows, activate_left=True, quant_mode=1
        ),
        lambda x, columns, rows: quantize(swiglu(x * columns * rows[:, None])),
        ONE_LEVEL,
    ),
    "gelu_quant": Pair(tokens, npu.npu_gelu_quant, lambda x: quantize(F.gelu(x)), ONE_LEVEL),
    "rotate_quant": Pair(
        lambda: [*tokens(), normal(64, 64)],
        npu.npu_rotate_quant,
        lambda x, rotation: quantize((x.view(-1, 64) @ rotation).view(x.shape)),
        ONE_LEVEL,
    ),
    "quant_max": Pair(
        lambda: [*tokens(), 1 / positive(1)],
        npu.npu_quant_max,
        lambda x, scale: (
            (x * scale).clamp_(-57344, 57344).to(torch.float8_e5m2),
            x.abs().max()[None],
        ),
    ),
}
