"""Each tuned kernel against the reference one, on seeded random shapes, strides and dtypes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import special

from opwire import bfloat16, complex64, complex128, float16, float32, float64, prims
from opwire.prims.dtypes import accumulator
from opwire_kernels.cpu import native
from opwire_kernels.cpu.fused.ops import is_mapped
from tests.kernels.guarded import assert_agrees_with_reference, layout_of, random_array, run_tuned

seeds = pytest.mark.parametrize("seed", range(40))


def setting(seed, second=float32):
    return np.random.default_rng(seed), (float32, second, float16, bfloat16)[seed % 4]


def some_shape(rng, most=150_000):
    while True:
        shape = tuple(
            rng.choice([1, 2, 3, 7, 16, 33, 130, 1500, 70_000], rng.integers(1, 5)).tolist()
        )
        if np.prod(shape, dtype=float) <= most:
            return shape


def some_axes(rng, shape):
    return tuple(axis for axis in range(len(shape)) if rng.random() < 0.6)


def broadcastable(rng, shape):
    return tuple(extent if rng.random() < 0.6 else 1 for extent in shape)


def some_order(rng, rank):
    return tuple(rng.permutation(rank).tolist()) if rng.random() < 0.2 else None


def geometry(rng, longest):
    rank = rng.integers(1, 4)
    window, stride, dilation = (tuple(rng.integers(1, top, rank).tolist()) for top in (5, 4, 3))
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(window, dilation, strict=True)]
    padding = tuple(tuple(rng.integers(0, span + 1, 2).tolist()) for span in spans)
    extents = [
        max(span - sum(pair), 1) + int(rng.integers(longest ** (1 / rank)))
        for span, pair in zip(spans, padding, strict=True)
    ]
    return extents, window, {"stride": stride, "padding": padding, "dilation": dilation}


@seeds
def test_elementwise(seed):
    rng, dtype = setting(seed, float64)
    shape = some_shape(rng, 40_000)
    x, y = random_array(rng, shape, dtype), random_array(rng, broadcastable(rng, shape), dtype)
    for primitive in prims.ELEMENTWISE:
        count = primitive.rule.__code__.co_argcount
        inputs = (x,) if count == 1 else (x, y) if seed % 3 else (y, x)
        if primitive is prims.pow:  # its kernel takes one exponent
            inputs = (x, np.array(seed % 4 + 0.5 * (seed % 3), dtype))
        if is_mapped(primitive, list(map(layout_of, inputs))):
            assert_agrees_with_reference(primitive, *inputs, order=some_order(rng, len(shape)))


def softplus(x):
    return np.logaddexp(x, 0)


@pytest.mark.parametrize(
    ("primitive", "exact", "relative"),
    [
        (prims.exp, np.exp, 2e-7),
        (prims.tanh, np.tanh, 4e-7),
        (prims.sigmoid, special.expit, 4e-7),
        (prims.softplus, softplus, 5e-7),
        (prims.silu, lambda x: x * special.expit(x), 5e-7),
        (prims.mish, lambda x: x * np.tanh(softplus(x)), 5e-7),
        (prims.gelu, lambda x: x * special.ndtr(x), 1e-5),
    ],
)
def test_functions_keep_their_relative_accuracy_everywhere(primitive, exact, relative):
    sizes = np.concatenate([np.geomspace(1e-30, 85, 50_000), np.linspace(0, 85, 50_000)])
    x = np.concatenate([sizes, -sizes]).astype(float32)
    np.testing.assert_allclose(
        run_tuned(primitive, x)[0], exact(x.astype(float64)), relative, 1e-37
    )


@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_casts_round_every_value_as_numpy_does(dtype):
    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        wide = every.astype(float32)
        np.testing.assert_array_equal(run_tuned(prims.cast, every, dtype=float32)[0], wide)
        ties = np.concatenate([wide[:-1] / 2 + wide[1:] / 2, float32.type([65520, 3.4e38])])
        near = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        (got,) = run_tuned(prims.cast, near, dtype=dtype)
        np.testing.assert_array_equal(got.astype(float32), near.astype(dtype).astype(float32))
        # One step of float64 from a tie, which a trip through float32 would lose.
        ties = ties.astype(float64)
        doubles = np.concatenate([near, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e300]])
        integers = np.concatenate([np.arange(-70_000, 70_000), [2**40 + 1, -(2**63)]])
        for source in (doubles, doubles * 1e-300, integers):
            (got,) = run_tuned(prims.cast, source, dtype=dtype)
            np.testing.assert_array_equal(got.astype(float32), source.astype(dtype).astype(float32))
        held = every[abs(wide) < 2**31]
        for target in (float64, np.dtype("int32"), np.dtype("int64")):
            (got,) = run_tuned(prims.cast, held, dtype=target)
            np.testing.assert_array_equal(got, held.astype(target), strict=True)


@seeds
def test_reductions(seed):
    rng, dtype = setting(seed, float64)
    shape = some_shape(rng, 600_000)
    x, axes = random_array(rng, shape, dtype), some_axes(rng, shape)
    x[...] = abs(x) / 8  # a total that cancels has no relative accuracy to check
    for primitive in (prims.reduce_sum, prims.reduce_mean, prims.reduce_max, prims.reduce_min):
        assert_agrees_with_reference(primitive, x, axes=axes, order=some_order(rng, len(shape)))
    x[tuple(rng.integers(shape))] = np.nan
    assert_agrees_with_reference(prims.reduce_max, x, axes=axes)


@pytest.mark.parametrize("seed", range(16))
def test_complex_numbers_as_pairs_of_reals(seed):
    rng, dtype = np.random.default_rng(seed), (complex64, complex128)[seed % 2]
    shape = some_shape(rng) if seed > 3 else (3, 70_000)
    x = random_array(rng, shape, dtype)
    x[...] = abs(x) + 1j * rng.random(shape)
    assert_agrees_with_reference(prims.negative, x.copy(), looseness=0)
    for primitive in (prims.reduce_sum, prims.reduce_mean):
        assert_agrees_with_reference(primitive, x, axes=some_axes(rng, shape))
        assert_agrees_with_reference(primitive, x, axes=tuple(range(x.ndim)))


@pytest.mark.parametrize("shape", [(20_000_000, 1), (5_000_000, 4)])
def test_long_sums_do_not_drift(shape):
    (mean,) = run_tuned(prims.reduce_mean, np.full(shape, 0.1, float32), axes=(0,))
    np.testing.assert_allclose(mean, 0.1, 1e-6)


@seeds
def test_softmax(seed):
    rng, dtype = setting(seed, float64)
    x = random_array(rng, some_shape(rng), dtype)
    attrs = {"axis": rng.integers(x.ndim), "log": seed % 3 == 0, "order": some_order(rng, x.ndim)}
    if dtype is float16 and x.shape[attrs["axis"]] > 1000:
        attrs["log"] = True  # the weights would be subnormal
    assert_agrees_with_reference(prims.softmax, x, **attrs)


@seeds
def test_normalization(seed):
    rng, dtype = setting(seed, float64)
    shape = some_shape(rng)
    x, order = random_array(rng, shape, dtype), some_order(rng, len(shape))
    mean, variance, weight, bias = (
        random_array(rng, broadcastable(rng, shape), accumulator(dtype)) for _ in range(4)
    )
    attrs = {"axes": some_axes(rng, shape), "center": seed % 3 > 0, "eps": 0.01, "order": order}
    assert_agrees_with_reference(prims.normalize, x, weight, bias, **attrs)
    inputs = (x, mean, abs(variance), weight, bias)
    assert_agrees_with_reference(prims.standardize, *inputs, eps=0.01, order=order)


@pytest.mark.parametrize("seed", range(120))
def test_convolution(seed):
    rng, dtype = setting(seed)
    extents, window, attrs = geometry(rng, rng.choice([30, 400, 9000]))
    groups, channels, filters = (
        rng.choice([1, 1, 3]),
        rng.choice([1, 2, 19]),
        rng.choice([1, 3, 8, 101]),
    )
    x = random_array(rng, (rng.integers(1, 3), groups * channels, *extents), dtype)
    weight = random_array(rng, (groups * filters, channels, *window), dtype)
    bias = [random_array(rng, (groups * filters,), dtype)] * (seed % 3 > 0)
    for operand in (x, weight, *bias):
        operand[...] = np.round(4 * operand)  # whole numbers sum exactly in any order
    attrs.update(groups=groups, order=some_order(rng, x.ndim))
    assert_agrees_with_reference(prims.conv, x, weight, *bias, looseness=0, **attrs)


@pytest.mark.parametrize("seed", range(80))
def test_pooling(seed):
    rng, dtype = setting(seed, float64)
    extents, window, attrs = geometry(rng, rng.choice([30, 9000]))
    x = random_array(rng, (2, rng.integers(1, 9), *extents), dtype)
    x[...] = np.round(16 * x)
    x[tuple(rng.integers(x.shape))] = np.nan
    assert_agrees_with_reference(prims.max_pool, x, window=window, **attrs)
    counted = attrs["padding"] if seed % 3 else ((0, 0),) * len(window)
    assert_agrees_with_reference(prims.avg_pool, x, window=window, counted=counted, **attrs)


@pytest.mark.parametrize("seed", range(80))
def test_matmul(seed):
    rng, dtype = np.random.default_rng(seed), (float32, float64, bfloat16)[seed % 3]
    rows, depth, columns = rng.choice([1, 2, 17, 200], 3)
    batch = tuple(rng.choice([1, 3], rng.integers(3)))
    a = random_array(rng, (*broadcastable(rng, batch), rows, depth), dtype)
    b = random_array(rng, (*broadcastable(rng, batch), depth, columns), dtype)
    assert_agrees_with_reference(prims.matmul, a, b)


def test_results_do_not_depend_on_the_load():
    rng = np.random.default_rng(0)
    x, weight = (
        rng.standard_normal((2, 40, 40, 40), float32),
        rng.standard_normal((60, 40, 3, 3), float32),
    )
    attrs = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1), "groups": 1}

    def bits(_):
        (y,) = run_tuned(prims.conv, x, weight, **attrs)
        (product,) = run_tuned(prims.matmul, y.reshape(120, -1), y.reshape(-1, 120))
        return product.tobytes() + run_tuned(prims.reduce_sum, y, axes=(0, 1, 2, 3))[0].tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(bits, range(24))) == {bits(None)}


@pytest.mark.parametrize("name", native.SUPPORTED[: native.SUPPORTED.index(native.INSTRUCTION_SET)])
def test_plainer_instruction_sets_pass_too(name):
    chosen = "not (plainer or test_shared_interpreter.py)"  # which calls only LAPACK
    command = [sys.executable, "-m", "pytest", "-qx", "-k", chosen, Path(__file__).parent]
    env = {**os.environ, "OPWIRE_INSTRUCTION_SET": name}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
