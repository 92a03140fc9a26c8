"""Layers that mix neighbouring tokens, or the parallel streams of a hyper-connection."""

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import at_least, real
from opwire.array_api.promotion import cast, tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.torch_npu.gradients import pulled_back
from opwire.torch_npu.operands import nothing, of_kind, shaped, wide_as
from opwire.torch_npu.signatures import operator

__all__ = ["npu_masked_causal_conv1d", "npu_mhc_post", "npu_mhc_post_backward", "npu_mhc_sinkhorn"]


@operator()
def npu_masked_causal_conv1d(
    input: Tensor, weight: Tensor, *, mask: Tensor | None = None
) -> Tensor:
    """A causal depthwise convolution of (S, B, H) by (W, H), zero outside the (B, S) mask."""
    x = shaped("input", input, "S", "B", "H")
    taps = wide_as(x, "weight", weight, "W", x.shape[2])
    padded = xp.pad(wide(x), [(len(taps) - 1, 0), (0, 0), (0, 0)])
    y = padded[: len(x)] * taps[0]
    for tap in range(1, len(taps)):
        y = y + padded[tap : tap + len(x)] * taps[tap]
    if mask is not None:
        y = xp.where(
            shaped("mask", mask, x.shape[1], len(x), kinds=dtypes.BOOLEAN, beside=x).T[..., None],
            y,
            0,
        )
    return cast(y, x.dtype)


@operator()
def npu_mhc_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> Tensor:
    """h_resᵀ · x + h_post ⊗ h_out, for (..., n, D) streams `x`. With no `h_res`, the first is x."""
    x = of_kind("x", x)
    require_rank("x", x.layout.spec, 3, 4)
    *leading, streams, width = x.shape
    mixed = (
        wide(x)
        if h_res is None
        else wide_as(x, "h_res", h_res, *leading, streams, streams).mT @ wide(x)
    )
    spread = wide_as(x, "h_post", h_post, *leading, streams)[..., None]
    return cast(mixed + spread * wide_as(x, "h_out", h_out, *leading, width)[..., None, :], x.dtype)


@operator(unsupported="out_flag")
def npu_mhc_sinkhorn(
    x: Tensor, *, eps: float = 1e-06, num_iters: int = 20, out_flag: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Matrices made doubly stochastic by Sinkhorn's turns, and two empty tensors."""
    x, eps = of_kind("x", x), real("eps", eps)
    require_rank("x", x.layout.spec, 3, 4)
    y = nn.softmax(wide(x)) + eps
    for axis in [-2, *[-1, -2] * (at_least(1, "num_iters", num_iters) - 1)]:
        y = y / (xp.sum(y, axis, keepdims=True) + eps)
    return cast(y, x.dtype), nothing(x), nothing(x)


@operator()
def npu_mhc_post_backward(
    grad_y: Tensor, x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `npu_mhc_post` in its four tensors. A missing `h_res` is the identity."""
    x = of_kind("x", x)
    require_rank("x", x.layout.spec, 3, 4)
    if h_res is None:
        identity = xp.eye(x.shape[-2], dtype=dtypes.float32, device=x.device)
        h_res = xp.broadcast_to(identity, (*x.shape[:-1], len(identity)))
    inputs = (tensor(y, x) for y in (x, h_res, h_out, h_post))
    return tuple(pulled_back(npu_mhc_post, "grad_y", grad_y, *inputs))
