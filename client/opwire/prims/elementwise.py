"""Primitives that work element by element. Inputs share one dtype, and their shapes broadcast."""

from collections.abc import Callable

from opwire.prims import dtypes
from opwire.prims.core import (
    Primitive,
    broadcast_shapes,
    primitive,
    require_dtype,
    require_same_dtype,
)
from opwire.prims.dtypes import (
    ALL,
    BOOLEAN,
    FLOATING,
    INEXACT,
    INTEGRAL,
    NUMERIC,
    ORDERED,
    REAL,
    DType,
    real_part,
)
from opwire.prims.layout import Spec

# Each elementwise primitive, with the dtypes it takes.
ELEMENTWISE: dict[Primitive, frozenset[DType]] = {}


def _same(dtype: DType) -> DType:
    return dtype


def _truth(_: DType) -> DType:
    return dtypes.bool_


def _unary(
    name: str, accepted: frozenset[DType], result: Callable[[DType], DType] = _same
) -> Primitive:
    def rule(x: Spec) -> Spec:
        require_dtype("x", x, accepted)
        return Spec(result(x.dtype), x.shape)

    ELEMENTWISE[defined := Primitive(name, rule)] = accepted
    return defined


def _binary(
    name: str, accepted: frozenset[DType], result: Callable[[DType], DType] = _same
) -> Primitive:
    def rule(x1: Spec, x2: Spec) -> Spec:
        require_same_dtype(x1=x1, x2=x2)
        require_dtype("x1", x1, accepted)
        return Spec(result(x1.dtype), broadcast_shapes(x1.shape, x2.shape))

    ELEMENTWISE[defined := Primitive(name, rule)] = accepted
    return defined


abs = _unary("abs", ALL, real_part)
negative = _unary("negative", NUMERIC)
sign = _unary("sign", NUMERIC)
square = _unary("square", NUMERIC)
reciprocal = _unary("reciprocal", INEXACT)
sqrt = _unary("sqrt", INEXACT)
rsqrt = _unary("rsqrt", INEXACT)
exp = _unary("exp", INEXACT)
expm1 = _unary("expm1", INEXACT)
log = _unary("log", INEXACT)
log1p = _unary("log1p", INEXACT)
log2 = _unary("log2", INEXACT)
log10 = _unary("log10", INEXACT)
sin = _unary("sin", INEXACT)
cos = _unary("cos", INEXACT)
tan = _unary("tan", INEXACT)
asin = _unary("asin", INEXACT)
acos = _unary("acos", INEXACT)
atan = _unary("atan", INEXACT)
sinh = _unary("sinh", INEXACT)
cosh = _unary("cosh", INEXACT)
tanh = _unary("tanh", INEXACT)
asinh = _unary("asinh", INEXACT)
acosh = _unary("acosh", INEXACT)
atanh = _unary("atanh", INEXACT)
erf = _unary("erf", FLOATING)
erfc = _unary("erfc", FLOATING)

ceil = _unary("ceil", ORDERED)
floor = _unary("floor", ORDERED)
trunc = _unary("trunc", ORDERED)
round = _unary("round", NUMERIC)

conj = _unary("conj", NUMERIC)
real = _unary("real", ALL, real_part)
imag = _unary("imag", ALL, real_part)
make_complex = _binary(
    "make_complex",
    frozenset({dtypes.float32, dtypes.float64}),
    lambda dtype: dtypes.promote_types(dtype, dtypes.complex64),
)

isfinite = _unary("isfinite", ALL, _truth)
isinf = _unary("isinf", ALL, _truth)
isnan = _unary("isnan", ALL, _truth)
signbit = _unary("signbit", FLOATING, _truth)

relu = _unary("relu", REAL)
sigmoid = _unary("sigmoid", FLOATING)
silu = _unary("silu", FLOATING)
gelu = _unary("gelu", FLOATING)
gelu_tanh = _unary("gelu_tanh", FLOATING)
softplus = _unary("softplus", FLOATING)
mish = _unary("mish", FLOATING)

add = _binary("add", ALL)
subtract = _binary("subtract", NUMERIC)
multiply = _binary("multiply", ALL)
divide = _binary("divide", INEXACT)
floor_divide = _binary("floor_divide", REAL)
remainder = _binary("remainder", REAL)
pow = _binary("pow", NUMERIC)
maximum = _binary("maximum", ORDERED)
minimum = _binary("minimum", ORDERED)
atan2 = _binary("atan2", FLOATING)
copysign = _binary("copysign", FLOATING)
hypot = _binary("hypot", FLOATING)
logaddexp = _binary("logaddexp", FLOATING)
nextafter = _binary("nextafter", FLOATING)

bitwise_invert = _unary("bitwise_invert", BOOLEAN | INTEGRAL)
bitwise_and = _binary("bitwise_and", BOOLEAN | INTEGRAL)
bitwise_or = _binary("bitwise_or", BOOLEAN | INTEGRAL)
bitwise_xor = _binary("bitwise_xor", BOOLEAN | INTEGRAL)
bitwise_left_shift = _binary("bitwise_left_shift", INTEGRAL)
bitwise_right_shift = _binary("bitwise_right_shift", INTEGRAL)

equal = _binary("equal", ALL, _truth)
not_equal = _binary("not_equal", ALL, _truth)
less = _binary("less", ORDERED, _truth)
less_equal = _binary("less_equal", ORDERED, _truth)
greater = _binary("greater", ORDERED, _truth)
greater_equal = _binary("greater_equal", ORDERED, _truth)


@primitive
def where(condition: Spec, x1: Spec, x2: Spec) -> Spec:
    """`x1` where `condition` holds, else `x2`."""
    require_dtype("condition", condition, BOOLEAN)
    require_same_dtype(x1=x1, x2=x2)
    return Spec(x1.dtype, broadcast_shapes(condition.shape, x1.shape, x2.shape))
