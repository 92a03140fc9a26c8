"""Attention, forward and backward."""

import math
from functools import partial
from typing import Any

import torch

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.dispatch import bind_all
from opwire.array_api.promotion import scalar
from opwire.array_api.tensor import Tensor
from opwire.nn.attending import attend
from opwire.prims import dtypes
from opwire.torch.aten.flops import is_counting
from opwire.torch.aten.gradients import differentiated, is_fake, is_transformed
from opwire.torch.aten.table import aten, composite, kernel
from opwire.torch.tensors import to_opwire


def _attention_gradients(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: bool,
    scale: float | None = None,
    **_: Any,
) -> tuple[Tensor, ...]:
    """For regular operands, without the cost of recording a derivative."""
    scale = key.shape[-1] ** -0.5 if scale is None else scale
    end = scalar(key.shape[2], dtypes.int64)
    if is_causal:
        end = xp.arange(1, query.shape[2] + 1, device=query.device)
    inputs = [query, key, value, scalar(0, dtypes.int64), end, *([] if mask is None else [mask])]
    results = bind_all(prims.attention, inputs, {"scale": scale})
    return tuple(bind_all(prims.attention_backward, [grad, *results, *inputs], {"scale": scale}))


def _is_regular(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> bool:
    """Whether the operands are as the primitive takes them, with a head of keys for each head."""
    return (
        query.ndim == key.ndim == value.ndim == 4
        and query.shape[:2] == key.shape[:2] == value.shape[:2]
        and 0 not in key.shape
        and (mask is None or (mask.dtype is dtypes.bool_ and mask.ndim > 0))
    )


def _attended(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not is_causal and _is_regular(query, key, value, mask):
        scale = key.shape[-1] ** -0.5 if scale is None else scale
        return attend(query, key, value, scale=scale, mask=mask)[0]
    return nn.scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )


@composite("scaled_dot_product_attention")
def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    operands = (query, key, value)
    usual = query.is_floating_point() and query.dtype is key.dtype is value.dtype
    plain_mask = attn_mask is None or not (is_causal or attn_mask.requires_grad)
    watched = is_transformed() or is_counting()
    if dropout_p or not usual or not plain_mask or watched or is_fake(query):
        return aten.scaled_dot_product_attention.default.decompose(
            *operands, attn_mask, dropout_p, is_causal, **options
        )
    masks = [] if attn_mask is None else [attn_mask]
    options["is_causal"], gradients = is_causal, None
    if any(x.requires_grad for x in operands):
        masks = [x.clone() for x in masks]  # the program may write to it before the backward pass
        if query.itemsize > 2 and _is_regular(*map(to_opwire, (*operands, *masks))):
            gradients = partial(_attention_gradients, **options)
    return differentiated(
        partial(_attended, **options), *operands, constants=masks, gradients=gradients
    )


@kernel("_scaled_dot_product_flash_attention_for_cpu")
def _with_log_sums(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """Graphs exported on the CPU call this. PyTorch's decomposition has the wrong second result."""
    if dropout_p:
        raise ValueError(f"dropout_p is {dropout_p}; expected 0")
    wide, sharing = torch.promote_types(query.dtype, torch.float32), query.size(1) // key.size(1)
    keys, values = (x.to(wide).repeat_interleave(sharing, 1) for x in (key, value))
    scores = query.to(wide) @ keys.mT * (key.size(-1) ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores += attn_mask
    if is_causal:
        scores += scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    sums = scores.logsumexp(-1, keepdim=True)
    sums = sums.masked_fill(sums == -math.inf, 0)
    return ((scores - sums).exp() @ values).to(query.dtype), sums.squeeze(-1)
