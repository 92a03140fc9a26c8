"""Layers that mix neighbouring tokens, or the parallel streams of a hyper-connection."""

from collections.abc import Iterable
from functools import reduce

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

# For a few streams, a sum is quicker than a product, if it is large enough to be fused.
_FEW_STREAMS, _LEAST_FUSED = 8, 2**18


def sum_of_products(pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """Σ x · weight in one pass, for wide weights. Each `x` is widened on the way."""
    # With the product first, it and the sum are one op.
    return reduce(lambda total, term: term + total, (wide(x) * weight for x, weight in pairs))


def mixed_streams(weights: Tensor, x: Tensor) -> Tensor:
    """(..., m, n) `weights` times the (..., n, D) streams `x`, both wide."""
    count = x.shape[-2]
    if count > _FEW_STREAMS or x.size < _LEAST_FUSED:
        return weights @ x
    return sum_of_products((x[..., n, None, :], weights[..., n, None]) for n in range(count))


@operator()
def npu_masked_causal_conv1d(
    input: Tensor, weight: Tensor, *, mask: Tensor | None = None
) -> Tensor:
    """A causal depthwise convolution of (S, B, H) by (W, H), zero outside the (B, S) mask."""
    x = shaped("input", input, "S", "B", "H")
    taps = wide_as(x, "weight", weight, "W", x.shape[2])
    delay = at_least(1, "the length of weight", len(taps)) - 1
    if mask is not None:
        mask = shaped("mask", mask, x.shape[1], len(x), kinds=dtypes.BOOLEAN, beside=x).T[..., None]

    def convolved(padded: Tensor, steps: slice) -> Tensor:
        count = len(padded) - delay
        y = sum_of_products((padded[n : n + count], tap) for n, tap in enumerate(taps))
        return cast(y if mask is None else xp.where(mask[steps], y, 0), x.dtype)

    # Only the first steps see the padding, so the rest of `x` is not copied.
    result, first, rest = nothing(x, x.dtype, x.shape), slice(delay), slice(delay, None)
    result[first] = convolved(xp.pad(x[first], [(delay, 0), (0, 0), (0, 0)]), first)
    if len(x) > delay:
        result[rest] = convolved(x, rest)
    return result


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
    mixed = wide(x) if mixing is None else mixed_streams(mixing.mT, wide(x))
    return cast(shares * output + mixed, x.dtype)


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
        xp.astype(grad, x.dtype) if mixing is None else cast(mixed_streams(mixing, grad), x.dtype),
        cast(wide(x) @ grad.mT, dtypes.float32 if h_res is None else tensor(h_res, x).dtype),
        cast(mixed_streams(shares.mT, grad)[..., 0, :], tensor(h_out, x).dtype),
        cast(xp.sum(grad * output, -1), tensor(h_post, x).dtype),
    )
