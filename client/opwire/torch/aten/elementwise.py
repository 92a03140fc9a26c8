"""Elementwise operators."""

import math
from functools import partial
from typing import Any

import torch

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import Primitive, require_dtype
from opwire.prims.dtypes import DType
from opwire.prims.layout import Spec
from opwire.torch.aten.memory import checked_filler
from opwire.torch.aten.operands import (
    Operand,
    common_dtype,
    held,
    is_exact_in,
    number,
    pointwise,
    promoted,
    range_of,
    widened,
)
from opwire.torch.aten.table import kernel, lowering

for _name in (
    "reciprocal", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos",
    "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc",
    "sigmoid", "atan2",
):  # fmt: skip
    lowering(_name, direct=True)(partial(pointwise, getattr(prims, _name), inexact=True))
lowering("copysign.Tensor")(partial(pointwise, prims.copysign, inexact=True))

for _names, _primitive in {
    "abs": prims.abs,
    "neg": prims.negative,
    "ceil": prims.ceil,
    "floor": prims.floor,
    "trunc": prims.trunc,
    "round": prims.round,
    "isnan": prims.isnan,
    "isinf": prims.isinf,
    "relu": prims.relu,
    "silu": prims.silu,
    "mish": prims.mish,
    "_conj_physical": prims.conj,
    "maximum": prims.maximum,
    "minimum": prims.minimum,
    "hypot": prims.hypot,
    "logaddexp": prims.logaddexp,
    "nextafter": prims.nextafter,
    "complex": prims.make_complex,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": prims.remainder,
    "bitwise_not": prims.bitwise_invert,
    "bitwise_and.Tensor": prims.bitwise_and,
    "bitwise_or.Tensor": prims.bitwise_or,
    "bitwise_xor.Tensor": prims.bitwise_xor,
    "bitwise_left_shift.Tensor __lshift__.Tensor __lshift__.Scalar": prims.bitwise_left_shift,
    "bitwise_right_shift.Tensor __rshift__.Tensor __rshift__.Scalar": prims.bitwise_right_shift,
    "eq.Tensor eq.Scalar": prims.equal,
    "ne.Tensor ne.Scalar": prims.not_equal,
    "lt.Tensor lt.Scalar": prims.less,
    "le.Tensor le.Scalar": prims.less_equal,
    "gt.Tensor gt.Scalar": prims.greater,
    "ge.Tensor ge.Scalar": prims.greater_equal,
}.items():
    lowering(_names, direct=True)(partial(pointwise, _primitive))


def _logical(primitive: Primitive, *operands: Tensor) -> Tensor:
    return pointwise(primitive, *(number(x, dtypes.bool_) for x in operands))


lowering("logical_not")(partial(_logical, prims.bitwise_invert))
for _name in ("and", "or", "xor"):
    lowering(f"logical_{_name}")(partial(_logical, getattr(prims, f"bitwise_{_name}")))


def _scaling(primitive: Primitive, x: Operand, y: Operand, inexact: bool = False) -> Tensor:
    """A product or quotient. A single factor, such as a loss scale, may not fit 16 bits."""
    if type(x) is Tensor and x.layout.dtype is dtypes.float32 and x.layout.shape:
        return pointwise(primitive, x, y)
    dtype = common_dtype(x, y, inexact=inexact)
    if dtype in dtypes.HALF and not (is_exact_in(dtype, x) and is_exact_in(dtype, y)):
        wide = (number(z, dtypes.float32) for z in (x, y))
        return number(pointwise(primitive, *wide), dtype)
    return pointwise(primitive, x, y, inexact=inexact)


@lowering("mul.Tensor mul.Scalar", direct=True)
def multiply(x: Operand, y: Operand) -> Tensor:
    return _scaling(prims.multiply, x, y)


def _factor(value: Any, dtype: DType) -> Tensor:
    is_checked = type(value) is int and dtype in dtypes.INTEGRAL
    return number(held(value, dtype) if is_checked else value, dtype)


def _combined(primitive: Primitive, x: Operand, y: Operand, alpha: Any = 1) -> Tensor:
    if alpha != 1:
        dtype = common_dtype(x, y)
        if isinstance(alpha, float) and dtype not in dtypes.INEXACT:
            raise TypeError(f"alpha is {alpha}; expected an integer for {dtype} operands")
        wide = dtypes.accumulator(dtype)
        y = pointwise(prims.multiply, number(y, wide), _factor(alpha, wide))
        return number(pointwise(primitive, number(x, wide), y), dtype)
    return pointwise(primitive, x, y)


lowering("add.Tensor add.Scalar", direct=True)(partial(_combined, prims.add))
lowering("sub.Tensor sub.Scalar", direct=True)(partial(_combined, prims.subtract))


@lowering("_add_relu.Tensor _add_relu.Scalar", direct=True)
def _add_relu(x: Tensor, y: Operand, alpha: Any = 1) -> Tensor:
    return pointwise(prims.relu, _combined(prims.add, x, y, alpha))


