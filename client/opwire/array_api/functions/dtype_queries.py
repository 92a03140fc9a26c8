"""Questions about dtypes. They are answered here, and send nothing."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from opwire.array_api.arguments import require_choice
from opwire.array_api.catalog import api
from opwire.array_api.promotion import DEFAULT_DTYPES, common_dtype
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.dtypes import DType, as_dtype, promote_types, real_part

__all__ = ["can_cast", "finfo", "iinfo", "isdtype", "result_type"]

_KINDS = {
    "bool": dtypes.BOOLEAN,
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGRAL,
    "real floating": dtypes.FLOATING,
    "complex floating": dtypes.COMPLEX,
    "numeric": dtypes.NUMERIC,
}


@dataclass(frozen=True)
class FloatLimits:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        return self.smallest_normal


@dataclass(frozen=True)
class IntegerLimits:
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(value: Any, allowed: frozenset[DType] = dtypes.STORED) -> DType:
    dtype = as_dtype(value.dtype if isinstance(value, Tensor | np.ndarray | np.generic) else value)
    if dtype not in allowed:
        raise TypeError(f"the dtype is {dtype}; expected {dtypes.describe(allowed)}")
    return dtype


@api(served=False)
def finfo(type: Any, /) -> FloatLimits:
    """The limits of a floating-point dtype or tensor, or of the parts of a complex one."""
    dtype = real_part(_dtype_of(type, dtypes.INEXACT | dtypes.FLOAT8))
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    eps, largest, smallest = map(float, (limits.eps, limits.max, limits.smallest_normal))
    return FloatLimits(limits.bits, eps, largest, -largest, smallest, dtype)


@api(served=False)
def iinfo(type: Any, /) -> IntegerLimits:
    """The limits of an integer dtype or tensor."""
    dtype = _dtype_of(type, dtypes.INTEGRAL)
    limits = np.iinfo(dtype)
    return IntegerLimits(limits.bits, limits.max, limits.min, dtype)


@api(served=False)
def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is `kind`: a dtype, a name such as "real floating", or any of a tuple."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if isinstance(kind, str):
        require_choice("kind", kind, list(_KINDS))
        return as_dtype(dtype) in _KINDS[kind]
    return as_dtype(dtype) is as_dtype(kind)


@api(served=False)
def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype in which these tensors, dtypes and Python numbers meet."""
    if not arrays_and_dtypes:
        raise ValueError("got no arguments; expected a tensor, a dtype or a number")
    return common_dtype(
        [_dtype_of(x) for x in arrays_and_dtypes if type(x) not in DEFAULT_DTYPES],
        [x.__class__ for x in arrays_and_dtypes if type(x) in DEFAULT_DTYPES],
    )


@api(served=False)
def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether promotion takes a dtype, or a tensor's, to `to`."""
    source, target = _dtype_of(from_), as_dtype(to)
    if not dtypes.FLOAT8.isdisjoint((source, target)):
        return source is target
    return promote_types(source, target) is target
