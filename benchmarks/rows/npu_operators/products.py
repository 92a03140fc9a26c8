"""Products of matrices: fused, quantised and grouped."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.harness import normal
from benchmarks.rows.npu_operators.pairs import (
    BATCH,
    CHOICES,
    DEPTH,
    EXPERTS,
    HEADS,
    LATENT,
    ONE_LEVEL,
    ROUTED,
    TOKENS,
    WIDTH,
    Pair,
    ends,
    int8_product,
    integers,
    levels,
    positive,
    quantize,
    swiglu,
    written,
)
from opwire import torch_npu as npu

# The rows, terms and columns of one product; and an expert's columns.
M, K, N, NARROW = 256, 1024, 2048, 512


def by_groups(x: Any, weights: Any, ends: Any, product: Any = torch.mm) -> Any:
    return torch.cat(
        [product(*pair) for pair in zip(x.tensor_split(ends[:-1]), weights, strict=True)]
    )


def quantized_groups() -> list[np.ndarray]:
    return [
        levels(ROUTED, K),
        levels(EXPERTS, K, NARROW),
        ends(ROUTED),
        positive(EXPERTS, NARROW),
        positive(ROUTED),
    ]


def scaled_groups(x: Any, weights: Any, ends: Any, columns: Any, rows: Any) -> Any:
    layers = zip(weights, columns, strict=True)
    return by_groups(x, layers, ends, lambda x, layer: int8_product(x, layer[0]) * layer[1]).mul_(
        rows[:, None]
    )


def quantize_and_multiply(x: Any, weight: Any, columns: Any) -> Any:
    x, rows = quantize(x)
    return int8_product(x, weight.T) * columns * rows[:, None]


def quantize_and_multiply_groups(x: Any, weights: Any, columns: Any, ends: Any) -> Any:
    x, rows = quantize(x)
    return scaled_groups(x, weights.mT, ends, columns, rows)


def finalized(x: Any, weights: Any, ends: Any, columns: Any, rows: Any, *rest: Any) -> Any:
    logits, owners = rest
    y = scaled_groups(x, weights, ends, columns, rows * logits)
    return torch.zeros(TOKENS, NARROW).index_add_(0, owners, y)


def accumulate(sums: Any, x: Any, y: Any, ends: Any) -> Any:
    for total, left, right in zip(sums, *[z.tensor_split(ends[:-1]) for z in (x, y)], strict=True):
        total.addmm_(left.T, right)
    return sums


def summed(x: Any, weights: Any, rows: Any, columns: Any) -> Any:
    parts = (
        int8_product(a, b) * scale[:, None] for a, b, scale in zip(x, weights, rows, strict=True)
    )
    return (sum(parts) * columns).bfloat16()


def by_heads() -> list[np.ndarray]:
    return [normal(M, HEADS, LATENT), normal(HEADS, LATENT, DEPTH)]


PAIRS = {
    "fused_matmul": Pair(
        lambda: [normal(M, K), normal(K, N), normal(N)],
        lambda x, weight, bias: npu.npu_fused_matmul(
            x, weight, bias=bias, fused_op_type="gelu_erf"
        ),
        lambda x, weight, bias: F.gelu(bias.addmm(x, weight)),
    ),
    "ffn": Pair(
        lambda: [normal(M, K), normal(K, 2 * N), normal(N, K)],
        lambda *xs: npu.npu_ffn(*xs, "swiglu"),
        lambda x, first, second: swiglu(x @ first) @ second,
    ),
    "_matmul_add_fp32": Pair(
        lambda: [normal(M, K), normal(M, N), normal(K, N)],
        written(npu._npu_matmul_add_fp32, 2),
        lambda x, y, sums: sums.addmm_(x.T, y),
    ),
    "transpose_batchmatmul": Pair(
        by_heads,
        lambda *xs: npu.npu_transpose_batchmatmul(*xs, perm_x1=[1, 0, 2]),
        lambda x, weight: (x.transpose(0, 1) @ weight).transpose(0, 1).contiguous(),
    ),
    "transpose_quant_batchmatmul": Pair(
        lambda: [
            *[x.astype(ml_dtypes.float8_e4m3fn) for x in by_heads()],
            positive(M),
            positive(DEPTH) * 100,
        ],
        lambda x, weight, rows, columns: npu.npu_transpose_quant_batchmatmul(
            x, weight, np.float16, x1_scale=rows, x2_scale=columns
        ),
        lambda x, weight, rows, columns: (
            (x.float().transpose(0, 1) @ weight.float())
            .mul_(rows[:, None] * columns)
            .half()
            .transpose(0, 1)
            .contiguous()
        ),
        ONE_LEVEL,
    ),
    "weight_quant_batchmatmul (a step)": Pair(
        lambda: [normal(BATCH, N), levels(N, WIDTH), positive(WIDTH)],
        npu.npu_weight_quant_batchmatmul,
        lambda x, weight, scale: x @ weight.float() * scale,
    ),
    "quant_matmul_gelu": Pair(
        lambda: [levels(M, K), levels(K, N), positive(M), positive(N)],
        npu.npu_quant_matmul_gelu,
        lambda x, weight, rows, columns: F.gelu(
            int8_product(x, weight) * columns * rows[:, None]
        ).half(),
        ONE_LEVEL,
    ),
    "quant_matmul_dequant": Pair(
        lambda: [normal(M, K), levels(N, K), positive(N)],
        npu.npu_quant_matmul_dequant,
        quantize_and_multiply,
        ONE_LEVEL,
    ),
    "quant_matmul_reduce_sum": Pair(
        lambda: [levels(4, M, K), levels(4, K, K), positive(4, M), positive(K)],
        lambda x, weights, rows, columns: npu.npu_quant_matmul_reduce_sum(
            x, weights, x1_scale=rows, x2_scale=columns
        ),
        summed,
        ONE_LEVEL,
    ),
    **{
        f"grouped_matmul ({count} rows)": Pair(
            lambda count=count: [normal(count, K), normal(EXPERTS, K, NARROW), ends(count)],
            lambda x, weights, ends: npu.npu_grouped_matmul(
                [x], [weights], group_list=ends, split_item=2, group_type=0
            )[0],
            by_groups,
        )
        for count in (BATCH * CHOICES, ROUTED)
    },
    "grouped_matmul (weight gradient)": Pair(
        lambda: [normal(ROUTED, K), normal(ROUTED, NARROW), ends(ROUTED)],
        lambda x, y, ends: npu.npu_grouped_matmul(
            [x.T], [y], group_list=ends, split_item=3, group_type=2
        )[0],
        lambda x, y, ends: torch._grouped_mm(x.T, y, ends.int()),
    ),
    "grouped_matmul_add_, grouped_matmul_add": Pair(
        lambda: [
            normal(EXPERTS, NARROW, NARROW),
            normal(ROUTED, NARROW),
            normal(ROUTED, NARROW, seed=1),
            ends(ROUTED),
        ],
        npu.npu_grouped_matmul_add_,
        accumulate,
    ),
    "grouped_matmul_swiglu_quant, grouped_matmul_swiglu_quant_v2": Pair(
        quantized_groups,
        lambda *xs: npu.npu_grouped_matmul_swiglu_quant(*xs)[:2],
        lambda *xs: quantize(swiglu(scaled_groups(*xs))),
        ONE_LEVEL,
    ),
    "grouped_matmul_finalize_routing": Pair(
        lambda: [*quantized_groups(), normal(ROUTED), integers(TOKENS, ROUTED)],
        lambda x, weights, ends, columns, rows, logits, owners: (
            npu.npu_grouped_matmul_finalize_routing(
                x,
                weights,
                ends,
                scale=columns,
                pertoken_scale=rows,
                logit=logits,
                row_index=owners,
                output_bs=TOKENS,
                group_list_type=0,
            )
        ),
        finalized,
    ),
    "quant_grouped_matmul_dequant": Pair(
        lambda: [
            normal(ROUTED, K),
            levels(EXPERTS, NARROW, K),
            positive(EXPERTS, NARROW),
            ends(ROUTED),
        ],
        npu.npu_quant_grouped_matmul_dequant,
        quantize_and_multiply_groups,
        ONE_LEVEL,
    ),
}