@lowering("rsub.Tensor rsub.Scalar")
def _rsub(x: Operand, y: Operand, alpha: Any = 1) -> Tensor:
    return _combined(prims.subtract, y, x, alpha)


lowering("floor_divide", direct=True)(partial(_scaling, prims.floor_divide))


@lowering("div.Tensor div.Scalar div.Tensor_mode", direct=True)
def _divide(x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return _scaling(prims.divide, x, y, inexact=True)
    if rounding_mode == "floor":
        return _scaling(prims.floor_divide, x, y)
    if rounding_mode != "trunc":
        raise ValueError(f"rounding_mode is {rounding_mode!r}; expected None, 'trunc' or 'floor'")
    dtype = common_dtype(x, y)
    if dtype not in dtypes.INEXACT:
        x, y = promoted(x, y)
        return (x - _fmod(x, y)) // y
    # A 16-bit quotient could round up to the next integer.
    x, y = (number(z, dtypes.accumulator(dtype)) for z in (x, y))
    return number(xp.trunc(pointwise(prims.divide, x, y)), dtype)


@lowering("fmod.Tensor")
def _fmod(x: Operand, y: Operand) -> Tensor:
    x, y = promoted(x, y)
    if x.dtype in dtypes.FLOATING:
        return xp.copysign(abs(x) % abs(y), x)
    rest = x % y
    return xp.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


@lowering("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", direct=True)
def _power(x: Operand, y: Operand) -> Tensor:
    dtype = common_dtype(x, y)
    if isinstance(y, Tensor):
        if dtype not in dtypes.SIGNED:
            return pointwise(prims.pow, x, y)
        x, y = promoted(x, y)
        # A negative power of an integer rounds to zero, unless the base is 1 or -1.
        return xp.where((y < 0) & (abs(x) != 1), 0, x ** xp.where(y < 0, y & 1, y))
    x = number(x, dtype)
    if dtype in dtypes.INTEGRAL and y.real < 0:
        raise ValueError("Integers to negative integer powers are not allowed.")
    y = held(y, dtype) if dtype in dtypes.INTEGRAL else y
    if y == 3 and dtype not in dtypes.HALF:
        return pointwise(prims.multiply, pointwise(prims.square, x), x)
    special = {2: prims.square, 0.5: prims.sqrt, -0.5: prims.rsqrt, -1: prims.reciprocal}
    return pointwise(special[y], x) if y in special else pointwise(prims.pow, x, y)  # type: ignore[index]


@lowering("addcmul", direct=True)
def _addcmul(x: Tensor, y: Tensor, z: Tensor, *, value: Any = 1) -> Tensor:
    dtype = common_dtype(x, y, z)
    x, y, z = (number(t, dtypes.accumulator(dtype)) for t in (x, y, z))
    scaled = y if value == 1 else multiply(y, _factor(value, y.dtype))
    return number(pointwise(prims.add, x, multiply(scaled, z)), dtype)


@lowering("addcdiv", direct=True)
def _addcdiv(x: Tensor, y: Tensor, z: Tensor, *, value: Any = 1) -> Tensor:
    dtype = common_dtype(x, y, z)
    x, y, z = (number(t, dtypes.accumulator(dtype)) for t in (x, y, z))
    quotient = pointwise(prims.divide, multiply(y, value), z)
    return number(pointwise(prims.add, x, quotient), dtype)


@lowering("lerp.Scalar lerp.Tensor", direct=True)
def _lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    dtype = common_dtype(start, end, weight)
    start, end = (number(x, dtypes.accumulator(dtype)) for x in (start, end))
    gap = pointwise(prims.subtract, end, start)
    # Going from the nearer end makes weights of 0 and 1 exact.
    if isinstance(weight, Tensor):
        weight = number(weight, gap.dtype)
        result = xp.where(abs(weight) < 0.5, start + weight * gap, end + (weight - 1) * gap)
    elif abs(weight) < 0.5:
        result = pointwise(prims.add, start, multiply(gap, weight))
    else:
        result = pointwise(prims.add, end, multiply(gap, weight - 1))
    return number(result, dtype)


@lowering("where.self", direct=True)
def _where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    if condition.dtype is dtypes.uint8:
        condition = cast(condition, dtypes.bool_)
    return bind(prims.where, condition, *promoted(x, y))


@lowering("masked_fill.Scalar masked_fill.Tensor", direct=True)
def _masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return bind(prims.where, mask, checked_filler(value, x.dtype), x)


@lowering("clamp clamp.Tensor", direct=True)
def _clamp(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    bounds = [bound for bound in (low, high) if bound is not None]
    if not bounds:
        raise ValueError("min and max are both None; expected at least one")
    x = number(x, common_dtype(x, *bounds))
    if x.dtype in dtypes.INTEGRAL:
        low, high = _integer_bounds(low, high, x.dtype)
    x = x if low is None else pointwise(prims.maximum, x, low)
    return x if high is None else pointwise(prims.minimum, x, high)


def _integer_bounds(low: Any, high: Any, dtype: DType) -> tuple[Any, Any]:
    """A bound that no element can pass does nothing. One that all pass has no result that fits."""
    least, most = range_of(dtype)

    def fitted(bound: Any, loose: Any) -> Any:
        if isinstance(bound, Tensor):  # of shape (), if it has a wider dtype
            wider = dtypes.promote_types(bound.dtype, dtype)
            return bound if wider is dtype else xp.clip(cast(bound, wider), least, most)
        if bound is not None and not least <= (bound := loose(bound)) <= most:
            raise OverflowError(f"the bound {bound} cannot be converted to type {dtype}")
        return bound

    return fitted(low, partial(max, least)), fitted(high, partial(min, most))


lowering("clamp_min clamp_min.Tensor", direct=True)(_clamp)
lowering("clamp_max clamp_max.Tensor", direct=True)(lambda x, high: _clamp(x, None, high))


@lowering("hardtanh", direct=True)
def _hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return _clamp(x, low, high) if x.dtype in dtypes.INEXACT else _clamp(x, int(low), int(high))


@lowering("fmax")
def _fmax(x: Tensor, y: Tensor) -> Tensor:
    x, y = promoted(x, y)
    return xp.where(xp.isnan(y), x, xp.where(x > y, x, y))


@lowering("fmin")
def _fmin(x: Tensor, y: Tensor) -> Tensor:
    x, y = promoted(x, y)
    return xp.where(xp.isnan(y), x, xp.where(x < y, x, y))


@lowering("sign sgn")
def _sign(x: Tensor) -> Tensor:
    return x if x.dtype is dtypes.bool_ else xp.where(xp.isnan(x), 0, xp.sign(x))


@lowering("heaviside")
def _heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    return xp.where(x == 0, at_zero, cast(x > 0, x.dtype))


@lowering("signbit")
def _signbit(x: Tensor) -> Tensor:
    return xp.signbit(x) if x.dtype in dtypes.FLOATING else x < 0


@lowering("round.decimals")
def _round(x: Tensor, *, decimals: int) -> Tensor:
    wide, scale = widened(x), 10.0 ** abs(decimals)
    rounded = xp.round(wide / scale) * scale if decimals < 0 else xp.round(wide * scale) / scale
    return cast(rounded, x.dtype)


@lowering("exp2")
def _exp2(x: Tensor) -> Tensor:
    return pointwise(prims.pow, 2.0, x, inexact=True)


@lowering("ldexp.Tensor")
def _ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """The power of two may overflow where the result does not, so it is applied in thirds."""
    dtype = common_dtype(x, exponent, inexact=True)
    wide = dtypes.accumulator(dtype)
    result, power = number(x, wide), number(exponent, wide)
    if exponent.dtype in dtypes.INEXACT:
        return number(result * 2**power, dtype)
    limit = 3 * (120 if wide in (dtypes.float32, dtypes.complex64) else 1000)
    power = xp.clip(power, -limit, limit)
    third = xp.trunc(power / 3)
    factor = 2**third
    return number(result * factor * factor * 2 ** (power - 2 * third), dtype)


@lowering("logaddexp2")
def _logaddexp2(x: Tensor, y: Tensor) -> Tensor:
    dtype = common_dtype(x, y)
    require_dtype("input", Spec(dtype, x.shape), dtypes.FLOATING)
    x, y = (number(z, dtypes.accumulator(dtype)) for z in (x, y))
    gap = xp.where(x == y, 0, abs(x - y))  # equal infinities have no difference
    return cast(xp.maximum(x, y) + xp.log1p(xp.exp(gap * -math.log(2))) / math.log(2), dtype)


@lowering("angle")
def _angle(x: Tensor) -> Tensor:
    (x,) = promoted(x, inexact=True)
    if x.dtype in dtypes.COMPLEX:
        return xp.atan2(xp.imag(x), xp.real(x))
    return xp.where(xp.isnan(x), x, cast(x < 0, x.dtype) * math.pi)


@lowering("polar")
def _polar(length: Tensor, angle: Tensor) -> Tensor:
    return bind(prims.make_complex, length * xp.cos(angle), length * xp.sin(angle))


@kernel("frexp.Tensor")
def _frexp(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if not x.is_floating_point():
        raise TypeError(f"input is {x.dtype}; expected a floating-point dtype")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    integer, digits, ones = (torch.int64, 52, 2047) if x.itemsize == 8 else (torch.int32, 23, 255)
    half = ones // 2 - 1  # the exponent's field in 0.5
    ordinary = (wide - wide == 0) & (wide != 0)
    subnormal = wide.abs() < 2.0**-half
    bits = torch.where(subnormal, wide * 2.0**64, wide).view(integer)
    excess = (((bits >> digits) & ones) - half) * ordinary
    fraction = (bits - (excess << digits)).view(wide.dtype)
    return fraction.to(x.dtype), (excess - (subnormal & ordinary).to(integer) * 64).int()
