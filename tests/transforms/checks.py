"""Oracles for the transforms that use only plain calls: finite differences and loops."""

import math

import numpy as np

import opwire
from opwire import complex128, float64
from opwire.prims import dtypes
from tests.operators.table import assert_matches

STEP = 1e-6


def random_like(rng, x):
    real, imaginary = rng.standard_normal((2, *x.shape))
    return np.asarray(real + 1j * imaginary if x.dtype in dtypes.COMPLEX else real, x.dtype)


def evaluate(function, arrays):
    return [x.numpy() for x in function(*map(opwire.asarray, arrays))]


def assert_close(got, expected, tolerance=1e-6):
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    scale = max(1, np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(got, expected, tolerance, tolerance * scale)


def pairing(firsts, seconds):
    """Cotangents act on tangents with no conjugate, as in JAX."""
    pairs = zip(firsts, seconds, strict=True)
    return np.float64(sum(np.sum(np.asarray(a) * np.asarray(b)).real for a, b in pairs))


def check_derivatives(whole_function, arrays, order=2):
    """jvp against central differences and vjp against jvp; then the same of those two."""

    def function(*tensors):
        return [x for x in whole_function(*tensors) if x.dtype in (float64, complex128)]

    rng = np.random.default_rng(order)
    values = evaluate(function, arrays)
    if not values:
        return
    directions = [random_like(rng, x) for x in arrays]
    weights = [random_like(rng, x) for x in values]
    ahead, behind = (
        evaluate(function, [x + step * dx for x, dx in zip(arrays, directions, strict=True)])
        for step in (STEP, -STEP)
    )
    outputs, tangents = opwire.jvp(function, arrays, directions)
    for output, value, tangent, a, b in zip(outputs, values, tangents, ahead, behind, strict=True):
        assert_close(output, value, 1e-12)
        finite = np.isfinite(value)
        assert_close(tangent.numpy()[finite], (a[finite] - b[finite]) / (2 * STEP))
    cotangents = opwire.vjp(function, *arrays)[1](weights)
    assert [(x.dtype, x.shape) for x in cotangents] == [(x.dtype, x.shape) for x in arrays]
    assert_close(pairing(cotangents, directions), pairing(weights, tangents), 1e-9)
    if order == 1:
        return
    check_derivatives(lambda *xs: opwire.jvp(function, xs, directions)[1], arrays, order - 1)
    check_derivatives(lambda *xs: opwire.vjp(function, *xs)[1](weights), arrays, order - 1)
    for place in range(len(arrays)) if len(arrays) > 1 else ():

        def of_one(x, place=place):
            return function(*map(opwire.asarray, [*arrays[:place], x, *arrays[place + 1 :]]))

        check_derivatives(of_one, [arrays[place]], 1)


def check_jet(function, arrays, order=3):
    """jet against jvp taken `order` times along the same polynomial curve."""
    rng = np.random.default_rng(0)
    series = [[random_like(rng, x) for _ in range(order)] for x in arrays]

    def along_curve(t):
        steps = [t**k / math.factorial(k) for k in range(1, order + 1)]
        moves = [sum(map(opwire.multiply, terms, steps)) for terms in series]
        return function(*map(opwire.add, arrays, moves))

    def derivative(of):
        return lambda t: opwire.jvp(of, (t,), (1.0,))[1]

    found, expected = opwire.jet(function, arrays, series)[1], along_curve
    for k in range(order):
        expected = derivative(expected)
        for terms, wanted in zip(found, expected(0.0), strict=True):
            assert_close(terms[k], wanted, 1e-9)


def variants(array):
    """Three arrays that are as valid as this one: symmetry, order and index ranges all hold."""
    if array.dtype in dtypes.INEXACT:
        return np.stack([array * scale for scale in (1, 0.97, 0.94)]).astype(array.dtype)
    return np.stack([array, np.flip(array), array])


def check_vmap(function, arrays, looseness=1):
    """vmap against a loop, with all inputs batched and with each alone."""
    every = range(len(arrays))
    for batched in {tuple(every), *((place,) for place in every)}:
        stacks = [variants(x) if place in batched else x for place, x in enumerate(arrays)]
        axes = [0 if place in batched else None for place in every]
        looped = [
            evaluate(function, [x[n] if place in batched else x for place, x in enumerate(stacks)])
            for n in range(3)
        ]
        found = evaluate(opwire.vmap(function, axes), stacks)
        for got, rows in zip(found, zip(*looped, strict=True), strict=True):
            assert_matches(got, np.stack(rows), looseness)
