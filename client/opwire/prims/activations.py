"""Activations that have a parameter, and the derivatives of activations, each in one pass.

The shapes of their inputs broadcast.
"""

from typing import Literal, TypeAlias

from opwire.prims import dtypes
from opwire.prims.core import (
    Kind,
    broadcast_shapes,
    primitive,
    require_dtype,
    require_same_dtype,
)
from opwire.prims.layout import Spec

Activation: TypeAlias = Literal[
    "abs", "exp", "log", "sqrt", "tanh", "sigmoid", "gelu", "leaky_relu", "elu"
]


def _activated(x: Spec, alpha: Spec) -> Spec:
    require_dtype("x", x, dtypes.FLOATING)
    require_dtype("alpha", alpha, frozenset({dtypes.accumulator(x.dtype)}))
    return Spec(x.dtype, broadcast_shapes(x.shape, alpha.shape))


@primitive(kind=Kind.ELEMENTWISE, fuses=True)
def leaky_relu(x: Spec, alpha: Spec) -> Spec:
    """x where it is positive, else alpha · x. `alpha` has the dtype that `x` accumulates in."""
    return _activated(x, alpha)


@primitive(kind=Kind.ELEMENTWISE, fuses=True)
def elu(x: Spec, alpha: Spec) -> Spec:
    """x where it is positive, else alpha · (exp(x) - 1)."""
    return _activated(x, alpha)


@primitive(kind=Kind.ELEMENTWISE, fuses=True)
def activation_jacobian(t: Spec, x: Spec, alpha: Spec, *, function: Activation) -> Spec:
    """`t` times the slope at `x` of the primitive named `function`, which may ignore `alpha`."""
    require_same_dtype(x=x, t=t)
    return Spec(x.dtype, broadcast_shapes(t.shape, _activated(x, alpha).shape))
