"""The tuned backward and interpolation kernels against the reference ones, on random geometry."""

from typing import get_args

import numpy as np
import pytest

from opwire import bfloat16, float16, float32, float64, prims
from opwire.prims.dtypes import accumulator
from opwire.prims.layout import dense
from opwire.prims.normalization import SoftmaxForm
from opwire.prims.reduction import reduced_shape
from opwire.prims.resampling import ResamplingMode
from opwire.prims.window import window_positions
from opwire_kernels.table import TUNED
from tests.kernels.guarded import assert_agrees_with_reference, layout_of, random_array, run_tuned


def draws(count, second=float32):
    """Seeded generators, each with a dtype that is mostly float32."""
    for seed in range(count):
        yield np.random.default_rng(seed), (float32, second, float16, float32, bfloat16)[seed % 5]


def numbers(rng, low, high, count):
    return tuple(rng.integers(low, high + 1, count).tolist())


def sliding(rng):
    """The input's extents, the output's, the window and the rest of the geometry."""
    rank = int(rng.integers(1, 4))
    window, stride, dilation = (numbers(rng, 1, most, rank) for most in (4, 3, 3))
    padding = tuple(numbers(rng, 0, 4, 2) for _ in range(rank))
    spare = numbers(rng, 0, (0, 150, 40, 9)[rank], rank)
    extents = tuple(
        max((taps - 1) * gap + 1 - sum(pair), 1) + more
        for taps, gap, pair, more in zip(window, dilation, padding, spare, strict=True)
    )
    positions = window_positions(extents, window, stride, padding, dilation)
    return extents, positions, window, {"stride": stride, "padding": padding, "dilation": dilation}


def check_convolution(rng, dtype, batch, groups, channels, filters, geometry):
    extents, positions, window, attrs = geometry
    x = random_array(rng, (batch, groups * channels, *extents), dtype)
    y = random_array(rng, (batch, groups * filters, *positions), dtype)
    weight = random_array(rng, (groups * filters, channels, *window), dtype)
    bias = random_array(rng, (groups * channels,), dtype)
    # Operands of one sign keep sums away from zero, where no relative error is bounded.
    operands = (y, weight, bias) if rng.random() < 0.5 else (abs(y), abs(weight))
    attrs = {"groups": groups, **attrs}
    assert_agrees_with_reference(prims.conv_transpose, *operands, extents=extents, **attrs)
    np.abs(x, out=x)
    np.abs(y, out=y)
    assert_agrees_with_reference(prims.conv_weight_gradient, x, y, window=window, **attrs)


def test_convolution():
    for rng, dtype in draws(120):
        sizes = (*numbers(rng, 1, 3, 2), *numbers(rng, 1, 8, 2))
        check_convolution(rng, dtype, *sizes, sliding(rng))


@pytest.mark.parametrize(
    ("batch", "groups", "channels", "filters", "extent", "step"),
    [(3, 1, 70, 50, 30, 1), (5, 1, 3, 20, 70, 2), (2, 16, 1, 1, 80, 1), (1, 2, 100, 3, 5, 2)],
)
def test_convolution_over_many_tasks(batch, groups, channels, filters, extent, step):
    attrs = {"stride": (step, step), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}
    geometry = ((extent,) * 2, window_positions((extent,) * 2, (3, 3), **attrs), (3, 3), attrs)
    check_convolution(np.random.default_rng(0), float32, batch, groups, channels, filters, geometry)


def test_pooling():
    for rng, dtype in draws(120, float64):
        (extents, positions, window, attrs), planes = sliding(rng), numbers(rng, 1, 6, 2)
        x, y = (random_array(rng, (*planes, *each), dtype) for each in (extents, positions))
        if rng.random() < 0.5:
            x[...] = rng.choice([-np.inf, -np.inf, 0, 1, 1, np.nan], x.shape)
        y += 4
        assert_agrees_with_reference(prims.max_pool_scatter, x, y, window=window, **attrs)
        places = np.broadcast_to(np.arange(x[0, 0].size).reshape(extents), x.shape)
        for values in (places, random_array(rng, x.shape, dtype)):
            assert_agrees_with_reference(
                prims.max_pool_gather, x, values, window=window, looseness=0, **attrs
            )
        sizes = numbers(rng, 1, 12, len(window))
        assert_agrees_with_reference(prims.adaptive_argmax, x, extents=sizes)
        counted = attrs["padding"] if rng.random() < 0.5 else ((0, 0),) * len(window)
        assert_agrees_with_reference(
            prims.avg_pool_transpose, y, extents=extents, window=window, counted=counted, **attrs
        )


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("taps", [1, 2, 3, 5])
@pytest.mark.parametrize("width", [7, 33, 112, 150])
@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_max_pooling_without_dilation(dtype, width, taps, step):
    rng, window = np.random.default_rng(width), (taps, taps)
    attrs = {"stride": (step, step), "padding": ((1, 1), (width % 3, 1)), "dilation": (1, 1)}
    x = rng.integers(-3, 3, (2, 5, 9, width)).astype(dtype)
    x[0, 3, 4, :4], x[1, 1, 2, 5] = -np.inf, np.nan
    positions = window_positions(x.shape[2:], window, **attrs)
    y = rng.integers(1, 9, (2, 5, *positions)).astype(dtype)
    assert_agrees_with_reference(prims.max_pool_scatter, x, y, window=window, looseness=0, **attrs)


