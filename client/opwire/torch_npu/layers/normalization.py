"""Layer, RMS and per-sequence normalisation."""

from collections.abc import Sequence

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import real
from opwire.array_api.catalog import api
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.nn.standardizing import normalized
from opwire.prims import dtypes
from opwire.torch_npu.operands import of_kind, shaped, zero_or_one

__all__ = ["npu_add_rms_norm", "npu_layer_norm_eval", "npu_normalize_batch", "npu_rms_norm"]


@api("torch_npu")
def npu_layer_norm_eval(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-05,
) -> Tensor:
    """Layer normalisation, without its statistics."""
    return nn.layer_norm(of_kind("input", input), normalized_shape, weight, bias, real("eps", eps))


@api("torch_npu")
def npu_normalize_batch(self: Tensor, seq_len: Tensor, normalize_type: int = 0) -> Tensor:
    """Standardize each (c, d) sample by the mean and unbiased deviation of its first steps.

    Type 0 takes them for each channel, and type 1 over all channels together.
    """
    self = shaped("self", self, "n", "c", "d")
    samples, channels, steps = self.shape
    seq_len = shaped("seq_len", seq_len, samples, kinds=dtypes.INTEGRAL, beside=self)
    pooled = zero_or_one("normalize_type", normalize_type)
    x, axes = wide(self), (1, 2) if pooled else (2,)
    valid = xp.arange(steps, device=x.device) < seq_len[:, None, None]
    count = xp.sum(valid, 2, dtype=x.dtype, keepdims=True) * (channels if pooled else 1)
    centred = x - xp.sum(xp.where(valid, x, 0), axes, keepdims=True) / count
    variance = xp.sum(xp.square(xp.where(valid, centred, 0)), axes, keepdims=True) / (count - 1)
    return cast(centred / (xp.sqrt(variance) + 1e-5), self.dtype)


@api("torch_npu")
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-06) -> tuple[Tensor, Tensor]:
    """The RMS norm over the axes that `gamma` covers, and the reciprocal of each root."""
    x, eps = of_kind("self", self), real("epsilon", epsilon)
    gamma = cast(of_kind("gamma", gamma, beside=x), dtypes.accumulator(x.dtype))
    if not gamma.ndim or x.shape[-gamma.ndim :] != gamma.shape:
        raise ValueError(f"gamma has shape {gamma.shape}; expected the last extents of {x.shape}")
    axes = tuple(range(x.ndim - gamma.ndim, x.ndim))
    y, _, mean_square = normalized(x, gamma, None, axes=axes, eps=eps, center=False)
    return y, 1 / xp.sqrt(mean_square + eps)


@api("torch_npu")
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-06
) -> tuple[Tensor, Tensor, Tensor]:
    """`npu_rms_norm` of x1 + x2, and then that sum."""
    x1 = of_kind("x1", x1)
    x = x1 + shaped("x2", x2, *x1.shape, kinds=frozenset({x1.dtype}), beside=x1)
    return *npu_rms_norm(x, gamma, epsilon), x
