"""Complex cotangents follow JAX: a transpose takes no conjugate."""

import math
from collections.abc import Callable

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.layout import Spec
from opwire.transforms.forward import jvp_rule
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.families import (
    Tangents,
    bilinear,
    difference,
    linear,
    masked,
    or_zero,
    piecewise_constant,
    piecewise_linear,
    total,
    unbroadcast,
    wide_jvp_rule,
    zero,
)

for _primitive in (prims.ceil, prims.floor, prims.trunc, prims.round, prims.floor_divide):
    piecewise_constant(_primitive)
for _primitive in (prims.negative, prims.conj, prims.real, prims.imag, prims.make_complex):
    linear(_primitive)
bilinear(prims.multiply)


def _unary(primitive: Primitive, formula: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Give a jvp rule as `formula(dx, x)`."""
    wide_jvp_rule(primitive, out_for=())(lambda tangents, x, *, out: formula(tangents[0], x))


def _by_result(primitive: Primitive, formula: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
    """Give a jvp rule as `formula(dx, x, out)`."""
    wide_jvp_rule(primitive)(lambda tangents, x, *, out: formula(tangents[0], x, out))


def _nonzero(x: Tensor) -> Tensor:
    return xp.where(x == 0, 1, x)


def _bell(x: Tensor) -> Tensor:
    return xp.exp(-xp.square(x)) * (2 / math.sqrt(math.pi))


def _asinh_slope(x: Tensor) -> Tensor:
    return xp.rsqrt(1 + x * x) if x.dtype in dtypes.COMPLEX else 1 / xp.hypot(x, 1)


def _silu_slope(x: Tensor) -> Tensor:
    gate = nn.sigmoid(x)
    return gate * (1 + x * (1 - gate))


def _gelu_slope(x: Tensor) -> Tensor:
    # The tangent stays outside, in a product, which has a transpose.
    one, unused = scalar(1, x.dtype), scalar(0, dtypes.accumulator(x.dtype))
    return bind(prims.activation_jacobian, one, x, unused, function="gelu")


def _gelu_tanh_slope(x: Tensor) -> Tensor:
    x = xp.clip(x, -30, 30)  # the slope is 0 or 1 by then, and further out the cube would overflow
    scale, squared = math.sqrt(8 / math.pi), xp.square(x)
    gate = nn.sigmoid(x * (scale + scale * 0.044715 * squared))
    return gate + gate * (1 - gate) * x * (scale + 3 * scale * 0.044715 * squared)


def _mish_slope(x: Tensor) -> Tensor:
    gate = xp.tanh(nn.softplus(x))
    return gate + x * nn.sigmoid(x) * (1 - xp.square(gate))


_unary(prims.square, lambda dx, x: dx * (x + x))
_by_result(prims.reciprocal, lambda dx, _, out: dx * -out * out)
_by_result(prims.sqrt, lambda dx, _, out: dx / (out + out))
_by_result(prims.rsqrt, lambda dx, x, out: dx * (out * -0.5) / x)
_by_result(prims.exp, lambda dx, _, out: dx * out)
_unary(prims.expm1, lambda dx, x: dx * xp.exp(x))
_unary(prims.log, lambda dx, x: dx / x)
_unary(prims.log1p, lambda dx, x: dx / (1 + x))
_unary(prims.log2, lambda dx, x: dx / x / math.log(2))
_unary(prims.log10, lambda dx, x: dx / x / math.log(10))
_unary(prims.sin, lambda dx, x: dx * xp.cos(x))
_unary(prims.cos, lambda dx, x: dx * -xp.sin(x))
_by_result(prims.tan, lambda dx, _, out: dx * (1 + xp.square(out)))
_unary(prims.asin, lambda dx, x: dx * xp.rsqrt((1 - x) * (1 + x)))
_unary(prims.acos, lambda dx, x: dx * -xp.rsqrt((1 - x) * (1 + x)))
_unary(prims.sinh, lambda dx, x: dx * xp.cosh(x))
_unary(prims.cosh, lambda dx, x: dx * xp.sinh(x))
_by_result(prims.tanh, lambda dx, _, out: dx * (1 - xp.square(out)))
_unary(prims.acosh, lambda dx, x: dx * (xp.rsqrt(x - 1) * xp.rsqrt(x + 1)))
_unary(prims.atanh, lambda dx, x: dx / ((1 - x) * (1 + x)))
_by_result(prims.sigmoid, lambda dx, _, out: dx * (out * (1 - out)))
_unary(prims.softplus, lambda dx, x: dx * nn.sigmoid(x))
_unary(prims.atan, lambda dx, x: dx * xp.reciprocal(1 + xp.square(x)))
_unary(prims.asinh, lambda dx, x: dx * _asinh_slope(x))
_unary(prims.erf, lambda dx, x: dx * _bell(x))
_unary(prims.erfc, lambda dx, x: dx * -_bell(x))
_unary(prims.silu, lambda dx, x: dx * _silu_slope(x))
_unary(prims.gelu, lambda dx, x: dx * _gelu_slope(x))
_unary(prims.gelu_tanh, lambda dx, x: dx * _gelu_tanh_slope(x))
_unary(prims.mish, lambda dx, x: dx * _mish_slope(x))
piecewise_linear(prims.relu)(lambda tangents, x, *, out: masked(out > 0, tangents[0]))
piecewise_linear(prims.nextafter)(lambda tangents, x1, x2, *, out: tangents[0])


@jvp_rule(prims.abs)
def _abs_jvp(tangents: list[Tensor], x: Tensor, *, out: Tensor) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        return xp.real(tangents[0] * xp.conj(xp.sign(x)))
    return tangents[0] * xp.sign(x)


@jvp_rule(prims.sign)
def _sign_jvp(tangents: list[Tensor], x: Tensor, *, out: Tensor) -> Tensor | None:
    if x.dtype not in dtypes.COMPLEX:
        return None
    return xp.imag(tangents[0] / _nonzero(x)) * (out * 1j)


def _binary(
    primitive: Primitive, *formulas: Callable[..., Tensor] | None, out_for: tuple[int, ...] = ()
) -> None:
    """Give a jvp rule as a `formula(dx, x1, x2, out)` for each input that matters."""

    @wide_jvp_rule(primitive, out_for)
    def rule(tangents: Tangents, x1: Tensor, x2: Tensor, *, out: Tensor) -> Tensor | None:
        pairs = zip(formulas, tangents, strict=True)
        return total(*(f(dx, x1, x2, out) for f, dx in pairs if f and dx is not None))


def _pow_base(dx: Tensor, base: Tensor, exponent: Tensor, _: Tensor) -> Tensor:
    # x⁰ has slope 0, not 0·∞, at x = 0. Elsewhere an exponent that varies has to stay as it is.
    flat = exponent == 0 if exponent.buffer.traced is None else (exponent == 0) & (base == 0)
    return dx * (exponent * base ** xp.where(flat, 0, exponent - 1))


def _angle_slope(x: Tensor, other: Tensor) -> Tensor:
    radius = _nonzero(xp.hypot(x, other))
    return other / radius / radius


def _share(x: Tensor, other: Tensor) -> Tensor:
    """exp(x) / (exp(x) + exp(other)). Equal infinities get half each."""
    return nn.sigmoid(xp.where(xp.isinf(x) & (x == other), 0, x - other))


_binary(
    prims.pow, _pow_base, lambda dx, x1, _, out: dx * (out * xp.log(_nonzero(x1))), out_for=(1,)
)
_binary(prims.remainder, lambda dx, *_: dx, lambda dx, x1, x2, _: dx * -(x1 // x2))
_binary(
    prims.copysign, lambda dx, x1, _, out: dx * (xp.sign(x1) * xp.sign(out)), None, out_for=(0,)
)
_binary(
    prims.atan2,
    lambda dx, x1, x2, _: dx * _angle_slope(x1, x2),
    lambda dx, x1, x2, _: dx * -_angle_slope(x2, x1),
)
_binary(
    prims.hypot,
    lambda dx, x1, _, out: dx * (x1 / _nonzero(out)),
    lambda dx, _, x2, out: dx * (x2 / _nonzero(out)),
    out_for=(0, 1),
)
_binary(
    prims.logaddexp,
    lambda dx, x1, x2, _: dx * _share(x1, x2),
    lambda dx, x1, x2, _: dx * _share(x2, x1),
)


piecewise_linear(prims.add)(lambda tangents, x1, x2, *, out: total(*tangents))
piecewise_linear(prims.subtract)(lambda tangents, x1, x2, *, out: difference(*tangents))


@wide_jvp_rule(prims.divide, out_for=(1,))
def _divide_jvp(tangents: Tangents, x1: Tensor, x2: Tensor, *, out: Tensor) -> Tensor:
    dx1, dx2 = tangents
    return or_zero(difference(dx1, None if dx2 is None else dx2 * out), x1) / x2


def _extreme(primitive: Primitive, keeps: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Give the jvp rule of `maximum` or `minimum`. In a tie each input gets half."""

    @piecewise_linear(primitive)
    def rule(tangents: Tangents, x1: Tensor, x2: Tensor, *, out: Tensor) -> Tensor:
        sides = zip(tangents, (x1, x2), (x2, x1), strict=True)
        kept = total(*(masked(keeps(x, other), dx) for dx, x, other in sides if dx is not None))
        return or_zero(kept, out) * xp.where(x1 == x2, scalar(0.5, out.dtype), 1)


_extreme(prims.maximum, xp.greater_equal)
_extreme(prims.minimum, xp.less_equal)


@piecewise_linear(prims.where)
def _where_jvp(tangents: Tangents, condition: Tensor, *choices: Tensor, out: Tensor) -> Tensor:
    nothing = scalar(0, out.dtype)
    return bind(prims.where, condition, *(nothing if dx is None else dx for dx in tangents[1:]))


def _summed(cotangent: Tensor, x: Spec | Tensor) -> Tensor | None:
    return unbroadcast(cotangent, x.shape) if isinstance(x, Spec) else None


@transpose_rule(prims.where)
def _where_transpose(
    cotangent: Tensor, condition: Tensor, x1: Spec | Tensor, x2: Spec | Tensor
) -> Tangents:
    return [
        None,
        _summed(xp.where(condition, cotangent, 0), x1) if isinstance(x1, Spec) else None,
        _summed(xp.where(condition, 0, cotangent), x2) if isinstance(x2, Spec) else None,
    ]


@transpose_rule(prims.add)
def _add_transpose(cotangent: Tensor, x1: Spec | Tensor, x2: Spec | Tensor) -> Tangents:
    return [_summed(cotangent, x1), _summed(cotangent, x2)]


@transpose_rule(prims.subtract)
def _subtract_transpose(cotangent: Tensor, x1: Spec | Tensor, x2: Spec | Tensor) -> Tangents:
    return [_summed(cotangent, x1), difference(None, _summed(cotangent, x2))]


@transpose_rule(prims.multiply)
def _multiply_transpose(cotangent: Tensor, x1: Spec | Tensor, x2: Spec | Tensor) -> Tangents:
    if isinstance(x1, Spec):
        return [_summed(cotangent * x2, x1), None]
    return [None, _summed(x1 * cotangent, x2)]


@transpose_rule(prims.imag)
def _imag_transpose(cotangent: Tensor, x: Spec) -> Tangents:
    if x.dtype not in dtypes.COMPLEX:
        return [None]
    return [bind(prims.make_complex, zero(cotangent), -cotangent)]


@transpose_rule(prims.make_complex)
def _complex_transpose(cotangent: Tensor, x1: Spec | Tensor, x2: Spec | Tensor) -> Tangents:
    return [_summed(xp.real(cotangent), x1), _summed(-xp.imag(cotangent), x2)]


transpose_rule(prims.divide)(lambda cotangent, x1, x2: [_summed(cotangent / x2, x1), None])
transpose_rule(prims.negative)(lambda cotangent, x: [-cotangent])
transpose_rule(prims.conj)(lambda cotangent, x: [xp.conj(cotangent)])
transpose_rule(prims.real)(lambda cotangent, x: [cast(cotangent, x.dtype)])
