"""Dtypes as the vendor's operators take them: as themselves, or as numbers."""

from numbers import Integral
from typing import Any

import ml_dtypes
import numpy as np

from opwire.prims import dtypes
from opwire.prims.dtypes import DType

__all__ = [
    "float4_e1m2fn_x2",
    "float4_e2m1fn_x2",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e8m0fnu",
    "hifloat8",
    "int4",
]

# The vendor's own numbers are its toolkit's, plus 256. Programs compare dtypes with them.
int4, hifloat8, float8_e5m2, float8_e4m3fn, float8_e8m0fnu = 285, 290, 291, 292, 293
float4_e2m1fn_x2, float4_e1m2fn_x2 = 296, 297

# No tensor has this dtype. Eight such numbers are packed into an int32.
INT4: DType = np.dtype(ml_dtypes.int4)

# PyTorch's numbers for its quantised dtypes.
QUANTIZED_CODES = {"qint8": 12, "quint8": 13, "qint32": 14, "quint4x2": 16}
_BY_CODE = {
    code: dtype
    for dtype, codes in {
        dtypes.uint8: (0, 13, 260),
        dtypes.int8: (1, 12, 258),
        dtypes.int16: (2, 262),
        dtypes.int32: (3, 14, 259),
        dtypes.int64: (4, 265),
        dtypes.float16: (5, 257),
        dtypes.float32: (6, 256),
        dtypes.float64: (7, 267),
        dtypes.complex64: (9, 272),
        dtypes.complex128: (10, 273),
        dtypes.bool_: (11, 268),
        dtypes.bfloat16: (15, 283),
        INT4: (16, int4),
        dtypes.float8_e5m2: (23, float8_e5m2),
        dtypes.float8_e4m3fn: (24, float8_e4m3fn),
    }.items()
    for code in codes
}


def dtype_argument(name: str, value: Any, *allowed: DType) -> DType:
    """The dtype that `value` names, which must be one of any `allowed`. None names the first."""
    if value is None and allowed:
        return allowed[0]
    if value is INT4:
        dtype: DType | None = INT4
    elif isinstance(value, Integral):
        dtype = _BY_CODE.get(int(value))
    else:
        dtype = dtypes.BY_NAME.get(value) if isinstance(value, str) else dtypes.as_dtype(value)
    if dtype is None or (dtype not in allowed if allowed else dtype is INT4):
        expected = " or ".join(x.name for x in allowed) or "a dtype that opwire has"
        raise TypeError(f"{name} is {value if dtype is None else dtype}; expected {expected}")
    return dtype
