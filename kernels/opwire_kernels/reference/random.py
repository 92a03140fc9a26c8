import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator, Philox

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape
from opwire.prims.random import Distribution
from opwire_kernels.arrays import Array, store
from opwire_kernels.reference.sorting import argsort
from opwire_kernels.reference.stoppable import checked
from opwire_kernels.table import kernel


def checked_range(low: Array, high: Array, dtype: DType) -> tuple[Array, ...]:
    """Its span and its start, and the least and the most of `dtype` that lie in it."""
    span = high - low
    if not np.all(np.isfinite(span) & (span >= 0)):
        raise ValueError("high - low is negative or not finite; expected finite low <= high")
    # Rounding may carry a value out of the range, so it is held to the dtype's numbers inside it.
    up = np.array(np.inf, dtype)
    least, most = low.astype(dtype), high.astype(dtype)
    least = np.where((least < low) & (span > 0), np.nextafter(least, up), least)
    most = np.where((most >= high) & (span > 0), np.nextafter(most, -up), most)
    if np.any(least > most):
        raise ValueError(f"no {dtype} lies from low up to high; expected a wider range")
    return span, low, least, most


def _uniform(rng: Generator, low: Array, high: Array, *, shape: Shape, out: Array) -> Array:
    span, low, least, most = checked_range(low, high, out.dtype)
    store(out, rng.random(shape) * span + low)
    np.minimum(np.maximum(out, least, out=out), most, out=out)
    return out


def checked_probability(p: Array) -> Array:
    if not np.all((p >= 0) & (p <= 1)):
        raise ValueError("p holds a value that is no probability; expected 0 to 1")
    return p


def checked_scale(scale: Array) -> Array:
    if not np.all(scale >= 0):
        raise ValueError("scale holds a negative number or NaN; expected 0 or more")
    return scale


def _normal(rng: Generator, loc: Array, scale: Array, *, shape: Shape, out: Array) -> Array:
    """Box and Muller's method. Unlike NumPy's it rejects nothing, so threads can share a stream."""
    size = math.prod(shape)
    pairs = rng.random(((size + 1) // 2, 2))
    radius, angle = np.sqrt(-2 * np.log(1 - pairs[:, 0])), 2 * np.pi * pairs[:, 1]
    pairs[:, 0], pairs[:, 1] = radius * np.cos(angle), radius * np.sin(angle)
    del radius, angle
    return pairs.ravel()[:size].reshape(shape) * checked_scale(scale) + loc


def _subset(rng: Generator, n: Array, *, shape: Shape, out: Array) -> Array:
    if not out.size * prims.SUBSET_SPARSITY <= n <= 2**53:
        raise ValueError(f"n is {n}; expected {out.size * prims.SUBSET_SPARSITY} to 2**53")
    return rng.choice(int(n), shape, replace=False)


def _multinomial(rng: Generator, n: Array, pvals: Array, *, shape: Shape, out: Array) -> Array:
    if not np.all((n >= 0) & (n <= 2**53)):
        raise ValueError("n is out of range; expected 0 to 2**53")
    pvals = np.broadcast_to(pvals, out.shape)
    totals = pvals.sum(-1, keepdims=True)
    # Wide enough for probabilities that were rounded to 16 bits.
    if not np.all(np.abs(totals - 1) < 1e-2):
        raise ValueError("a row of pvals does not sum to 1; expected probabilities")
    return rng.multinomial(np.broadcast_to(n, out.shape)[..., 0].astype(np.int64), pvals / totals)


def _permutation(rng: Generator, *, shape: Shape, out: Array) -> Array:
    return rng.permuted(np.broadcast_to(np.arange(shape[-1]), shape), axis=-1)


# Real samples are drawn in float64, so that one seed gives the same numbers in every dtype.
_SAMPLERS: dict[Distribution, Callable[..., Array]] = {
    "uniform": _uniform,
    "bernoulli": lambda rng, p, shape, out: np.less(rng.random(shape), checked_probability(p)),
    "normal": _normal,
    "exponential": lambda rng, scale, shape, out: (
        rng.standard_exponential(shape, method="inv") * checked_scale(scale)
    ),
    "gamma": lambda rng, k, scale, shape, out: (
        rng.standard_gamma(k, np.broadcast_shapes(shape, k.shape)) * checked_scale(scale)
    ),
    "poisson": lambda rng, lam, shape, out: rng.poisson(lam, out.shape),
    "integers": lambda rng, low, high, shape, out: rng.integers(
        low, high, out.shape, out.dtype, endpoint=True
    ),
    "multinomial": _multinomial,
    "permutation": _permutation,
    "subset": _subset,
}


def _sample_bytes(*inputs: Layout, out: Layout, distribution: Distribution, **_: object) -> int:
    copies = {"bernoulli": 1, "poisson": 1, "integers": 1, "subset": 4, "normal": 4}
    return (8 * copies.get(distribution, 3) + 1) * out.size + 32 * sum(x.size for x in inputs)


@kernel(prims.draw, temporaries=_sample_bytes)
def draw(
    key: Array,
    *parameters: Array,
    out: Array,
    distribution: Distribution,
    shape: Shape,
    dtype: DType,
) -> None:
    rng = Generator(Philox(key=key))
    samples = _SAMPLERS[distribution](rng, *parameters, shape=shape, out=out)
    if out.dtype == dtypes.int32 and np.max(samples) > np.iinfo(out.dtype).max:
        raise ValueError("a count does not fit int32; ask for int64")
    if samples is not out:
        store(out, samples)


def _first_above(totals: Array, targets: Array) -> Array:
    """A binary search in every ascending row at once, for targets below the row's last value."""
    found, last = np.zeros(targets.shape, np.int64), totals.shape[-1] - 1
    for bit in checked(reversed(range(last.bit_length()))):
        probe = np.minimum(found + (2**bit - 1), last)
        found += (np.take_along_axis(totals, probe, -1) <= targets) * 2**bit
    return found


def _search_bytes(_key: Layout, weights: Layout, *, out: Layout, **_: object) -> int:
    return 90 * weights.size + 40 * out.size


@kernel(prims.draw_indices, temporaries=_search_bytes)
def draw_indices(key: Array, weights: Array, *, out: Array, count: int, replace: bool) -> None:
    rng, weights = Generator(Philox(key=key)), weights.astype(np.float64)
    if not np.all(np.isfinite(weights) & (weights >= 0)):
        raise ValueError("a weight is negative or not finite; expected 0 or more")
    needed = 1 if replace else count
    if np.any(np.count_nonzero(weights, axis=-1) < needed):
        raise ValueError(f"too many weights are 0; expected at least {needed} above 0 in each row")
    if replace:
        totals = np.cumsum(weights / weights.max(-1, keepdims=True), -1)
        out[...] = _first_above(totals / totals[..., -1:], np.asarray(rng.random(out.shape)))
    else:  # the largest of log-weights plus Gumbel noise come in the order of successive draws
        scores = np.log(weights) - np.log(-np.log(1 - rng.random(weights.shape)))
        argsort(
            np.where(weights > 0, -scores, np.inf),
            out=out,
            axis=out.ndim - 1,
            descending=False,
            count=count,
        )


@kernel(prims.congruential_walk, temporaries=lambda state, **_: 4 * state.nbytes)
def congruential_walk(
    state: Array, *, out: Array, steps: int, factor: float, increment: float, modulus: float
) -> None:
    for step in checked(range(steps)):
        state = np.abs(factor * state + increment - modulus * np.floor(state * (factor / modulus)))
        out[..., step, :] = state
