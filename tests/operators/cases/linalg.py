"""A factorisation that may choose its signs is compared through what they do not change."""

from functools import wraps

import numpy as np
import scipy.linalg

import opwire
from opwire import complex64, complex128, float32, float64, linalg
from tests.operators.table import (
    INEXACT,
    INTEGERS,
    Input,
    OpCase,
    Raises,
    Sample,
    normal,
    values,
)

FULL = (float32, float64, complex64, complex128)


def dominant(*shape):
    """Well-conditioned matrices whose eigenvalues are positive and apart. Not symmetric."""
    diagonal = np.eye(*shape[-2:]) * np.arange(2, 2 + shape[-1])
    return Input(lambda rng, dtype: diagonal + 0.2 * normal(*shape).make(rng, dtype))


SQUARES = [Sample(dominant(3, 3)), Sample(dominant(2, 2, 2))]
OBLONGS = [Sample(dominant(4, 3)), Sample(dominant(2, 2, 3)), Sample(dominant(3, 3))]
EMPTY = [Sample(normal(0, 0)), Sample(normal(0, 2, 2))]
NOT_SQUARE = [Raises(ValueError, r"shape \(2, 3\); expected square", Sample(normal(2, 3)))]


def case(name, samples, edges=(), errors=(), reference=None, dtypes=INEXACT, **options):
    function, reference = getattr(linalg, name), reference or getattr(np.linalg, name)
    return OpCase(function, reference, samples, list(edges), list(errors), dtypes, **options)


def invariant(name, summary, samples):
    """`summary(namespace, *results)` must agree, in value and in its derivatives."""

    def through(xp):
        function = getattr(xp.linalg, name)
        return wraps(function)(lambda *args, **kwargs: summary(xp, *function(*args, **kwargs)))

    return OpCase(through(opwire), through(np), samples, dtypes=FULL, label="invariant")


def outer_products(xp, left, right):
    return left[..., :, None, :] * xp.conj(right)[..., None, :, :]


def complex_results(function):
    return lambda x: [np.asarray(result, complex128) for result in function(x)]


def lstsq(a, b):
    solution, _, rank, singular_values = scipy.linalg.lstsq(a, b)
    residuals = np.atleast_1d(np.sum(np.abs(b - a @ solution) ** 2, 0))
    return solution, residuals, np.int64(rank), singular_values


