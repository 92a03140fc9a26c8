"""`npu_fused_infer_attention_score`, in its two versions."""

from typing import Any

from opwire.array_api.tensor import Tensor
from opwire.torch_npu.attention.inference_call import NO_LIMIT, InferenceCall
from opwire.torch_npu.attention.layouts import Lengths
from opwire.torch_npu.attention.stored import Stored, jointly
from opwire.torch_npu.operands import among
from opwire.torch_npu.signatures import operator

__all__ = ["npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"]


@operator(out="attention_out softmax_lse", workspace=True)
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Lengths = None,
    actual_seq_lengths_kv: Lengths = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None,
    value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: Lengths = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = NO_LIMIT,
    next_tokens: int = NO_LIMIT,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    """softmax(scale · query · keyᵀ + pse_shift) · value, and each row's log-sum-exp if asked for.

    Each sample may have its own lengths. With `block_table`, key and value are paged caches of
    shape (blocks, block_size, heads · depth) or (blocks, heads, block_size, depth). Masks are as in
    `npu_fusion_attention`. In mode 0 with a mask, query i also sees only keys i - `pre_tokens` to
    i + `next_tokens`. A single query obeys its mask, whatever the mode.

    With a padding size, each sample's queries or keys end that far from its end. A shared prefix
    is one sample of keys and values, which come before those of every sample.

    The antiquant scales turn int8 or int4 keys and values into floats. `quant_scale2` makes the
    result int8. Sums are float32 whatever `inner_precise` is.

    With int8 queries, keys and values, `dequant_scale1` multiplies the scores, and `quant_scale1`
    and `dequant_scale2` the result, which is float16. `key_rope_antiquant_scale` is reserved by
    the vendor, and changes no value.
    """
    among("inner_precise", inner_precise, *range(4))
    stored = jointly(
        key, value, antiquant_scale, antiquant_offset, among("antiquant_mode", antiquant_mode, 0, 1)
    )
    apart = key_antiquant_scale, key_antiquant_offset, value_antiquant_scale, value_antiquant_offset
    if any(x is not None for x in apart):
        stored = [
            Stored("key", key, key_antiquant_scale, key_antiquant_offset, key_antiquant_mode),
            Stored(
                "value", value, value_antiquant_scale, value_antiquant_offset, value_antiquant_mode
            ),
        ]
    call = InferenceCall(
        num_heads,
        num_key_value_heads,
        scale,
        input_layout,
        atten_mask,
        pse_shift,
        ("actual_seq_lengths", actual_seq_lengths),
        ("actual_seq_lengths_kv", actual_seq_lengths_kv),
        quant_scale2,
        quant_offset2,
        sparse_mode,
        (pre_tokens, next_tokens),
        block_table,
        block_size,
        query_rope,
        key_rope,
        softmax_lse_flag,
        int8_scales=(dequant_scale1, quant_scale1, dequant_scale2),
        paddings=(query_padding_size, kv_padding_size),
        prefix=(key_shared_prefix, value_shared_prefix, actual_shared_prefix_len),
    )
    return call.run(query, *stored)


@operator(
    out="attention_out softmax_lse",
    workspace=True,
    unsupported="dequant_scale_query dequant_scale_key_rope quant_scale_p query_quant_mode "
    "query_dtype key_dtype value_dtype query_rope_dtype key_rope_dtype "
    "key_shared_prefix_dtype value_shared_prefix_dtype dequant_scale_query_dtype "
    "dequant_scale_key_dtype dequant_scale_value_dtype dequant_scale_key_rope_dtype",
)
def npu_fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    block_table: Tensor | None = None,
    dequant_scale_query: Tensor | None = None,
    dequant_scale_key: Tensor | None = None,
    dequant_offset_key: Tensor | None = None,
    dequant_scale_value: Tensor | None = None,
    dequant_offset_value: Tensor | None = None,
    dequant_scale_key_rope: Tensor | None = None,
    quant_scale_out: Tensor | None = None,
    quant_offset_out: Tensor | None = None,
    quant_scale_p: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = NO_LIMIT,
    next_tokens: int = NO_LIMIT,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    value_quant_mode: int = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
    query_dtype: Any = None,
    key_dtype: Any = None,
    value_dtype: Any = None,
    query_rope_dtype: Any = None,
    key_rope_dtype: Any = None,
    key_shared_prefix_dtype: Any = None,
    value_shared_prefix_dtype: Any = None,
    dequant_scale_query_dtype: Any = None,
    dequant_scale_key_dtype: Any = None,
    dequant_scale_value_dtype: Any = None,
    dequant_scale_key_rope_dtype: Any = None,
    out_dtype: Any = None,
) -> tuple[Tensor, Tensor]:
    """`npu_fused_infer_attention_score` under newer names, with a sink's score for each head."""
    among("inner_precise", inner_precise, *range(4))
    call = InferenceCall(
        num_query_heads,
        num_key_value_heads,
        softmax_scale,
        input_layout,
        atten_mask,
        pse_shift,
        ("actual_seq_qlen", actual_seq_qlen),
        ("actual_seq_kvlen", actual_seq_kvlen),
        quant_scale_out,
        quant_offset_out,
        sparse_mode,
        (pre_tokens, next_tokens),
        block_table,
        block_size,
        query_rope,
        key_rope,
        return_softmax_lse,
        learnable_sink,
        out_dtype,
    )
    return call.run(
        query,
        Stored("key", key, dequant_scale_key, dequant_offset_key, key_quant_mode),
        Stored("value", value, dequant_scale_value, dequant_offset_value, value_quant_mode),
    )
