import numpy as np

import opwire
from opwire import float64, int64
from tests.operators.cases.manipulation import CUBE, case
from tests.operators.table import OpCase, Raises, Sample, indices, normal, values

EXTREMES = values([1, np.nan, np.inf, -np.inf])
FLOAT64 = {"dtypes": (float64,)}

CASES = [
    case("array", Sample(CUBE)),
    case("ravel", Sample(CUBE)),
    case("transpose", Sample(CUBE), Sample(CUBE, (1, 0, 2))),
    case("vstack", Sample([normal(3), normal(2, 3)])),
    case("hstack", Sample([normal(3), normal()]), Sample([normal(2, 1), normal(2, 3)])),
    case(
        "split",
        Sample(CUBE, 2, -1),
        Sample(CUBE, [1, 5], 1),
        errors=[Raises(ValueError, "a count that divides 2", Sample(CUBE, 3))],
    ),
    case("array_split", Sample(normal(7), 3), Sample(normal(2), 4)),
    case(
        "argwhere",
        Sample(indices(2, 3, 4)),
        dtypes=(int64,),
        no_vmap="the result's shape depends on the values",
    ),
    case(
        "isclose",
        Sample(normal(30), normal(30), 0.5, 0.25),
        edges=[Sample(EXTREMES, EXTREMES, equal_nan=True), Sample(EXTREMES, np.inf)],
        **FLOAT64,
    ),
    *(
        OpCase(
            getattr(opwire, name),
            getattr(np, name),
            [],
            [Sample(EXTREMES, EXTREMES, equal_nan=equal_nan) for equal_nan in (True, False)],
            **FLOAT64,
        )
        for name in ("allclose", "array_equal")
    ),
    case(
        "nan_to_num",
        Sample(CUBE),
        edges=[Sample(values([1, np.nan, np.inf, -np.inf], float64), nan=2, neginf=-7, posinf=7)],
        dtypes=(float64, opwire.complex128),
    ),
]
