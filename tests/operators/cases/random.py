"""Each oracle draws from NumPy's own generator, on the Philox stream of a seed's first draw."""

import cmath

import numpy as np
from scipy import stats

import opwire
from opwire import bfloat16, float32, float64, uint8
from tests.operators.table import OpCase, Raises, Sample, normal, uniform, values

FRESH_DRAWS = "each element of a batch gets draws of its own, which a loop with one seed does not"


def case(name, samples, reference=None, **options):
    def oracle(*args, seed, **kwargs):
        rng = np.random.Generator(np.random.Philox(key=[seed, 0]))
        return (reference or getattr(type(rng), name))(rng, *args, **kwargs)

    seeded = [Sample(*x.args, **x.kwargs, seed=seed) for seed, x in enumerate(samples)]
    return OpCase(getattr(opwire.random, name), oracle, seeded, dtypes=(float64,), **options)


def categorical(rng, weights, count):
    return np.stack([rng.choice(len(row), count, p=row / row.sum()) for row in weights])


def gaussian(rng, size):
    """Each two draws are the parts of a point at a Rayleigh distance, in a uniform direction."""
    count = np.prod(size)
    points = [
        cmath.rect(stats.rayleigh.ppf(rng.random()), rng.uniform(0, cmath.tau))
        for _ in range(count)
    ]
    return np.array(points).view(float64)[:count].reshape(size)


def exponential(rng, scale, size=None):
    return stats.expon.ppf(rng.random(size or np.shape(scale)), scale=scale)


CASES = [
    case("random", [Sample((2, 3)), Sample(), Sample(0)]),
    case("rand", [Sample(2, 3)], lambda rng, *shape: rng.random(shape)),
    case(
        "uniform",
        [Sample(-2, 5, (4, 3)), Sample(uniform(-1, 0, 3), uniform(1, 2, 2, 1))],
        errors=[
            Raises(TypeError, "expected real floating-point", Sample(dtype=uint8)),
            Raises(ValueError, r"low has shape \(2, 3\)", Sample(normal(2, 3), 9, 3)),
            Raises(ValueError, "seed is -1", Sample(seed=-1)),
        ],
    ),
    case("standard_normal", [Sample((2, 3))], gaussian),
    case(
        "randn",
        [Sample(5), Sample(2, 3, dtype=float32), Sample(4, dtype=bfloat16)],
        lambda rng, *shape, dtype=float64: gaussian(rng, shape).astype(dtype),
    ),
    case(
        "normal",
        [Sample(1, 2, 5), Sample(normal(3), uniform(1, 2, 3), (2, 3))],
        lambda rng, loc, scale, size: loc + scale * gaussian(rng, size),
        errors=[Raises(ValueError, "scale is -1", Sample(0, -1))],
    ),
    case("exponential", [Sample(3, 5), Sample(uniform(1, 2, 3))], exponential),
    case("gamma", [Sample(0.5, 2, 6), Sample(3, uniform(1, 2, 4))]),
    case("poisson", [Sample(4.5, 6), Sample(values([0, 3, 500]), (2, 3))], no_vmap=FRESH_DRAWS),
    case(
        "bernoulli",
        [Sample(0.3, 20), Sample(uniform(0.1, 0.9, 9), (2, 9)), Sample(0, 9), Sample(1, 9)],
        lambda rng, p, size: rng.random(size) < p,
        errors=[Raises(ValueError, "p is 1.5; expected 0 to 1", Sample(1.5))],
    ),
    case(
        "integers",
        [
            Sample(7, size=9),
            Sample(-(2**63), 2**63, 4),
            Sample(0, 256, 9, dtype=uint8),
            Sample([1, 50], [3, 60], (4, 2), endpoint=True),
        ],
        errors=[
            Raises(ValueError, "not empty", Sample(3, 3)),
            Raises(ValueError, "fit uint8", Sample(257, dtype=uint8)),
            Raises(TypeError, "expected integers", Sample(2.5)),
        ],
    ),
    case("randint", [Sample(-3, 3, (2, 4))], np.random.Generator.integers),
    case("multinomial", [Sample(20, [0.25, 0.25, 0.5], 4), Sample(9, [0.5, 0.5])]),
    case("permutation", [Sample(9), Sample(normal(6, 2)), Sample(normal(2, 5), 1), Sample(0)]),
    case(
        "choice",
        [
            Sample(9, 5),
            Sample(normal(5, 2), (2, 3)),
            Sample(3, 9, p=[0.25, 0, 0.75]),
            Sample(4),
            Sample(10**12, 5, replace=False),
        ],
        errors=[Raises(ValueError, "at most the 3 choices", Sample(3, 4, replace=False))],
    ),
    case("categorical", [Sample(uniform(0, 1, 3, 7), 11)], categorical, no_vmap=FRESH_DRAWS),
]
