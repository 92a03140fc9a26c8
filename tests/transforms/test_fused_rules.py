"""Rules of primitives that the operator table reaches only in float32 and narrower."""

from functools import partial
from typing import get_args

import numpy as np
import pytest

import opwire
from opwire import int32, prims
from opwire.array_api.dispatch import bind
from opwire.prims.activations import Activation
from tests.transforms.checks import check_derivatives

T, X, ALPHA = np.random.default_rng(0).standard_normal((3, 4, 5))


@pytest.mark.parametrize("primitive", [prims.leaky_relu, prims.elu])
def test_activations(embedded, primitive):
    check_derivatives(lambda *inputs: [bind(primitive, *inputs)], [X, ALPHA[0]])


@pytest.mark.parametrize("function", get_args(Activation))
def test_activation_jacobian(embedded, function):
    jacobian = partial(bind, prims.activation_jacobian, function=function)
    x = 1 + abs(X) if function in ("log", "sqrt") else X
    check_derivatives(lambda *inputs: [jacobian(*inputs)], [T, x, ALPHA[0]])


def test_csr_matmul(embedded):
    pattern = [opwire.asarray(x, dtype=int32) for x in ([2, 0, 2, 1, 3], [0, 3, 3, 5])]
    check_derivatives(lambda values, b: [bind(prims.csr_matmul, values, *pattern, b)], [T[0], X])
