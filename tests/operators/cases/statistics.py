import numpy as np
from scipy import special

import opwire
from opwire import int32
from tests.operators.cases.reductions import BAD_AXIS, ONE_AXIS, SEVERAL, TIES_AND_NAN, case
from tests.operators.table import FLOATS, INEXACT, INTEGERS, OpCase, Raises, Sample, normal, values

NUMERIC = (*INEXACT, *INTEGERS)
SPREADS = [
    *ONE_AXIS,
    Sample(normal(2, 3, 4), axis=(2, 0), correction=1),
    Sample(normal(5), ddof=1.5),
]
# The squares overflow float16, and a one-pass formula would cancel.
FAR_FROM_ZERO = [Sample(values([1000, 1002] * 50 + [1400]))]
RUNNING = [
    Sample(normal(7)),
    Sample(normal(3, 5), axis=0),
    Sample(normal(2, 3), axis=-1, include_initial=True),
    Sample(values([2, 0, 3, 0, 5])),
]
NEEDS_AXIS = Raises(ValueError, "axis is None for shape", Sample(normal(2, 2)))

CASES = [
    *(case(name, SPREADS, FAR_FROM_ZERO, (*INEXACT, int32)) for name in ("var", "std")),
    case("count_nonzero", SEVERAL, [], NUMERIC),
    case("median", SEVERAL[:4], TIES_AND_NAN, (*FLOATS, int32)),
    OpCase(
        opwire.logsumexp,
        special.logsumexp,
        SEVERAL[:4],
        [Sample(values([[1e4, 1e4], [-np.inf, -np.inf], [np.inf, 0]]), axis=1)],
        [BAD_AXIS],
    ),
    *(
        case(name, RUNNING, [Sample(normal(0), include_initial=True)], NUMERIC, NEEDS_AXIS)
        for name in ("cumulative_sum", "cumulative_prod")
    ),
    *(
        case(name, [Sample(normal(2, 3)), Sample(normal(2, 3), 1)], [], NUMERIC)
        for name in ("cumsum", "cumprod")
    ),
    case(
        "diff",
        [Sample(normal(3, 5)), Sample(normal(4, 2), 2, 0, normal(), normal(1, 2))],
        [Sample(normal(3), 0), Sample(normal(3), 5)],
        NUMERIC,
    ),
]
