import numpy as np

import opwire
from opwire import bfloat16, complex64, float32, float64, int32, int64
from tests.operators.table import INEXACT, INTEGERS, OpCase, Raises, Sample, indices, normal, values

SOME = (float32, float64, bfloat16, complex64, int32)
CUBE = normal(2, 3, 4)


def case(name, *samples, errors=(), **more):
    function, reference = getattr(opwire, name), getattr(np, name)
    return OpCase(
        function, reference, list(samples), errors=list(errors), **{"dtypes": SOME, **more}
    )


CASES = [
    case(
        "reshape",
        Sample(CUBE, (4, -1)),
        Sample(CUBE, (2, 3, 2, 1, 2)),
        Sample(normal(1), ()),
        errors=[Raises(ValueError, "does not hold the 24 elements", Sample(CUBE, (5, -1)))],
    ),
    case(
        "permute_dims",
        Sample(CUBE, (2, 0, -2)),
        errors=[Raises(ValueError, "each axis at most once", Sample(CUBE, (0, 0, 1)))],
    ),
    case("swapaxes", Sample(CUBE, 0, -1)),
    case(
        "matrix_transpose",
        Sample(CUBE),
        errors=[Raises(ValueError, "at least 2 axes", Sample(normal(3)))],
    ),
    case("moveaxis", Sample(CUBE, 0, -1), Sample(CUBE, (0, 1), (2, 0))),
    case("expand_dims", Sample(CUBE, -1), Sample(CUBE, (0, 3))),
    case(
        "squeeze",
        Sample(normal(1, 3, 1)),
        Sample(normal(1, 3, 1), -1),
        errors=[Raises(ValueError, "only axes of extent 1", Sample(CUBE, 1))],
    ),
    case(
        "broadcast_to",
        Sample(normal(3, 1), (2, 3, 4)),
        errors=[Raises(ValueError, "cannot be broadcast", Sample(CUBE, (3, 4)))],
    ),
    case("broadcast_arrays", Sample(normal(3, 1), normal(4))),
    case("broadcast_shapes", Sample((3, 1), (2, 1, 4)), dtypes=(float32,)),
    case("flip", Sample(CUBE), Sample(CUBE, axis=(0, 2)), Sample(normal(0, 2))),
    case("unstack", Sample(CUBE, axis=1)),
    case(
        "concat",
        Sample([normal(2, 3), normal(0, 3), normal(1, 3)]),
        Sample([CUBE, normal(2, 3, 1)], axis=-1),
        Sample([CUBE, normal(2)], axis=None),
        errors=[
            Raises(
                ValueError, r"arrays\[1\] has shape \(2, 4\)", Sample([normal(2, 3), normal(2, 4)])
            )
        ],
    ),
    case(
        "stack",
        Sample([CUBE, CUBE], axis=-2),
        errors=[Raises(ValueError, "arrays is empty", Sample([]))],
    ),
    case(
        "take",
        Sample(CUBE, indices(3, 5), axis=1),
        Sample(CUBE, values([[-1, 0], [23, 0]], int32)),
        errors=[Raises(IndexError, "index 3 is out of range", Sample(CUBE, [3], axis=1))],
    ),
    case(
        "nonzero",
        Sample(indices(2, 4, 3, 5)),
        Sample(values([0, 0], int64)),
        dtypes=(int64,),
        no_vmap="the result's shape depends on the values",
    ),
    case(
        "matmul",
        Sample(normal(5, 7), normal(7, 3)),
        Sample(normal(2, 1, 5, 7), normal(3, 7, 4)),
        Sample(normal(2, 5, 7), normal(7, 4)),
        Sample(normal(7), normal(2, 7, 3)),
        Sample(normal(5, 7), normal(7)),
        Sample(normal(7), normal(7)),
        edges=[Sample(normal(3, 0), normal(0, 2)), Sample(normal(4, 1), normal(1, 3))],
        errors=[
            Raises(ValueError, "expected x2 to have 7 rows", Sample(normal(5, 7), normal(5, 7)))
        ],
        dtypes=(*INEXACT, *INTEGERS),
    ),
]
