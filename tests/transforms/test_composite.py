"""A primitive's traits are safe by default, and a composite form stands in for what it lacks."""

import numpy as np
import pytest

import opwire
from opwire import prims
from opwire.array_api.dispatch import COMPOSITES, bind, bind_all
from opwire.prims import dtypes
from opwire.prims.core import PRIMITIVES, Kind, Primitive
from opwire.prims.layout import Spec
from opwire.prims.work import one_pass
from opwire.transforms.batching import BATCH_RULES
from opwire.transforms.forward import JVP_RULES
from opwire.transforms.rules.composite import composite

X = np.linspace(-2, 3, 12).reshape(3, 4)
W = np.array([1.0, -2.0, 0.5, 3.0])


def rule(x: Spec, weight: Spec, *, power: int):
    return x, Spec(dtypes.int64, x.shape[:-1]), x


@pytest.fixture
def fused():
    """A primitive that no server has a kernel for: (x ** power · weight, argmax, x)."""
    defined = Primitive("weighted_power", rule, work=one_pass)
    composite(defined)(lambda x, weight, *, power: (x**power * weight, opwire.argmax(x, -1), x))
    yield lambda *inputs, **attrs: bind_all(defined, inputs, {"power": 3, **attrs})
    del PRIMITIVES[defined.name], COMPOSITES[defined], JVP_RULES[defined], BATCH_RULES[defined]


@pytest.mark.parametrize("run", [lambda f: f, opwire.compile], ids=["eager", "compiled"])
def test_it_runs_without_a_kernel(fused, remote, run):
    x, w = opwire.asarray(X), opwire.asarray(W)
    y, largest, same = run(fused)(x, w)
    same += 1
    np.testing.assert_allclose(y, X**3 * W)
    assert largest.tolist() == [3, 3, 3]
    np.testing.assert_array_equal(x, X)


def test_the_first_result_has_the_order_asked_for(fused, embedded):
    y, _, _ = fused(opwire.asarray(X), opwire.asarray(W), order=(1, 0))
    assert y.strides == (1, 3)
    np.testing.assert_allclose(y, X**3 * W)


def test_it_has_every_transform(fused, embedded):
    x, w = opwire.asarray(X), opwire.asarray(W)

    def total(x, w):
        y, _, same = fused(x, w)
        return (y + same).sum()

    slopes = 3 * X**2 * W + 1
    np.testing.assert_allclose(opwire.grad(total)(x, w), slopes)
    np.testing.assert_allclose(opwire.vmap(opwire.grad(total), (0, None))(x, w), slopes)
    np.testing.assert_allclose(opwire.vmap(total, (None, 0))(x[0], x), X @ X[0] ** 3 + X[0].sum())
    np.testing.assert_allclose(opwire.hessian(total)(x[0], w), np.diag(6 * X[0] * W))
    _, terms = opwire.jet(lambda x: fused(x, w)[0], (x,), ([opwire.ones_like(x), 0 * x],))
    np.testing.assert_allclose(terms[1], 6 * X * W)


def test_the_server_refuses_a_primitive_that_has_no_kernel(fused, embedded):
    assert "weighted_power" not in embedded.primitives
    embedded.primitives |= {"weighted_power"}
    with pytest.raises(opwire.NotFoundError, match="weighted_power has no kernel"):
        fused(opwire.asarray(X), opwire.asarray(W))[0].numpy()


def test_a_primitive_must_declare_its_work():
    with pytest.raises(TypeError, match="does not declare its work"):
        Primitive("undeclared", rule)
    assert "undeclared" not in PRIMITIVES


def test_a_primitive_does_not_run_in_place_unless_it_says_so():
    assert not PRIMITIVES.pop(Primitive("plain", rule, kind=Kind.ELEMENTWISE).name).in_place


@pytest.mark.parametrize("slots", [[5, -1, 0, 5], [-1] * 4])
def test_the_slots_and_bags_of_a_device_without_their_kernels(embedded, slots):
    cache = opwire.arange(12.0).reshape(2, 3, 2)
    rows, slots = -opwire.arange(8.0).reshape(4, 2), opwire.asarray(slots, opwire.int64)
    calls = {
        prims.gather_slots: (cache, slots),
        prims.scatter_slots: (cache, rows, slots),
        prims.embedding_bag: (cache.reshape(6, 2), rows[2:], slots.reshape(2, 2)),
    }
    expected = [bind(primitive, *inputs).tolist() for primitive, inputs in calls.items()]
    embedded.primitives -= {primitive.name for primitive in calls}
    with opwire.profile() as profile:
        assert [bind(primitive, *x).tolist() for primitive, x in calls.items()] == expected
    assert "scatter" in profile.operators()
