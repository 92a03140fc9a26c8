"""The element types. They are NumPy's own dtype objects, so they compare equal to NumPy's."""

from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
float8_e4m3fn: DType = np.dtype(ml_dtypes.float8_e4m3fn)
float8_e5m2: DType = np.dtype(ml_dtypes.float8_e5m2)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
complex64: DType = np.dtype(np.complex64)
complex128: DType = np.dtype(np.complex128)

BOOLEAN = frozenset({bool_})
SIGNED = frozenset({int8, int16, int32, int64})
UNSIGNED = frozenset({uint8, uint16, uint32, uint64})
INTEGRAL = SIGNED | UNSIGNED
HALF = frozenset({float16, bfloat16})
FLOATING = HALF | {float32, float64}
COMPLEX = frozenset({complex64, complex128})
INEXACT = FLOATING | COMPLEX
REAL = INTEGRAL | FLOATING
NUMERIC = REAL | COMPLEX
ORDERED = BOOLEAN | REAL
ALL = BOOLEAN | NUMERIC
# These are stored, moved and converted. Nothing computes in them, so no group above has them.
FLOAT8 = frozenset({float8_e4m3fn, float8_e5m2})
STORED = ALL | FLOAT8

_GROUP_NAMES = (
    (BOOLEAN, "bool"),
    (INTEGRAL, "integer"),
    (FLOATING, "real floating-point"),
    (COMPLEX, "complex"),
)
BY_NAME = {x.name: x for x in sorted(STORED, key=lambda x: (x.kind, x.itemsize, x.name))}
# Equal dtypes need not be one object (long and long long); everything past `as_dtype` uses `is`.
_CANONICAL = {dtype: dtype for dtype in STORED}


def as_dtype(value: Any) -> DType:
    """The opwire dtype that `value` names: a dtype in either byte order, a type or a string."""
    try:
        return _CANONICAL[value]
    except (KeyError, TypeError):
        pass
    try:
        if value is not None:  # NumPy would read None as float64
            return _CANONICAL[np.dtype(value).newbyteorder("=")]
    except (KeyError, TypeError, ValueError, SyntaxError):
        pass
    raise TypeError(f"dtype {value!r} is not supported; expected one of {', '.join(BY_NAME)}")


def describe(dtypes: frozenset[DType]) -> str:
    """A set of dtypes in words, for error messages."""
    words = []
    for group, name in _GROUP_NAMES:
        if group <= dtypes:
            words.append(name)
        else:
            words += sorted(dtype.name for dtype in group & dtypes)
    return " or ".join(words + sorted(dtype.name for dtype in FLOAT8 & dtypes))


def refuse_float8(*found: DType) -> None:
    for dtype in found:
        if dtype in FLOAT8:
            raise TypeError(
                f"{dtype} is only for storage; compute in a wider float, converting to and from "
                "it with astype, or with `to` in PyTorch"
            )


def accumulator(dtype: DType) -> DType:
    """The dtype that arithmetic on `dtype` is carried out in."""
    return float32 if dtype in HALF else dtype


def real_part(dtype: DType) -> DType:
    return {complex64: float32, complex128: float64}.get(dtype, dtype)


@cache
def promote_types(first: DType, second: DType) -> DType:
    """NumPy's promotion, in which bfloat16 ranks as float16 does and the two meet in float32."""
    if first is second:
        return first
    refuse_float8(first, second)
    if bfloat16 not in (first, second):
        return as_dtype(np.promote_types(first, second))
    other = second if first is bfloat16 else first
    if other is float16:
        return float32
    promoted = promote_types(float16, other)
    return bfloat16 if promoted is float16 else promoted
