"""How a gamma or beta sample moves with its parameter, at a fixed quantile.

That is -(dF/dα) / density, for the distribution function F. dF/dα has no closed form, so it is
a central difference, in float64, of the logarithm of the smaller tail.
"""

from collections.abc import Callable

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims.dtypes import float64
from opwire.torch.aten.table import lowering

# Relative to the scale on which a tail changes. It balances the difference's two errors.
_STEP = 1e-4
# A tail below this has lost its digits.
_TINY = 1e-290

Tail = Callable[[Tensor], Tensor]


def _slope(
    lower: Tail, upper: Tail, alpha: Tensor, log_density: Tensor, limits: tuple[Tensor, Tensor]
) -> Tensor:
    """`limits` are the slope's values far out in the two tails."""
    is_low = lower(alpha) < 0.5
    step = _STEP * xp.minimum(alpha, xp.sqrt(alpha))
    less, tail, more = (
        xp.where(is_low, lower(a), upper(a)) for a in (alpha - step, alpha, alpha + step)
    )
    size = xp.log(more / less) / (2 * step) * xp.exp(xp.log(tail) - log_density)
    return xp.where(tail < _TINY, xp.where(is_low, *limits), xp.where(is_low, -size, size))


def _lgamma(x: Tensor) -> Tensor:
    return bind(prims.lgamma, x)


def _digamma(x: Tensor) -> Tensor:
    return bind(prims.digamma, x)


def _times_log(x: Tensor) -> Tensor:
    return xp.where(x == 0, 0, x * xp.log(x))


@lowering("_standard_gamma_grad")
def _gamma_gradient(shape: Tensor, sample: Tensor) -> Tensor:
    alpha, x = cast(shape, float64), cast(sample, float64)
    slope = _slope(
        lambda a: bind(prims.gammainc, a, x),
        lambda a: bind(prims.gammaincc, a, x),
        alpha,
        (alpha - 1) * xp.log(x) - x - _lgamma(alpha),
        ((x * _digamma(alpha + 1) - _times_log(x)) / alpha, xp.log(x) - _digamma(alpha)),
    )
    return cast(slope, shape.dtype)


@lowering("_dirichlet_grad")
def _beta_gradient(sample: Tensor, concentration: Tensor, concentrations: Tensor) -> Tensor:
    """PyTorch wants it divided by 1 - sample."""
    x, alpha, total = (cast(t, float64) for t in (sample, concentration, concentrations))
    # The total may have been rounded to alpha.
    beta = xp.maximum(total - alpha, total * xp.finfo(sample.dtype).eps / 2)
    log_beta = _lgamma(alpha) + _lgamma(beta) - _lgamma(alpha + beta)
    near_zero = (x * (_digamma(alpha + 1) - _digamma(total)) - _times_log(x)) / alpha
    slope = _slope(
        lambda a: bind(prims.betainc, a, beta, x),
        lambda a: _upper_beta(a, beta, x),
        alpha,
        (alpha - 1) * xp.log(x) + beta * xp.log1p(-x) - log_beta,
        (near_zero, (_digamma(total) - _digamma(alpha)) / beta),
    )
    return cast(slope, sample.dtype)


def _upper_beta(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """1 - x would lose a small x, which can be in the upper tail if `a` is small too."""
    return xp.where(x < 1e-6, 1 - bind(prims.betainc, a, b, x), bind(prims.betainc, b, a, 1 - x))
