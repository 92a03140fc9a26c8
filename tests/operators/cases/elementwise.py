import numpy as np
from scipy import special

import opwire
from opwire import complex64, float32, float64, int32
from opwire.prims.dtypes import bool_
from tests.operators.table import (
    FLOATS,
    INEXACT,
    INTEGERS,
    OpCase,
    Raises,
    Sample,
    normal,
    uniform,
    values,
)

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-4, 80.0, -80.0, np.inf, -np.inf, np.nan]
NUMBERS = (*INEXACT, *INTEGERS)
REALS = (*FLOATS, *INTEGERS)
BITS = (*INTEGERS, bool_)


def unary(name, dtypes=INEXACT, domain=None, reference=None):
    draw = (lambda *shape: uniform(*domain, *shape)) if domain else normal
    reference = reference or getattr(np, name)
    shaped = [Sample(draw(3, 37)), Sample(draw())]
    yield OpCase(getattr(opwire, name), reference, shaped, [Sample(draw(0, 3))], dtypes=dtypes)
    if float32 in dtypes:
        edges = [Sample(values(SPECIAL))]
        yield OpCase(getattr(opwire, name), reference, [], edges, dtypes=FLOATS, label="special")


def floor_divide(x1, x2):
    """The standard's, which floors the true quotient even at the infinities."""
    return np.floor(x1 / x2) if x1.dtype.kind == "f" else x1 // x2


def binary(name, dtypes, domain=None, reference=None):
    draw = (lambda *shape: uniform(*domain, *shape)) if domain else normal
    function, reference = getattr(opwire, name), reference or getattr(np, name)
    shaped = [
        Sample(draw(3, 19), draw(3, 19)),
        Sample(draw(2, 1, 5), draw(4, 1)),
        Sample(draw(), draw(3)),
    ]
    mismatch = Raises(
        ValueError, r"shapes \(3,\) and \(4,\) do not", Sample(draw(3), draw(4)), dtypes[0]
    )
    yield OpCase(function, reference, shaped, [Sample(draw(0, 1), draw(3))], [mismatch], dtypes)
    if float32 in dtypes:
        pairs = [
            Sample(values(np.array(SPECIAL)[:, None]), values([1.0, -2.0, 0.0, np.inf, np.nan]))
        ]
        yield OpCase(function, reference, [], pairs, dtypes=(float32, float64), label="special")


def cases():
    for name in ("exp", "expm1", "sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh"):
        yield from unary(name)
    for name in ("sqrt", "log", "log1p", "log2", "log10", "reciprocal", "acosh"):
        yield from unary(name, domain=(1.1, 9))
    for name in ("asin", "acos", "atanh"):
        yield from unary(name, domain=(-0.9, 0.9))
    for name in ("abs", "negative", "positive", "sign", "square", "round", "conj", "real", "imag"):
        yield from unary(name, NUMBERS)
    for name in ("isfinite", "isinf", "isnan", "logical_not"):
        yield from unary(name, NUMBERS)
    for name in ("ceil", "floor", "trunc", "signbit"):
        yield from unary(name, REALS)
    yield from unary("rsqrt", domain=(0.1, 9), reference=lambda x: 1 / np.sqrt(x))
    yield from unary("erf", FLOATS, reference=special.erf)
    yield from unary("erfc", FLOATS, reference=special.erfc)
    yield from unary("bitwise_invert", BITS)
    for name in ("add", "subtract", "multiply", "equal", "not_equal"):
        yield from binary(name, NUMBERS)
    for name in ("maximum", "minimum", "less", "less_equal", "greater", "greater_equal"):
        yield from binary(name, REALS)
    for name in ("divide", "pow"):
        yield from binary(name, NUMBERS, (1, 4))
    yield from binary("floor_divide", (float32, float64, *INTEGERS), (1, 9), floor_divide)
    yield from binary("remainder", (float32, float64, *INTEGERS), (1, 9))
    for name in ("atan2", "copysign", "hypot", "logaddexp"):
        yield from binary(name, FLOATS)
    for name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
        yield from binary(name, BITS)
    for name in ("bitwise_left_shift", "bitwise_right_shift"):
        yield from binary(name, INTEGERS, (0, 5))
    for name in ("logical_and", "logical_or", "logical_xor"):
        yield from binary(name, (bool_, int32))


CASES = [
    *cases(),
    OpCase(opwire.nextafter, np.nextafter, [Sample(normal(5), normal(5))], dtypes=(float64,)),
    OpCase(
        opwire.add,
        np.add,
        [Sample(normal(4), 2), Sample(0.5, normal(4)), Sample(normal(4), 1j)],
        dtypes=(float32, int32, complex64),
        label="python-numbers",
    ),
    OpCase(
        opwire.bitwise_and,
        np.bitwise_and,
        [],
        errors=[
            Raises(
                TypeError,
                "x1 has dtype float32; expected bool or integer",
                Sample(normal(2), normal(2)),
            )
        ],
        label="floats",
    ),
    OpCase(
        opwire.round,
        np.round,
        [],
        [Sample(normal(9), 2), Sample(values([15, 25, 126]), -1)],
        dtypes=(float64, float32, int32),
        label="decimals",
    ),
    OpCase(
        opwire.where,
        np.where,
        [
            Sample(normal(3, 4, dtype=bool_), normal(3, 4), normal(4)),
            Sample(normal(4, dtype=bool_), normal(2, 1), 0),
        ],
        dtypes=NUMBERS,
    ),
    OpCase(
        opwire.clip,
        np.clip,
        [
            Sample(normal(3, 9), 0, 1),
            Sample(normal(3, 9), None, normal(9)),
            Sample(normal(9), 1, None),
        ],
        [Sample(normal(5), -1000, 1000), Sample(normal(5), None, None)],
        dtypes=REALS,
    ),
]