@pytest.mark.parametrize("mode", get_args(ResamplingMode))
@pytest.mark.parametrize("primitive", [prims.resample, prims.resample_transpose], ids=str)
def test_resampling(primitive, mode):
    for rng, dtype in draws(30, float64):
        rank = int(rng.integers(1, 4))
        source, extents = (numbers(rng, 1, (0, 200, 60, 16)[rank], rank) for _ in range(2))
        x = random_array(rng, (*numbers(rng, 1, 7, 2), *source), dtype)
        x += 4
        zooms = tuple(rng.choice([0, 0, 0.7, 2.5], rank).tolist())
        attrs = {"mode": mode, "align_corners": bool(rng.integers(2)), "zooms": zooms}
        assert_agrees_with_reference(primitive, x, extents=extents, **attrs)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("dtype", [float16, float32, float64], ids=str)
def test_resampling_copies_only_what_it_reads(dtype, mode):
    x = (np.random.default_rng(0).random((180, 200, 3, 4)) + 4).astype(dtype)[..., ::2].T
    attrs = {"extents": (3, 5), "mode": mode, "align_corners": False, "zooms": (0.0, 0.0)}
    assert_agrees_with_reference(prims.resample, x, **attrs)
    plan = TUNED[prims.resample](layout_of(x), out=dense(dtype, (2, 3, 3, 5)), **attrs)
    assert plan.scratch + plan.temporaries < x.nbytes // 10


def uneven_shape(rng):
    """One axis is long enough to cross the kernels' blocks."""
    shape = list(numbers(rng, 4, 7, rng.integers(1, 4)))
    shape[rng.integers(len(shape))] = int(rng.choice([17, 70, 300, 1100, 4500]))
    return tuple(shape)


@pytest.mark.parametrize("form", get_args(SoftmaxForm))
def test_softmax(form):
    for rng, dtype in draws(30, float64):
        shape = uneven_shape(rng)
        axis = int(rng.integers(len(shape)))
        t, y = (random_array(rng, shape, dtype) for _ in range(2))
        chances = rng.uniform(0.5, 1.5, shape) / shape[axis]
        y[...] = chances if form == "plain" else np.log(chances)
        assert_agrees_with_reference(prims.softmax_jacobian, t, y, axis=axis, form=form)


def test_normalization():
    for rng, dtype in draws(80, float64):
        shape = uneven_shape(rng)
        axes, shared = (tuple(np.flatnonzero(rng.random(len(shape)) < 0.6).tolist()) for _ in "ab")
        t, x = (random_array(rng, shape, dtype) for _ in range(2))
        mean, variance, weight = (
            rng.uniform(0.5, 2, reduced_shape(shape, each)).astype(accumulator(dtype))
            for each in (axes, axes, shared)
        )
        flags = {name: bool(rng.integers(2)) for name in ("center", "transposed")}
        assert_agrees_with_reference(
            prims.normalize_jacobian, t, x, mean, variance, weight, axes=axes, eps=1e-3, **flags
        )
        t += 1
        assert_agrees_with_reference(
            prims.standardize_transpose, t, x, mean, variance, axes=shared, eps=1e-3
        )
        attrs = {"axes": axes, "shared": shared, "eps": 1e-3, "center": flags["center"]}
        assert_agrees_with_reference(
            prims.normalize_backward, t, x, mean, variance, weight, **attrs
        )


@pytest.mark.parametrize("offset", [0, 0.9, 2.5, 1e3])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_variance_is_accurate_whatever_the_mean(axis, offset):
    x = (offset + np.random.default_rng(0).standard_normal((300, 200))).astype(float32)
    one = np.ones((), float32)
    _, _, variance = run_tuned(prims.normalize, x, one, one, axes=(axis,), eps=0.0, center=True)
    np.testing.assert_allclose(variance, x.var(axis, np.float64, keepdims=True), rtol=3e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_variance_is_finite_where_only_the_squares_overflow(axis):
    x, one = np.full((64, 64), 2.0**70, float32), np.ones((), float32)
    _, _, variance = run_tuned(prims.normalize, x, one, one, axes=(axis,), eps=1.0, center=True)
    assert not variance.any()
