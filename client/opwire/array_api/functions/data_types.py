"""The dtypes and constants of the namespace."""

from math import e, inf, nan, pi

from opwire.prims.dtypes import (
    bfloat16,
    complex64,
    complex128,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from opwire.prims.dtypes import bool_ as bool

__all__ = [
    "bfloat16", "bool", "complex64", "complex128", "e", "float8_e4m3fn", "float8_e5m2", "float16",
    "float32", "float64", "inf", "int8", "int16", "int32", "int64", "nan", "newaxis", "pi", "uint8",
    "uint16", "uint32", "uint64",
]  # fmt: skip

newaxis = None
