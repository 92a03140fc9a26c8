import math

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import scalar
from opwire.array_api.tensor import Tensor
from opwire.transforms.rules.elementwise import _by_result, _unary
from opwire.transforms.rules.families import Tangents, wide_jvp_rule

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
