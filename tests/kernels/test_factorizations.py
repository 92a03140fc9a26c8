"""The tuned factorisations, against NumPy's in double precision or by what they multiply to."""

import numpy as np
import pytest

from opwire import prims
from opwire_kernels.cpu.linalg import lapack
from tests.kernels.guarded import assert_agrees_with_reference, random_array, run_tuned
from tests.operators.table import TOLERANCES, assert_matches

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])


@pytest.fixture(params=[lapack.LARGE_SIDE, 0], ids=["small", "as if large"])
def either_size(request, monkeypatch):
    monkeypatch.setattr(lapack, "LARGE_SIDE", request.param)
    monkeypatch.setattr(lapack, "_LEAST_LU_SIDE", lapack.LEAST_SIDE)
    monkeypatch.setattr(lapack, "THREADS", 1)


def matrices(shape, dtype):
    rng = np.random.default_rng(len(shape))
    x = random_array(rng, shape, dtype)
    if x.dtype.kind == "c":
        x.imag = rng.standard_normal(shape)
    x /= np.sqrt(shape[-1])
    return x


def assert_near(got, expected):
    np.testing.assert_allclose(got, expected, 0, 2 * TOLERANCES[got.dtype])


def assert_orthonormal(columns):
    products = columns.conj().mT @ columns
    assert_near(products, np.broadcast_to(np.eye(columns.shape[-1]), products.shape))


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("stack", [(), (2, 3)])
def test_solutions_and_determinants(stack, dtype):
    x = matrices((*stack, 40, 40), dtype)
    for columns in (1, 50):
        assert_agrees_with_reference(prims.solve, x, matrices((*stack, 40, columns), dtype))
    assert_agrees_with_reference(prims.inv, x)
    x += 3 * np.eye(40)[::-1]
    assert_agrees_with_reference(prims.det, x)
    assert_agrees_with_reference(prims.slogdet, x)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("scale", [6e37, 1e-39])
def test_solutions_and_determinants_at_the_ends_of_float32(scale, dtype):
    x, column = np.split(matrices((2, 40, 41), dtype) * 6 * scale, [40], -1)
    assert_agrees_with_reference(prims.solve, x, column)
    assert_agrees_with_reference(prims.slogdet, x)


@pytest.mark.usefixtures("either_size")
def test_one_large_row_costs_a_solution_no_digits(dtype):
    x, column = matrices((40, 40), dtype), matrices((40, 1), dtype)
    x[2] = x[1] + 1e-4 * x[2]
    x[0], x[:, 0] = 0, 0
    x[0, 0] = 1e12
    (got,) = run_tuned(prims.solve, x, column)
    np.testing.assert_allclose(got, np.linalg.solve(x, column), 1e-6)


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("shape", [(33, 45), (2, 45, 33)])
def test_qr_and_svd(shape, dtype):
    x = matrices(shape, dtype)
    for mode in ("reduced", "complete"):
        q, r = run_tuned(prims.qr, x, mode=mode)
        assert_orthonormal(q)
        assert_near(q @ np.triu(r), x)
        assert not np.tril(r, -1).any()
    for mode in ("reduced", "full"):
        u, values, vh = run_tuned(prims.svd, x, mode=mode)
        assert_orthonormal(u), assert_orthonormal(vh.mT)
        assert_near(u[..., :33] * values[..., None, :] @ vh[..., :33, :], x)
    assert_agrees_with_reference(prims.svd, x, mode="values")


@pytest.mark.usefixtures("either_size")
def test_eigh_reads_the_lower_triangle(dtype):
    x = matrices((2, 35, 35), dtype)
    x = x + x.conj().mT
    lower = np.where(np.tri(35), x, np.nan)
    values, vectors = run_tuned(prims.eigh, lower, vectors=True)
    assert_orthonormal(vectors)
    assert_near(x @ vectors, vectors * values[:, None])
    assert_agrees_with_reference(prims.eigh, lower, vectors=False)


@pytest.mark.usefixtures("either_size")
def test_singular_matrices_and_nan(dtype):
    x, column = matrices((40, 40), dtype), matrices((40, 1), dtype)
    x[:, 3] = 0
    assert run_tuned(prims.slogdet, x) == (0, -np.inf)
    assert run_tuned(prims.det, x) == (0,)
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        run_tuned(prims.solve, x, column)
    x[:, 3] = np.nan
    assert np.isnan(run_tuned(prims.det, x)[0])
    assert np.isnan(run_tuned(prims.solve, x, column)[0]).all()
    with pytest.raises(np.linalg.LinAlgError, match="NaN"):
        run_tuned(prims.svd, x, mode="values")


@pytest.mark.parametrize("n", [1, 2, 5, 16])
def test_stacks_of_tiny_cholesky_factors(n, dtype):
    x = matrices((900, n, n), dtype)
    x = x @ x.conj().mT + np.eye(n, dtype=dtype)
    (got,) = run_tuned(prims.cholesky, np.where(np.tri(n), x, np.nan))
    assert_matches(got, np.linalg.cholesky(x))
    x[0, 0, 0] = np.nan
    assert np.isnan(run_tuned(prims.cholesky, x)[0][0, -1, -1])
    x[-1, -1, -1] = 0
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        run_tuned(prims.cholesky, x)
