"""Layer, RMS, group and per-sequence normalisation, alone and fused with their neighbours."""

import math
from collections.abc import Callable, Sequence

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.arguments import at_least, real
from opwire.array_api.dispatch import bind_all, copy_into, require_writable, writing
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.nn.standardizing import normalized
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.torch_npu.operands import nothing, of_kind, shaped, target, wide_as, zero_or_one
from opwire.torch_npu.signatures import operator

__all__ = [
    "npu_add_layer_norm",
    "npu_add_rms_norm",
    "npu_add_rms_norm_cast",
    "npu_add_rms_norm_v2",
    "npu_add_rms_norm_v2_functional",
    "npu_deep_norm",
    "npu_gemma_rms_norm",
    "npu_group_norm_silu",
    "npu_group_norm_swish",
    "npu_layer_norm_eval",
    "npu_normalize_batch",
    "npu_rms_norm",
    "npu_rms_norm_backward",
]


@operator()
def npu_layer_norm_eval(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-05,
) -> Tensor:
    """Layer normalisation, without its statistics."""
    return nn.layer_norm(of_kind("input", input), normalized_shape, weight, bias, real("eps", eps))


@operator()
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


def _trailing(name: str, value: Tensor, x: Tensor) -> Tensor:
    parameter = cast(of_kind(name, value, beside=x), dtypes.accumulator(x.dtype))
    if not parameter.ndim or x.shape[-parameter.ndim :] != parameter.shape:
        raise ValueError(
            f"{name} has shape {parameter.shape}; expected the last extents of {x.shape}"
        )
    return parameter


def over_gamma(
    x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float, *, center: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The RMS or layer norm over the axes that `gamma` covers, the mean, and 1 / the deviation."""
    gamma, eps = _trailing("gamma", gamma, x), real("epsilon", epsilon)
    beta = None if beta is None else wide_as(x, "beta", beta, *gamma.shape)
    axes = tuple(range(x.ndim - gamma.ndim, x.ndim))
    y, mean, variance = normalized(x, gamma, beta, axes=axes, eps=eps, center=center)
    return y, mean, xp.rsqrt(variance + eps)


def residual_sum(x1: Tensor, x2: Tensor) -> Tensor:
    x1 = of_kind("x1", x1)
    return x1 + shaped("x2", x2, *x1.shape, kinds=frozenset({x1.dtype}), beside=x1)


@operator()
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-06) -> tuple[Tensor, Tensor]:
    """The RMS norm over the axes that `gamma` covers, and the reciprocal of each root."""
    y, _, reciprocal = over_gamma(of_kind("self", self), gamma, None, epsilon)
    return y, reciprocal


@operator()
def npu_rms_norm_backward(
    dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `npu_rms_norm` in `self` and, as float32, in `gamma`."""
    self = of_kind("self", self)
    gamma, grad = _trailing("gamma", gamma, self), shaped("dy", dy, *self.shape, beside=self)
    kept = self.ndim - gamma.ndim
    mean_square = 1 / xp.square(wide_as(self, "rstd", rstd, *self.shape[:kept], *[1] * gamma.ndim))
    x = self if grad.dtype is self.dtype else wide(self)
    inputs = [cast(grad, x.dtype), x, scalar(0, gamma.dtype), mean_square, gamma]
    axes = {"axes": tuple(range(kept, x.ndim)), "shared": tuple(range(kept))}
    of_x, of_gamma, _ = bind_all(
        prims.normalize_backward, inputs, {**axes, "eps": 0.0, "center": False}
    )
    return cast(of_x, self.dtype), of_gamma.reshape(gamma.shape)


@operator()
def npu_gemma_rms_norm(
    self: Tensor, gamma: Tensor, epsilon: float = 1e-06
) -> tuple[Tensor, Tensor]:
    """`npu_rms_norm`, scaled by 1 + `gamma`."""
    return npu_rms_norm(self, wide(of_kind("gamma", gamma)) + 1, epsilon)


@operator()
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-06
) -> tuple[Tensor, Tensor, Tensor]:
    """`npu_rms_norm` of x1 + x2, and then that sum."""
    x = residual_sum(x1, x2)
    return *npu_rms_norm(x, gamma, epsilon), x


@operator()
def npu_add_rms_norm_v2_functional(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-06
) -> tuple[Tensor, Tensor, Tensor]:
    """`npu_add_rms_norm`, with the reciprocals first."""
    y, reciprocal, x = npu_add_rms_norm(x1, x2, gamma, epsilon)
    return reciprocal, y, x


