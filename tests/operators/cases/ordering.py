import numpy as np
from scipy import stats

import opwire
from opwire import float32, float64, int8, int64, uint32, uint64
from opwire.prims.dtypes import bool_
from tests.operators.table import FLOATS, INTEGERS, OpCase, Raises, Sample, indices, normal, values

ORDERED = (*FLOATS, *INTEGERS, int8, uint32, uint64, bool_)
CUBE = normal(2, 3, 4)
AWKWARD = values([[2, np.nan, -0.0, 2, -np.inf, 0, -np.nan, np.inf, -3, 2]])
SORTS = [Sample(CUBE), Sample(CUBE, 0, descending=True), Sample(CUBE, None)]
SORT_EDGES = [
    Sample(AWKWARD),
    Sample(AWKWARD, descending=True),
    Sample(indices(3, 2, 70, dtype=None), descending=True),
    Sample(normal(2, 0)),
]


def argsort(x, axis=-1, descending=False):
    ranks = stats.rankdata(x, "min", axis=axis, nan_policy="omit") if x.size else x * 1.0
    ranks = np.nan_to_num(ranks, nan=x.size + 1)
    return np.argsort(-ranks if descending else ranks, axis, stable=True)


def sort(x, axis=-1, descending=False):
    return np.flip(np.sort(x, axis), axis) if descending else np.sort(x, axis)


def top_k(x, k, axis=-1, largest=True):
    positions = argsort(x, axis, largest).take(range(k), axis)
    return np.take_along_axis(x, positions, axis), positions


CASES = [
    OpCase(opwire.sort, sort, SORTS, SORT_EDGES, dtypes=ORDERED),
    OpCase(opwire.argsort, argsort, SORTS, SORT_EDGES, dtypes=ORDERED),
    OpCase(
        opwire.top_k,
        top_k,
        [Sample(normal(3, 9), 2), Sample(CUBE, 2, 1, largest=False)],
        [
            *(Sample(AWKWARD, k, largest=side) for k in (0, 1, 4, 10) for side in (True, False)),
            Sample(indices(3, 200, 2, dtype=None), 80, 0),
        ],
        [Raises(ValueError, "k is 5; expected 0 to 4", Sample(CUBE, 5))],
        ORDERED,
    ),
    OpCase(
        opwire.searchsorted,
        np.searchsorted,
        [Sample(values([0, 1, 1, 4, 7]), normal(2, 6)), Sample(values([1, 2]), normal(9), "right")],
        [
            Sample(values([5, 1, 3]), values([1, 4]), sorter=values([1, 2, 0], int64)),
            Sample(normal(0), normal(2)),
        ],
        [Raises(ValueError, "side is 'up'", Sample(normal(1), normal(1), "up"))],
        (float32, float64, int64),
    ),
]
