"""What the vendor's explicit backward operators share."""

from collections.abc import Callable
from typing import Any

from opwire.array_api.functions.creation import zeros_like
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.array_api.tracing import tensor_of
from opwire.prims.core import Primitive
from opwire.torch_npu.operands import shaped
from opwire.transforms import vjp
from opwire.transforms.forward import JVP_RULES
from opwire.transforms.tape import Tape, Unknown, transpose


def pulled_back(function: Callable[..., Tensor], name: str, grad: Tensor, *inputs: Tensor) -> Any:
    """The gradient of each input, given `grad`, that of the function's result."""
    result, pullback = vjp(function, *inputs)
    return pullback(cast(shaped(name, grad, *result.shape, beside=result), result.dtype))


def transposed(
    function: Callable[[Tensor], Tensor], name: str, grad: Tensor, x: Tensor
) -> tuple[Tensor, Callable[[], Tensor]]:
    """`grad`, checked, and a way to the gradient of a linear function, without running that."""
    with Tape() as tape:
        entries, start = tape.entries, tape.unknown(x.layout.spec)
        result = function(tensor_of(start, x.device))
        end = tape.tracer_of(result)
    grad = cast(shaped(name, grad, *result.shape, beside=x), result.dtype)

    def gradient() -> Tensor:
        cotangents = {end.number: grad} if isinstance(end, Unknown) else {}
        transpose(reversed(entries), cotangents)
        return cotangents[start.number] if start.number in cotangents else zeros_like(x)

    return grad, gradient


def times_slope(activation: Primitive, grad: Tensor, x: Tensor) -> Any:
    """The wide `grad` times the activation's slope at `x`. Unlike `pulled_back`, it is one pass."""
    return JVP_RULES[activation]([grad], wide(x), out=None)
