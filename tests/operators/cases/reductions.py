import numpy as np

import opwire
from opwire.prims.dtypes import bool_
from tests.operators.table import FLOATS, INEXACT, INTEGERS, OpCase, Raises, Sample, normal, values

BAD_AXIS = Raises(
    ValueError,
    r"axis 2 is out of range for shape \(3, 5\); expected -2 to 1",
    Sample(normal(3, 5), axis=2),
)
EMPTY = Raises(ValueError, "axis 1 of shape .* is empty", Sample(normal(3, 0), axis=1))
ONE_AXIS = [
    Sample(normal(3, 5)),
    Sample(normal(4, 3, 5), axis=0),
    Sample(normal(3, 5), axis=-1, keepdims=True),
]
SEVERAL = [
    *ONE_AXIS,
    Sample(normal(2, 3, 4), axis=(2, 0)),
    Sample(normal(3), axis=()),
    Sample(normal()),
]
NO_ELEMENTS = [Sample(normal(0, 3), axis=0)]
TIES_AND_NAN = [Sample(values([[1, 3, 3, 1], [2, np.nan, 9, np.nan]]), axis=1)]


def case(name, samples, edges, dtypes, *errors):
    return OpCase(
        getattr(opwire, name), getattr(np, name), samples, edges, [BAD_AXIS, *errors], dtypes
    )


CASES = [
    case("sum", SEVERAL, NO_ELEMENTS, (*INEXACT, *INTEGERS, bool_)),
    case("prod", SEVERAL, NO_ELEMENTS, (*INEXACT, *INTEGERS)),
    case("mean", SEVERAL, [], (*INEXACT, *INTEGERS)),
    *(case(name, SEVERAL, TIES_AND_NAN, (*FLOATS, *INTEGERS), EMPTY) for name in ("max", "min")),
    *(
        case(name, ONE_AXIS, TIES_AND_NAN, (*FLOATS, *INTEGERS), EMPTY)
        for name in ("argmax", "argmin")
    ),
    *(case(name, SEVERAL, NO_ELEMENTS, (bool_, *INTEGERS)) for name in ("all", "any")),
]
