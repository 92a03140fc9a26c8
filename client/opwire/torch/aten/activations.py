"""The activations that models use most, and their derivatives."""

import math
from functools import partial
from typing import Any

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import Primitive, require_dtype
from opwire.prims.layout import memory_order
from opwire.torch.aten.memory import filler
from opwire.torch.aten.operands import held, is_exact_in, number, pointwise, widened
from opwire.torch.aten.table import lowering
from opwire.transforms.forward import JVP_RULES


def _gelu_primitive(approximate: str) -> Primitive:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate is {approximate!r}; expected 'none' or 'tanh'")
    return prims.gelu if approximate == "none" else prims.gelu_tanh


@lowering("gelu", direct=True)
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return pointwise(_gelu_primitive(approximate), x)


@lowering("softplus", direct=True)
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    require_dtype("input", x.layout.spec, dtypes.FLOATING)
    # Past 20, float32 cannot tell it from x.
    if beta == 1 and threshold >= 20 and x.dtype is not dtypes.float64:
        return pointwise(prims.softplus, x)
    wide = widened(x)
    scaled = pointwise(prims.multiply, wide, beta)
    smooth = pointwise(prims.divide, pointwise(prims.softplus, scaled), beta)
    is_linear = pointwise(prims.greater, scaled, threshold)
    return number(bind(prims.where, is_linear, wide, smooth, order=memory_order(x.layout)), x.dtype)


def _comparable(x: Tensor, bound: float) -> Tensor:
    """`x` in a dtype that does not round the bound to 16 bits."""
    return widened(x) if x.dtype in dtypes.HALF and not is_exact_in(x.dtype, bound) else x


def _is_below(x: Tensor, threshold: float) -> Tensor:
    threshold = threshold if x.dtype in dtypes.INEXACT else held(threshold, x.dtype)
    return pointwise(prims.less_equal, _comparable(x, threshold), threshold)


@lowering("threshold", direct=True)
def _threshold(x: Tensor, threshold: float, value: float) -> Tensor:
    return xp.where(_is_below(x, threshold), filler(value, x.dtype), x)


@lowering("threshold_backward", direct=True)
def _threshold_backward(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    return xp.where(_is_below(x, threshold), 0, grad)


@lowering("leaky_relu", direct=True)
def _leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return bind(prims.leaky_relu, x, scalar(slope, dtypes.accumulator(x.dtype)))


def _times_slope(primitive: Primitive, grad: Tensor, x: Tensor) -> Any:
    """For a primitive whose rule needs no result, so that it is not computed a second time."""
    return cast(JVP_RULES[primitive]([widened(grad)], widened(x), out=None), grad.dtype)


@lowering("gelu_backward", direct=True)
def _gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Any:
    return _times_slope(_gelu_primitive(approximate), grad, x)


lowering("silu_backward", direct=True)(partial(_times_slope, prims.silu))
lowering("mish_backward", direct=True)(partial(_times_slope, prims.mish))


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
    wide = _comparable(x, bound)
    return cast(wide - xp.clip(wide, -bound, bound), x.dtype)


@lowering("hardshrink_backward softshrink_backward")
def _shrink_backward(grad: Tensor, x: Tensor, bound: float) -> Tensor:
    return xp.where(abs(x) <= bound, 0, grad)


@lowering("logit_backward")
def _logit_backward(grad: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    low, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    wide = widened(x)
    slopes = widened(grad) / (wide * (1 - wide))
    return cast(xp.where((wide < low) | (wide > 1 - low), outside, slopes), grad.dtype)
