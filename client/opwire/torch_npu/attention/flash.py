"""The older forms of attention for inference: one for a prompt, and one for a step."""

from opwire.array_api.tensor import Tensor
from opwire.torch_npu.attention.inference_call import NO_LIMIT, InferenceCall
from opwire.torch_npu.attention.layouts import Lengths
from opwire.torch_npu.attention.scoring import (
    MASK_ALONE,
    NO_BAND,
)
from opwire.torch_npu.attention.stored import PER_CHANNEL, Stored, jointly
from opwire.torch_npu.operands import among
from opwire.torch_npu.signatures import operator

__all__ = ["npu_incre_flash_attention", "npu_prompt_flash_attention"]


@operator(unsupported="padding_mask")
def npu_prompt_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    deq_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    deq_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    pre_tokens: int = NO_LIMIT,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    actual_seq_lengths_kv: Lengths = None,
    sparse_mode: int = 0,
) -> Tensor:
    """The result of `npu_fused_infer_attention_score`. With a mask, it is causal by default."""
    call = InferenceCall(
        num_heads,
        num_key_value_heads,
        scale_value,
        input_layout,
        atten_mask,
        pse_shift,
        ("actual_seq_lengths", actual_seq_lengths),
        ("actual_seq_lengths_kv", actual_seq_lengths_kv),
        quant_scale2,
        quant_offset2,
        sparse_mode,
        (pre_tokens, next_tokens),
        int8_scales=(deq_scale1, quant_scale1, deq_scale2),
    )
    return call.run(query, Stored("key", key), Stored("value", value))[0]


@operator(unsupported="padding_mask")
def npu_incre_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    inner_precise: int = 1,
) -> Tensor:
    """The result of `npu_fused_infer_attention_score` for one step. The lengths count the keys."""
    among("inner_precise", inner_precise, 0, 1)
    call = InferenceCall(
        num_heads,
        num_key_value_heads,
        scale_value,
        input_layout,
        atten_mask,
        pse_shift,
        ("", None),
        ("actual_seq_lengths", actual_seq_lengths),
        quant_scale2,
        quant_offset2,
        MASK_ALONE,
        NO_BAND,
        block_table,
        block_size,
        int8_scales=(dequant_scale1, quant_scale1, dequant_scale2),
        paddings=(None, kv_padding_size),
    )
    return call.run(query, *jointly(key, value, antiquant_scale, antiquant_offset, PER_CHANNEL))[0]
