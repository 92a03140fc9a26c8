"""The kernels that only some layouts and dtypes reach, against the reference ones."""

import numpy as np
import pytest

from opwire import bfloat16, float16, float32, prims
from opwire.prims.reduction import reduced_shape
from opwire.prims.window import window_positions
from tests.kernels.guarded import assert_agrees_with_reference, random_array, run_tuned
from tests.kernels.test_nn_backward import sliding


def laid_out(array, order):
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


def whole_numbers(rng, shape, dtype):
    """They sum exactly in any order."""
    array = random_array(rng, shape, dtype)
    array[...] = np.round(2 * array)
    return array


@pytest.mark.parametrize("dtype", [float32, float16])
@pytest.mark.parametrize(
    ("shape", "order", "axes", "shared"),
    [
        ((3, 19, 9, 11), (0, 2, 3, 1), (0, 2, 3), (0, 2, 3)),
        ((5000, 37), (0, 1), (0,), (0,)),
        ((40, 1100), (0, 1), (0,), (0,)),
        ((3, 4, 5, 70, 30), (0, 3, 4, 1, 2), (2, 3, 4), (0, 3, 4)),
        ((2, 33, 50), (0, 2, 1), (2,), (0, 2)),
    ],
    ids=["batch", "tall", "wide", "group", "instance"],
)
def test_normalization_down_columns(shape, order, axes, shared, dtype):
    rng = np.random.default_rng(0)
    x, t = (laid_out((3 + rng.standard_normal(shape)).astype(dtype), order) for _ in "xt")
    weight, bias = (random_array(rng, reduced_shape(shape, shared), float32) for _ in "wb")
    for center in (True, False):
        attrs = {"axes": axes, "eps": 1e-3, "center": center}
        assert_agrees_with_reference(prims.normalize, x, weight, bias, order=order, **attrs)
        _, *statistics = run_tuned(prims.normalize, x, weight, bias, **attrs)
        for transposed in (True, False):
            operands = (t, x, *statistics, weight)
            assert_agrees_with_reference(
                prims.normalize_jacobian, *operands, transposed=transposed, **attrs
            )
        assert_agrees_with_reference(
            prims.normalize_backward, *operands, shared=shared, order=order, **attrs
        )
    assert_agrees_with_reference(
        prims.standardize_transpose, t, x, *statistics, axes=shared, eps=1e-3
    )


@pytest.mark.parametrize("seed", range(40))
def test_pooling_with_the_channels_last(seed):
    rng, dtype = np.random.default_rng(seed), (float32, bfloat16)[seed % 4 == 0]
    extents, positions, window, attrs = sliding(rng)
    planes, order = (
        (rng.integers(1, 4), rng.choice([8, 19, 48, 70])),
        (0, *range(2, 2 + len(window)), 1),
    )
    x, y = (
        laid_out(whole_numbers(rng, (*planes, *each), dtype), order)
        for each in (extents, positions)
    )
    attrs["window"] = window
    assert_agrees_with_reference(prims.avg_pool, x, counted=attrs["padding"], order=order, **attrs)
    if seed % 2:
        x[...] = rng.choice([-np.inf, -np.inf, 0, 1, 1, np.nan], x.shape)
    assert_agrees_with_reference(prims.max_pool, x, **attrs)
    assert_agrees_with_reference(prims.max_pool_scatter, x, y, order=order, **attrs)


@pytest.mark.parametrize("dtype", [float32, bfloat16])
@pytest.mark.parametrize("seed", range(15))
def test_convolutions_with_even_sizes_and_long_rows(seed, dtype):
    rng = np.random.default_rng(seed)
    extents, _, window, attrs = sliding(rng)
    extents = (*extents[:-1], extents[-1] + 3000 // int(np.prod(extents[:-1])))
    positions = window_positions(extents, window, **attrs)
    groups, channels, filters = 1 + seed % 2, rng.choice([2, 3, 6, 15]), rng.choice([6, 10])
    x = whole_numbers(rng, (2, groups * channels, *extents), dtype)
    y = whole_numbers(rng, (2, groups * filters, *positions), dtype)
    weight = whole_numbers(rng, (groups * filters, channels, *window), dtype)
    attrs.update(groups=groups, looseness=0)
    assert_agrees_with_reference(prims.conv, x, weight, **attrs)
    assert_agrees_with_reference(prims.conv_transpose, y, weight, extents=extents, **attrs)
    assert_agrees_with_reference(prims.conv_weight_gradient, x, y, window=window, **attrs)


@pytest.mark.parametrize("seed", range(20))
def test_bfloat16_products(seed):
    rng = np.random.default_rng(seed)
    rows, depth, columns = (
        rng.choice([16, 37]),
        rng.choice([2, 50, 700, 77, 769, 9001]),
        rng.choice([16, 133]),
    )
    a = whole_numbers(rng, (2, rows, depth)[seed % 2 :], bfloat16)
    b = whole_numbers(rng, (depth, columns), bfloat16)
    assert_agrees_with_reference(prims.matmul, a, b, looseness=0)
    assert_agrees_with_reference(prims.matmul, a, np.asfortranarray(b), looseness=0)


def test_the_last_of_an_odd_number_of_terms_may_be_infinite():
    a, b = np.ones((64, 33), bfloat16), np.ones((33, 64), bfloat16)
    a[3, -1] = a[4, 0] = b[-1, 5] = np.inf
    np.testing.assert_array_equal(run_tuned(prims.matmul, a, b)[0], a @ b)


@pytest.mark.parametrize("run", [2, 3, 9, 16])
def test_copies_of_short_runs(run):
    x = np.arange(70 * 90 * run, dtype=np.int32).reshape(70, 90, run).swapaxes(0, 1)
    np.testing.assert_array_equal(run_tuned(prims.copy, x)[0], x)
