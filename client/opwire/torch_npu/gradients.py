"""What the vendor's explicit backward operators share."""

from collections.abc import Callable
from typing import Any

from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.torch_npu.operands import shaped
from opwire.transforms import vjp


def pulled_back(function: Callable[..., Tensor], name: str, grad: Tensor, *inputs: Tensor) -> Any:
    """The gradient of each input, given `grad`, that of the function's result."""
    result, pullback = vjp(function, *inputs)
    return pullback(cast(shaped(name, grad, *result.shape, beside=result), result.dtype))
