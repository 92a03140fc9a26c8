import math
from collections.abc import Callable

import numpy as np
from scipy import special

from opwire import prims
from opwire.prims.activations import Activation
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.table import kernel, wide_copies

_SLOPES: dict[Activation, Callable[[Array, Array], Array]] = {
    "abs": lambda x, _: np.sign(x),
    "exp": lambda x, _: np.exp(x),
    "log": lambda x, _: 1 / x,
    "sqrt": lambda x, _: 0.5 / np.sqrt(x),
    "tanh": lambda x, _: 1 / np.square(np.cosh(x)),
    "sigmoid": lambda x, _: special.expit(x) * special.expit(-x),
    "gelu": lambda x, _: special.ndtr(x) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi),
    "leaky_relu": lambda x, alpha: np.where(x > 0, 1, alpha),
    "elu": lambda x, alpha: np.where(x > 0, 1, alpha * np.exp(x)),
}


@kernel(prims.leaky_relu, temporaries=wide_copies(4))
def leaky_relu(x: Array, alpha: Array, *, out: Array) -> None:
    x = widened(x)
    store(out, np.where(x > 0, x, alpha * x))


@kernel(prims.elu, temporaries=wide_copies(4))
def elu(x: Array, alpha: Array, *, out: Array) -> None:
    x = widened(x)
    store(out, np.where(x > 0, x, alpha * np.expm1(x)))


@kernel(prims.activation_jacobian, temporaries=wide_copies(5))
def activation_jacobian(
    t: Array, x: Array, alpha: Array, *, out: Array, function: Activation
) -> None:
    store(out, widened(t) * _SLOPES[function](widened(x), alpha))
