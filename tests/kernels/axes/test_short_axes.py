"""Kernels for short innermost axes, and for long lines, against NumPy in higher precision."""

import ml_dtypes
import numpy as np
import pytest

import opwire
from opwire import prims
from tests.kernels.guarded import random_array, run_tuned
from tests.operators.table import assert_matches

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
ITEMS = [np.uint8, np.int16, np.int32, np.int64]


def short_shapes(rng, count, size=6000):
    """Each has one long axis, anywhere among short ones."""
    for _ in range(count):
        short = [int(np.exp(rng.uniform(0.7, 3.7))) for _ in range(rng.integers(1, 4))]
        yield tuple(rng.permutation([*short, size // np.prod(short) + 2]).tolist())


def scaled(rng, shape, dtype):
    x = random_array(rng, shape, dtype)
    x[...] = rng.integers(0, 100, shape)
    return x


@pytest.mark.parametrize("dtype", [*FLOATS, np.int32, np.int64])
def test_broadcasts(dtype):
    rng = np.random.default_rng(0)
    for shape in short_shapes(rng, 40):
        x, y = (scaled(rng, s, dtype) for s in (shape, [rng.choice([1, n]) for n in shape]))
        np.testing.assert_array_equal(run_tuned(prims.subtract, x, y)[0], x - y)
        np.testing.assert_array_equal(run_tuned(prims.less, y, x)[0], y < x)


@pytest.mark.parametrize("dtype", ITEMS)
def test_permutations_and_flips(dtype):
    rng = np.random.default_rng(1)
    for shape in short_shapes(rng, 40):
        x = scaled(rng, shape, dtype)
        for view in (x.transpose(rng.permutation(x.ndim)), np.flip(x, rng.integers(x.ndim))):
            np.testing.assert_array_equal(run_tuned(prims.copy, view)[0], view)


@pytest.mark.parametrize("dtype", ITEMS)
@pytest.mark.parametrize("width", [1, 2, 3, 7, 13, 40, 100])
def test_concatenation_of_short_rows(dtype, width):
    x = np.random.default_rng(2).integers(0, 100, (1501, 2 * width)).astype(dtype)
    parts = np.broadcast_to(dtype(7), (1501, 2)), x[::-1, :width], x[:, width:].copy()
    (joined,) = run_tuned(prims.concat, *parts, axis=1)
    np.testing.assert_array_equal(joined, np.concatenate(parts, 1))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("width", [1, 2, 7])
def test_padding_of_short_rows(dtype, width):
    x = np.random.default_rng(2).integers(1, 100, (7001, 5, width)).astype(dtype)
    widths = [(0, 0), (1, 2), (2, 1)]
    with opwire.connect("embedded"):
        padded = opwire.pad(opwire.asarray(x)[::-1], widths).numpy()
    assert padded.tobytes() == np.pad(x[::-1], widths).tobytes()


@pytest.mark.parametrize("dtype", FLOATS)
def test_reductions(dtype):
    rng = np.random.default_rng(3)
    for shape in [*short_shapes(rng, 50), *short_shapes(rng, 4, 200_000)]:
        x = random_array(rng, shape, dtype)
        axes = tuple(sorted(set(rng.integers(x.ndim, size=2).tolist())))
        x[...] = abs(x)  # so that no sum cancels
        exact = x.astype(np.float64)
        expected = exact.mean(axes, keepdims=True).astype(dtype)
        assert_matches(run_tuned(prims.reduce_mean, x, axes=axes)[0], expected)
        x[tuple(rng.integers(shape))] = np.nan
        largest = run_tuned(prims.reduce_max, x, axes=axes)[0].astype(np.float64)
        np.testing.assert_array_equal(largest, x.astype(np.float64).max(axes, keepdims=True))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_fused_reductions_have_the_bits_of_unfused_ones(dtype):
    rng = np.random.default_rng(4)
    with opwire.connect("embedded"):
        for shape in short_shapes(rng, 12, 150_000):
            axes = tuple(set(rng.integers(len(shape), size=2).tolist()))
            x = opwire.asarray(rng.standard_normal(shape).astype(dtype))
            center = opwire.mean(x, axes, keepdims=True)
            kept = opwire.square(x - center)
            fused = opwire.sum(opwire.square(x - center), axes)
            assert fused.numpy().tobytes() == opwire.sum(kept, axes).numpy().tobytes()


@pytest.mark.parametrize("length", [67, 128, 300])
def test_fused_reductions_of_many_rows(length):
    x = np.random.default_rng(8).integers(-99, 99, (1100, length)).astype(np.float32)
    with opwire.connect("embedded"):
        there = opwire.asarray(x)
        np.testing.assert_array_equal(opwire.sum(abs(there), 1).numpy(), abs(x).sum(1))
        np.testing.assert_array_equal(opwire.max(there[::-1, 1:], 1).numpy(), x[::-1, 1:].max(1))


LINES = [(900, 3, 1), (70, 47, 1), (70, 5, 7), (9, 333, 1), (3, 9001, 1), (1, 70_001, 1)]
LINES += [(8, 8195, 1), (21, 102, 1)]
LINES += [(5, 67, 2), (2, 30_011, 3), (3, 5, 301), (2, 77, 45), (1, 401, 270), (2, 3, 50)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", LINES)
def test_softmax(dtype, shape):
    rng = np.random.default_rng(5)
    x = random_array(rng, shape, dtype)
    x[-1, : shape[1] * 2 // 3, -1] = -np.inf
    for special in (1, np.nan, np.inf, None):
        if special is None:
            x[0, :, 0] = -np.inf
        else:
            x[0, -1, 0] = special
        with np.errstate(invalid="ignore", divide="ignore"):
            wide = x.astype(np.float64).astype(np.longdouble)
            exact = wide - np.log(np.exp(wide).sum(1, keepdims=True))
        exact[0, :, 0] += 0 if special == 1 else np.nan
        for log, expected in ((True, exact), (False, np.exp(exact))):
            (got,) = run_tuned(prims.softmax, x, axis=1, log=log)
            info = ml_dtypes.finfo(dtype)
            rtol = float(info.eps) * (1 if info.bits == 16 else 16)
            atol = rtol if log else float(info.smallest_subnormal)
            np.testing.assert_allclose(got.astype(np.float64), np.float64(expected), rtol, atol)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 5), (1500, 3), (333, 17), (100, 64)])
@pytest.mark.parametrize("center", [True, False])
def test_normalization_of_short_rows(dtype, shape, center):
    rng, wide = np.random.default_rng(6), np.promote_types(dtype, np.float32)
    x, weight = rng.standard_normal(shape).astype(dtype), random_array(rng, shape[1:], wide)
    attrs = {"axes": (1,), "eps": 0.01, "center": center}
    results = run_tuned(prims.normalize, x, weight, np.array(0.5, wide), **attrs)
    mean = x.astype(np.float64).mean(1, keepdims=True) * center
    variance = np.square(x - mean).mean(1, keepdims=True)
    expected = (x - mean) / np.sqrt(variance + 0.01) * weight + 0.5, mean, variance
    for got, exact in zip(results, expected, strict=True):
        assert_matches(got, exact.astype(got.dtype))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_reductions_of_integers(dtype):
    rng, limits = np.random.default_rng(7), np.iinfo(dtype)
    for shape in [*short_shapes(rng, 30, 20_000), *short_shapes(rng, 4, 300_000)]:
        x = random_array(rng, shape, dtype)
        x[...] = rng.integers(limits.min, limits.max, shape)
        axes = tuple(sorted(set(rng.integers(x.ndim, size=2).tolist())))
        for primitive, ufunc in {prims.reduce_sum: np.add, prims.reduce_max: np.maximum}.items():
            expected = ufunc.reduce(x, axes, dtype, keepdims=True)
            np.testing.assert_array_equal(run_tuned(primitive, x, axes=axes)[0], expected)
        expected = x.min(axes, keepdims=True)
        np.testing.assert_array_equal(run_tuned(prims.reduce_min, x, axes=axes)[0], expected)
