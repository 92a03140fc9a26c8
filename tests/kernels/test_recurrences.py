"""Substitution in triangular systems, and the CTC recurrence."""

import numpy as np
import pytest

import opwire
from opwire import bfloat16, complex64, complex128, float32, float64, prims
from opwire.array_api.dispatch import bind
from tests.kernels.guarded import assert_agrees_with_reference, random_array


@pytest.mark.parametrize("dtype", [bfloat16, float32, float64, complex64, complex128], ids=str)
def test_triangular_systems(dtype):
    rng = np.random.default_rng(0)
    for _ in range(30):
        rows, columns = int(rng.choice([1, 5, 150])), int(rng.choice([1, 3, 200]))
        stacks = [(), (3,), (2, 1)]
        a = random_array(rng, (*stacks[rng.integers(3)], rows, rows), dtype)
        b = random_array(rng, (*stacks[rng.integers(3)], rows, columns), dtype)
        upper, unit = map(bool, rng.integers(2, size=2))
        a[...] = a * (1 + 1j if dtype.kind == "c" else 1) / (8 * rows) + 2 * np.eye(rows)
        unread = np.tri(rows, k=unit - 1, dtype=bool)
        a[..., unread if upper else unread.T] = np.nan
        assert_agrees_with_reference(prims.solve_triangular, a, b, upper=upper, unit=unit)


@pytest.mark.parametrize("unit", [False, True])
@pytest.mark.parametrize("upper", [False, True])
def test_triangular_systems_have_the_derivatives_of_full_ones(embedded, upper, unit):
    def substituted(a, b):
        return bind(prims.solve_triangular, a, b, upper=upper, unit=unit)

    def factorised(a, b):
        read = opwire.triu(a, k=int(unit)) if upper else opwire.tril(a, k=-unit)
        return opwire.linalg.solve(read + opwire.eye(4) * unit, b)

    rng = np.random.default_rng(0)
    a, b, t = (opwire.asarray(rng.random(x) + 1) for x in ((3, 4, 4), (4, 2), (3, 4, 2)))
    for got, expected in zip(
        *(opwire.vjp(f, a, b)[1](t) for f in (substituted, factorised)), strict=True
    ):
        np.testing.assert_allclose(got.numpy(), expected.numpy(), 1e-10, 1e-12)


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
@pytest.mark.parametrize("states", [1, 2, 3, 16, 17, 61])
def test_ctc_paths(states, dtype):
    rng = np.random.default_rng(states)
    emitted = random_array(rng, (50, 9, states), dtype)
    emitted -= 6
    emitted[3, 1, -1], emitted[7, 2], emitted[40, 3, 0] = -np.inf, -np.inf, np.nan
    skips = rng.choice([0, -np.inf], (1, 9, states)).astype(dtype)
    assert_agrees_with_reference(prims.ctc_paths, emitted, skips)
