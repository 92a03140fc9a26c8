import math
from collections.abc import Callable
from functools import partial

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import scalar
from opwire.array_api.tensor import Tensor
from opwire.prims.core import PRIMITIVES
from opwire.transforms.rules.elementwise import _by_result, _unary
from opwire.transforms.rules.families import Tangents, no_derivative, wide_jvp_rule


def _bessel(suffix: str, x: Tensor) -> Tensor:
    return bind(PRIMITIVES[f"bessel_{suffix}"], x)


def _over(out: Tensor, x: Tensor) -> Tensor:
    """out / x, for a function of order 1 that starts as x / 2."""
    return xp.where(x == 0, 0.5, out / xp.where(x == 0, 1, x))


_SLOPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "i0": lambda x, _: _bessel("i1", x),
    "i1": lambda x, out: _bessel("i0", x) - _over(out, x),
    "i0e": lambda x, out: _bessel("i1e", x) - xp.sign(x) * out,
    "i1e": lambda x, out: _bessel("i0e", x) - _over(out, x) - xp.sign(x) * out,
    "j0": lambda x, _: -_bessel("j1", x),
    "j1": lambda x, out: _bessel("j0", x) - _over(out, x),
    "y0": lambda x, _: -_bessel("y1", x),
    "y1": lambda x, out: _bessel("y0", x) - out / x,
    "k0": lambda x, _: -_bessel("k1", x),
    "k1": lambda x, out: -_bessel("k0", x) - out / x,
    "k0e": lambda x, out: out - _bessel("k1e", x),
    "k1e": lambda x, out: out - _bessel("k0e", x) - out / x,
}


def _bessel_jvp(suffix: str, tangents: list[Tensor], x: Tensor, *, out: Tensor) -> Tensor:
    return tangents[0] * _SLOPES[suffix](x, out)


for _suffix in _SLOPES:
    wide_jvp_rule(PRIMITIVES[f"bessel_{_suffix}"])(partial(_bessel_jvp, _suffix))


_ROOT_PI = math.sqrt(math.pi)

_unary(prims.lgamma, lambda dx, x: dx * bind(prims.digamma, x))
_unary(prims.digamma, lambda dx, x: dx * bind(prims.trigamma, x))
_unary(prims.trigamma, lambda dx, x: dx * -2 * bind(prims.zeta, scalar(3, x.dtype), x))
_by_result(prims.erfinv, lambda dx, _, out: dx * xp.exp(xp.square(out)) * (_ROOT_PI / 2))
_by_result(prims.erfcx, lambda dx, x, out: dx * 2 * (x * out - 1 / _ROOT_PI))
_by_result(prims.ndtri, lambda dx, _, out: dx * xp.exp(xp.square(out) / 2) * math.sqrt(2 * math.pi))


@wide_jvp_rule(prims.zeta, out_for=())
def _zeta_jvp(tangents: Tangents, power: Tensor, start: Tensor, *, out: Tensor) -> Tensor:
    if tangents[0] is not None or tangents[1] is None:
        raise TypeError("zeta has no derivative in its exponent")
    return tangents[1] * -power * bind(prims.zeta, power + 1, start)


for _primitive in (prims.gammainc, prims.gammaincc, prims.betainc):
    no_derivative(_primitive, "it has no closed form in its parameters")
