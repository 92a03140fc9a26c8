"""Large calls that are cut into pieces give what the reference kernel gives for the whole."""

import numpy as np
import pytest

from opwire import float64, int32, int64, prims
from opwire_kernels.cpu.pieces import LEAST_CUT
from tests.kernels.guarded import assert_agrees_with_reference, random_array, run_tuned

SHAPES = [(LEAST_CUT + 77,), (3, 100_003), (601, 523), (2, 3, 70, 701), (90_001, 3)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_elementwise_calls_broadcast(shape):
    rng = np.random.default_rng(len(shape))
    x, row = random_array(rng, shape, float64), random_array(rng, shape[-1:], float64)
    column = random_array(rng, (*shape[:-1], 1), float64)
    assert_agrees_with_reference(prims.multiply, row, column, looseness=0)
    assert_agrees_with_reference(prims.where, x > 0, np.array(2.0), x, looseness=0)
    assert_agrees_with_reference(prims.rsqrt, x + 1j, order=tuple(range(x.ndim))[::-1], looseness=0)
    assert_agrees_with_reference(prims.cast, 100 * x, dtype=int32)


@pytest.mark.parametrize(("shape", "axis"), [((601, 1523), 0), ((601, 1523), 1), ((9, 90, 701), 1)])
def test_calls_along_an_axis(shape, axis):
    x = random_array(np.random.default_rng(axis), shape, float64)
    assert_agrees_with_reference(prims.reduce_sum, (9 * x).astype(int64), axes=(axis,))
    assert_agrees_with_reference(prims.argmax, x, axis=axis)
    assert_agrees_with_reference(prims.cumulative_sum, x, axis=axis, looseness=0)
    assert_agrees_with_reference(prims.argsort, x, axis=axis, descending=True, count=5)


@pytest.mark.parametrize("place", [0, -1])
def test_an_error_in_any_piece_is_raised(place):
    exponents = np.ones(LEAST_CUT, int64)
    exponents[place] = -1
    with pytest.raises(ValueError, match="negative"):
        run_tuned(prims.pow, np.array(2), exponents)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", [float64, int64])
def test_argsort_of_wide_keys_keeps_ties_in_order(dtype, descending):
    x = np.random.default_rng(0).integers(-200, 200, (300, 1000)).astype(dtype)
    (order,) = run_tuned(prims.argsort, x, axis=1, descending=descending, count=1000)
    np.testing.assert_array_equal(order, np.argsort(-x if descending else x, stable=True))
