"""Elementwise results, casts and layers lie in memory as their operands do."""

import numpy as np
import pytest

import opwire
from opwire import nn

VALUES = np.random.default_rng(0).standard_normal((2, 8, 5, 6)).astype(np.float32)
CHANNELS_LAST = np.ascontiguousarray(VALUES.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def channels_last():
    return opwire.asarray(VALUES).transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: x + x,
        lambda xp, x: 2 / x,
        lambda xp, x: xp.exp(x[::-1]),
        lambda xp, x: x.astype(xp.float64),
        lambda xp, x: x.astype(x.dtype),
        lambda xp, x: x.astype(xp.int32) * x[0, :, :1, :1],
        lambda xp, x: xp.where((x > 0) & xp.logical_not(x > 1), x, 0),
        lambda xp, x: xp.clip(x, -1, 1),
        lambda xp, x: x.T**2 - x.T,
        lambda xp, x: x + x.copy(),
    ],
)
def test_results_have_numpys_strides(function):
    got, expected = function(opwire, channels_last()), function(np, CHANNELS_LAST)
    assert got.strides == tuple(step // expected.itemsize for step in expected.strides)
    np.testing.assert_allclose(got.numpy(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "layer",
    [
        nn.relu,
        nn.gelu,
        nn.leaky_relu,
        nn.instance_norm,
        lambda x: nn.group_norm(x, 2),
        lambda x: nn.batch_norm(x, None, None, training=True),
        lambda x: nn.batch_norm(x, np.zeros(8), np.ones(8)),
        lambda x: nn.max_pool2d(x, 2),
        lambda x: nn.avg_pool2d(x, 2),
    ],
)
def test_layers_keep_the_channels_last(layer):
    got = layer(channels_last())
    assert got.strides[1] == 1
    np.testing.assert_allclose(got.numpy(), layer(opwire.asarray(VALUES)).numpy(), atol=1e-5)


def test_a_transform_writes_to_and_views_such_a_result():
    def function(x):
        total = opwire.asarray(VALUES).T + 1
        total[0] += (x.T * x.T)[1]
        return total.reshape(-1)[:80].sum()

    expected = np.zeros_like(VALUES)
    expected[..., 1] = 2 * VALUES[..., 1]
    np.testing.assert_allclose(opwire.grad(function)(opwire.asarray(VALUES)).numpy(), expected)
