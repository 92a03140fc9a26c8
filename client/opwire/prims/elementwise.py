"""Primitives that work element by element. Inputs share one dtype, and their shapes broadcast."""

from collections.abc import Callable

from opwire.prims import dtypes
from opwire.prims.core import (
    Kind,
    Primitive,
    ShapeRule,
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


def _define(name: str, rule: ShapeRule, accepted: frozenset[DType], in_place: bool) -> Primitive:
    shared = [{0, 1}] if in_place else []
    defined = Primitive(
        name, rule, kind=Kind.ELEMENTWISE, fuses=True, memory_format="same", in_place=shared
    )
    ELEMENTWISE[defined] = accepted
    return defined


def unary(
    name: str,
    accepted: frozenset[DType],
    result: Callable[[DType], DType] = _same,
    *,
    in_place: bool = False,
) -> Primitive:
    """With `in_place`, no kernel may read an element after writing it, or raise after a write."""

    def rule(x: Spec) -> Spec:
        require_dtype("x", x, accepted)
        return Spec(result(x.dtype), x.shape)

    return _define(name, rule, accepted, in_place)


def binary(
    name: str,
    accepted: frozenset[DType],
    result: Callable[[DType], DType] = _same,
    *,
    in_place: bool = False,
) -> Primitive:
    def rule(x1: Spec, x2: Spec) -> Spec:
        require_same_dtype(x1=x1, x2=x2)
        require_dtype("x1", x1, accepted)
        return Spec(result(x1.dtype), broadcast_shapes(x1.shape, x2.shape))

    return _define(name, rule, accepted, in_place)


abs = unary("abs", ALL, real_part, in_place=True)
negative = unary("negative", NUMERIC, in_place=True)
sign = unary("sign", NUMERIC, in_place=True)
square = unary("square", NUMERIC, in_place=True)
reciprocal = unary("reciprocal", INEXACT, in_place=True)
sqrt = unary("sqrt", INEXACT, in_place=True)
rsqrt = unary("rsqrt", INEXACT, in_place=True)
exp = unary("exp", INEXACT, in_place=True)
expm1 = unary("expm1", INEXACT)  # its reference kernel reads after writing
log = unary("log", INEXACT, in_place=True)
log1p = unary("log1p", INEXACT)  # its reference kernel reads after writing
log2 = unary("log2", INEXACT, in_place=True)
log10 = unary("log10", INEXACT, in_place=True)
sin = unary("sin", INEXACT, in_place=True)
cos = unary("cos", INEXACT, in_place=True)
tan = unary("tan", INEXACT, in_place=True)
asin = unary("asin", INEXACT, in_place=True)
acos = unary("acos", INEXACT, in_place=True)
atan = unary("atan", INEXACT, in_place=True)
sinh = unary("sinh", INEXACT, in_place=True)
cosh = unary("cosh", INEXACT, in_place=True)
tanh = unary("tanh", INEXACT)  # its reference kernel reads after writing
asinh = unary("asinh", INEXACT, in_place=True)
acosh = unary("acosh", INEXACT, in_place=True)
atanh = unary("atanh", INEXACT, in_place=True)
erf = unary("erf", FLOATING, in_place=True)
erfc = unary("erfc", FLOATING, in_place=True)

ceil = unary("ceil", ORDERED, in_place=True)
floor = unary("floor", ORDERED, in_place=True)
trunc = unary("trunc", ORDERED, in_place=True)
round = unary("round", NUMERIC, in_place=True)

conj = unary("conj", NUMERIC, in_place=True)
real = unary("real", ALL, real_part, in_place=True)
imag = unary("imag", ALL, real_part, in_place=True)
make_complex = binary(
    "make_complex",
    frozenset({dtypes.float32, dtypes.float64}),
    lambda dtype: dtypes.promote_types(dtype, dtypes.complex64),
    in_place=True,
)

isfinite = unary("isfinite", ALL, _truth, in_place=True)
isinf = unary("isinf", ALL, _truth, in_place=True)
isnan = unary("isnan", ALL, _truth, in_place=True)
signbit = unary("signbit", FLOATING, _truth, in_place=True)

relu = unary("relu", REAL, in_place=True)
sigmoid = unary("sigmoid", FLOATING, in_place=True)
silu = unary("silu", FLOATING, in_place=True)
gelu = unary("gelu", FLOATING, in_place=True)
gelu_tanh = unary("gelu_tanh", FLOATING, in_place=True)
softplus = unary("softplus", FLOATING, in_place=True)
mish = unary("mish", FLOATING, in_place=True)

add = binary("add", ALL, in_place=True)
subtract = binary("subtract", NUMERIC, in_place=True)
multiply = binary("multiply", ALL, in_place=True)
divide = binary("divide", INEXACT, in_place=True)
floor_divide = binary("floor_divide", REAL)  # its reference kernel reads after writing
remainder = binary("remainder", REAL, in_place=True)
pow = binary("pow", NUMERIC)  # an integer power can raise halfway through
maximum = binary("maximum", ORDERED, in_place=True)
minimum = binary("minimum", ORDERED, in_place=True)
atan2 = binary("atan2", FLOATING, in_place=True)
copysign = binary("copysign", FLOATING, in_place=True)
hypot = binary("hypot", FLOATING, in_place=True)
logaddexp = binary("logaddexp", FLOATING, in_place=True)
nextafter = binary("nextafter", FLOATING, in_place=True)

bitwise_invert = unary("bitwise_invert", BOOLEAN | INTEGRAL, in_place=True)
bitwise_and = binary("bitwise_and", BOOLEAN | INTEGRAL, in_place=True)
bitwise_or = binary("bitwise_or", BOOLEAN | INTEGRAL, in_place=True)
bitwise_xor = binary("bitwise_xor", BOOLEAN | INTEGRAL, in_place=True)
bitwise_left_shift = binary("bitwise_left_shift", INTEGRAL, in_place=True)
bitwise_right_shift = binary("bitwise_right_shift", INTEGRAL, in_place=True)

equal = binary("equal", ALL, _truth, in_place=True)
not_equal = binary("not_equal", ALL, _truth, in_place=True)
less = binary("less", ORDERED, _truth, in_place=True)
less_equal = binary("less_equal", ORDERED, _truth, in_place=True)
greater = binary("greater", ORDERED, _truth, in_place=True)
greater_equal = binary("greater_equal", ORDERED, _truth, in_place=True)


@primitive(
    kind=Kind.ELEMENTWISE, fuses=True, in_place=[{1, 2}], memory_format="same", takes_float8=True
)
def where(condition: Spec, x1: Spec, x2: Spec) -> Spec:
    """`x1` where `condition` holds, else `x2`."""
    require_dtype("condition", condition, BOOLEAN)
    require_same_dtype(x1=x1, x2=x2)
    return Spec(x1.dtype, broadcast_shapes(condition.shape, x1.shape, x2.shape))
