"""Kernels whose other tests need PyTorch, so that each instruction set and build runs them too."""

import numpy as np

from opwire import float32, float64, prims
from tests.kernels.guarded import assert_agrees_with_reference, run_tuned


def normal(*shapes, dtype=float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def test_attention_backward():
    t, query, key, value = normal((2, 4, 21, 9), (2, 4, 21, 19), (2, 2, 37, 19), (2, 2, 37, 9))
    inputs = query, key, value, np.zeros((1, 1), np.int64), np.arange(17, 38)[None]
    saved = run_tuned(prims.attention, *inputs, scale=0.25)
    assert_agrees_with_reference(
        prims.attention_backward, t, *saved, *inputs, scale=0.25, looseness=4
    )


def test_adam_step():
    var, m, v, grad = normal(*[(5, 67)] * 4)
    numbers = map(np.array, (0.9, 0.999, 1e-8, 0.01, 0.5, 0.1, 0.99))
    assert_agrees_with_reference(prims.adam_step, var, m, v * v, grad, *numbers, nesterov=True)


def test_recurrences_and_their_cotangents():
    steps, batch, hidden = 4, 3, 19
    for cell, gates, states in (("tanh", 1, 1), ("gru", 3, 1), ("lstm", 4, 2)):
        width = gates * hidden
        shapes = (steps, batch, width), (states, batch, hidden), (hidden, width), (width,)
        projected, initial, weight, bias = (x / 4 for x in normal(*shapes))
        attrs = {"cell": cell, "slope": 0.0, "reset_first": False, "reverse": False}
        inputs = projected, initial, weight, bias
        assert_agrees_with_reference(prims.recur, *inputs, looseness=4, **attrs)
        saved = run_tuned(prims.recur, *inputs, **attrs)
        inputs = *normal(saved[0].shape), weight, *saved
        assert_agrees_with_reference(prims.recur_cotangent, *inputs, looseness=4, **attrs)


def test_deformable_convolution():
    attrs = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1), "groups": 1}
    for dtype in (float32, float64):
        inputs = normal((2, 6, 5, 7), (2, 3, 2, 3, 3, 5, 7), (19, 6, 3, 3), (19,), dtype=dtype)
        assert_agrees_with_reference(prims.deform_conv, *inputs, looseness=4, **attrs)


def test_regions():
    x, pooled = normal((2, 19, 9, 11), (2, 19, 2, 3))
    regions = np.array([[0, 1.25, 0.5, 6, 7], [1, -0.5, 2, 13, 4.5]], float32)
    attrs = {"method": "bilinear", "samples": 2, "looseness": 4}
    assert_agrees_with_reference(prims.roi_pool, x, regions, bins=(2, 3), **attrs)
    assert_agrees_with_reference(prims.roi_spread, pooled, regions, shape=x.shape, **attrs)


def test_boxes():
    rng = np.random.default_rng(0)
    corners, sides = rng.integers(1, 9, (2, 37, 2))
    boxes = np.hstack([corners, corners + sides]).astype(float32)
    attrs = {"over": "union", "margin": 0.0, "epsilon": 0.0}
    assert_agrees_with_reference(prims.box_overlap, boxes, boxes[:19], **attrs)
    inputs = boxes, *normal((37,)), np.array(0.3, float32), np.array(-1, float32)
    assert_agrees_with_reference(prims.nms, *inputs, limit=37, inclusive=True)
