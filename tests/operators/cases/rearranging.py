import numpy as np

import opwire
from opwire import float32, float64, int32, int64
from tests.operators.cases.manipulation import CUBE, case
from tests.operators.table import OpCase, Raises, Sample, indices, normal, values

COMBINE = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
MODES = ("set", *COMBINE)
MATRIX = normal(3, 4)


def combined(x, key, updates, mode):
    result = x.copy()
    if mode == "set":
        result[key] = updates
    else:
        COMBINE[mode].at(result, key, updates)
    return result


def scatter(x, positions, updates, axis=0, mode="set"):
    return combined(x, (*[slice(None)] * (axis % x.ndim), positions), updates, mode)


def scatter_along_axis(x, positions, updates, axis=-1, mode="set"):
    key = list(np.indices(positions.shape))
    key[axis] = positions
    return combined(x, tuple(key), updates, mode)


CASES = [
    case(
        "take_along_axis",
        Sample(CUBE, indices(4, 2, 3, 6)),
        Sample(CUBE, indices(3, 1, 2, 4), 1),
        edges=[Sample(normal(0, 2), indices(2, 0, 3))],
        errors=[Raises(ValueError, r"indices has shape \(2,\)", Sample(CUBE, indices(2, 2)))],
    ),
    OpCase(
        opwire.scatter,
        scatter,
        [Sample(MATRIX, values([3, 0, -1], int64), normal(3, 3), 1, mode=mode) for mode in MODES],
        [Sample(MATRIX, [1], 7)],
        [Raises(ValueError, "mode is 'sum'", Sample(MATRIX, [0], 1, mode="sum"))],
        (float32, float64, int32),
    ),
    OpCase(
        opwire.scatter_along_axis,
        scatter_along_axis,
        [Sample(MATRIX, indices(3, 2, 4), normal(2, 4), 0, mode=mode) for mode in MODES],
        dtypes=(float32, float64, int32),
    ),
    case(
        "pad",
        Sample(MATRIX, 1),
        Sample(MATRIX, ((0, 2), (1, 3)), constant_values=((1, 2), (3, 4))),
        *(
            Sample(normal(3, 1, 4), ((7, 2), (1, 2), (0, 9)), mode)
            for mode in ("edge", "reflect", "symmetric", "wrap")
        ),
        edges=[Sample(normal(0, 2), (1, 0)), Sample(MATRIX, 0)],
        errors=[
            Raises(ValueError, "0 or more", Sample(MATRIX, -1)),
            Raises(ValueError, "a pair for each axis", Sample(MATRIX, (1, 2, 3))),
            Raises(ValueError, "is empty", Sample(normal(0), 1, "edge")),
        ],
    ),
    case(
        "tile",
        Sample(MATRIX, (2,)),
        Sample(MATRIX, (2, 1, 3)),
        edges=[Sample(MATRIX, (0, 2)), Sample(normal(), ())],
    ),
    case(
        "repeat",
        Sample(MATRIX, 2),
        Sample(MATRIX, [2, 0, 3], 0),
        edges=[Sample(MATRIX, values([1, 0, 0, 2], int64), -1), Sample(MATRIX, 0, 1)],
        errors=[Raises(ValueError, "repeats holds -1", Sample(normal(2), [3, -1]))],
    ),
    case(
        "roll",
        Sample(MATRIX, 5),
        Sample(CUBE, (1, -6), (0, 2)),
        Sample(CUBE, 3, (1, 2)),
        edges=[Sample(normal(0, 2), 1, 0)],
    ),
    *(
        case(name, Sample(MATRIX), Sample(CUBE, k=1), Sample(MATRIX, k=-2), Sample(MATRIX, k=9))
        for name in ("tril", "triu")
    ),
    case("diag", Sample(normal(3)), Sample(normal(2), -2), Sample(MATRIX, 2), Sample(MATRIX, -5)),
    case(
        "meshgrid",
        Sample(normal(2), normal(3), normal(4)),
        Sample(normal(2), normal(3), indexing="ij"),
        Sample(normal(2)),
    ),
]
