"""Broadcast operands and extents of 1, which shuffling and reversing strides does not reach."""

import numpy as np
import pytest

from opwire import bfloat16, float32, prims
from opwire.prims.reduction import reduced_shape
from opwire.prims.window import window_positions
from tests.kernels.guarded import assert_agrees_with_reference
from tests.kernels.test_layouts_and_pairs import laid_out, whole_numbers
from tests.kernels.test_nn_backward import sliding

SEEDS = range(25)


def odd(rng, shape, dtype):
    """Whole numbers, often with the channels last, and often repeated along some axes."""
    held = [1 if rng.random() < 0.15 else extent for extent in shape]
    array = whole_numbers(rng, held, dtype)
    if len(shape) > 2 and rng.random() < 0.5:
        array = laid_out(array, (0, *range(2, len(shape)), 1))
    return np.broadcast_to(array, shape)


def geometry(rng):
    extents, _, window, attrs = sliding(rng)
    if rng.random() < 0.5:
        spans = zip(window, attrs["dilation"], attrs["padding"], strict=True)
        extents = tuple(max((taps - 1) * gap + 1 - sum(pair), 1) for taps, gap, pair in spans)
    return extents, window_positions(extents, window, **attrs), window, attrs


@pytest.mark.parametrize("seed", SEEDS)
def test_normalization(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(int(n) for n in rng.permutation([40, 17, *rng.choice([1, 2, 3], seed % 3)]))
    axes = tuple(a for a, n in enumerate(shape) if n == 40 or (n < 17 and rng.random() < 0.5))
    x, t = (odd(rng, shape, float32) for _ in "xt")
    kept = reduced_shape(shape, axes)
    weight, bias, mean = (odd(rng, kept, float32) for _ in "wbm")
    variance = np.broadcast_to(np.float32(4), kept)
    if seed % 2:
        weight, bias = (np.broadcast_to(each, shape) for each in (weight, bias))
    attrs = {"axes": axes, "eps": 1.0, "looseness": 10}
    assert_agrees_with_reference(prims.normalize, x, weight, bias, center=True, **attrs)
    operands = (t, x, mean, variance, weight)
    assert_agrees_with_reference(
        prims.normalize_jacobian, *operands, center=True, transposed=seed % 4 < 2, **attrs
    )
    if seed % 2:
        mean = np.broadcast_to(mean, shape)
    assert_agrees_with_reference(prims.standardize_transpose, t, x, mean, variance, **attrs)


@pytest.mark.parametrize("seed", SEEDS)
def test_pooling(seed):
    rng = np.random.default_rng(seed)
    extents, positions, window, attrs = geometry(rng)
    planes = (rng.integers(1, 3), rng.choice([1, 8, 19]))
    x, y = (odd(rng, (*planes, *each), float32) for each in (extents, positions))
    attrs["window"] = window
    assert_agrees_with_reference(prims.avg_pool, x, counted=attrs["padding"], **attrs)
    assert_agrees_with_reference(prims.max_pool, x, **attrs)
    assert_agrees_with_reference(prims.max_pool_scatter, x, y, **attrs)


@pytest.mark.parametrize("dtype", [float32, bfloat16])
@pytest.mark.parametrize("seed", SEEDS)
def test_products(seed, dtype):
    rng = np.random.default_rng(seed)
    extents, positions, window, attrs = geometry(rng)
    if seed % 5 == 0:  # a window that covers its input
        ones = (1,) * len(window)
        extents, positions = window, ones
        attrs.update(padding=((0, 0),) * len(window), dilation=ones)
    batch, groups, channels, filters = *rng.integers(1, 3, 2), *rng.choice([1, 2, 6, 8], 2)
    x = odd(rng, (batch, groups * channels, *extents), dtype)
    y = odd(rng, (batch, groups * filters, *positions), dtype)
    weight = odd(rng, (groups * filters, channels, *window), dtype)
    attrs.update(groups=int(groups), looseness=0)
    assert_agrees_with_reference(prims.conv, x, weight, **attrs)
    assert_agrees_with_reference(prims.conv_transpose, y, weight, extents=extents, **attrs)
    assert_agrees_with_reference(prims.conv_weight_gradient, x, y, window=window, **attrs)
    depth, stacks = rng.choice([2, 34]), [(), (1,), (1, 1), (2, 1)]
    a = odd(rng, (*stacks[seed % 4], 17, depth), dtype)
    b = odd(rng, (*stacks[seed % 3], depth, 18), dtype)
    assert_agrees_with_reference(prims.matmul, a, b, looseness=0)
