"""Derivatives at ties, zeros and repeated indices, and in 16 bits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwire
from opwire import asarray, grad, jacfwd, jacrev, jvp, nn, prims
from opwire.array_api.dispatch import bind
from tests.transforms.checks import check_derivatives, check_jet, check_vmap

pytestmark = pytest.mark.usefixtures("embedded")

SLOPES = {
    "square at 0": (lambda x: x[0] ** 2, [0], [0]),
    "first power at 0": (lambda x: x[0] ** 1, [0], [1]),
    "zeroth power at 0": (lambda x: x[0] ** 0, [0], [0]),
    "pow(0, 2)": (lambda x: x[0] ** x[1], [0, 2], [0, 0]),
    "negative base": (lambda x: x[0] ** 3, [-2], [12]),
    "abs": (lambda x: abs(x).sum(), [-2, 0, 3], [-1, 0, 1]),
    "relu": (lambda x: nn.relu(x).sum(), [-2, 0, 3], [0, 0, 1]),
    "hypot": (lambda x: opwire.hypot(*x), [0, 0], [0, 0]),
    "logaddexp": (lambda x: opwire.logaddexp(*x), [-np.inf, -np.inf], [0.5, 0.5]),
    "logaddexp with -inf": (lambda x: opwire.logaddexp(*x), [1, -np.inf], [1, 0]),
    "maximum": (lambda x: opwire.maximum(*x), [1, 1], [0.5, 0.5]),
    "minimum with itself": (lambda x: opwire.minimum(x[0], x[0]), [1], [1]),
    "max": (opwire.max, [3, 1, 3], [0.5, 0, 0.5]),
    "prod with a zero": (opwire.prod, [2, 0, 3], [0, 6, 0]),
    "prod with two zeros": (opwire.prod, [0, 5, 0], [0, 0, 0]),
}


@pytest.mark.parametrize("jacobian", [jacfwd, jacrev])
@pytest.mark.parametrize("name", SLOPES)
def test_slopes(name, jacobian):
    function, point, expected = SLOPES[name]
    assert jacobian(function)(np.array(point, float)).tolist() == expected


def test_higher_derivatives_at_zero():
    assert opwire.jet(lambda x: x**2, (0.0,), ([1.0, 0.0, 0.0, 0.0],))[1] == [0, 2, 0, 0]
    assert_array_equal(opwire.hessian(opwire.prod)(np.array([0.0, 5, 0]))[0], [0, 0, 5])
    assert grad(grad(opwire.pow), 1)(2.0, 0.0) == 0.5


@pytest.mark.parametrize(
    "function",
    [
        lambda x: opwire.where(x > 0, opwire.sqrt(x), 1.0),
        lambda x: opwire.maximum(opwire.sqrt(x), 1.0),
        lambda x: opwire.stack([opwire.sqrt(x), asarray(1.0)]).max(),
        lambda x: nn.relu(opwire.sqrt(x) - 1),
    ],
)
def test_an_infinite_tangent_stays_in_the_branch_not_taken(function):
    assert jvp(function, (0.0,), (1.0,))[1] == 0


@pytest.mark.parametrize("mode", ["set", "add", "mul", "min", "max"])
def test_scatter_with_repeated_indices(mode):
    def scatter(x, updates, rows=None, columns=None):
        rows, columns = map(asarray, indices) if rows is None else (rows, columns)
        return [bind(prims.scatter, x, updates, rows, columns, axis=1, mode=mode)]

    rng = np.random.default_rng(0)
    indices = [np.array([[0], [-2], [1]]), np.array([2, 0, -1], np.int32)]
    arrays = [rng.standard_normal((2, 2, 3, 2)), rng.standard_normal((2, 3, 3, 2))]
    if mode == "mul":
        arrays[1][0, :2, 0] = arrays[1][0, 0, 2, 0] = arrays[1][1, 2, 0] = 0
    check_derivatives(scatter, arrays)
    check_jet(scatter, arrays)
    check_vmap(scatter, [*arrays, *indices])


def test_ties_in_a_scatter_share():
    def top(x):
        return bind(prims.scatter, x[:1], x[1:], asarray([0, 0, 0, 0]), axis=0, mode="max")[0]

    assert grad(top)(np.array([2.0, 2, 1, 2, 2])).tolist() == [0.25, 0.25, 0, 0.25, 0.25]


def test_complex_from_parts():
    parts = [np.array([1.0, 2]), np.array(3.0)]
    check_derivatives(lambda *parts: [bind(prims.make_complex, *parts) ** 2], parts)


def test_half_precision_does_not_overflow_on_the_way():
    many = opwire.ones(2**17, opwire.float16)
    for reduction in (opwire.mean, opwire.max):
        assert_array_equal(grad(reduction)(many), np.full(2**17, 2.0**-17, np.float16), strict=True)
    assert grad(lambda x: nn.gelu(x, "tanh"))(np.float16(300)) == 1
    assert_allclose(grad(opwire.atan)(np.float16(300)), 300.0**-2, 1e-2)


@pytest.mark.parametrize(
    "function", [opwire.std, opwire.linalg.norm, lambda x: opwire.linalg.vector_norm(x, ord=3)]
)
def test_roots_of_sums_have_slope_zero_at_zero(function):
    assert_array_equal(grad(function)(np.zeros(3)), np.zeros(3))
