"""The operators as methods of `Tensor`, as in `x.npu_format_cast(29)`."""

import inspect
from collections.abc import Callable
from functools import wraps
from numbers import Integral
from typing import Any

from opwire.array_api.catalog import FUNCTIONS
from opwire.array_api.tensor import Tensor, TensorLike

_SPREAD = ("npu_transpose", "npu_broadcast", "npu_reshape")


def _spreading(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let the list that follows the tensor be written as separate integers."""

    @wraps(function)
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        spread = args and isinstance(args[0], Integral)
        return function(self, *((args,) if spread else args), **kwargs)

    return method


def add_methods() -> None:
    """Give `Tensor` each operator whose first argument is a tensor."""
    for dotted, function in FUNCTIONS.items():
        namespace, _, name = dotted.rpartition(".")
        if namespace == "torch_npu":
            first, *_rest = inspect.signature(function).parameters.values()
            if first.annotation in (Tensor, TensorLike):
                setattr(Tensor, name, _spreading(function) if name in _SPREAD else function)
