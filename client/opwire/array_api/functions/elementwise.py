"""Functions that work element by element. Operands broadcast, and may be Python numbers."""

from typing import Any, Protocol, overload

import numpy as np

from opwire import prims
from opwire.array_api.arguments import integer
from opwire.array_api.catalog import api
from opwire.array_api.detached import DetachedFloat
from opwire.array_api.dispatch import bind_all
from opwire.array_api.ordering import ROW_MAJOR, following
from opwire.array_api.promotion import cast, floating, number_or_tensor, promoted, scalar, tensor
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.prims import dtypes
from opwire.prims.core import Primitive

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "ceil", "clip", "conj", "copysign", "cos", "cosh", "divide", "equal", "erf", "erfc", "exp",
    "expm1", "floor", "floor_divide", "greater", "greater_equal", "hypot", "imag", "isfinite",
    "isinf", "isnan", "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp",
    "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "multiply",
    "negative", "nextafter", "not_equal", "positive", "pow", "real", "reciprocal", "remainder",
    "round", "rsqrt", "sign", "signbit", "sin", "sinh", "sqrt", "square", "subtract", "tan",
    "tanh", "trunc", "where",
]  # fmt: skip


class Unary(Protocol):
    def __call__(self, x: TensorLike, /) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, x1: TensorLike, x2: TensorLike, /) -> Tensor: ...


def mapped(primitive: Primitive, *operands: Tensor) -> Tensor:
    """`bind`, for a result that lies in memory as the operands do."""
    return bind_all(primitive, operands, following(*operands))[0]


def _published(function: Any, name: str, summary: str, namespace: str = "") -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return api(namespace)(function)


def unary(primitive: Primitive, summary: str, namespace: str = "") -> Unary:
    """The public function of a primitive. If that takes no integers, they become float64."""
    accepted = prims.ELEMENTWISE[primitive]
    convert = floating if accepted <= dtypes.INEXACT else tensor

    def function(x: TensorLike, /) -> Tensor:
        if type(x) is not Tensor or x.layout.dtype not in accepted:
            x = convert(x)
        return bind_all(primitive, (x,), ROW_MAJOR if x.layout.contiguous else following(x))[0]

    return _published(function, primitive.name, summary, namespace)  # type: ignore[no-any-return]


def binary(primitive: Primitive, summary: str, *, compares: bool = False) -> Binary:
    accepted = prims.ELEMENTWISE[primitive]
    to_inexact = accepted <= dtypes.INEXACT

    def function(x1: TensorLike, x2: TensorLike, /) -> Tensor:
        if type(x1) is Tensor and (dtype := x1.layout.dtype) in accepted:
            if type(x2) is Tensor and x2.layout.dtype is dtype:
                is_plain = x1.layout.contiguous and x2.layout.contiguous
                attrs = ROW_MAJOR if is_plain else following(x1, x2)
                return bind_all(primitive, (x1, x2), attrs)[0]
            if (type(x2) is float or type(x2) is int) and dtype in dtypes.INEXACT:
                attrs = ROW_MAJOR if x1.layout.contiguous else following(x1)
                return bind_all(primitive, (x1, scalar(x2, dtype)), attrs)[0]
        if compares:
            x1, x2 = _exactly_comparable(x1, x2)
        return mapped(primitive, *promoted(x1, x2, to_inexact=to_inexact))

    return _published(function, primitive.name, summary)  # type: ignore[no-any-return]


def _comparable(value: TensorLike, other: TensorLike) -> TensorLike:
    """An integer past the range of the other side compares as an infinity does."""
    if type(value) is int and isinstance(other, Tensor) and other.dtype in dtypes.INTEGRAL:
        limits = np.iinfo(other.dtype)
        if not limits.min <= value <= limits.max:
            return np.inf if value > 0 else -np.inf
    return value


def comparison_operands(x1: TensorLike, x2: TensorLike) -> tuple[Any, Any]:
    """Each side as a tensor, or as a Python number that promotion will not refuse."""
    # A comparison has no derivative to lose.
    x1, x2 = (x.real if type(x) is DetachedFloat else x for x in (x1, x2))
    first, second = number_or_tensor(x1, x2), number_or_tensor(x2, x1)
    return _comparable(first, second), _comparable(second, first)


