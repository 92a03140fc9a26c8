"""The activations that models use most, and their derivatives."""

from functools import partial
from typing import Any

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import Primitive, require_dtype
from opwire.torch.aten.operands import pointwise, widened
from opwire.torch.aten.table import lowering
from opwire.transforms.forward import JVP_RULES


def _gelu_primitive(approximate: str) -> Primitive:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}; expected 'none' or 'tanh'")
    return prims.gelu if approximate == "none" else prims.gelu_tanh


@lowering("gelu", direct=True)
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return pointwise(_gelu_primitive(approximate), x)


@lowering("threshold_backward", direct=True)
def _threshold_backward(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    return xp.where(pointwise(prims.less_equal, x, threshold), 0, grad)


@lowering("leaky_relu", direct=True)
def _leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return bind(prims.leaky_relu, x, scalar(slope, dtypes.accumulator(x.dtype)))


def _times_slope(primitive: Primitive, grad: Tensor, x: Tensor) -> Any:
    """For a primitive whose rule needs no result, so that it is not computed a second time."""
    return JVP_RULES[primitive]([grad], x, out=None)


@lowering("gelu_backward", direct=True)
def _gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Any:
    return _times_slope(_gelu_primitive(approximate), grad, x)


lowering("silu_backward", direct=True)(partial(_times_slope, prims.silu))


def _chained(grad: Tensor, slope: Tensor) -> Tensor:
    return cast(grad * (xp.conj(slope) if slope.dtype in dtypes.COMPLEX else slope), grad.dtype)


@lowering("tanh_backward", direct=True)
def _tanh_backward(grad: Tensor, y: Tensor) -> Tensor:
    return _chained(grad, 1 - xp.square(widened(y)))


@lowering("sigmoid_backward", direct=True)
def _sigmoid_backward(grad: Tensor, y: Tensor) -> Tensor:
    y = widened(y)
    return _chained(grad, y * (1 - y))


@lowering("softshrink")
def _softshrink(x: Tensor, bound: float = 0.5) -> Tensor:
    require_dtype("input", x.layout.spec, dtypes.FLOATING)
    return x - xp.clip(x, -bound, bound)


@lowering("hardshrink_backward softshrink_backward")
def _shrink_backward(grad: Tensor, x: Tensor, bound: float) -> Tensor:
    return xp.where(abs(x) <= bound, 0, grad)
