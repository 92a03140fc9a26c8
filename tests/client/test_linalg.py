"""What the operator table cannot say: failures, singular points and einsum at large."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opwire
from opwire import linalg


@pytest.mark.parametrize("function", [linalg.inv, linalg.cholesky, lambda x: linalg.solve(x, x)])
def test_a_singular_matrix_fails_that_call_alone(context, function):
    with pytest.raises(opwire.LinAlgError):
        function(opwire.ones((2, 2))).numpy()
    assert function(opwire.eye(2)).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["svdvals", "eigvalsh", "eigvals", "pinv", "matrix_rank"])
def test_iterative_factorisations_refuse_what_is_not_finite(embedded, name, value):
    with pytest.raises(opwire.LinAlgError, match="expected finite values"):
        getattr(linalg, name)(opwire.full((4, 4), value)).numpy()


@pytest.mark.parametrize(
    "function", [linalg.det, linalg.inv, lambda x: linalg.qr(x).R, opwire.grad(linalg.det)]
)
def test_direct_factorisations_pass_nan_on(embedded, function):
    assert np.isnan(function(opwire.full((3, 3), np.nan)).numpy()).any()


def test_the_gradient_of_a_zero_determinant_is_the_cofactors(embedded):
    gradient = opwire.grad(linalg.det)(opwire.arange(1.0, 10).reshape(3, 3))
    np.testing.assert_allclose(gradient, [[-3, 6, -3], [6, -12, 6], [-3, 6, -3]])
    gradient = opwire.grad(linalg.det)(opwire.asarray([[1.0, 2], [3, 6]]))
    np.testing.assert_allclose(gradient, [[6, -3], [-2, 1]])


@pytest.mark.parametrize(
    "values", [lambda x: linalg.eigh(x)[0], lambda x: linalg.svd(x)[1], linalg.svdvals]
)
def test_repeated_values_have_a_gradient_while_the_vectors_go_unused(embedded, values):
    np.testing.assert_allclose(opwire.grad(lambda x: values(x).sum())(opwire.eye(3)), np.eye(3))


@pytest.mark.parametrize("factor", [linalg.svd, lambda x: linalg.qr(x, mode="complete")])
def test_columns_that_only_fill_out_a_basis_have_no_derivative(embedded, factor):
    with pytest.raises(TypeError, match="has no derivative"):
        opwire.grad(lambda x: factor(x)[0].sum())(opwire.eye(3, 2))


def test_an_ill_conditioned_fit_keeps_a_small_residual(embedded):
    points = np.linspace(0, 1, 50)
    a, b = np.vander(points, 15), np.exp(points)
    assert np.abs(a @ linalg.lstsq(a, b).solution.numpy() - b).max() < 1e-10


def test_diagonal_is_a_view_and_einsum_is_not(embedded):
    x = opwire.zeros((2, 2))
    opwire.diagonal(x)[...] = 1
    opwire.einsum("ii->i", x)[...] = 2
    assert x.tolist() == [[1, 0], [0, 1]]


@given(st.lists(st.text("abcd", max_size=3), min_size=1, max_size=4), st.data())
def test_einsum_agrees_with_numpy(embedded, terms, data):
    labels = data.draw(st.permutations(sorted(set("".join(terms)))))
    output = "".join(labels[: data.draw(st.integers(0, len(labels)))])
    dtype, rng = data.draw(st.sampled_from([np.int64, np.bool_])), np.random.default_rng(0)
    arrays = []
    for term in terms:
        broadcast = data.draw(st.sampled_from("abcd--"))
        shape = [1 if c == broadcast else 2 + "abcd".index(c) % 2 for c in term]
        arrays.append(rng.integers(-1, 3, shape).astype(dtype))
    subscripts = ",".join(terms) + data.draw(st.sampled_from(["", "->" + output]))
    got = opwire.einsum(subscripts, *arrays).numpy()
    np.testing.assert_array_equal(got, np.einsum(subscripts, *arrays), strict=True)
