"""Softmax, fused with the masks and biases that go before it."""

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.arguments import real
from opwire.array_api.dispatch import bind, writing
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_broadcasts_to, require_rank
from opwire.torch_npu.operands import among, of_kind, shaped, spread_over, target, wide_as
from opwire.torch_npu.signatures import operator

__all__ = [
    "npu_attn_softmax_",
    "npu_attn_softmax_backward_",
    "npu_masked_softmax_with_rel_pos_bias",
    "npu_scaled_masked_softmax",
]

# What the vendor puts in the place of a hidden score, so a row that is all hidden is uniform.
_HIDDEN = -10000.0


@operator()
def npu_scaled_masked_softmax(
    x: Tensor, mask: Tensor, scale: float = 1, fixed_triu_mask: bool = False
) -> Tensor:
    """softmax(scale · x), without the scores where `mask` is true, or those above the diagonal."""
    x = shaped("x", x, "B", "N", "S", "K")
    hidden = of_kind("mask", mask, dtypes.BOOLEAN, beside=x)
    require_broadcasts_to("mask", hidden.layout.spec, x.shape)
    if fixed_triu_mask:
        hidden = xp.triu(xp.ones(x.shape[2:], dtypes.bool_, device=x.device), k=1)
    return cast(nn.softmax(xp.where(hidden, _HIDDEN, wide(x) * real("scale", scale))), x.dtype)


@operator()
def npu_masked_softmax_with_rel_pos_bias(
    x: Tensor,
    atten_mask: Tensor | None,
    relative_pos_bias: Tensor,
    scale_value: float = 1.0,
    inner_precision_mode: int = 0,
) -> Tensor:
    """softmax(scale_value · x + atten_mask + relative_pos_bias), for attention in windows.

    `x` is (B, W, N, S, K) or (B · W, N, S, K), the mask (W, S, K) and the bias (N, S, K). The last
    two may also have axes of 1 where `x` has the others.
    """
    among("inner_precision_mode", inner_precision_mode, 0)
    x = of_kind("x", x)
    require_rank("x", x.layout.spec, 4, 5)
    scores = wide(x) * real("scale_value", scale_value)
    scores = scores + spread_over(scores, "relative_pos_bias", relative_pos_bias)
    if atten_mask is not None:
        mask = of_kind("atten_mask", atten_mask, beside=x)
        mask = mask[:, None] if mask.ndim == 3 else mask
        require_rank("atten_mask", mask.layout.spec, 4, 5)
        scores = scores.reshape(-1, mask.shape[-4], *x.shape[-3:]) if x.ndim == 4 else scores
        scores = scores + spread_over(scores, "atten_mask", mask)
    return cast(nn.softmax(scores), x.dtype).reshape(x.shape)


@operator(writes="self")
def npu_attn_softmax_(self: Tensor) -> Tensor:
    """Softmax along the last axis, in place."""
    with writing(target("self", self)):
        return self.fill(nn.softmax(of_kind("self", self)))


@operator(writes="self")
def npu_attn_softmax_backward_(self: Tensor, grad_output: Tensor, values: Tensor) -> Tensor:
    """Replace the weights `self` by their scores' gradient, given that of `self` · `values`."""
    require_rank("self", of_kind("self", target("self", self)).layout.spec, 2)
    values = wide_as(self, "values", values, *self.shape[:-2], self.shape[-1], "D")
    grad = wide_as(self, "grad_output", grad_output, *self.shape[:-1], values.shape[-1])
    with writing(self):
        slopes, axis = grad @ values.mT, self.ndim - 1
        of_scores = bind(prims.softmax_jacobian, slopes, wide(self), axis=axis, form="plain")
        return self.fill(cast(of_scores, self.dtype))
