"""Layer, RMS and group normalisation, with the statistics that they also give."""

import math

import opwire.array_api as xp
from opwire.aclnn.ops.operands import FLOATS, require_dtype_of
from opwire.aclnn.table import Cast, Out, operator
from opwire.array_api.arguments import at_least
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.nn.standardizing import normalized
from opwire.prims import dtypes
from opwire.prims.core import require_dtype, require_rank, require_shape
from opwire.prims.layout import Shape


def _trailing_axes(x: Tensor, name: str, shape: Shape) -> Shape:
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{name} is {list(shape)}; expected the last extents of {x.shape}")
    return tuple(range(x.ndim - len(shape), x.ndim))


def _parameter(name: str, x: Tensor | None, shape: Shape) -> Tensor | None:
    if x is not None:
        require_shape(name, x.layout.spec, shape)
    return None if x is None else wide(x)


def _shaped_as(statistic: Tensor, out: Tensor | None) -> Tensor:
    """Programs give a statistic any shape of the right size."""
    fits = out is not None and out.size == statistic.size
    return statistic.reshape(out.shape) if out is not None and fits else statistic


@operator("layer_norm", FLOATS, Cast.SAFE)
def LayerNorm(
    input: Tensor,
    normalizedShape: Shape,
    weightOptional: Tensor | None,
    biasOptional: Tensor | None,
    eps: float,
    out: Out,
    meanOutOptional: Out | None,
    rstdOutOptional: Out | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Standardise over the last axes. Also gives the mean, and 1 / sqrt(variance + eps)."""
    axes = _trailing_axes(input, "normalizedShape", normalizedShape)
    weight = _parameter("weightOptional", weightOptional, normalizedShape)
    bias = _parameter("biasOptional", biasOptional, normalizedShape)
    y, mean, variance = normalized(input, weight, bias, axes=axes, eps=eps)
    rstd = variance if rstdOutOptional is None else xp.rsqrt(variance + eps)
    return y, _shaped_as(mean, meanOutOptional), _shaped_as(rstd, rstdOutOptional)


@operator("rms_norm", FLOATS)
def RmsNorm(
    x: Tensor, gamma: Tensor, epsilon: float, yOut: Out, rstdOut: Out
) -> tuple[Tensor, Tensor]:
    """gamma · x / its root mean square over the axes of gamma. Also gives 1 / that root."""
    require_dtype("rstdOut", rstdOut.layout.spec, frozenset({dtypes.float32}))
    axes = _trailing_axes(x, "the shape of gamma", gamma.shape)
    y, _, square = normalized(x, wide(gamma), None, axes=axes, eps=epsilon, center=False)
    return y, _shaped_as(xp.rsqrt(square + epsilon), rstdOut)


@operator("add_rms_norm", FLOATS)
def AddRmsNorm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float, yOut: Out, rstdOut: Out, xOut: Out
) -> tuple[Tensor, Tensor, Tensor]:
    """aclnnRmsNorm of x1 + x2. Also gives that sum."""
    require_dtype_of(x1, x2=x2, xOut=xOut)
    require_shape("x2", x2.layout.spec, x1.shape)
    total = wide(x1) + wide(x2)
    return *RmsNorm(total, gamma, epsilon, yOut, rstdOut), cast(total, x1.dtype)


@operator("group_norm", FLOATS)
def GroupNorm(
    self: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
    out: Out,
    meanOut: Out | None,
    rstdOut: Out | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Standardise each group of channels. Also gives the (N, group) mean and 1 / deviation."""
    require_rank("self", self.layout.spec, 2)
    require_dtype_of(self, gamma=gamma, beta=beta, meanOut=meanOut, rstdOut=rstdOut)
    if (extents := (*self.shape[:2], math.prod(self.shape[2:]))) != (N, C, HxW):
        raise ValueError(f"N, C and HxW are {(N, C, HxW)}; expected {extents}, as self has")
    if C % at_least(1, "group", group):
        raise ValueError(f"group is {group}; expected a divisor of the {C} channels")
    if not eps > 0:
        raise ValueError(f"eps is {eps}; expected more than 0")
    weight, bias = (
        x if x is None else x.reshape(group, C // group, 1)
        for x in (_parameter("gamma", gamma, (C,)), _parameter("beta", beta, (C,)))
    )
    grouped = self.reshape(N, group, C // group, HxW)
    y, mean, variance = normalized(grouped, weight, bias, axes=(2, 3), eps=eps)
    rstd = xp.rsqrt(variance + eps)
    return y.reshape(self.shape), mean.reshape(N, group), rstd.reshape(N, group)
