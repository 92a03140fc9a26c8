"""Orders, selections and searches, against NumPy's stable sort and its search."""

import numpy as np
import pytest

import opwire
from opwire import prims
from tests.kernels.guarded import random_array, run_tuned

DTYPES = [np.float16, np.float32, np.float64, np.int32, np.int64]


def with_ties_and_nans(shape, dtype):
    rng = np.random.default_rng(0)
    x = random_array(rng, shape, dtype)
    x[...] = np.round(5 * rng.standard_normal(shape))
    if x.dtype.kind == "f":
        x[rng.random(shape) < 0.02] = np.nan
    return x


def stable_order(x, axis, descending):
    if not descending:
        return np.argsort(x, axis, stable=True)
    return np.flip(x.shape[axis] - 1 - np.argsort(np.flip(x, axis), axis, stable=True), axis)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "axis", "count"), [((2,), 0, 1), ((70, 9), 0, 5), ((3, 4, 2100), 2, 32)]
)
def test_the_first_few(shape, axis, count, dtype, descending):
    x = with_ties_and_nans(shape, dtype)
    (got,) = run_tuned(prims.argsort, x, axis=axis, descending=descending, count=count)
    np.testing.assert_array_equal(got, stable_order(x, axis, descending).take(range(count), axis))


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("count", [100, 1000])
@pytest.mark.parametrize("reach", [2**20, 2**53 - 1, 2**53, 2**63 - 1])
def test_keys_that_differ_only_in_their_low_bits(reach, count, largest):
    x = np.random.default_rng(0).integers(-300, 300, (3, 1000))
    x[:, 5], x[:, 7] = reach, ~reach
    got = opwire.top_k(opwire.asarray(x), count, largest=largest).indices
    np.testing.assert_array_equal(got.numpy(), stable_order(x, 1, largest)[:, :count])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [1, 2, 7, 300])
def test_searches(length, dtype, side):
    rows = np.sort(with_ties_and_nans((5, length), dtype))
    wanted = with_ties_and_nans((5, 9001), dtype)
    (got,) = run_tuned(prims.searchsorted, rows, wanted, side=side)
    expected = [np.searchsorted(*pair, side) for pair in zip(rows, wanted, strict=True)]
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("count", [1, 8, 9])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_isin_with_few_members_and_with_more(dtype, count):
    x = with_ties_and_nans((40, 50), dtype)
    got = opwire.isin(opwire.asarray(x), opwire.asarray(x[0, :count]))
    np.testing.assert_array_equal(got.numpy(), np.isin(x, x[0, :count]))
