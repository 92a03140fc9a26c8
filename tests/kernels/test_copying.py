"""Copies, conversions, activation slopes and sparse products, beside their reference kernels."""

from itertools import permutations
from typing import get_args

import numpy as np
import pytest

from opwire import bfloat16, float16, float32, int8, int32, prims, uint8
from opwire.prims.activations import Activation
from tests.kernels.guarded import assert_agrees_with_reference, random_array, run_tuned

SHAPES = [(2, 70, 131), (3, 3, 2500), (130, 9, 16), (1, 1, 5), (1, 67, 301)]


@pytest.mark.parametrize("dtype", [int8, float16, bfloat16, float32, int32])
def test_a_copy_keeps_every_bit(dtype):
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        x = np.frombuffer(rng.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)
        for order in permutations(range(3)):
            for view in (x, x[:, ::-1], x[..., ::2].T):
                assert run_tuned(prims.copy, view, order=order)[0].tobytes() == view.tobytes()


@pytest.mark.parametrize("dtype", [int8, uint8, int32])
def test_conversions_to_and_from_integers(dtype):
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        for order in permutations(range(3)):
            x = random_array(rng, shape, float32)
            x *= 200
            assert_agrees_with_reference(prims.saturate, x, dtype=dtype, order=order)
            whole = rng.integers(-100, 100, shape).astype(dtype)
            assert_agrees_with_reference(prims.cast, whole, dtype=float32, order=order)


def test_concat():
    rng = np.random.default_rng(0)
    parts = [random_array(rng, (4, channels, 500), float32) for channels in (30, 1, 17)]
    for order in permutations(range(3)):
        assert_agrees_with_reference(prims.concat, *parts, axis=1, order=order)


@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_activations_comparisons_and_where(dtype):
    rng = np.random.default_rng(0)
    x, t = (random_array(rng, (5, 1100), dtype) for _ in range(2))
    x[0, :8] = [0, -0.0, np.nan, np.inf, -np.inf, 100, -100, 1e-20]
    alpha = random_array(rng, (5, 1), float32)
    for function in get_args(Activation):
        assert_agrees_with_reference(prims.activation_jacobian, t, x, alpha, function=function)
    for primitive in (prims.leaky_relu, prims.elu):
        assert_agrees_with_reference(primitive, x, alpha)
    for primitive in (prims.less, prims.not_equal, prims.greater_equal):
        assert_agrees_with_reference(primitive, x, t)
    assert_agrees_with_reference(prims.where, alpha > 0, x, t)
    assert_agrees_with_reference(prims.where, t > 0, x, t[0])


def test_log_is_within_four_units_in_the_last_place():
    x = np.arange(1, 0x7F800000, 2003, dtype=np.uint32).view(float32)
    expected = np.log(x.astype(float)).astype(float32)
    np.testing.assert_array_max_ulp(run_tuned(prims.log, x)[0], expected, 4)


@pytest.mark.parametrize("columns", [1, 16, 179])
def test_csr_matmul(columns):
    rng = np.random.default_rng(0)
    pointers = np.cumsum([0, *rng.integers(0, 9, 600)]).astype(int32)
    indices = rng.integers(0, 40, pointers[-1]).astype(int32)
    values, b = (random_array(rng, shape, float32) for shape in (indices.shape, (40, columns)))
    assert_agrees_with_reference(prims.csr_matmul, values, indices, pointers, b)


@pytest.mark.parametrize("times", [2, 3, 4, 37])
@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
def test_a_copy_that_repeats_each_element(dtype, times):
    x = np.random.default_rng(0).integers(0, 256, (70, 301, 1)).astype(dtype)
    for source in (x, x[::-1, ::2]):
        repeated = np.broadcast_to(source, (*source.shape[:2], times))
        np.testing.assert_array_equal(run_tuned(prims.copy, repeated)[0], repeated)


@pytest.mark.parametrize(
    ("start", "step", "dtype"),
    [(-5, 3, "i8"), (2**31 - 9, 1, "i4"), (7, -2, "f4"), (0.1, 0.3, "f4"), (1.0, np.inf, "f8")],
)
def test_ranges(start, step, dtype):
    attrs = {"length": 70_001, "dtype": np.dtype(dtype), "looseness": 0}
    # Whole numbers come as uint64, which wraps.
    numbers = [np.array(x).astype("u8" if "i" in dtype else type(x)) for x in (start, step)]
    assert_agrees_with_reference(prims.arange, *numbers, **attrs)
