"""Orders, selections and searches, against NumPy's stable sort and its search."""

import numpy as np
import pytest

import opwire
from opwire import prims
from opwire.prims import dtypes
from tests.kernels.guarded import random_array, run_tuned

DTYPES = [np.float16, np.float32, np.float64, np.int32, np.int64]


def with_ties_and_nans(shape, dtype, seed=0, nans=0.02):
    rng = np.random.default_rng(seed)
    x = random_array(rng, shape, dtype)
    x[...] = np.round(5 * rng.standard_normal(shape))
    if x.dtype in dtypes.FLOATING:
        x[rng.random(shape) < nans] = np.nan
    return x


def stable_order(x, axis, descending):
    if not descending:
        return np.argsort(x, axis, stable=True)
    return np.flip(x.shape[axis] - 1 - np.argsort(np.flip(x, axis), axis, stable=True), axis)


def expect_order(x, axis, count, descending):
    wide = x.astype(np.float32) if x.dtype in dtypes.HALF else x
    order = stable_order(wide, axis, descending).take(range(count), axis)
    values, places = run_tuned(prims.top_k, x, axis=axis, descending=descending, count=count)
    np.testing.assert_array_equal(places, order)
    assert values.tobytes() == np.take_along_axis(x, order, axis).tobytes()
    (places,) = run_tuned(prims.argsort, x, axis=axis, descending=descending, count=count)
    np.testing.assert_array_equal(places, order)


@pytest.mark.parametrize(
    ("shape", "axis", "count"),
    [
        ((2,), 0, 1),
        ((70, 9), 0, 5),
        ((37, 3, 5), 1, 3),
        ((50, 77), 1, 77),
        ((300, 45), 0, 33),
        ((3, 4, 2100), 2, 32),
        ((2, 3001), 1, 3001),
        ((9001, 2), 0, 2500),
        ((20_011, 3), 0, 7),
        ((140_003,), 0, 50),
    ],
)
def test_the_first_in_order(shape, axis, count):
    for number, dtype in enumerate([*DTYPES, dtypes.bfloat16, np.int8]):
        x = with_ties_and_nans(shape, dtype, seed=number)
        expect_order(x, axis, count, descending=bool((number + count) % 2))


@pytest.mark.parametrize("dtype", sorted(dtypes.ORDERED - {dtypes.bool_}, key=str))
def test_order_of_any_bits(dtype):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 256, (5000, 2 * dtype.itemsize), np.uint8).view(dtype)
    x[::7] = np.array([0, 255], np.uint8).repeat(dtype.itemsize).view(dtype)
    with np.errstate(invalid="ignore"):
        for descending in (False, True):
            expect_order(x, 0, 5000, descending)
            expect_order(x, 0, 3, descending)
            expect_order(x.reshape(-1, 20), 1, 20, descending)


@pytest.mark.parametrize("shape", [(5,), (19, 1), (21, 700), (3, 40, 110), (150_001,), (9001, 17)])
def test_places_of_extremes(shape):
    for seed, dtype in enumerate([*DTYPES, dtypes.bfloat16]):
        x = with_ties_and_nans(shape, dtype, seed=seed, nans=seed % 2 / 500)
        for axis in range(len(shape)):
            for primitive, oracle in ((prims.argmax, np.argmax), (prims.argmin, np.argmin)):
                expected = oracle(x.astype(np.float64), axis, keepdims=True)
                np.testing.assert_array_equal(run_tuned(primitive, x, axis=axis)[0], expected)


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
