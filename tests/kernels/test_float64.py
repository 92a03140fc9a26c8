"""The float64 kernels against exact values: NumPy's extended precision, and mpmath."""

import math

import mpmath
import numpy as np
import pytest

from opwire import float32, float64, prims
from opwire.prims.layout import dense
from opwire_kernels.cpu.fused.fused_ops import compile_ops
from opwire_kernels.fusion import FusedOp, Fusion
from tests.kernels.guarded import assert_agrees_with_reference, run_tuned

LIMITS = np.finfo(float64)
EDGES = [0, 1, 0.5, 2.5, 20, 40, 709.78, 709.79, 745.1, 745.2, 2**20, 2**52 - 0.5, 2**53, np.inf]
EDGES += [LIMITS.smallest_subnormal, 3e-310, LIMITS.tiny, LIMITS.max, 1 + LIMITS.eps, np.nan]


def values(count):
    """Of both signs: the edges, and `count` each of any size, of plain sizes and near 1."""
    rng = np.random.default_rng(0)
    sizes = [EDGES, np.geomspace(1e-320, 1e308, count), 1 + rng.normal(0, 1e-3, count)]
    sizes = np.concatenate([*sizes, *(rng.uniform(0, top, count) for top in (2, 6, 40, 750))])
    return np.concatenate([sizes, -sizes])


def assert_within(got, exact, ulps):
    expected = exact.astype(float64)
    finite, known = np.isfinite(expected), expected == expected
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    np.testing.assert_array_equal(np.signbit(got[known]), np.signbit(expected[known]))
    unit = np.spacing(np.minimum(abs(expected[finite]), LIMITS.max / 2 * 1.5))
    assert (abs(got[finite] - exact[finite]) / unit).max() <= ulps


@pytest.fixture(autouse=True)
def quietly():
    with np.errstate(all="ignore"):
        yield


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softplus(x):
    return np.logaddexp(x, 0)


ROUNDED_ONCE = ["sqrt", "floor", "ceil", "trunc", "round", "sign", "abs", "reciprocal", "square"]


@pytest.mark.parametrize("name", [*ROUNDED_ONCE, "negative", "isnan", "isinf", "isfinite"])
def test_functions_that_round_once_have_numpys_bits(name):
    x = values(1000)
    (got,), expected = run_tuned(getattr(prims, name), x), getattr(np, name)(x)
    assert got[got == got].tobytes() == expected[expected == expected].tobytes()


@pytest.mark.parametrize(
    ("name", "exact", "ulps"),
    [
        ("exp", np.exp, 0.9),
        ("log", np.log, 1.5),
        ("expm1", np.expm1, 2),
        ("log1p", np.log1p, 2),
        ("tanh", np.tanh, 3),
        ("sin", np.sin, 3),
        ("cos", np.cos, 3),
        ("rsqrt", lambda x: 1 / np.sqrt(x), 1.5),
        ("sigmoid", sigmoid, 3),
        ("softplus", softplus, 4),
    ],
)
def test_functions_are_accurate_everywhere(name, exact, ulps):
    x = np.concatenate([values(10_000), np.arange(0, 700_000, 37) * (np.pi / 2)])
    assert_within(*run_tuned(getattr(prims, name), x), exact(x.astype(np.longdouble)), ulps)


@pytest.mark.parametrize(
    ("name", "gate", "ulps"), [("silu", sigmoid, 4), ("mish", lambda x: np.tanh(softplus(x)), 5)]
)
def test_gated_functions_are_accurate_while_their_gates_are_normal(name, gate, ulps):
    x = values(10_000)
    x = x[x > -708]
    assert_within(*run_tuned(getattr(prims, name), x), x * gate(x.astype(np.longdouble)), ulps)
    assert_agrees_with_reference(getattr(prims, name), values(100))


@pytest.mark.parametrize(
    ("name", "exact", "ulps"),
    [("erf", mpmath.erf, 3), ("erfc", mpmath.erfc, 6), ("gelu", lambda x: x * mpmath.ncdf(x), 6)],
)
def test_functions_of_the_normal_distribution(name, exact, ulps):
    x = values(150)
    assert_agrees_with_reference(getattr(prims, name), x)
    x = x[(abs(x) < 38.5) & (abs(x) > 1e-320)]
    with mpmath.workdps(25):
        expected = np.array([str(exact(mpmath.mpf(each))) for each in x], np.longdouble)
    assert_within(*run_tuned(getattr(prims, name), x), expected, ulps)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, -2, 0.5, 1.5, -66, 1e30, np.inf, np.nan])