def mixes_signs(x1: TensorLike, x2: TensorLike) -> bool:
    """Whether these are tensors that no integer dtype holds both of: uint64 and a signed one."""
    pair = {x.dtype for x in (x1, x2) if isinstance(x, Tensor)}
    return dtypes.uint64 in pair and not pair.isdisjoint(dtypes.SIGNED)


def _exactly_comparable(x1: TensorLike, x2: TensorLike) -> tuple[TensorLike, TensorLike]:
    """Operands that compare as these do, and whose promotion rounds no integer."""
    first, second = comparison_operands(x1, x2)
    if not mixes_signs(first, second):
        return first, second
    # Where the signed side is negative, the pair stands as 0 against 1.
    signed_first = first.dtype in dtypes.SIGNED
    below_zero = (first if signed_first else second) < 0
    return (
        where(below_zero, int(not signed_first), cast(first, dtypes.uint64)),
        where(below_zero, int(signed_first), cast(second, dtypes.uint64)),
    )


def _logical(primitive: Primitive, name: str, summary: str) -> Binary:
    def function(x1: TensorLike, x2: TensorLike, /) -> Tensor:
        return mapped(primitive, _truth(x1, x2), _truth(x2, x1))

    return _published(function, name, summary)  # type: ignore[no-any-return]


def _truth(value: TensorLike, *beside: object) -> Tensor:
    return cast(tensor(value, *beside), dtypes.bool_)


abs = unary(prims.abs, "The magnitude.")
negative = unary(prims.negative, "-x.")
sign = unary(prims.sign, "-1, 0 or 1; for a complex number, x / |x|.")
square = unary(prims.square, "x · x.")
reciprocal = unary(prims.reciprocal, "1 / x.")
sqrt = unary(prims.sqrt, "The square root.")
rsqrt = unary(prims.rsqrt, "1 / sqrt(x).")
exp = unary(prims.exp, "e to the power x.")
expm1 = unary(prims.expm1, "exp(x) - 1, accurate near 0.")
log = unary(prims.log, "The natural logarithm.")
log1p = unary(prims.log1p, "log(1 + x), accurate near 0.")
log2 = unary(prims.log2, "The logarithm to base 2.")
log10 = unary(prims.log10, "The logarithm to base 10.")
sin = unary(prims.sin, "The sine of an angle in radians.")
cos = unary(prims.cos, "The cosine of an angle in radians.")
tan = unary(prims.tan, "The tangent of an angle in radians.")
asin = unary(prims.asin, "The inverse sine.")
acos = unary(prims.acos, "The inverse cosine.")
atan = unary(prims.atan, "The inverse tangent.")
sinh = unary(prims.sinh, "The hyperbolic sine.")
cosh = unary(prims.cosh, "The hyperbolic cosine.")
tanh = unary(prims.tanh, "The hyperbolic tangent.")
asinh = unary(prims.asinh, "The inverse hyperbolic sine.")
acosh = unary(prims.acosh, "The inverse hyperbolic cosine.")
atanh = unary(prims.atanh, "The inverse hyperbolic tangent.")
erf = unary(prims.erf, "The error function.")
erfc = unary(prims.erfc, "1 - erf(x), accurate for large x.")
ceil = unary(prims.ceil, "The nearest whole number at or above x.")
floor = unary(prims.floor, "The nearest whole number at or below x.")
trunc = unary(prims.trunc, "The nearest whole number towards zero.")
conj = unary(prims.conj, "The complex conjugate.")
real = unary(prims.real, "A copy of the real part.")
imag = unary(prims.imag, "A copy of the imaginary part.")
isfinite = unary(prims.isfinite, "Whether x is neither infinite nor NaN.")
isinf = unary(prims.isinf, "Whether x is infinite.")
isnan = unary(prims.isnan, "Whether x is NaN.")
signbit = unary(prims.signbit, "Whether the sign bit is set, as it is in -0.0.")
bitwise_invert = unary(prims.bitwise_invert, "Every bit flipped.")

