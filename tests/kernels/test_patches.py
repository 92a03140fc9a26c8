"""The im2col, col2im and addr kernels against the reference ones."""

import numpy as np
import pytest

from opwire import bfloat16, complex128, float16, float32, float64, int8, int32, prims
from tests.kernels.guarded import assert_agrees_with_reference, random_array, run_tuned
from tests.kernels.test_tuned import broadcastable, seeds, setting, some_order


def some_windows(rng):
    rank = rng.integers(1, 3)
    window, stride, dilation = (tuple(rng.integers(1, top, rank).tolist()) for top in (5, 4, 3))
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(window, dilation, strict=True)]
    padding = tuple(tuple(rng.integers(0, span + 2, 2).tolist()) for span in spans)
    if rng.random() < 0.4:  # as many outputs as inputs
        stride, padding = (1,) * rank, tuple((n // 2, (n - 1) // 2) for n in spans)
    extents = tuple(
        max(span - sum(pair), 1) + int(rng.choice([0, 1, 5, 40, 70]))
        for span, pair in zip(spans, padding, strict=True)
    )
    return extents, {"window": window, "stride": stride, "padding": padding, "dilation": dilation}


@pytest.mark.parametrize("dtype", [int8, float16, float32, float64, complex128], ids=str)
def test_im2col(dtype):
    rng = np.random.default_rng(dtype.itemsize)
    for _ in range(60):
        extents, geometry = some_windows(rng)
        x = random_array(rng, (*rng.integers(1, 4, 2), *extents), dtype)
        assert_agrees_with_reference(prims.im2col, x, looseness=0, **geometry)


def test_im2col_moves_bits_unchanged():
    signalling_nan = np.broadcast_to(np.array(0x7F800001, int32), (1, 1, 20))
    attrs = {"window": (2,), "stride": (1,), "padding": ((0, 0),), "dilation": (1,)}
    for x in (signalling_nan, signalling_nan.copy()):
        assert (run_tuned(prims.im2col, x, **attrs)[0] == 0x7F800001).all()


@seeds
def test_col2im(seed):
    rng, dtype = setting(seed)
    extents, geometry = some_windows(rng)
    (like,) = run_tuned(prims.im2col, np.zeros((2, 3, *extents), bfloat16), **geometry)
    columns = random_array(rng, like.shape, dtype)
    assert_agrees_with_reference(prims.col2im, columns, extents=extents, **geometry)


@seeds
def test_addr(seed):
    rng, dtype = setting(seed)
    n, m = rng.choice([1, 3, 70]), rng.choice([1, 15, 16, 130, 2500])
    shapes = [(n, 1), (m,), (), broadcastable(rng, (n, m)), ()][: 5 if seed % 5 else 3]
    arrays = [random_array(rng, shape, dtype) for shape in shapes]
    assert_agrees_with_reference(prims.addr, *arrays, order=some_order(rng, 2), looseness=0)
