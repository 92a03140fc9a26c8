"""How the transforms are called, how they compose, and what they refuse."""

from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwire
from opwire import (
    asarray,
    grad,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    stop_gradient,
    value_and_grad,
    vjp,
    vmap,
)
from opwire.array_api import dispatch, reading

pytestmark = pytest.mark.usefixtures("embedded")

Pair = namedtuple("Pair", "left right")
MATRIX = np.arange(6.0).reshape(2, 3)


def test_grad_keeps_the_tree_and_the_dtypes():
    def loss(tree, *, scale):
        return (tree["pair"].left * tree["list"][0]).sum() * scale

    tree = {"pair": Pair(np.float32([1, 2]), 5.0), "list": [3.0, None]}
    value, found = value_and_grad(loss)(tree, scale=2)
    assert value.item() == 18
    assert found["pair"].left.dtype == opwire.float32
    assert [x.tolist() for x in found["pair"]] == [[6, 6], 0]
    assert found["list"] == [6, None]


def test_argnums_and_aux():
    def function(x, name, y):
        return x * y * y, {"name": name, "sum": x + y}

    (dy, dx), aux = grad(function, (-1, 0), has_aux=True)(2.0, "n", 3.0)
    assert (dy, dx, aux) == (12, 9, {"name": "n", "sum": 5})
    assert value_and_grad(function, 2, has_aux=True)(2.0, "n", 3.0) == ((18, aux), 12)
    assert jvp(lambda x: function(x, "n", 3.0), (2.0,), (1.0,), has_aux=True) == (18, 9, aux)
    value, pullback, kept = vjp(lambda x: function(x, "n", 3.0), 2.0, has_aux=True)
    assert (value, pullback(1.0), pullback(2.0), kept) == (18, (9,), (18,), aux)


def test_dicts_are_matched_by_key():
    assert jvp(lambda d: d["a"] - d["b"], [{"a": 1.0, "b": 1.0}], [{"b": 1.0, "a": 5.0}]) == (0, 4)


def test_complex_conventions():
    assert_allclose(grad(lambda z: abs(z) ** 2)(3 + 4j), 6 - 8j)
    assert_allclose(grad(opwire.sin, holomorphic=True)(3 + 4j), np.cos(3 + 4j))


def test_vmap_axes():
    def function(tree, y, *, z):
        return {"sum": tree["a"] + tree["b"][0] + y + z, "fixed": y * 2, "number": 7}

    mapped = vmap(function, ({"b": None, "a": -1}, None), {"sum": 1, "fixed": None, "number": 0})
    found = mapped({"a": MATRIX, "b": [10]}, asarray(100), z=np.arange(3))
    assert_array_equal(found["sum"], MATRIX + 110 + np.arange(3))
    assert (found["fixed"].tolist(), found["number"].tolist()) == (200, [7, 7, 7])
    assert vmap(lambda: opwire.ones(2), axis_size=3)().shape == (3, 2)
    assert vmap(lambda row: opwire.sin(row[::-1]).max())(np.zeros((0, 2))).shape == (0,)


def test_python_control_flow():
    def function(x):
        while x < 10:
            x = x * x
        return x if x.item() > 0 else -x

    assert (grad(function)(2.0), grad(function)(4.0)) == (32, 8)


def forward(function):
    return lambda x: jvp(function, (x,), (1.0,))[1]


def taylor(function):
    return lambda x: opwire.jet(function, (x,), ([1.0],))[1][0]


@pytest.mark.parametrize("outer", [grad, forward, taylor])
@pytest.mark.parametrize("inner", [grad, forward, taylor])
def test_nested_derivatives_keep_their_perturbations_apart(outer, inner):
    assert outer(lambda x: x * inner(lambda y: x + y)(1.0))(2.0) == 1
    assert outer(lambda x: x * inner(lambda y: x * y * y)(x))(2.0) == 24
    points = np.array([0.5, 1.5])
    assert_allclose(vmap(outer(inner(grad(opwire.sin))))(points), -np.cos(points))
    assert_allclose(
        outer(lambda s: vmap(inner(opwire.sin))(points * s).sum())(1.0), -points @ np.sin(points)
    )
    assert outer(inner(lambda x: x * x * stop_gradient({"x": x})["x"]))(3.0) == 6


def test_stop_gradient_keeps_the_batch():
    def loss(x):
        return vmap(lambda row: row * stop_gradient(row[::-1]))(x).sum()

    assert_array_equal(grad(loss)(MATRIX), MATRIX[:, ::-1])
    assert grad(lambda x: x * asarray(stop_gradient(x).numpy()))(3.0) == 3


