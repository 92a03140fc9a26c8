"""What the vendor's explicit backward operators share."""

from collections.abc import Callable
from typing import Any

from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims.core import Primitive
from opwire.torch_npu.operands import shaped
from opwire.transforms import vjp
from opwire.transforms.forward import JVP_RULES


def pulled_back(function: Callable[..., Tensor], name: str, grad: Tensor, *inputs: Tensor) -> Any:
    """The gradient of each input, given `grad`, that of the function's result."""
    result, pullback = vjp(function, *inputs)
    return pullback(cast(shaped(name, grad, *result.shape, beside=result), result.dtype))


def times_slope(activation: Primitive, grad: Tensor, x: Tensor) -> Any:
    """The wide `grad` times the activation's slope at `x`. Unlike `pulled_back`, it is one pass."""
    return JVP_RULES[activation]([grad], wide(x), out=None)
