"""Layers that mix neighbouring tokens, or the parallel streams of a hyper-connection."""

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import at_least, real
from opwire.array_api.promotion import cast, tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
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


def _connections(
    x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The three, checked and wide. The last two broadcast to the streams `x`."""
    require_rank("x", x.layout.spec, 3, 4)
    *leading, streams, width = x.shape
    return (
        None if h_res is None else wide_as(x, "h_res", h_res, *leading, streams, streams),
        wide_as(x, "h_out", h_out, *leading, width)[..., None, :],
        wide_as(x, "h_post", h_post, *leading, streams)[..., None],
    )


@operator()
def npu_mhc_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> Tensor:
    """h_resᵀ · x + h_post ⊗ h_out, for (..., n, D) streams `x`. With no `h_res`, the first is x."""
    x = of_kind("x", x)
    mixing, output, shares = _connections(x, h_res, h_out, h_post)
    return cast((wide(x) if mixing is None else mixing.mT @ wide(x)) + shares * output, x.dtype)


@operator(unsupported="out_flag")
def npu_mhc_sinkhorn(
    x: Tensor, *, eps: float = 1e-06, num_iters: int = 20, out_flag: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Matrices made doubly stochastic by Sinkhorn's turns, and two empty tensors."""
    x, eps = of_kind("x", x), real("eps", eps)
    require_rank("x", x.layout.spec, 3, 4)
    # The matrices are tiny, so their own axes go first, and the long batch is the inner loop.
    y = xp.moveaxis(nn.softmax(wide(x)) + eps, (-2, -1), (0, 1)).copy()
    for axis in [0, *[1, 0] * (at_least(1, "num_iters", num_iters) - 1)]:
        y = y / (xp.sum(y, axis, keepdims=True) + eps)
    return cast(xp.moveaxis(y, (0, 1), (-2, -1)), x.dtype).copy(), nothing(x), nothing(x)


@operator()
def npu_mhc_post_backward(
    grad_y: Tensor, x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `npu_mhc_post` in its four tensors. A missing `h_res` is the identity."""
    x = of_kind("x", x)
    mixing, output, shares = _connections(x, h_res, h_out, h_post)
    grad = wide_as(x, "grad_y", grad_y, *x.shape)
    return (
        xp.astype(grad, x.dtype) if mixing is None else cast(mixing @ grad, x.dtype),
        cast(wide(x) @ grad.mT, dtypes.float32 if h_res is None else tensor(h_res, x).dtype),
        cast(xp.sum(grad * shares, -2), tensor(h_out, x).dtype),
        cast(xp.sum(grad * output, -1), tensor(h_post, x).dtype),
    )
