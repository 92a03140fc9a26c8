"""Derivatives at values that the table's random samples never reach."""

import numpy as np
import pytest

import opwire
from opwire import nn


@pytest.mark.parametrize("extreme", [opwire.max, opwire.min])
def test_nans_share_the_gradient_of_an_extreme(extreme):
    x = opwire.asarray([1.0, np.nan, 3.0, np.nan])
    np.testing.assert_array_equal(opwire.grad(extreme)(x).numpy(), [0, 0.5, 0, 0.5])


@pytest.mark.parametrize("dtype", [opwire.float32, opwire.float64])
def test_the_slope_of_the_tanh_gelu_far_out(dtype):
    x = opwire.asarray([-np.inf, -1e20, 1e20, np.inf], dtype)
    slopes = opwire.grad(lambda x: nn.gelu(x, approximate="tanh").sum())(x)
    np.testing.assert_array_equal(slopes.numpy(), [0, 0, 1, 1])
