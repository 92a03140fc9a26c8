from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwire
from opwire import asarray, custom_vjp, grad, vmap

pytestmark = pytest.mark.usefixtures("embedded")

POINTS = np.array([[0.5, 1.0, 2.0], [3.0, -1.0, 0.0]])


@custom_vjp
def scaled_sine(x, scale):
    return opwire.sin(x) * scale


# The slope in x is doubled, so that a test can tell whether the rule was used.
scaled_sine.defvjp(
    lambda x, scale: (scaled_sine(x, scale), (x, scale)),
    lambda kept, g: (2 * opwire.cos(kept[0]) * kept[1] * g, opwire.sin(kept[0]) * g),
)


@partial(custom_vjp, nondiff_argnums=(0,))
def clip_gradient(limit, tree):
    return tree


clip_gradient.defvjp(
    lambda _, tree: (tree, None),
    lambda limit, _, g: ({"a": opwire.clip(g["a"], -limit, limit), "b": None},),
)


def test_the_rule_is_used_at_every_order():
    assert_allclose(scaled_sine(asarray(1.0), scale=3), 3 * np.sin(1))
    assert_allclose(grad(scaled_sine)(1.0, 3), 6 * np.cos(1))
    assert_allclose(grad(grad(scaled_sine))(1.0, 3), -6 * np.sin(1))
    squared = opwire.hessian(lambda x: scaled_sine(x, 1) ** 2)(1.0)
    assert_allclose(squared, 8 * np.cos(1) ** 2 - 4 * np.sin(1) ** 2)


def test_the_rule_survives_vmap_in_either_order():
    mapped = vmap(vmap(scaled_sine, (0, None)), (0, None))
    assert_allclose(mapped(POINTS, asarray(3.0)), 3 * np.sin(POINTS))
    dx, dscale = grad(lambda *args: mapped(*args).sum(), (0, 1))(POINTS, 3.0)
    assert_allclose(dx, 6 * np.cos(POINTS))
    assert_allclose(dscale, np.sin(POINTS).sum())
    assert_allclose(vmap(grad(scaled_sine), (0, None))(POINTS[0], 3.0), 6 * np.cos(POINTS[0]))


def test_trees_and_a_rule_that_is_not_linear():
    def loss(x):
        tree = clip_gradient(1.0, {"a": x, "b": x})
        return (tree["a"] * POINTS + tree["b"]).sum()

    assert_array_equal(grad(loss)(POINTS), POINTS.clip(-1, 1))


def with_rules(fwd, bwd):
    function = custom_vjp(lambda x: fwd(x)[0])
    function.defvjp(fwd, bwd)
    return function


def test_bwd_may_write_to_its_cotangent():
    doubling = with_rules(lambda x: (x, None), lambda _, g: (g.__imul__(2),))
    assert_array_equal(grad(lambda x: (x + doubling(x)).sum())(POINTS), np.full((2, 3), 3))


def test_refusals():
    with pytest.raises(TypeError, match="only a reverse-mode derivative"):
        opwire.jvp(scaled_sine, (1.0, 1.0), (1.0, 1.0))
    with pytest.raises(TypeError, match="call its defvjp"):
        custom_vjp(opwire.sin)(1.0)
    with pytest.raises(TypeError, match="expected a tuple with a cotangent"):
        grad(with_rules(lambda x: (x, None), lambda _, g: g))(1.0)
    with pytest.raises(ValueError, match=r"expected a float64 tensor of shape \(2, 3\)"):
        grad(with_rules(lambda x: (x.sum(), None), lambda _, g: (g,)))(POINTS)
    with pytest.raises(TypeError, match="not among its differentiable arguments"):
        grad(lambda w: with_rules(lambda x: (x * w, None), lambda _, g: (g,))(w))(1.0)
    with pytest.raises(RuntimeError, match="wrote to an argument"):
        grad(with_rules(lambda x: (x.fill(0), None), lambda _, g: (g,)))(1.0)
