"""torch_npu's fused operators for language models, against the same thing in plain PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

import opwire
from benchmarks.harness import OPWIRE, Contenders, Finished, Row, Rows, normal
from benchmarks.peers.local import PYTORCH, eager
from opwire import torch_npu as npu

TOKENS, WIDTH, EXPERTS, CHOICES, HEADS, SHARED, DEPTH, BLOCK = 1024, 2048, 32, 4, 16, 4, 128, 128
BATCH, CONTEXT, VOCABULARY = 8, 1024, 32000
SCALE = DEPTH**-0.5
# An int8 result may be rounded the other way.
ONE_LEVEL = 1e-2


def integers(high: int, *shape: int, low: int = 0, dtype: Any = np.int64) -> np.ndarray:
    return np.random.default_rng(shape).integers(low, high, shape, dtype)


def levels(*shape: int) -> np.ndarray:
    return integers(128, *shape, low=-127, dtype=np.int8)


def positive(*shape: int) -> np.ndarray:
    return (abs(normal(*shape)) + 0.5) / 100


def tokens(count: int = 1, width: int = WIDTH) -> list[np.ndarray]:
    return [normal(TOKENS, width, seed=seed) for seed in range(count)]


def ends(rows: int) -> np.ndarray:
    return np.bincount(integers(EXPERTS, rows), minlength=EXPERTS).cumsum()


def quantize(x: Any) -> Any:
    scale = x.abs().amax(-1) / 127
    return (x / scale[..., None]).round().to(torch.int8), scale


def swiglu(x: Any) -> Any:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def rope(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def mrope(places: Any, query: Any, key: Any, cache: Any) -> Any:
    cos, sin = (x.repeat(1, 2)[:, None] for x in cache[places].chunk(2, -1))
    return tuple(rope(x.view(TOKENS, -1, DEPTH), cos, sin).flatten(1) for x in (query, key))


def by_groups(x: Any, weights: Any, ends: Any, product: Any = torch.mm) -> Any:
    return torch.cat(
        [product(*pair) for pair in zip(x.tensor_split(ends[:-1]), weights, strict=True)]
    )


def scaled_groups(x: Any, weights: Any, ends: Any, columns: Any, rows: Any) -> Any:
    sizes = ends.diff(prepend=ends[:1] * 0)
    return (
        by_groups(x, weights, ends, torch._int_mm)
        * columns.repeat_interleave(sizes, 0)
        * rows[:, None]
    )


def gating(x: Any, bias: Any) -> Any:
    scores = x.sigmoid()
    groups = (scores + bias).view(len(x), 8, -1)
    kept = torch.zeros(len(x), 8, dtype=torch.bool).scatter_(
        1, groups.topk(2)[0].sum(-1).topk(4)[1], True
    )
    weights = scores.gather(
        1, groups.masked_fill(~kept[..., None], -torch.inf).flatten(1).topk(8)[1]
    )
    return weights / weights.sum(-1, keepdim=True)


def routing(x: Any, experts: Any) -> Any:
    order = experts.flatten().argsort(stable=True)
    return (
        x[order // CHOICES],
        order.argsort(),
        experts.flatten().bincount(minlength=EXPERTS).cumsum(0),
    )


def nucleus(logits: Any, p: Any, k: Any) -> Any:
    rising, order = logits.sort(stable=True)
    rising = rising.masked_fill(rising < rising.gather(1, VOCABULARY - k[:, None]), -torch.inf)
    dropped = rising.softmax(-1).cumsum(-1) <= 1 - p[:, None]
    return (
        torch.empty_like(logits).scatter_(1, order, rising.masked_fill(dropped, -torch.inf)).exp()
    )


def paged(query: Any, keys: Any, values: Any, table: Any) -> Any:
    key, value = (
        x[table].flatten(1, 2).unflatten(2, (SHARED, DEPTH)).transpose(1, 2) for x in (keys, values)
    )
    return F.scaled_dot_product_attention(query, key, value, enable_gqa=True)


def packed(*operands: Any) -> Any:
    parts = zip(
        *[x.transpose(0, 1)[None].tensor_split(CUTS[:-1], 2) for x in operands], strict=True
    )
    results = [F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True) for x in parts]
    return torch.cat(results, 2)[0].transpose(0, 1)


def delta_rule(query: Any, key: Any, value: Any, beta: Any, g: Any) -> Any:
    state, results = torch.zeros(HEADS, DEPTH, DEPTH), []
    for q, k, v, rate, decay in zip(
        query[..., None], key[..., None], value[..., None], beta, g.exp(), strict=True
    ):
        state *= decay[:, None, None]
        state.baddbmm_((v - state @ k) * rate[:, None, None], k.mT)
        results.append((state @ q)[..., 0] * SCALE)
    return torch.stack(results)


CUTS = [100, 500, 620, TOKENS]
GROUPED = {"split_item": 2, "group_type": 0}
ATTENDED = {"num_heads": HEADS, "num_key_value_heads": SHARED}
LARGEST = 4 * TOKENS

# For each: its operands, the operator, the same in PyTorch, and any looser tolerance.
PAIRS: dict[str, tuple[Any, ...]] = {
    "gelu_mul": (
        tokens,
        npu.npu_gelu_mul,
        lambda x: F.gelu(x[:, : WIDTH // 2]) * x[:, WIDTH // 2 :],
    ),
    "clipped_swiglu": (
        tokens,
        npu.npu_clipped_swiglu,
        lambda x: (
            (gate := x[:, ::2].clamp(max=7))
            * (1.702 * gate).sigmoid()
            * (x[:, 1::2].clamp(-7, 7) + 1)
        ),
    ),
    "gemma_rms_norm": (
        lambda: [*tokens(), normal(WIDTH)],
        lambda *xs: npu.npu_gemma_rms_norm(*xs)[0],
        lambda x, gamma: F.rms_norm(x, [WIDTH], gamma + 1, 1e-6),
    ),
    "add_layer_norm": (
        lambda: [*tokens(2), normal(WIDTH), normal(WIDTH)],
        lambda *xs: npu.npu_add_layer_norm(*xs)[0],
        lambda x, y, *rest: F.layer_norm(x + y, [WIDTH], *rest),
    ),
    "group_norm_silu": (
        lambda: [normal(2, 320, 64, 64), normal(320), normal(320)],
        lambda *xs: npu.npu_group_norm_silu(*xs, 32)[0],
        lambda x, *rest: F.silu(F.group_norm(x, 32, *rest)),
    ),
    "scaled_masked_softmax": (
        lambda: [normal(1, HEADS, 512, 512), normal(1, 1, 512, 512) > 1],
        lambda *xs: npu.npu_scaled_masked_softmax(*xs, SCALE),
        lambda x, mask: (x * SCALE).masked_fill(mask, -1e4).softmax(-1),
    ),
    "cross_entropy_loss": (
        lambda: [normal(256, VOCABULARY), integers(VOCABULARY, 256)],
        lambda *xs: npu.npu_cross_entropy_loss(*xs)[0],
        lambda *xs: F.cross_entropy(*xs)[None],
    ),
    "interleave_rope": (
        lambda: [normal(1, HEADS, TOKENS, 64), *tokens(2, 64)],
        npu.npu_interleave_rope,
        lambda x, *rest: rope(x.unflatten(-1, (-1, 2)).mT.flatten(-2), *rest),
    ),
    "mrope": (
        lambda: [
            integers(4096, TOKENS),
            *tokens(),
            *tokens(1, SHARED * DEPTH),
            normal(4096, DEPTH),
        ],
        lambda *xs: npu.npu_mrope(*xs, DEPTH),
        mrope,
    ),
    "quantize": (
        lambda: [*tokens(), positive(WIDTH)],
        lambda *xs: npu.npu_quantize(*xs, None, np.int8),
        lambda x, scale: (x / scale).round().clamp(-128, 127).to(torch.int8),
        ONE_LEVEL,
    ),
    "add_rms_norm_dynamic_quant": (
        lambda: [*tokens(2), normal(WIDTH)],
        lambda *xs: npu.npu_add_rms_norm_dynamic_quant(*xs)[::3],
        lambda x, y, gamma: quantize(F.rms_norm(x + y, [WIDTH], gamma, 1e-6)),
        ONE_LEVEL,
    ),
    "dequant_swiglu_quant": (
        lambda: [levels(TOKENS, WIDTH).astype(np.int32), positive(WIDTH), positive(TOKENS)],
        lambda x, columns, rows: npu.npu_dequant_swiglu_quant(
            x, weight_scale=columns, activation_scale=rows, activate_left=True, quant_mode=1
        ),
        lambda x, columns, rows: quantize(swiglu(x * columns * rows[:, None])),
        ONE_LEVEL,
    ),
    "weight_quant_batchmatmul, a step": (
        lambda: [normal(BATCH, WIDTH), levels(WIDTH, 4096), positive(4096)],
        npu.npu_weight_quant_batchmatmul,
        lambda x, weight, scale: x @ weight.float() * scale,
    ),
    **{
        f"grouped_matmul, {count} rows": (
            lambda count=count: [normal(count, 1024), normal(EXPERTS, 1024, 512), ends(count)],
            lambda x, weights, ends: npu.npu_grouped_matmul(
                [x], [weights], group_list=ends, **GROUPED
            )[0],
            by_groups,
        )
        for count in (BATCH * CHOICES, LARGEST)
    },
    "grouped_matmul, weight gradient": (
        lambda: [normal(LARGEST, 1024), normal(LARGEST, 512), ends(LARGEST)],
        lambda x, y, ends: npu.npu_grouped_matmul(
            [x.T], [y], group_list=ends, split_item=3, group_type=2
        )[0],
        lambda x, y, ends: torch._grouped_mm(x.T, y, ends.int()),
    ),
    "grouped_matmul_swiglu_quant": (
        lambda: [
            levels(LARGEST, 1024),
            levels(EXPERTS, 1024, 512),
            ends(LARGEST),
            positive(EXPERTS, 512),
            positive(LARGEST),
        ],
        lambda *xs: npu.npu_grouped_matmul_swiglu_quant(*xs)[:2],
        lambda *xs: quantize(swiglu(scaled_groups(*xs))),
        ONE_LEVEL,
    ),
    "moe_gating_top_k_softmax": (
        lambda: [normal(LARGEST, 128)],
        lambda x: npu.npu_moe_gating_top_k_softmax(x, k=8)[0],
        lambda x: x.softmax(-1).topk(8)[0],
    ),
    "moe_gating_top_k": (
        lambda: [*tokens(1, 256), normal(256)],
        lambda x, bias: npu.npu_moe_gating_top_k(
            x, 8, bias=bias, k_group=4, group_count=8, group_select_mode=1, norm_type=1
        )[0],
        gating,
    ),
    "moe_init_routing_v2": (
        lambda: [*tokens(), integers(EXPERTS, TOKENS, CHOICES)],
        lambda *xs: npu.npu_moe_init_routing_v2(*xs, expert_num=EXPERTS)[:3],
        routing,
    ),
    "moe_finalize_routing": (
        lambda: [normal(LARGEST, WIDTH), normal(TOKENS, CHOICES), integers(LARGEST, LARGEST)],
        lambda x, *rest: npu.npu_moe_finalize_routing(x, None, None, None, *rest, None, 2),
        lambda x, scales, places: (x[places].view(TOKENS, CHOICES, -1) * scales[..., None]).sum(1),
    ),
    "top_k_top_p": (
        lambda: [normal(BATCH, VOCABULARY), np.full(BATCH, 0.9, np.float32), np.full(BATCH, 50)],
        lambda *xs: opwire.exp(npu.npu_top_k_top_p(*xs)),
        nucleus,
    ),
    "paged attention, a step": (
        lambda: [
            normal(BATCH, HEADS, 1, DEPTH),
            *[normal(64, BLOCK, SHARED * DEPTH, seed=n) for n in (1, 2)],
            integers(64, BATCH, CONTEXT // BLOCK),
        ],
        lambda *xs: npu.npu_incre_flash_attention(
            *xs[:3],
            block_table=xs[3],
            actual_seq_lengths=[CONTEXT],
            input_layout="BNSD",
            scale_value=SCALE,
            **ATTENDED,
        ),
        paged,
    ),
    "attention of packed prompts": (
        lambda: [
            normal(TOKENS, n, DEPTH, seed=seed) for seed, n in enumerate((HEADS, SHARED, SHARED))
        ],
        lambda *xs: npu.npu_fused_infer_attention_score(
            *xs,
            atten_mask=xs[0][:0].astype(bool),
            sparse_mode=3,
            input_layout="TND",
            actual_seq_lengths=CUTS,
            actual_seq_lengths_kv=CUTS,
            scale=SCALE,
            **ATTENDED,
        )[0],
        packed,
    ),
    "chunk_gated_delta_rule": (
        lambda: [
            *[normal(256, HEADS, DEPTH, seed=n) * np.float32(SCALE) for n in range(3)],
            positive(256, HEADS) * 30,
            -positive(256, HEADS),
        ],
        lambda *xs: npu.npu_chunk_gated_delta_rule(*xs[:3], beta=xs[3], g=xs[4])[0],
        delta_rule,
    ),
}


def contenders(
    operands: Callable[[], Any], ours: Callable[..., Any], theirs: Callable[..., Any]
) -> Contenders:
    arrays = operands()
    return {OPWIRE: Finished(ours, *arrays), PYTORCH: eager(theirs, *arrays)}


def rows() -> Rows:
    for name, pair in PAIRS.items():
        yield Row("torch_npu", name, partial(contenders, *pair[:3]), *pair[3:])