add = binary(prims.add, "x1 + x2.")
subtract = binary(prims.subtract, "x1 - x2.")
multiply = binary(prims.multiply, "x1 · x2.")
divide = binary(prims.divide, "x1 / x2. Integers give float64.")
floor_divide = binary(prims.floor_divide, "x1 / x2, rounded down.")
remainder = binary(prims.remainder, "What floor_divide leaves, with the sign of x2.")
_pow = binary(prims.pow, "x1 to the power x2.")
maximum = binary(prims.maximum, "The larger, or NaN if either is NaN.")
minimum = binary(prims.minimum, "The smaller, or NaN if either is NaN.")
atan2 = binary(prims.atan2, "The angle of the point (x2, x1).")
copysign = binary(prims.copysign, "The magnitude of x1 with the sign of x2.")
hypot = binary(prims.hypot, "sqrt(x1² + x2²), without overflow on the way.")
logaddexp = binary(prims.logaddexp, "log(exp(x1) + exp(x2)), without overflow on the way.")
nextafter = binary(prims.nextafter, "The next number after x1 in the direction of x2.")
bitwise_and = binary(prims.bitwise_and, "The bits set in both.")
bitwise_or = binary(prims.bitwise_or, "The bits set in either.")
bitwise_xor = binary(prims.bitwise_xor, "The bits set in exactly one.")
bitwise_left_shift = binary(prims.bitwise_left_shift, "x1 shifted left by x2 bits.")
bitwise_right_shift = binary(prims.bitwise_right_shift, "x1 shifted right, keeping its sign.")
equal = binary(prims.equal, "x1 == x2.", compares=True)
not_equal = binary(prims.not_equal, "x1 != x2.", compares=True)
less = binary(prims.less, "x1 < x2.", compares=True)
less_equal = binary(prims.less_equal, "x1 <= x2.", compares=True)
greater = binary(prims.greater, "x1 > x2.", compares=True)
greater_equal = binary(prims.greater_equal, "x1 >= x2.", compares=True)
logical_and = _logical(prims.bitwise_and, "logical_and", "Whether both are true.")
logical_or = _logical(prims.bitwise_or, "logical_or", "Whether either is true.")
logical_xor = _logical(prims.bitwise_xor, "logical_xor", "Whether exactly one is true.")


@api()
def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """x1 to the power x2."""
    if type(x2) is int and x2 == 2 and isinstance(x1, Tensor) and x1.dtype in dtypes.REAL:
        return mapped(prims.square, x1)  # the same values, several times sooner
    return _pow(x1, x2)


@api()
def logical_not(x: TensorLike, /) -> Tensor:
    """Whether x is false."""
    return mapped(prims.bitwise_invert, _truth(x))


@api()
def positive(x: TensorLike, /) -> Tensor:
    """A copy of x."""
    return mapped(prims.copy, tensor(x))


@api()
def round(x: TensorLike, /, decimals: int = 0) -> Tensor:
    """The nearest number with that many decimal places, with ties to even."""
    x, decimals = tensor(x), integer("decimals", decimals)
    if decimals == 0 or (decimals > 0 and x.dtype in dtypes.INTEGRAL):
        return mapped(prims.round, x)
    if not -308 <= decimals <= 308:
        raise ValueError(f"decimals is {decimals}; expected -308 to 308")
    wide = cast(x, dtypes.promote_types(x.dtype, dtypes.float64))
    if decimals < 0:
        return cast(mapped(prims.round, wide / 10.0**-decimals) * 10.0**-decimals, x.dtype)
    scaled = wide * 10.0**decimals
    # A number that scaling overflows has no digits that far down.
    return cast(
        where(isfinite(scaled), mapped(prims.round, scaled) / 10.0**decimals, wide), x.dtype
    )


@overload
def where(condition: TensorLike, /) -> tuple[Tensor, ...]: ...
@overload
def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor: ...
@api()
def where(
    condition: TensorLike, x1: TensorLike | None = None, x2: TensorLike | None = None, /
) -> Tensor | tuple[Tensor, ...]:
    """`x1` where `condition` holds, else `x2`. With neither, this is `nonzero`."""
    mask = _truth(condition, x1, x2)
    if x1 is None and x2 is None:
        return mask.nonzero()
    if x1 is None or x2 is None:
        raise TypeError("got only one of x1 and x2; expected both or neither")
    choices = promoted(number_or_tensor(x1, mask), number_or_tensor(x2, mask))
    return mapped(prims.where, mask, *choices)


@api()
def clip(x: TensorLike, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """`x` limited to the range from `min` to `max`, either of which may be None."""
    x = result = tensor(x, min, max)
    for bound, limit, no_limit in ((min, maximum, -np.inf), (max, minimum, np.inf)):
        if bound is not None and not (type(bound) is int and _comparable(bound, x) == no_limit):
            result = limit(result, bound)
    return positive(x) if result is x else result
