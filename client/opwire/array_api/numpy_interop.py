"""What NumPy's own functions do when they are handed a tensor."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opwire.array_api.catalog import FUNCTIONS
from opwire.array_api.tensor import Tensor, tensor_method

# Where NumPy's name for a ufunc is not the standard's.
_RENAMED = {
    getattr(np, name).__name__: name
    for name in (
        "abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_invert",
        "bitwise_left_shift", "bitwise_right_shift", "conj", "pow",
    )
}  # fmt: skip


@tensor_method("__array_ufunc__")
def call_ufunc(_: Tensor, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
    """Plain calls, `array + tensor` among them, run in the engine. The rest run here."""
    function = FUNCTIONS.get(_RENAMED.get(ufunc.__name__, ufunc.__name__))
    if function is not None and method == "__call__" and not options:
        return function(*inputs)
    if method == "at":
        _refuse_as_target(inputs[0])
    return call_on_host(getattr(ufunc, method), inputs, options)


def call_on_host(function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
    """Call a NumPy function on read-only copies, so that a write is an error and is not lost."""
    if function in (np.shape, np.ndim, np.size) and len(args) == 1 and not kwargs:
        return getattr(args[0], function.__name__)
    _refuse_as_target(kwargs.get("out"))
    result = function(*_fetched(args), **{name: _fetched(value) for name, value in kwargs.items()})
    return (
        result.copy() if isinstance(result, np.ndarray) and not result.flags.writeable else result
    )


tensor_method("__array_function__")(lambda _, function, __, *given: call_on_host(function, *given))


def _refuse_as_target(target: object) -> None:
    if any(isinstance(x, Tensor) for x in (target if isinstance(target, tuple) else (target,))):
        raise TypeError("NumPy cannot write into a tensor; assign to it: tensor[...] = result")


def _fetched(value: Any) -> Any:
    if isinstance(value, Tensor):
        array = value.numpy()
        array.flags.writeable = False
        return array
    if type(value) in (list, tuple):
        return type(value)(map(_fetched, value))
    return value
