"""Checks the vendor's arguments under their own names, and widens tensors for arithmetic."""

import math
from numbers import Real
from typing import Any

import opwire.array_api as xp
from opwire.array_api.arguments import integer, integers, real
from opwire.array_api.promotion import cast, scalar, tensor
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.prims import dtypes
from opwire.prims.core import require_broadcasts_to, require_dtype
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape


def of_kind(
    name: str,
    value: TensorLike,
    kinds: frozenset[DType] = dtypes.FLOATING,
    *,
    beside: Tensor | None = None,
) -> Tensor:
    """`value` as a tensor whose dtype is among `kinds`."""
    x = tensor(value, beside)
    require_dtype(name, x.layout.spec, kinds)
    return x


def target(name: str, value: Any) -> Tensor:
    """An argument that is written to. Host data would be copied, and the write lost."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor to write to")
    return value


def shaped(
    name: str,
    value: TensorLike,
    *pattern: int | str,
    kinds: frozenset[DType] = dtypes.FLOATING,
    beside: Tensor | None = None,
) -> Tensor:
    """`value` as a tensor whose shape fits `pattern`, in which a string stands for any extent."""
    x = of_kind(name, value, kinds, beside=beside)
    if x.ndim != len(pattern) or any(
        not isinstance(wanted, str) and extent != wanted
        for extent, wanted in zip(x.shape, pattern, strict=True)
    ):
        expected = str(pattern).replace("'", "")
        raise ValueError(f"{name} has shape {x.shape}; expected {expected}")
    return x


def wide_as(first: Tensor, name: str, value: TensorLike, *pattern: int | str) -> Tensor:
    """A further floating-point argument, checked, in the dtype that `first` is computed in."""
    return cast(shaped(name, value, *pattern, beside=first), dtypes.accumulator(first.dtype))


def real_operand(name: str, value: Any, dtype: DType) -> Tensor:
    """A number, or a tensor of one element, as a tensor of shape ()."""
    if isinstance(value, Real) or not hasattr(value, "shape"):
        return scalar(real(name, value), dtype)
    x = tensor(value)
    require_dtype(name, x.layout.spec, dtypes.REAL)
    if x.size != 1:
        raise ValueError(f"{name} has shape {x.shape}; expected one number")
    return cast(x.reshape(()), dtype)


def integer_list(name: str, values: Any, length: int, *, least: int) -> Shape:
    numbers = integers(name, values)
    if len(numbers) != length or min(numbers) < least:
        raise ValueError(f"{name} is {values}; expected {length} integers, each {least} or more")
    return numbers


def zero_or_one(name: str, value: Any) -> bool:
    if integer(name, value) not in (0, 1):
        raise ValueError(f"{name} is {value}; expected 0 or 1")
    return bool(value)


def probability(name: str, value: Any) -> float:
    if not 0 <= real(name, value) <= 1:
        raise ValueError(f"{name} is {value}; expected a probability from 0 to 1")
    return float(value)


def among(name: str, value: Any, *allowed: int) -> int:
    if integer(name, value) not in allowed:
        raise ValueError(f"{name} is {value}; expected one of {', '.join(map(str, allowed))}")
    return int(value)


def indices_of(name: str, value: TensorLike, *pattern: int | str, beside: Tensor) -> Tensor:
    """Integers of a shape, as int64."""
    return cast(shaped(name, value, *pattern, kinds=dtypes.INTEGRAL, beside=beside), dtypes.int64)


def spread_over(x: Tensor, name: str, value: TensorLike) -> Tensor:
    """Real numbers that broadcast to `x`, in its dtype."""
    factor = of_kind(name, value, dtypes.REAL, beside=x)
    while factor.ndim > x.ndim and len(factor) == 1:
        factor = factor[0]
    require_broadcasts_to(name, factor.layout.spec, x.shape)
    return cast(factor, x.dtype)


def tensor_list(name: str, values: Any, kinds: frozenset[DType] = dtypes.FLOATING) -> list[Tensor]:
    if not isinstance(values, list | tuple) or not values:
        raise TypeError(f"{name} is an empty list or no list; expected a list of tensors")
    return [of_kind(name, x, kinds) for x in values]


def as_rows(x: Tensor) -> Tensor:
    """A matrix whose rows lie along the last axis of `x`."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def nothing(like: Tensor, dtype: DType = dtypes.float32, shape: Shape = (0,)) -> Tensor:
    """What stands in the place of a result that was not asked for."""
    return xp.zeros(shape, dtype, device=like.device)
