"""Two older fused attentions, for encoders such as BERT."""

import opwire.array_api as xp
from opwire import nn, random
from opwire.array_api.arguments import at_least, real
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.nn.attending import attend
from opwire.prims import dtypes
from opwire.torch_npu.attention.layouts import by_heads, laid_out
from opwire.torch_npu.operands import as_rows, of_kind, probability, shaped, spread_over
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.tensors.bits import flags_of, packed

__all__ = ["npu_fused_attention_score", "npu_multi_head_attention"]

_MASK_BYTES_MULTIPLE = 16


@operator(
    unsupported="query_transpose key_transpose bmm_score_transpose_a bmm_score_transpose_b "
    "value_transpose dx_transpose"
)
def npu_fused_attention_score(
    query_layer: Tensor,
    key_layer: Tensor,
    value_layer: Tensor,
    attention_mask: Tensor,
    scale: float,
    keep_prob: float,
    query_transpose: bool = False,
    key_transpose: bool = False,
    bmm_score_transpose_a: bool = False,
    bmm_score_transpose_b: bool = False,
    value_transpose: bool = False,
    dx_transpose: bool = False,
) -> Tensor:
    """dropout(softmax(scale · query · keyᵀ + mask)) · value of (B, N, S, D), as (B · S, N · D)."""
    query = shaped("query_layer", query_layer, "B", "N", "S", "D")
    key = shaped("key_layer", key_layer, *query.shape[:2], "keys", query.shape[3])
    result, *_ = attend(
        query,
        key,
        shaped("value_layer", value_layer, *key.shape[:3], "D"),
        scale=real("scale", scale),
        mask=of_kind("attention_mask", attention_mask, beside=query),
        dropout_p=1 - probability("keep_prob", keep_prob),
    )
    return as_rows(laid_out(result, "BSH"))


def _projected(name: str, x: Tensor, weight: Tensor, bias: Tensor | None, width: int) -> Tensor:
    weight = shaped(f"{name}_weight", weight, width, x.shape[1], beside=x)
    bias = None if bias is None else shaped(f"{name}_bias", bias, width, beside=x)
    return nn.linear(x, weight, bias)


def _kept(dropout_mask: Tensor | None, weights: Tensor, p: float) -> Tensor:
    if dropout_mask is None:
        return random.bernoulli(1 - p, weights.shape, device=weights.device)
    return flags_of("dropout_mask", dropout_mask, weights.size).reshape(weights.shape)


@operator()
def npu_multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    attn_mask: Tensor,
    out_proj_weight: Tensor,
    query_bias: Tensor | None,
    key_bias: Tensor | None,
    value_bias: Tensor | None,
    out_proj_bias: Tensor | None,
    dropout_mask: Tensor | None,
    attn_head_num: int,
    attn_dim_per_head: int,
    src_len: int,
    tgt_len: int,
    dropout_prob: float,
    softmax_use_float: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Attention of (B · S, H) tokens with its four projections, and the steps on the way.

    Those are dropout's bits, the scaled queries, the keys, the values, the softmax before and
    after dropout, and the heads joined. Each step is rounded to the dtype of `query`, except
    the softmax with `softmax_use_float`. `dropout_mask` has bits as `_npu_dropout` gives them.
    """
    heads = at_least(1, "attn_head_num", attn_head_num)
    depth = at_least(1, "attn_dim_per_head", attn_dim_per_head)
    samples = len(shaped("query", query, "B · S", "H")) // at_least(1, "tgt_len", tgt_len)

    def in_heads(name: str, x: Tensor, weight: Tensor, bias: Tensor | None, steps: int) -> Tensor:
        y = _projected(name, shaped(name, x, samples * steps, "H"), weight, bias, heads * depth)
        return by_heads(name, y.reshape(samples, steps, heads * depth), "BSH", heads)

    queries = in_heads("query", query, query_weight, query_bias, tgt_len) * depth**-0.5
    keys = in_heads("key", key, key_weight, key_bias, at_least(1, "src_len", src_len))
    values = in_heads("value", value, value_weight, value_bias, src_len)
    scores = queries @ keys.mT
    scores = scores + spread_over(scores, "attn_mask", attn_mask)
    softmax = nn.softmax(wide(scores) if softmax_use_float else scores)
    if p := probability("dropout_prob", dropout_prob):
        kept = _kept(dropout_mask, softmax, p)
        bits = packed(kept, _MASK_BYTES_MULTIPLE)
        weights = cast(xp.where(kept, wide(softmax), 0) / (1 - p or 1), scores.dtype)
    else:
        size = -(-softmax.size // (8 * _MASK_BYTES_MULTIPLE)) * _MASK_BYTES_MULTIPLE
        bits = xp.full((size,), 255, dtypes.uint8, device=scores.device)
        weights = cast(softmax, scores.dtype)
    context = as_rows(laid_out(weights @ values, "BSH"))
    result = _projected("out_proj", context, out_proj_weight, out_proj_bias, heads * depth)
    return result, bits, queries, keys, values, softmax, weights, context
