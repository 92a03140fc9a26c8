"""Arithmetic, comparisons and activations that work element by element."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Annotated

import numpy as np

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.promotion import as_type, promoted
from opwire.mindspore.functions.registry import (
    Floats,
    Numbers,
    Operand,
    Tensors,
    alias,
    operator,
    publish,
)
from opwire.prims import dtypes
from opwire.prims.core import require_same_dtype, require_shape
from opwire.prims.dtypes import ALL, BOOLEAN, FLOATING, INEXACT, INTEGRAL, NUMERIC, ORDERED, REAL


def _unary(
    name: str, allowed: frozenset[dtypes.DType], compute: Callable[[Tensor], Tensor], summary: str
) -> None:
    def function(x: Tensor) -> Tensor:
        return compute(x)

    def with_long_name(input_x: Tensor) -> Tensor:
        return compute(input_x)

    chosen = with_long_name if name in ("tanh", "trunc", "selu") else function
    chosen.__annotations__[chosen.__code__.co_varnames[0]] = Annotated[Tensor, allowed]
    publish(name, chosen, f"{summary} Takes {dtypes.describe(allowed)} tensors.")


def _binary(
    name: str, allowed: frozenset[dtypes.DType], compute: Callable[..., Tensor], summary: str
) -> None:
    def function(x: Operand, y: Operand) -> Tensor:
        return compute(*promoted(x, y, allowed))

    publish(name, function, summary)


def _guarded(divide: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """An integer over zero gives the dtype's highest or lowest value, or zero, by its sign."""
    if x.dtype not in INTEGRAL:
        return divide(x, y)
    limits = np.iinfo(x.dtype)
    extreme = xp.where(x > 0, scalar(limits.max, x.dtype), scalar(limits.min, x.dtype))
    return xp.where((y == 0) & (x != 0), extreme, divide(x, y))


def _toward_zero(x: Tensor, y: Tensor) -> Tensor:
    floor = x // y
    return floor + cast((floor * y != x) & ((x < 0) != (y < 0)), x.dtype)


def divide(x: Tensor, y: Tensor) -> Tensor:
    return _guarded(_toward_zero, x, y) if x.dtype in INTEGRAL else x / y


