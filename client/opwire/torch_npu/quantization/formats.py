"""How quantised numbers and their scales are rounded and stored."""

from collections.abc import Callable
from typing import Any

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import require_choice
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.nn.quantized import reinterpreted
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape
from opwire.torch_npu.operands import of_kind
from opwire.torch_npu.type_codes import INT4, dtype_argument

LARGEST = {dtypes.int8: 127, INT4: 7, dtypes.float8_e5m2: 57344, dtypes.float8_e4m3fn: 448}
QUANTIZED = frozenset({dtypes.int8, dtypes.int32, *dtypes.FLOAT8})

# A packed scale is an int64. Its low bits are a float32 cut to 19 bits, and 9 more are an offset.
_SCALE_BITS, _MARK, _OFFSET_SHIFT, _OFFSET_BITS = 0xFFFFE000, 1 << 46, 37, 9

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "rint": xp.round,
    "round": lambda x: xp.trunc(x + xp.copysign(0.5, x)),
    "floor": xp.floor,
    "ceil": xp.ceil,
    "trunc": xp.trunc,
}
ROUND_MODES = tuple(_ROUNDINGS)


def quantized_dtype(name: str, value: Any) -> DType:
    return dtype_argument(name, value, *LARGEST)


def converted(x: Tensor, dtype: DType = dtypes.float32) -> Tensor:
    """`cast`, which also takes 8-bit floats."""
    return xp.astype(x, dtype, copy=False)


def chosen(condition: Tensor, x: Tensor, otherwise: Tensor | int) -> Tensor:
    """`where`, which also takes 8-bit floats."""
    if x.dtype not in dtypes.FLOAT8:
        return xp.where(condition, x, otherwise)
    other = converted(otherwise) if isinstance(otherwise, Tensor) else otherwise
    return cast(xp.where(condition, converted(x), other), x.dtype)


def pack_int4(x: Tensor) -> Tensor:
    """Eight neighbours along the last axis in each int32, the first in its lowest bits."""
    if not x.ndim or x.shape[-1] % 8:
        raise ValueError(
            f"the shape is {x.shape}; expected int4 rows that are a multiple of 8 long"
        )
    # Taking neighbours as one number keeps every loop contiguous.
    pairs = reinterpreted(cast(x, dtypes.int8), dtypes.uint16) & 0x0F0F
    return reinterpreted(cast(pairs | (pairs >> 4), dtypes.uint8), dtypes.int32)


def unpack_int4(x: Tensor) -> Tensor:
    """Undoes `pack_int4`, into int8."""
    pairs = reinterpreted(x, dtypes.int8)
    return xp.stack([(pairs << 4) >> 4, pairs >> 4], -1).reshape(*x.shape[:-1], 8 * x.shape[-1])


def quantized(x: Tensor, dtype: DType, round_mode: str = "rint") -> Tensor:
    """`x` rounded, and clamped to the range of `dtype`."""
    require_choice("round_mode", round_mode, ROUND_MODES[: 1 if dtype in dtypes.FLOAT8 else None])
    if dtype in dtypes.FLOAT8:
        return cast(xp.clip(x, -LARGEST[dtype], LARGEST[dtype]), dtype)
    x = x if round_mode == "rint" else _ROUNDINGS[round_mode](x)
    if dtype is INT4:
        return pack_int4(bind(prims.saturate, xp.clip(x, -8, 7), dtype=dtypes.int8))
    return bind(prims.saturate, x, dtype=dtype)


def magnitudes(x: Tensor, axes: int | Shape = -1) -> Tensor:
    return (xp.max if x.size else xp.sum)(abs(x), axes, keepdims=True)


def divided(x: Tensor, scale: Tensor) -> Tensor:
    return x / xp.where(scale == 0, 1, scale)


def dynamically(x: Tensor, dtype: DType, round_mode: str = "rint") -> tuple[Tensor, Tensor]:
    """Each row with its largest magnitude at that of `dtype`, and each row's float32 scale."""
    scale = magnitudes(cast(x, dtypes.float32)) / LARGEST[dtype]
    return quantized(divided(cast(x, dtypes.float32), scale), dtype, round_mode), scale[..., 0]


def pack_scale(scale: Tensor, offset: Tensor | None, rounds: bool) -> Tensor:
    bits = cast(reinterpreted(cast(scale, dtypes.float32), dtypes.uint32), dtypes.int64)
    if rounds:  # to the nearest, and a tie to the even one
        bits = bits + 0xFFF + ((bits >> 13) & 1)
    bits = (bits & _SCALE_BITS) | _MARK
    if offset is None:
        return bits
    half = 1 << (_OFFSET_BITS - 1)
    steps = cast(xp.clip(xp.round(wide(offset)), -half, half - 1), dtypes.int64)
    return bits | ((steps & (2 * half - 1)) << _OFFSET_SHIFT)


def unpack_scale(name: str, value: Tensor, beside: Tensor) -> tuple[Tensor, Tensor | None]:
    """A scale as float32, and the offset that it holds if it is packed."""
    scale = of_kind(name, value, dtypes.FLOATING | {dtypes.int64, dtypes.uint64}, beside=beside)
    if scale.dtype in dtypes.FLOATING:
        return cast(scale, dtypes.float32), None
    words = reinterpreted(scale[..., None], dtypes.float32)[..., 0]
    spare = 64 - _OFFSET_BITS
    steps = (cast(scale, dtypes.int64) << (spare - _OFFSET_SHIFT)) >> spare
    return words, cast(steps, dtypes.float32)
