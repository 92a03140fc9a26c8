import numpy as np

import opwire
from opwire import bfloat16, complex64, float32, float64, int8, int32, int64, uint64
from tests.operators.table import OpCase, Raises, Sample, indices, normal, values

SOME = (float32, float64, bfloat16, int32, complex64)
SIZED_BY_VALUES = "the result's shape depends on the values"
REPEATS = indices(5, 4, 6, dtype=None)
EDGES = [Sample(REPEATS), Sample(normal(0, 2)), Sample(normal()), Sample(normal(9))]
WITH_NAN = values([2, np.nan, 1, np.nan, 2], float32)
MEMBERS = values([4, 0, 4, 2, 9])


def unique(name, reference, edges):
    function = getattr(opwire, name)
    return OpCase(function, reference, [], edges, dtypes=SOME, no_vmap=SIZED_BY_VALUES)


CASES = [
    *(
        unique(name, getattr(np, name), EDGES)
        for name in ("unique_all", "unique_counts", "unique_inverse")
    ),
    unique("unique_values", lambda x: np.sort(np.unique_values(x)), EDGES),
    unique("unique", np.unique, [*EDGES, Sample(REPEATS, True, False, True)]),
    OpCase(opwire.unique, np.unique, [], [Sample(WITH_NAN)], dtypes=(float32,), label="nan"),
    OpCase(
        opwire.unique_counts,
        np.unique_counts,
        [],
        [Sample(WITH_NAN)],
        dtypes=(float32,),
        label="nan",
    ),
    OpCase(
        opwire.isin,
        np.isin,
        [Sample(REPEATS, MEMBERS), Sample(REPEATS, values([3]), invert=True)],
        [
            Sample(REPEATS, normal(0)),
            Sample(2, MEMBERS),
            Sample(values([2, 44], int8), 300),
            Sample(values([2**64 - 1, 257, 1], uint64), values([-1, 1], int8)),
            Sample(WITH_NAN, WITH_NAN),
            Sample(values([-1, 2**62, 2**62 + 1], int64), values([2**64 - 1, 2**62], uint64)),
        ],
        dtypes=SOME,
    ),
    OpCase(
        opwire.bincount,
        np.bincount,
        [],
        [
            Sample(indices(6, 20)),
            Sample(indices(3, 5), normal(5, dtype=float64), 7),
            Sample(indices(1, 0), minlength=2),
        ],
        [Raises(ValueError, "x holds -1", Sample(values([1, -1], int64)))],
        (float64,),
        no_vmap=SIZED_BY_VALUES,
    ),
]
