"""Activations."""

from typing import Any, Literal

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.conversion import asarray
from opwire.array_api.dispatch import bind
from opwire.array_api.functions.elementwise import mapped, unary
from opwire.array_api.promotion import cast, floating, promoted, scalar
from opwire.array_api.tensor import Tensor
from opwire.nn.precision import widened
from opwire.prims import dtypes
from opwire.prims.core import Primitive

__all__ = [
    "celu", "elu", "gelu", "glu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu",
    "log_sigmoid", "log_softmax", "logsigmoid", "mish", "prelu", "relu", "relu6", "selu", "sigmoid",
    "silu", "softmax", "softplus", "softsign", "tanh",
]  # fmt: skip

# The pair for which unit normal inputs give outputs of mean 0 and variance 1.
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

relu = unary(prims.relu, "max(x, 0).", "nn")
sigmoid = unary(prims.sigmoid, "1 / (1 + exp(-x)).", "nn")
silu = unary(prims.silu, "x · sigmoid(x).", "nn")
tanh = unary(prims.tanh, "The hyperbolic tangent.", "nn")
mish = unary(prims.mish, "x · tanh(softplus(x)).", "nn")


@api("nn")
def gelu(x: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """x · Φ(x), with the normal distribution's Φ exact or in its "tanh" approximation."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}; expected 'none' or 'tanh'")
    return mapped(prims.gelu_tanh if approximate == "tanh" else prims.gelu, floating(x))


@api("nn")
def softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta · x)) / beta, or x where beta · x is above `threshold`."""
    x = floating(x)
    # Past 20, float32 cannot tell the two apart.
    if beta == 1 and threshold >= 20 and x.dtype is not dtypes.float64:
        return mapped(prims.softplus, x)
    dtype, (x,) = widened(x)
    scaled = x * float(beta)
    return cast(
        xp.where(scaled > threshold, x, mapped(prims.softplus, scaled) / float(beta)), dtype
    )


@api("nn")
def logsigmoid(x: Tensor) -> Tensor:
    """The logarithm of `sigmoid`, finite even where that underflows."""
    return -mapped(prims.softplus, -floating(x))


log_sigmoid = logsigmoid


@api("nn")
def softsign(x: Tensor) -> Tensor:
    """x / (1 + |x|)."""
    dtype, (x,) = widened(x)
    return cast(x / (1 + xp.abs(x)), dtype)


def _with_alpha(primitive: Primitive, x: Tensor, alpha: float) -> Tensor:
    x = floating(x)
    return mapped(primitive, x, scalar(float(alpha), dtypes.accumulator(x.dtype)))


@api("nn")
def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """x where it is positive, else negative_slope · x."""
    return _with_alpha(prims.leaky_relu, x, negative_slope)


@api("nn")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with one learned slope, or one for each channel of (N, C, ...)."""
    x, weight = promoted(x, weight, to_inexact=True)
    channels = x.shape[1] if x.ndim > 1 else 1
    if weight.ndim > 1 or weight.size not in (1, channels):
        raise ValueError(f"weight has shape {weight.shape}; expected (1,) or ({channels},)")
    slopes = xp.reshape(weight, (-1, *[1] * (x.ndim - 2)) if x.ndim else ())
    return mapped(prims.leaky_relu, x, cast(slopes, dtypes.accumulator(x.dtype)))


@api("nn")
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """x where it is positive, else alpha · (exp(x) - 1)."""
    return _with_alpha(prims.elu, x, alpha)


@api("nn")
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """x where it is positive, else alpha · (exp(x / alpha) - 1)."""
    if not alpha:
        raise ValueError("alpha is 0; expected any other number")
    dtype, (x,) = widened(x)
    positive = x > 0
    # Keeping large x out of exp keeps infinity out of the derivative.
    below = xp.where(positive, 0, x / float(alpha))
    return cast(xp.where(positive, x, xp.expm1(below) * float(alpha)), dtype)


@api("nn")
def selu(x: Tensor) -> Tensor:
    """`elu`, with the alpha and the scale that keep activations normalised."""
    dtype, (x,) = widened(x)
    return cast(elu(x, _SELU_ALPHA) * _SELU_SCALE, dtype)


@api("nn")
def hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """x limited to a range. Its derivative is 0 at both ends."""
    if min_val > max_val:
        raise ValueError(f"min_val is {min_val}; expected at most max_val, {max_val}")
    x, low, high = floating(x), float(min_val), float(max_val)
    if x.buffer.traced is None:  # the same values in half the steps, where no derivative is taken
        return xp.clip(x, low, high)
    return xp.where(x <= low, low, xp.where(x >= high, high, x))


@api("nn")
def relu6(x: Tensor) -> Tensor:
    """x limited to the range from 0 to 6."""
    return hardtanh(x, 0, 6)


@api("nn")
def hardsigmoid(x: Tensor) -> Tensor:
    """relu6(x + 3) / 6."""
    dtype, (x,) = widened(x)
    return cast(relu6(x + 3) / 6, dtype)


@api("nn")
def hardswish(x: Tensor) -> Tensor:
    """x · hardsigmoid(x)."""
    dtype, (x,) = widened(x)
    return cast(x * hardsigmoid(x), dtype)


@api("nn")
def glu(x: Tensor, axis: int = -1, *, dim: int | None = None) -> Tensor:
    """The first half of `x` along `axis`, times the sigmoid of the second."""
    dtype, (x,) = widened(x)
    axis = wrap_axis(axis if dim is None else dim, x.shape)
    half, odd = divmod(x.shape[axis], 2)
    if odd:
        raise ValueError(f"axis {axis} of shape {x.shape} is odd; expected an even extent")
    values, gates = xp.unstack(
        xp.reshape(x, (*x.shape[:axis], 2, half, *x.shape[axis + 1 :])), axis
    )
    return cast(values * sigmoid(gates), dtype)


def _softmax(x: Tensor, axis: int, dtype: Any, *, log: bool) -> Tensor:
    x = floating(asarray(x, dtype))
    return bind(prims.softmax, x, axis=wrap_axis(axis, x.shape), log=log)


@api("nn")
def softmax(x: Tensor, axis: int = -1, *, dim: int | None = None, dtype: Any = None) -> Tensor:
    """exp(x) scaled to sum to 1 along `axis`, after a cast to `dtype` if one is given."""
    return _softmax(x, axis if dim is None else dim, dtype, log=False)


@api("nn")
def log_softmax(x: Tensor, axis: int = -1, *, dim: int | None = None, dtype: Any = None) -> Tensor:
    """The logarithm of `softmax`, finite even where that underflows."""
    return _softmax(x, axis if dim is None else dim, dtype, log=True)
