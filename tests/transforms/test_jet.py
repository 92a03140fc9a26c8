import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opwire
from opwire import jet
from opwire.array_api import dispatch

pytestmark = pytest.mark.usefixtures("embedded")


def composite(xp, x):
    return xp.exp(xp.sin(x)) / xp.log(2 + xp.tanh(x)) + xp.asin(x / 3) * x**1.5


def derivatives(x, order):
    return jet(lambda x: composite(opwire, x), (x,), ([1.0] + [0.0] * (order - 1),))[1]


def test_order_eight_matches_cauchy_integrals():
    radius, points = 0.4, 128
    values = composite(np, 0.9 + radius * np.exp(2j * np.pi * np.arange(points) / points))
    terms = np.fft.fft(values).real / points
    expected = [terms[k] * math.factorial(k) / radius**k for k in range(1, 9)]
    assert_allclose([x.item() for x in derivatives(0.9, 8)], expected, 1e-9)


def test_the_work_is_polynomial_in_the_order(monkeypatch):
    def calls(order):
        made.clear()
        derivatives(0.9, order)
        return len(made)

    made, prepare = [], dispatch.prepare
    monkeypatch.setattr(dispatch, "prepare", lambda *a, **k: made.append(a) or prepare(*a, **k))
    assert calls(16) < 2**3 * calls(8)


def test_trees_constants_and_writes():
    def function(tree):
        y = opwire.zeros(2)
        y[1] = tree["a"] * tree["b"]
        return y, opwire.floor(tree["a"])

    series = [[{"a": 1.0, "b": 2.0}, {"b": 1.0, "a": 0.0}]]
    (y, _), (terms, flat) = jet(function, [{"a": 3.0, "b": 5.0}], series)
    assert [x.tolist() for x in (y, *terms)] == [[0, 15], [0, 11], [0, 7]]
    assert flat == [0, 0]
