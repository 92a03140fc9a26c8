"""Pooling and resampling in each float type and layout, against the reference kernels."""

import ml_dtypes
import numpy as np
import pytest

from opwire import prims
from tests.kernels.guarded import assert_agrees_with_reference

pytestmark = [
    pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]),
    pytest.mark.parametrize("order", [None, (0, 2, 3, 1)]),
    pytest.mark.parametrize("shape", [(2, 3, 9, 53), (1, 21, 18, 7), (2, 77, 7, 11)]),
]


def image(shape, dtype, order):
    x = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    return x.transpose(order).copy().transpose(np.argsort(order)) if order else x


def test_pooling(shape, dtype, order):
    x, padding = image(shape, dtype, order), ((1, 0), (1, 1))
    for stride in (1, 2, 3):
        attrs = {"window": (2, 4), "stride": (stride,) * 2, "padding": padding, "dilation": (1, 1)}
        assert_agrees_with_reference(prims.max_pool, x, order=order, **attrs)
        assert_agrees_with_reference(prims.avg_pool, x, order=order, counted=padding, **attrs)


def test_resampling(shape, dtype, order):
    x = image(shape, dtype, order)
    for mode in ("nearest", "linear", "area"):
        for extents in ((2, 3), (19, 37)):
            attrs = {"extents": extents, "mode": mode, "align_corners": False, "zooms": (0.0, 0.0)}
            assert_agrees_with_reference(prims.resample, x, order=order, **attrs)
