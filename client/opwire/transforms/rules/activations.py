import math
from collections.abc import Callable

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims.activations import Activation
from opwire.transforms.rules.composite import composite


def _negative_part(x: Tensor) -> Tensor:
    """Keeping large x out of exp keeps infinity out of the derivative."""
    return xp.where(x > 0, 0, x)


def _gelu_slope(x: Tensor, _: Tensor) -> Tensor:
    density = xp.exp(xp.square(x) * -0.5) / math.sqrt(2 * math.pi)
    return xp.erfc(x * -math.sqrt(0.5)) * 0.5 + x * density


_SLOPES: dict[Activation, Callable[[Tensor, Tensor], Tensor]] = {
    "abs": lambda x, _: xp.sign(x),
    "exp": lambda x, _: xp.exp(x),
    "log": lambda x, _: 1 / x,
    "sqrt": lambda x, _: 0.5 * xp.rsqrt(x),
    "tanh": lambda x, _: 4 * nn.sigmoid(2 * x) * nn.sigmoid(-2 * x),
    "sigmoid": lambda x, _: nn.sigmoid(x) * nn.sigmoid(-x),
    "gelu": _gelu_slope,
    "leaky_relu": lambda x, alpha: xp.where(x > 0, 1, alpha),
    "elu": lambda x, alpha: xp.where(x > 0, 1, alpha * xp.exp(_negative_part(x))),
}


@composite(prims.leaky_relu)
def _leaky_relu(x: Tensor, alpha: Tensor) -> Tensor:
    return xp.where(x > 0, x, alpha * _negative_part(x))


@composite(prims.elu)
def _elu(x: Tensor, alpha: Tensor) -> Tensor:
    return xp.where(x > 0, x, alpha * xp.expm1(_negative_part(cast(x, alpha.dtype))))


@composite(prims.activation_jacobian)
def _activation_jvp(t: Tensor, x: Tensor, alpha: Tensor, *, function: Activation) -> Tensor:
    return t * _SLOPES[function](cast(x, alpha.dtype), alpha)