def test_powers_with_one_exponent(exponent):
    x = values(300).reshape(2, -1)[:, 1:]
    exact = np.power(x.astype(np.longdouble), np.full(x.shape, exponent, np.longdouble))
    assert_within(*run_tuned(prims.pow, x, np.array(exponent, float64)), exact, 1.5)


@pytest.mark.parametrize(("name", "ulps"), [("remainder", 0.51), ("hypot", 1.5)])
def test_functions_of_two(name, ulps):
    b = values(15)
    exact = getattr(np, name)(b[:, None].astype(np.longdouble), b)
    assert_within(*run_tuned(getattr(prims, name), b[:, None], b), exact, ulps)


def test_a_floored_quotient_is_exact():
    b = np.concatenate([values(15), [0.1, 6]])
    b = b[np.isfinite(b)]
    exact = np.floor_divide(b[:, None].astype(np.longdouble), b)
    (got,) = run_tuned(prims.floor_divide, b[:, None], b)
    np.testing.assert_array_equal(got[abs(exact) < 2**53], exact[abs(exact) < 2**53])
    assert_within(got, exact, 1)


@pytest.mark.parametrize(
    ("name", "operands", "expected"),
    [
        ("exp", [0], 1),
        ("exp", [1], math.e),
        ("log", [math.e], 1),
        ("log", [2], math.log(2)),
        ("sin", [math.pi / 2], 1),
        ("sin", [math.pi], math.sin(math.pi)),
        ("cos", [math.pi], -1),
        ("erfc", [0], 1),
        ("sigmoid", [0], 0.5),
        ("hypot", [5, 12], 13),
        ("pow", [3, 4], 81),
    ],
)
def test_familiar_values_are_exact(name, operands, expected):
    assert run_tuned(getattr(prims, name), *(np.array(x, float64) for x in operands)) == (expected,)


@pytest.mark.parametrize("shape", [(6_000_000, 1), (1_500_000, 4)])
def test_long_sums_do_not_drift(shape):
    (mean,) = run_tuned(prims.reduce_mean, np.broadcast_to([0.1] * shape[1], shape), axes=(0,))
    np.testing.assert_allclose(mean, 0.1, 5e-15)


@pytest.mark.parametrize("dtype", [float32, float64])
def test_the_mean_of_ones_is_one_however_it_is_shared_out(dtype):
    for size in range(500_001, 900_000, 37_003):
        assert run_tuned(prims.reduce_mean, np.ones(size, dtype), axes=(0,)) == (1,)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_keeps_its_infinities(axis):
    x = np.ones((3, 3000))
    x[0, 5], x[1, 5], x[1, 2000], x[2, :2] = np.inf, -np.inf, np.inf, LIMITS.max
    x = x if axis else np.ascontiguousarray(x.T)
    (total,) = run_tuned(prims.reduce_sum, x, axes=(axis,))
    np.testing.assert_array_equal(total.ravel(), [np.inf, np.nan, np.inf])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_beside_the_largest_number_does_not_overflow(axis):
    x = np.zeros((2, 4096))
    x[:, 0], x[:, 1024] = -3 * 2.0**970, LIMITS.max
    x = x if axis else np.ascontiguousarray(x.T)
    (total,) = run_tuned(prims.reduce_sum, x, axes=(axis,))
    np.testing.assert_array_equal(total.ravel(), [LIMITS.max - 3 * 2.0**970] * 2)


@pytest.mark.parametrize("offset", [0, 0.9, 2.5, 1e6])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_variance_is_accurate_whatever_the_mean(axis, offset):
    x, one = offset + np.random.default_rng(0).standard_normal((300, 200)), np.ones(())
    _, _, variance = run_tuned(prims.normalize, x, one, one, axes=(axis,), eps=0.0, center=True)
    np.testing.assert_allclose(variance, x.var(axis, np.longdouble, keepdims=True), rtol=1e-14)


def test_a_fused_kernel_has_one_precision():
    widen = FusedOp(prims.cast, (0,), float64), FusedOp(prims.exp, (1,), float64)
    mixed = FusedOp(prims.exp, (0,), float32), FusedOp(prims.cast, (1,), float64)
    x, result = dense(float32, (9,)), dense(float64, (9,))
    assert compile_ops(Fusion((x,), widen, result)).precision is float64
    assert compile_ops(Fusion((x,), mixed, result)) is None
