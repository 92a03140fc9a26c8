"""Activations."""

from typing import Any, Literal

from opwire import prims
from opwire.array_api.arguments import wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.conversion import asarray
from opwire.array_api.dispatch import bind
from opwire.array_api.elementwise import unary
from opwire.array_api.promotion import floating
from opwire.array_api.tensor import Tensor

__all__ = ["gelu", "log_softmax", "mish", "relu", "sigmoid", "silu", "softmax", "softplus"]

relu = unary(prims.relu, "max(x, 0).", "nn")
sigmoid = unary(prims.sigmoid, "1 / (1 + exp(-x)).", "nn")
silu = unary(prims.silu, "x · sigmoid(x).", "nn")
softplus = unary(prims.softplus, "log(1 + exp(x)).", "nn")
mish = unary(prims.mish, "x · tanh(softplus(x)).", "nn")


@api("nn")
def gelu(x: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """x · Φ(x), with the normal distribution's Φ exact or in its "tanh" approximation."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}; expected 'none' or 'tanh'")
    return bind(prims.gelu_tanh if approximate == "tanh" else prims.gelu, floating(x))


def _softmax(x: Tensor, axis: int, dtype: Any, *, log: bool) -> Tensor:
    x = floating(asarray(x, dtype))
    return bind(prims.softmax, x, axis=wrap_axis(axis, x.shape), log=log)


@api("nn")
def softmax(x: Tensor, axis: int = -1, *, dtype: Any = None) -> Tensor:
    """exp(x) scaled to sum to 1 along `axis`, after a cast to `dtype` if one is given."""
    return _softmax(x, axis, dtype, log=False)


@api("nn")
def log_softmax(x: Tensor, axis: int = -1, *, dtype: Any = None) -> Tensor:
    """The logarithm of `softmax`, finite even where that underflows."""
    return _softmax(x, axis, dtype, log=True)
