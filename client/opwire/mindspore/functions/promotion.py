"""MindSpore's promotion: the higher of two dtypes wins, whatever precision that loses."""

from functools import cache
from typing import Any

import numpy as np

from opwire.array_api.promotion import cast, scalar
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.registry import require_tensor
from opwire.prims import dtypes
from opwire.prims.dtypes import DType

_WIDE_UNSIGNED = dtypes.UNSIGNED - {dtypes.uint8}


@cache
def higher(first: DType, second: DType) -> DType:
    pair = {first, second}
    if len(inexact := pair & dtypes.INEXACT) == 1:
        return inexact.pop()
    if len(pair) == 2 and pair <= dtypes.INTEGRAL and pair & _WIDE_UNSIGNED:
        raise TypeError(f"{first} and {second} have no common dtype; cast one to the other")
    return dtypes.promote_types(first, second)


def python_number(name: str, value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, int | float | complex):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a Tensor or a Python number")
    return value


def as_type(name: str, value: Any, dtype: DType) -> Tensor:
    """A tensor or a Python number in `dtype`. Integers wrap."""
    if isinstance(value, Tensor):
        return cast(value, dtype)
    value = python_number(name, value)
    if dtype in dtypes.INTEGRAL:
        value = np.uint64(int(value) % 2**64).astype(dtype).item()
    return scalar(value, dtype)


def single(name: str, value: Any, dtype: DType) -> Tensor:
    """As `as_type`, for an argument that holds one value."""
    x = as_type(name, value, dtype)
    if x.size != 1:
        raise ValueError(f"{name} has shape {x.shape}; expected a single value")
    return x.reshape(())


def _beside_number(dtype: DType, value: complex) -> DType:
    if isinstance(value, complex):
        return higher(dtype, dtypes.complex64)
    if isinstance(value, float):
        return dtype if dtype in dtypes.INEXACT else dtypes.float32
    return dtypes.int64 if dtype is dtypes.bool_ and not isinstance(value, bool) else dtype


def promoted(x: Any, y: Any, allowed: frozenset[DType] = dtypes.ALL) -> tuple[Tensor, Tensor]:
    """Two operands in their common dtype, which must be among `allowed`."""
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        dtype = higher(x.dtype, y.dtype)
    elif isinstance(x, Tensor):
        dtype = _beside_number(x.dtype, python_number("y", y))
    elif isinstance(y, Tensor):
        dtype = _beside_number(y.dtype, python_number("x", x))
    else:
        raise TypeError(
            f"x is a {type(x).__name__} and y a {type(y).__name__}; expected at least one Tensor"
        )
    x, y = as_type("x", x, dtype), as_type("y", y, dtype)
    require_tensor("x", x, allowed)
    return x, y


def stored(name: str, value: Any, target: Tensor) -> Tensor:
    """`value` in the dtype of `target`, provided that this is a promotion."""
    if not isinstance(value, Tensor):
        python_number(name, value)
    widened, value = promoted(target, value)
    if widened.dtype is not target.dtype:
        raise TypeError(f"{name} needs {value.dtype}; expected what {target.dtype} can hold")
    return value  # type: ignore[no-any-return]
