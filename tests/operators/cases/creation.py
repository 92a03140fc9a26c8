import numpy as np

import opwire
from opwire import float16, float32, float64, int32, int64, uint8
from tests.operators.table import INEXACT, INTEGERS, OpCase, Raises, Sample, normal, values

EVERY = (*INEXACT, *INTEGERS)
NEGATIVE = Raises(ValueError, r"shape \(2, -1\) has a negative extent", Sample((2, -1)))
HUGE = Raises(ValueError, "too large", Sample((2**32, 2**32)))
SHAPES = [Sample((2, 3)), Sample(4, dtype=int32), Sample(()), Sample((0, 2), dtype=float16)]


def made(name, samples, reference=None, errors=()):
    reference = reference or getattr(np, name)
    return OpCase(getattr(opwire, name), reference, samples, errors=list(errors), dtypes=(float64,))


def like(name, reference, *args):
    return OpCase(getattr(opwire, name), reference, [Sample(normal(2, 3), *args)], dtypes=EVERY)


CASES = [
    made("zeros", SHAPES, errors=[NEGATIVE, HUGE]),
    made("ones", SHAPES),
    made("empty", SHAPES, np.zeros),
    made(
        "full",
        [
            Sample((2, 3), 7),
            Sample(3, -0.5, dtype=float32),
            Sample(2, True),
            Sample((2, 3), normal(3)),
        ],
    ),
    made(
        "arange",
        [
            Sample(5),
            Sample(9, -3, -4),
            Sample(0.5, 3, 0.25),
            Sample(3, 3),
            Sample(250, 0, -50, dtype=uint8),
        ],
        errors=[Raises(ValueError, "step is 0", Sample(0, 5, 0))],
    ),
    made(
        "linspace",
        [Sample(0, 1, 7), Sample(2, -2, 4, endpoint=False), Sample(1, 2, 1), Sample(1, 2, 0)],
    ),
    made("eye", [Sample(3), Sample(2, 4, k=1), Sample(4, 2, k=-3, dtype=int64), Sample(2, k=5)]),
    like("zeros_like", np.zeros_like),
    like("ones_like", np.ones_like),
    like("empty_like", np.zeros_like),
    like("full_like", np.full_like, 3),
    OpCase(
        opwire.asarray,
        np.asarray,
        [Sample(normal(2, 3)), Sample([normal(3), normal(3)])],
        errors=[
            Raises(TypeError, "expected numbers", Sample(["a"])),
            Raises(TypeError, "dtype 'float8' is not supported", Sample([1], "float8")),
        ],
        dtypes=EVERY,
    ),
    OpCase(
        opwire.astype,
        lambda x, dtype: x.astype(dtype),
        [],
        [
            Sample(values([-1.75, 0, 2.5]), int32),
            Sample(normal(40), float16),
            Sample(normal(40), float32),
        ],
    ),
]