# In complex arithmetic the order of a conjugate pair is not smooth, so this is for real dtypes.
CONJUGATE_PAIR = [Sample(values([[1, -3, 0.5], [2, 1.5, 0], [0.25, 1, 4]]))]
ORDERS = ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)
# Both sides call one LAPACK in double precision, so even its choices of sign agree. With complex
# input those choices are not smooth, and the "invariant" cases stand in.
REAL = (float32, float64)
CASES = [
    case(
        "solve",
        [
            Sample(dominant(3, 3), normal(3)),
            Sample(dominant(3, 3), normal(2, 3, 2)),
            Sample(dominant(2, 1, 2, 2), normal(3, 2, 1)),
        ],
        [Sample(normal(0, 0), normal(0, 2))],
        [Raises(ValueError, "x2 has 2 rows; expected 3", Sample(normal(3, 3), normal(2)))],
    ),
    case("inv", SQUARES, EMPTY, NOT_SQUARE),
    case("pinv", OBLONGS, [Sample(values([[1, 2], [2, 4], [3, 6]]), rtol=1e-3), *EMPTY]),
    case("det", SQUARES, EMPTY, NOT_SQUARE),
    case("slogdet", SQUARES, [Sample(values([[0, 0], [1, 2]])), *EMPTY], NOT_SQUARE),
    case("cholesky", [*SQUARES, Sample(dominant(3, 3), upper=True)], EMPTY, NOT_SQUARE),
    case("eigvalsh", [*SQUARES, Sample(dominant(3, 3), "U")], EMPTY, NOT_SQUARE),
    case("eigh", SQUARES, EMPTY, NOT_SQUARE, dtypes=REAL),
    invariant(
        "eigh",
        lambda xp, w, v: (w, outer_products(xp, v, v)),
        [*SQUARES, Sample(dominant(3, 3), "U")],
    ),
    case("eig", CONJUGATE_PAIR, reference=np.linalg.eig, dtypes=REAL, label="conjugate-pair"),
    case("eig", SQUARES, EMPTY, NOT_SQUARE, complex_results(np.linalg.eig), FULL),
    case("eigvals", SQUARES, EMPTY, NOT_SQUARE, complex_results(lambda x: [np.linalg.eigvals(x)])),
    case(
        "qr",
        OBLONGS,
        [Sample(normal(4, 2), mode="complete"), Sample(normal(3, 0), mode="complete")],
        [Raises(ValueError, "mode is 'raw'", Sample(normal(2, 2), mode="raw"))],
    ),
    case("svdvals", OBLONGS, EMPTY),
    case("svd", SQUARES, [Sample(normal(4, 2)), Sample(normal(0, 2))], dtypes=REAL),
    invariant(
        "svd",
        lambda xp, u, s, vh: (s, outer_products(xp, u, xp.conj(vh).mT)),
        [Sample(*sample.args, full_matrices=False) for sample in OBLONGS],
    ),
    case(
        "lstsq",
        [Sample(dominant(5, 2), normal(5)), Sample(dominant(6, 3), normal(6, 2))],
        errors=[Raises(ValueError, "b has 2 rows; expected 3", Sample(normal(3, 2), normal(2)))],
        reference=lstsq,
    ),
    case(
        "matrix_rank",
        OBLONGS,
        [Sample(values([[1, 2], [2, 4]])), Sample(values([[4, 0], [0, 1]]), rtol=0.5)],
    ),
    case(
        "matrix_power",
        [Sample(dominant(2, 3, 3), n) for n in (0, 1, 5, -2)],
        errors=[Raises(ValueError, "expected square", Sample(normal(2, 3), 1))],
        dtypes=FULL,
    ),
    case(
        "cross",
        [Sample(normal(2, 3), normal(3)), Sample(normal(3, 2), normal(3, 1), axis=-2)],
        errors=[Raises(ValueError, "expected extent 3", Sample(normal(3), normal(2)))],
        dtypes=(*FULL, *INTEGERS),
    ),
    case("diagonal", [Sample(normal(2, 3, 4), offset=1)]),
    case("trace", [Sample(normal(2, 3, 4), offset=-1)], dtypes=(*INEXACT, *INTEGERS)),
    case(
        "outer",
        [Sample(normal(2), normal(3))],
        errors=[Raises(ValueError, "expected 1 axes", Sample(normal(2, 2), normal(3)))],
    ),
    case(
        "vector_norm",
        [
            Sample(normal(2, 3)),
            Sample(normal(2, 3, 2), axis=(0, 2), keepdims=True, ord=3),
            *(Sample(normal(2, 3), axis=1, ord=order) for order in (0, 1, -1, np.inf, -np.inf)),
        ],
        [Sample(values([300, 400])), Sample(normal(2, 0), axis=1, ord=np.inf)],
    ),
    case(
        "matrix_norm",
        [Sample(dominant(2, 3, 2), ord=order, keepdims=order == 1) for order in ORDERS],
        errors=[Raises(ValueError, "ord is 3", Sample(normal(2, 2), ord=3))],
    ),
    case(
        "norm",
        [
            Sample(normal(2, 3, 2)),
            Sample(normal(4), 1),
            Sample(dominant(3, 2), 2),
            Sample(normal(2, 3, 4), 1, (2, 0), True),
        ],
        errors=[Raises(ValueError, "one or two axes", Sample(normal(2, 2, 2), 1))],
    ),
]