@operator(writes="x1 x2")
def npu_add_rms_norm_v2(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-06) -> Tensor:
    """`npu_add_rms_norm`, which writes the norm into `x1` and the sum into `x2`."""
    require_writable([target("x1", x1), target("x2", x2)])
    gamma, eps = _trailing("gamma", gamma, of_kind("x1", x1)), real("epsilon", epsilon)
    gamma, kept = gamma.copy() if gamma.buffer is x2.buffer else gamma, x1.ndim - gamma.ndim
    axes, reduced = tuple(range(kept, x1.ndim)), (*x1.shape[:kept], *[1] * gamma.ndim)
    # A call writes directly only if each of its results has a target, and the write comes next.
    mean, mean_square = (nothing(x1, gamma.dtype, reduced) for _ in range(2))
    with writing(x1):
        copy_into([x2], [residual_sum(x1, x2)])
        copy_into(
            [x1, mean, mean_square], normalized(x2, gamma, None, axes=axes, eps=eps, center=False)
        )
    return xp.rsqrt(mean_square + eps)


@operator()
def npu_add_rms_norm_cast(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-06
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The norm of `npu_add_rms_norm` in float32, and then that operator's three results."""
    x = residual_sum(x1, x2)
    gamma, eps = _trailing("gamma", gamma, x), real("epsilon", epsilon)
    axes = tuple(range(x.ndim - gamma.ndim, x.ndim))
    y, *statistics = normalized(x, gamma, None, axes=axes, eps=eps, center=False)
    # Scaling the narrow sum a second time moves fewer bytes than widening and narrowing it does.
    unrounded = normalized(wide(x), gamma, None, statistics, eps=eps)[0]
    return unrounded, y, xp.rsqrt(statistics[1] + eps), x


@operator()
def npu_add_layer_norm(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float = 1e-05,
    additional_output: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The layer norm of x1 + x2, the mean, 1 / the deviation, and the sum.

    The sum is given whatever `additional_output` says, as its shape is on Ascend.
    """
    x1 = of_kind("x1", x1)
    x = x1 + shaped("x2", x2, *x1.shape, beside=x1)
    return *over_gamma(x, gamma, beta, epsilon, center=True), x


@operator()
def npu_deep_norm(
    x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor, alpha: float = 0.3, epsilon: float = 1e-06
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, 1 / the deviation and the layer norm of alpha · x + gx."""
    x = of_kind("x", x)
    summed = wide(x) * real("alpha", alpha) + wide_as(x, "gx", gx, *x.shape)
    y, mean, reciprocal = over_gamma(summed, gamma, beta, epsilon, center=True)
    return mean, reciprocal, cast(y, x.dtype)


def _group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    x = of_kind("input", x)
    require_rank("input", x.layout.spec, 2)
    samples, channels = x.shape[:2]
    if channels % groups:
        raise ValueError(f"input has {channels} channels; expected a multiple of {groups} groups")
    placed = (groups, channels // groups)
    weight, bias = (
        None if value is None else wide_as(x, name, value, channels).reshape(*placed, 1)
        for name, value in (("weight", weight), ("bias", bias))
    )
    grouped = wide(x).reshape(samples, *placed, math.prod(x.shape[2:]))
    y, mean, variance = normalized(grouped, weight, bias, axes=(2, 3), eps=real("eps", eps))
    mean, reciprocal = (
        cast(z, x.dtype).reshape(samples, groups) for z in (mean, xp.rsqrt(variance + eps))
    )
    return cast(activation(y), x.dtype).reshape(x.shape), mean, reciprocal


@operator()
def npu_group_norm_silu(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float = 1e-05
) -> tuple[Tensor, Tensor, Tensor]:
    """The SiLU of a group norm, and each group's mean and 1 / deviation."""
    return _group_norm(input, at_least(1, "group", group), weight, bias, eps, nn.silu)


@operator(nullable="eps swish_scale")
def npu_group_norm_swish(
    input: Tensor,
    num_groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-05,
    swish_scale: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`npu_group_norm_silu`, with the activation y · sigmoid(swish_scale · y)."""
    groups, scale = at_least(1, "num_groups", num_groups), real("swish_scale", swish_scale)
    return _group_norm(input, groups, weight, bias, eps, lambda y: y * nn.sigmoid(y * scale))
