"""Activations, gates and softmax."""

from collections.abc import Callable

import opwire.array_api as xp
from opwire import nn
from opwire.aclnn.descriptors import Number
from opwire.aclnn.ops.operands import (
    ARITHMETIC,
    FLOATS,
    REALS,
    one_of,
    require_castable,
    require_dtype_of,
    with_axis,
    working,
)
from opwire.aclnn.table import Cast, Out, operator
from opwire.array_api.promotion import wide
from opwire.array_api.tensor import Tensor
from opwire.array_api.views import sliced
from opwire.prims import dtypes
from opwire.prims.core import require_rank, require_shape
from opwire.prims.dtypes import DType


def _enter_activation(
    name: str, function: Callable[[Tensor], Tensor], takes: frozenset[DType], in_place: bool
) -> None:
    @operator(name.lower(), takes, name=name, summary=f"{name.lower()}(self).", in_place=in_place)
    def compute(self: Tensor, out: Out) -> Tensor:
        return function(self)


_enter_activation("Relu", nn.relu, REALS, in_place=True)
_enter_activation("Silu", nn.silu, FLOATS, in_place=False)
_enter_activation("Hardsigmoid", nn.hardsigmoid, FLOATS | {dtypes.int32}, in_place=True)
_enter_activation("Hardswish", nn.hardswish, FLOATS, in_place=True)


def _real(name: str, value: Number) -> float:
    require_castable(name, value.dtype, "a real number", dtypes.float32)
    return float(value.value)


def _gelu(x: Tensor, approximate: int) -> Tensor:
    return nn.gelu(x, "tanh" if one_of("approximate", approximate, 0, 1) else "none")


@operator("sigmoid", ARITHMETIC - dtypes.COMPLEX, Cast.SAFE, in_place=True)
def Sigmoid(self: Tensor, out: Out) -> Tensor:
    """1 / (1 + exp(-self))."""
    return nn.sigmoid(*working(self, inexact=True))


@operator("gelu", FLOATS)
def Gelu(self: Tensor, out: Out) -> Tensor:
    """GELU, by its approximation with tanh."""
    return _gelu(self, 1)


@operator("gelu_v2", FLOATS)
def GeluV2(x: Tensor, approximate: int, y: Out) -> Tensor:
    """GELU: exact if `approximate` is 0, and with tanh if it is 1."""
    return _gelu(x, approximate)


@operator("elu", FLOATS, Cast.SAFE, in_place=True)
def Elu(self: Tensor, alpha: Number, scale: Number, inputScale: Number, out: Out) -> Tensor:
    """scale · self where that is positive, else alpha · scale · (exp(inputScale · self) - 1)."""
    x = wide(self)
    below = xp.expm1(xp.minimum(x, 0) * _real("inputScale", inputScale)) * _real("alpha", alpha)
    return xp.where(x > 0, x, below) * _real("scale", scale)


@operator("leaky_relu", dtypes.FLOATING, Cast.SAFE, in_place=True)
def LeakyRelu(self: Tensor, negativeSlope: Number, out: Out) -> Tensor:
    """self, with its negative elements multiplied by the slope."""
    return nn.leaky_relu(wide(self), _real("negativeSlope", negativeSlope))


@operator("softplus", FLOATS, Cast.SAFE)
def Softplus(self: Tensor, beta: Number, threshold: Number, out: Out) -> Tensor:
    """log(1 + exp(beta · self)) / beta, or self where beta · self is over the threshold."""
    return nn.softplus(wide(self), _real("beta", beta), _real("threshold", threshold))


@operator("threshold", REALS, Cast.SAFE, in_place=True)
def Threshold(self: Tensor, threshold: Number, value: Number, out: Out) -> Tensor:
    """self, with `value` in place of each element that is at most the threshold."""
    x, limit, replacement = working(self, threshold, value)
    return xp.where(x <= limit, replacement, x)


def _halves(name: str, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    x, axis = with_axis(wide(x), dim)
    half, odd = divmod(x.shape[axis], 2)
    if odd:
        raise ValueError(f"{name} has shape {x.shape}; expected an even extent on axis {axis}")
    return sliced(x, axis, 0, half), sliced(x, axis, half, None)


@operator("swi_glu", FLOATS)
def SwiGlu(x: Tensor, dim: int, out: Out) -> Tensor:
    """silu of the first half of x along `dim`, times the second half."""
    gate, other = _halves("x", x, dim)
    return nn.silu(gate) * other


@operator("geglu", FLOATS)
def GeGluV3(
    self: Tensor, dim: int, approximate: int, activateLeft: bool, out: Out, outGelu: Out
) -> tuple[Tensor, Tensor]:
    """GELU of one half of self along `dim`, times the other half; and that GELU alone."""
    require_dtype_of(self, outGelu=outGelu)
    gate, other = _halves("self", self, dim)[:: 1 if activateLeft else -1]
    activated = _gelu(gate, approximate)
    return activated * other, activated


@operator("softmax", dtypes.FLOATING, Cast.SAFE)
def Softmax(self: Tensor, dim: int, out: Out) -> Tensor:
    """exp(self) / sum(exp(self)) along `dim`."""
    return nn.softmax(*with_axis(self, dim)).reshape(self.shape)


@operator("logsoftmax", dtypes.FLOATING, Cast.SAFE)
def LogSoftmax(self: Tensor, dim: int, out: Out) -> Tensor:
    """The logarithm of the softmax along `dim`."""
    return nn.log_softmax(*with_axis(self, dim)).reshape(self.shape)


@operator("softmax_cross_entropy_with_logits", FLOATS)
def SoftmaxCrossEntropyWithLogits(
    features: Tensor, labels: Tensor, loss: Out, backprop: Out
) -> tuple[Tensor, Tensor]:
    """Each row's cross entropy with the probabilities `labels`, and softmax(features) - labels."""
    require_rank("features", features.layout.spec, 2, 2)
    require_shape("labels", labels.layout.spec, features.shape)
    require_dtype_of(features, labels=labels, backprop=backprop)
    logs, wanted = nn.log_softmax(wide(features)), wide(labels)
    return -xp.sum(wanted * logs, -1), xp.exp(logs) - wanted
