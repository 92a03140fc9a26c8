import numpy as np
import pytest
from scipy import special

from opwire import prims
from opwire.prims.core import PRIMITIVES
from tests.kernels.guarded import run_tuned


def test_erf_keeps_its_relative_accuracy_everywhere():
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 20_000), np.linspace(0, 6, 50_000)])
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]]).astype(np.float32)
    np.testing.assert_allclose(run_tuned(prims.erf, x)[0], special.erf(x.astype(float)), 4e-7)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine_are_accurate_near_their_zeros_and_far_out(name):
    zeros = np.arange(0, 700_000, 7) * (np.pi / 2)
    sizes = [np.geomspace(1e-30, 3e38, 20_000), np.linspace(0, 2**20, 50_000), zeros]
    sizes = np.concatenate([*sizes, np.linspace(0, 7, 20_000), [np.inf, np.nan] * 5000])
    x = np.random.default_rng(0).permutation(np.concatenate([sizes, -sizes])).astype(np.float32)
    with np.errstate(invalid="ignore"):
        expected = getattr(np, name)(x.astype(float))
    got = run_tuned(getattr(prims, name), x)[0]
    np.testing.assert_allclose(got, expected, 2.4e-7)
    np.testing.assert_array_equal(np.signbit(got[x == 0]), np.signbit(expected[x == 0]))


@pytest.mark.parametrize("name", ["i0", "i0e", "i1", "i1e"])
def test_modified_bessel_functions_keep_their_relative_accuracy(name):
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 10_000), np.linspace(0, 100, 50_000)])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = getattr(special, name)(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(run_tuned(PRIMITIVES[f"bessel_{name}"], x)[0], expected, 1e-6)


@pytest.mark.parametrize("order", [0, 1])
def test_digamma_and_trigamma_keep_their_relative_accuracy(order):
    sizes = [np.geomspace(1e-40, 3e38, 10_000), np.linspace(0, 40, 50_001), [np.inf, np.nan]]
    sizes = np.concatenate([*sizes, np.linspace(1.4616, 1.4617, 1000)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    x = x[(x > -1000) | np.isnan(x)] if order else x  # SciPy counts up from the rest
    with np.errstate(all="ignore"):
        expected = special.polygamma(order, x.astype(float)).astype(np.float32)
    got = run_tuned((prims.digamma, prims.trigamma)[order], x)[0]
    np.testing.assert_allclose(got, expected, 3e-7, 1e-12 * (1 - order) + 1e-44)