def truncate_mod(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype in INTEGRAL:
        return x - _toward_zero(x, y) * y
    size = xp.abs(x) % xp.abs(y)
    return xp.where(xp.signbit(x), -size, size)


def _power(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype not in dtypes.SIGNED:
        return x**y
    # A negative power truncates to zero unless the base is 1 or -1, where only its parity counts.
    negative = y < 0
    return xp.where(negative & (xp.abs(x) != 1), 0, x ** xp.where(negative, y & 1, y))


def _xlogy(x: Tensor, y: Tensor) -> Tensor:
    return cast(wide(x) * xp.log(wide(y)), x.dtype)


def _fast_gelu(x: Tensor) -> Tensor:
    return cast(nn.silu(wide(x) * 1.702) / 1.702, x.dtype)


for _allowed, _module, _names in (
    (INEXACT, xp, "acos acosh asin asinh atan atanh cos cosh exp expm1 log log1p log2 log10"),
    (INEXACT, xp, "reciprocal rsqrt sin sinh sqrt tan tanh"),
    (FLOATING, xp, "ceil erf erfc floor trunc"),
    (NUMERIC, xp, "abs round sign square"),
    (ALL, xp, "isfinite isinf isnan"),
    (BOOLEAN, xp, "logical_not"),
    (FLOATING, nn, "hardswish mish relu6 selu sigmoid silu softsign"),
    (REAL, nn, "relu"),
):
    for _name in _names.split():
        _unary(_name, _allowed, getattr(_module, _name), f"`{_name}` of each element.")
for _primitive in prims.BESSEL:
    _unary(_primitive.name, FLOATING, partial(bind, _primitive), "The Bessel function so named.")
_unary("neg", NUMERIC, xp.negative, "-x.")
_unary("invert", INTEGRAL, xp.bitwise_invert, "Each bit flipped.")
_unary("inv", NUMERIC, lambda x: divide(scalar(1, x.dtype), x), "1 / x; integers truncate.")
_unary("fast_gelu", FLOATING, _fast_gelu, "x · sigmoid(1.702 · x).")

_binary("add", NUMERIC, xp.add, "x + y.")
_binary("sub", NUMERIC, xp.subtract, "x - y.")
_binary("mul", ALL, xp.multiply, "x · y.")
_binary("div", NUMERIC, divide, "x / y. Integers stay integers, truncated toward zero.")
_binary("truncate_div", REAL, divide, "Integers' quotient toward zero; floats' plain quotient.")
_binary("floor_div", REAL, partial(_guarded, xp.floor_divide), "x / y, rounded down.")
_binary("floor_mod", REAL, xp.remainder, "The remainder, with the sign of `y`.")
_binary("truncate_mod", REAL, truncate_mod, "The remainder, with the sign of `x`.")
_binary("pow", NUMERIC, _power, "x to the power y. A negative power of an integer truncates.")
_binary("atan2", FLOATING, xp.atan2, "The angle whose tangent is x / y.")
_binary("xlogy", INEXACT, _xlogy, "x · log(y), which is NaN at (0, 0).")
_binary("maximum", ORDERED, lambda x, y: xp.where(x > y, x, y), "The larger; `y` on a tie or NaN.")
_binary("minimum", ORDERED, lambda x, y: xp.where(x < y, x, y), "The smaller; `y` on a tie or NaN.")
_binary("equal", ALL, xp.equal, "Where x equals y.")
_binary("ne", ALL, xp.not_equal, "Where x differs from y.")
_binary("ge", ORDERED, xp.greater_equal, "Where x ≥ y.")
_binary("gt", ORDERED, xp.greater, "Where x > y.")
_binary("le", ORDERED, xp.less_equal, "Where x ≤ y.")
_binary("less", ORDERED, xp.less, "Where x < y.")
for _name in ("and", "or", "xor"):
    for _kind, _allowed in (("bitwise", INTEGRAL | BOOLEAN), ("logical", BOOLEAN)):
        _function = getattr(xp, f"{_kind}_{_name}")
        _binary(f"{_kind}_{_name}", _allowed, _function, f"The {_kind} `{_name}` of x and y.")

for _names in (
    "abs absolute", "neg neg_tensor", "exp tensor_exp", "expm1 tensor_expm1", "add tensor_add",
    "sub tensor_sub", "mul tensor_mul", "div tensor_div", "pow pows tensor_pow", "ne not_equal",
    "floor_div floordiv tensor_floordiv floor_divide", "floor_mod floormod tensor_mod",
    "ge tensor_ge greater_equal", "gt tensor_gt greater", "le tensor_le less_equal",
    "less tensor_lt lt",
):  # fmt: skip
    alias(*_names.split())


@operator()
def addn(x: Tensors) -> Tensor:
    """The sum of tensors of one shape."""
    for term in x:
        require_shape("an item of x", term.layout.spec, x[0].shape)
    return cast(reduce(xp.add, map(wide, x)), x[0].dtype)


@operator()
def lerp(start: Floats, end: Floats, weight: Operand) -> Tensor:
    """start + weight · (end - start)."""
    require_same_dtype(start=start.layout.spec, end=end.layout.spec)
    first = wide(start)
    return cast(first + as_type("weight", weight, first.dtype) * (wide(end) - first), start.dtype)


@operator()
def population_count(input_x: Annotated[Tensor, INTEGRAL]) -> Tensor:
    """How many bits of each element's two's-complement pattern are set, as uint8."""
    return bind(prims.bitwise_count, cast(input_x, dtypes.BY_NAME[f"uint{8 * input_x.itemsize}"]))


@operator()
def approximate_equal(x: Floats, y: Floats, tolerance: float = 1e-05) -> Tensor:
    """Where |x - y| < tolerance. The shapes must be equal."""
    require_shape("y", y.layout.spec, x.shape)
    return xp.abs(xp.subtract(*promoted(x, y))) < tolerance


@operator()
def isclose(
    x1: Numbers, x2: Numbers, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False
) -> Tensor:
    """Where |x1 - x2| ≤ atol + rtol · |x2|."""
    return xp.isclose(*promoted(x1, x2), rtol, atol, equal_nan)


def can_bind(name: str, bound: Operand, dtype: dtypes.DType, outward: int) -> bool:
    """An integer past the dtype's range would wrap. On its own side it limits nothing."""
    if dtype not in INTEGRAL or not isinstance(bound, int | np.integer):
        return True
    limits = np.iinfo(dtype)
    if limits.min <= bound <= limits.max:
        return True
    if int(bound) * outward < 0:
        raise ValueError(f"{name} is {bound}; expected {limits.min} to {limits.max} for {dtype}")
    return False


@operator("clamp", "clip")
def clip_by_value(
    x: Tensor, clip_value_min: Operand | None = None, clip_value_max: Operand | None = None
) -> Tensor:
    """`x` held between the bounds. If they cross, the lower one wins."""
    if clip_value_min is None and clip_value_max is None:
        raise ValueError("clip_value_min and clip_value_max are both None; expected at least one")
    for name, reaches, bound, outward in (
        ("clip_value_max", xp.greater_equal, clip_value_max, 1),
        ("clip_value_min", xp.less_equal, clip_value_min, -1),
    ):
        if bound is not None and can_bind(name, bound, x.dtype, outward):
            x, limit = promoted(x, bound, REAL)
            x = xp.where(reaches(x, limit), limit, x)  # a tie's gradient all goes to the bound
    return x


def _threshold(lambd: float) -> float:
    if not 0 <= lambd < math.inf:
        raise ValueError(f"lambd is {lambd}; expected a finite number, zero or more")
    return float(lambd)


@operator()
def hardshrink(x: Floats, lambd: float = 0.5) -> Tensor:
    """x where |x| > lambd, and zero elsewhere."""
    return xp.where(xp.abs(x) <= _threshold(lambd), 0, x)


@operator("softshrink")
def soft_shrink(x: Floats, lambd: float = 0.5) -> Tensor:
    """x moved toward zero by `lambd`, and no further than zero."""
    exact, limit = wide(x), _threshold(lambd)
    return cast(exact - xp.clip(exact, -limit, limit), x.dtype)


@operator()
def gelu(x: Floats, approximate: str = "none") -> Tensor:
    """x · Φ(x), or its "tanh" approximation."""
    return nn.gelu(x, approximate)  # type: ignore[arg-type]


@operator()
def leaky_relu(x: Floats, alpha: float = 0.2) -> Tensor:
    """x where it is positive, and alpha · x elsewhere."""
    return nn.leaky_relu(x, alpha)
