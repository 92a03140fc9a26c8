"""8-bit floats are stored, moved and converted, and nothing computes in them."""

import contextlib
import math

import numpy as np
import pytest

import opwire
from opwire.array_api.catalog import served_functions
from opwire.prims import dtypes

EVERY_BYTE = np.arange(256, dtype=np.uint8)
each_float8 = pytest.mark.parametrize("dtype", sorted(dtypes.FLOAT8, key=str), ids=str)


def decoded(byte, dtype):
    """From the formats' definitions."""
    fraction_bits, bias = (3, 7) if dtype is opwire.float8_e4m3fn else (2, 15)
    exponent, fraction = divmod(byte & 127, 2**fraction_bits)
    size = (fraction / 2**fraction_bits + bool(exponent)) * 2.0 ** (max(exponent, 1) - bias)
    if byte & 127 == 127 or (exponent == 31 and fraction):
        size = math.nan
    elif exponent == 31:
        size = math.inf
    return -size if byte & 128 else size


def bits(x):
    return np.asarray(x).view(np.uint8).tolist()


@each_float8
def test_conversions(context, dtype):
    values = np.array([decoded(byte, dtype) for byte in range(256)])
    x = opwire.asarray(EVERY_BYTE.view(dtype))
    for wide in sorted(dtypes.INEXACT, key=str):
        widened = x.astype(wide)
        np.testing.assert_array_equal(widened.numpy().real.astype("f8"), values)
        np.testing.assert_array_equal(widened.astype(dtype).numpy().astype("f8"), values)
    ladder = values[:128][np.isfinite(values[:128])]
    halfway = opwire.asarray((ladder[:-1] + ladder[1:]) / 2, opwire.float32).astype(dtype)
    assert bits(halfway) == [n + n % 2 for n in range(len(ladder) - 1)]
    assert opwire.asarray([-3, 8]).astype(dtype).astype(opwire.int32).tolist() == [-3, 8]


@each_float8
@pytest.mark.parametrize("rows", [2, 1200])
def test_moves_keep_every_bit(context, dtype, rows):
    def moved(xp, x):
        y = xp.concat([x, x[::-1]]).T.copy()
        y[1:3] = y[5:7]
        y[xp.asarray([9, 0])] = y[10]
        y[4, 0] = 0
        picked = xp.where(xp.arange(256) % 3 == 0, x, x[0, 7])
        return y, x[xp.asarray([1, 0, 1])], x[:, xp.asarray([255, 3])], picked, xp.tile(x, (1, 2))

    source = np.tile(EVERY_BYTE, (rows, 1)) + np.arange(rows).astype("u1")[:, None]
    results = moved(opwire, opwire.asarray(source.view(dtype)))
    for result, expected in zip(results, moved(np, source), strict=True):
        assert result.dtype is dtype
        np.testing.assert_array_equal(result.numpy().view("u1"), expected)


@each_float8
def test_making_and_reading(embedded, dtype):
    x = opwire.full(2, 1.5, dtype)
    x[1] = -0.25
    assert (x.tolist(), x[0].item()) == ([1.5, -0.25], 1.5)
    assert repr(x) == f"Tensor([ 1.5 , -0.25], dtype={dtype})"
    assert bits(opwire.zeros(2, dtype)) == [0, 0]
    assert opwire.finfo(dtype).max == (448 if dtype is opwire.float8_e4m3fn else 57344)
    scaled = opwire.compile(lambda w, scale: w.astype(opwire.float32) * scale)
    assert scaled(x, opwire.asarray(2.0)).tolist() == [3, -0.5]
    assert opwire.grad(lambda s: (x.astype(s.dtype) * s).sum())(opwire.asarray(1.0)).item() == 1.25


@pytest.mark.parametrize(
    "compute",
    [
        *(opwire.sum, opwire.mean, opwire.sin, opwire.sort, opwire.isnan, opwire.nan_to_num),
        lambda x: x + x,
        lambda x: x * 2.0,
        lambda x: x @ opwire.ones(2),
        lambda x: x.__iadd__(1),
        lambda x: opwire.arange(3, dtype=x.dtype),
    ],
)
def test_arithmetic_is_refused_with_what_to_do(embedded, compute):
    x = opwire.ones(2, opwire.float8_e4m3fn)
    with pytest.raises(TypeError, match=r"float8_e4m3fn is only for storage.* astype"):
        compute(x)
    assert x.tolist() == [1, 1]


def test_no_function_takes_them_for_integers(embedded):
    wide = opwire.asarray([[0.5, -1.5], [np.inf, 0.25]], opwire.float32)
    narrow, compared = wide.astype(opwire.float8_e5m2), 0
    for name, function in served_functions().items():
        for count in (1, 2):
            result = None
            with contextlib.suppress(TypeError, ValueError, IndexError):
                result = function(*[narrow.copy()] * count)
            if isinstance(result, opwire.Tensor) and "random" not in name and "empty" not in name:
                assert result.tolist() == function(*[wide.copy()] * count).tolist(), name
                compared += 1
    assert compared > 20


def test_a_derivative_does_not_vanish_in_a_conversion(embedded):
    def rounded(x):
        return x.astype(opwire.float8_e5m2).astype(x.dtype)

    x = opwire.asarray(1.3)
    with pytest.raises(TypeError, match="no derivative; convert stop_gradient"):
        opwire.grad(rounded)(x)
    assert opwire.grad(lambda x: x * rounded(opwire.stop_gradient(x)))(x).item() == 1.25