def test_nested_vmap_with_a_closure():
    found = vmap(lambda a: vmap(lambda b: a * b)(MATRIX[1]))(MATRIX[:, 1])
    assert_array_equal(found, np.outer(MATRIX[:, 1], MATRIX[1]))


@pytest.mark.parametrize("jacobian", [jacfwd, jacrev])
def test_jacobians(jacobian):
    def function(x, s):
        return {"y": MATRIX @ x * s, "s": s * s}, s + 1

    found, aux = jacobian(function, (0, 1), has_aux=True)(np.ones(3), 2.0)
    assert [x.tolist() for x in found["y"]] == [(2 * MATRIX).tolist(), [3, 12]]
    assert ([x.tolist() for x in found["s"]], aux) == ([[0, 0, 0], 4], 3)


def test_hessian():
    found = hessian(lambda x: ((MATRIX @ x) ** 2).sum())(np.ones(3))
    assert_allclose(found, 2 * MATRIX.T @ MATRIX)


def test_vmap_neither_loops_nor_reads(monkeypatch):
    def calls(size):
        made.clear()
        loss = grad(lambda w, x, i: opwire.tanh(w @ x)[i].max())
        vmap(loss, (None, 0, 0))(MATRIX, opwire.ones((size, 3)), opwire.zeros((size, 2), "int64"))
        return len(made)

    made, prepare = [], dispatch.prepare
    monkeypatch.setattr(dispatch, "prepare", lambda *a, **k: made.append(a) or prepare(*a, **k))
    monkeypatch.delattr(reading, "download")
    assert calls(2) == calls(50)


def test_the_current_context_need_not_be_the_tensors():
    def loss(x):
        y = x**2
        y[...] = opwire.maximum(y, 1.0)
        z = y * 1
        z[...] = 0
        return (y + z)[asarray([0, 0], device=x.device)].sum()

    x = asarray(MATRIX + 2)
    with opwire.connect("embedded"):
        found = vmap(grad(loss))(x)
    assert (found.device, found.tolist()) == (x.device, [[8, 0, 0], [20, 0, 0]])


REFUSED = [
    (lambda: grad(opwire.sin)(1), TypeError, "grad: an input has dtype int64"),
    (lambda: grad(opwire.sin)("1"), TypeError, "an input is a str"),
    (lambda: grad(opwire.sin)(MATRIX), TypeError, r"shape \(2, 3\); expected a scalar"),
    (lambda: grad(opwire.sin)(1j), TypeError, "holomorphic=True"),
    (lambda: grad(opwire.argmax)(MATRIX), TypeError, "the result has dtype int64"),
    (lambda: grad(lambda x: 2.0)(1.0), TypeError, "returned a float"),
    (lambda: grad(lambda x: (x, x))(1.0), TypeError, "has_aux=True"),
    (lambda: grad(opwire.sin, has_aux=True)(1.0), TypeError, "expected a pair"),
    (lambda: grad(opwire.sin, 1)(1.0), TypeError, "argnums is 1"),
    (lambda: grad(opwire.add, (0, -2))(1.0, 1.0), ValueError, "at most once"),
    (lambda: grad(lambda x: asarray(x.numpy()))(1.0), TypeError, "derivative would be lost"),
    (lambda: jvp(opwire.sin, 1.0, 1.0), TypeError, "expected a tuple"),
    (lambda: jvp(opwire.sin, (MATRIX,), (1.0,)), ValueError, r"of shape \(2, 3\)"),
    (lambda: jvp(opwire.sin, (1.0,), (np.float32(1),)), TypeError, "expected a float64"),
    (lambda: jvp(opwire.sin, (1.0,), (1.0, 1.0)), ValueError, "expected a sequence of 1"),
    (lambda: vjp(opwire.sin, 1.0)[1]((1.0,)), TypeError, "the cotangent holds a tuple"),
    (lambda: opwire.jet(opwire.add, (1.0, 1.0), ([1.0], [])), ValueError, r"lengths \[1, 0\]"),
    (lambda: vmap(opwire.add)(MATRIX, MATRIX.T), ValueError, r"sizes \[2, 3\]"),
    (lambda: vmap(opwire.sin, None)(MATRIX), ValueError, "maps no argument"),
    (lambda: vmap(opwire.sin, 2)(MATRIX), ValueError, "in_axes 2 is out of range"),
    (lambda: vmap(opwire.sin, (0, 0))(MATRIX), ValueError, "in_axes has a sequence of 2"),
    (lambda: vmap(opwire.sin, 0, None)(MATRIX), ValueError, "varies over the batch"),
    (lambda: vmap(lambda x: x if x[0] else -x)(MATRIX), TypeError, "opwire.where"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSED, ids=[row[2] for row in REFUSED])
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
