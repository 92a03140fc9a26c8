"""Products, counts and the places of extremes."""

import numpy as np
import pytest

import opwire
from opwire import prims
from opwire.prims import dtypes
from tests.kernels.guarded import assert_agrees_with_reference, random_array, run_tuned

SHAPES = [(5,), (19, 1), (21, 700), (700, 21), (3, 40, 1100)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int64, np.int32])
def test_running_extremes_with_ties_and_nans(shape, dtype):
    rng = np.random.default_rng(0)
    for axis in range(len(shape)):
        x = random_array(rng, shape, dtype)
        x[...] = np.round(x)
        if x.dtype.kind == "f":
            x[rng.random(shape) < 0.02] = np.nan
        for largest in (True, False):
            assert_agrees_with_reference(prims.running_extreme, x, axis=axis, largest=largest)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex64, np.complex128])
def test_products(shape, dtype):
    rng = np.random.default_rng(1)
    for axis in range(len(shape)):
        x = random_array(rng, shape, dtype)
        x[...] = 1 + x * (1 + 2j if x.dtype.kind == "c" else 1) / 100
        assert_agrees_with_reference(prims.reduce_prod, x, axes=(axis,))
    assert_agrees_with_reference(prims.reduce_prod, x.copy(), axes=tuple(range(len(shape))))


@pytest.mark.parametrize("shape", [(5,), (19, 2), (3, 37), (21, 300), (13, 7, 3), (2, 40, 35)])
def test_running_totals_take_their_terms_in_order(shape):
    rng = np.random.default_rng(2)
    for dtype in (np.float16, dtypes.bfloat16, np.float32, np.float64, np.int32, np.int64):
        x = random_array(rng, shape, dtype)
        x[...] = 1 + x / 8 if x.dtype in dtypes.FLOATING else 2 * x + 1
        wide = x.astype(np.float64) if x.dtype in dtypes.FLOATING else x
        for axis in range(len(shape)):
            for primitive, ufunc in (
                (prims.cumulative_sum, np.add),
                (prims.cumulative_prod, np.multiply),
            ):
                expected = ufunc.accumulate(wide, axis, wide.dtype).astype(
                    dtypes.accumulator(x.dtype)
                )
                assert (
                    run_tuned(primitive, x, axis=axis)[0].tobytes()
                    == expected.astype(dtype).tobytes()
                )


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_signed_range(dtype):
    ends = np.array(7, np.int64), np.array(-3, np.int64)
    (got,) = run_tuned(prims.arange, *ends, length=70, dtype=np.dtype(dtype))
    assert got.tolist() == list(range(7, -203, -3))


def test_an_unsigned_running_sum_wraps():
    x = np.full(9, 2**63 + 1, np.uint64)
    assert_agrees_with_reference(prims.cumulative_sum, x, axis=0)


@pytest.mark.parametrize("share", [0.001, 0.5, 1])
@pytest.mark.parametrize("spare", [-100, 0, 100])
def test_positions_of_true_elements(share, spare):
    mask = np.random.default_rng(0).random((301, 997)) < share
    for x in (mask, mask.T):
        assert_agrees_with_reference(prims.flat_nonzero, x, count=int(mask.sum()) + spare)


def test_a_product_whose_strands_overflow():
    x = np.tile(np.array([2.0**100, 2.0**-100], np.float32), 1000)
    assert run_tuned(prims.reduce_prod, x, axes=(0,))[0] == 1


@pytest.mark.parametrize("size", [2**17 + 1, 2**24, 2**24 + 1])
def test_counts_are_exact(size):
    with opwire.connect("embedded"):
        count = opwire.count_nonzero(opwire.ones(size, dtype=opwire.uint8))
        assert (count.dtype, int(count)) == (np.int64, size)
