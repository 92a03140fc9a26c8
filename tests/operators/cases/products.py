import numpy as np

import opwire
from tests.operators.table import INEXACT, INTEGERS, OpCase, Raises, Sample, normal


def case(name, samples, edges=(), errors=(), dtypes=(*INEXACT, *INTEGERS)):
    function, reference = getattr(opwire, name), getattr(np, name)
    return OpCase(function, reference, samples, list(edges), list(errors), dtypes)


def einsum(subscripts, *shapes):
    return Sample(subscripts, *(normal(*shape) for shape in shapes))


CASES = [
    case(
        "tensordot",
        [
            Sample(normal(2, 3, 4), normal(3, 4, 2)),
            Sample(normal(2, 3, 4), normal(4, 5, 2), axes=([0, -1], [2, 0])),
            Sample(normal(2), normal(3), axes=0),
        ],
        [Sample(normal(2, 0), normal(0, 3), axes=1)],
        [Raises(ValueError, r"extents \[3\] and \[4\]", Sample(normal(3), normal(4), 1))],
    ),
    case(
        "vecdot",
        [Sample(normal(2, 1, 4), normal(3, 4)), Sample(normal(3, 2), normal(4, 3, 1), axis=-2)],
        [Sample(normal(2, 0), normal(0))],
        [Raises(ValueError, "extents 3 and 1", Sample(normal(3), normal(1)))],
    ),
    case(
        "dot",
        [
            Sample(normal(3), normal(3)),
            Sample(normal(2, 3), normal(4, 3, 2)),
            Sample(normal(), normal(3)),
        ],
    ),
    case("outer", [Sample(normal(3), normal(2, 2))], [Sample(normal(0), normal(2))]),
    case("kron", [Sample(normal(2, 3), normal(3, 2)), Sample(normal(2), normal(2, 1, 3))]),
    case(
        "diagonal",
        [Sample(normal(3, 4)), Sample(normal(4, 2, 3), -1, 2, 0), Sample(normal(3, 4), 2)],
        [Sample(normal(3, 4), 9)],
        [Raises(ValueError, "each axis at most once", Sample(normal(3, 3), 0, 1, -1))],
    ),
    case("trace", [Sample(normal(3, 4)), Sample(normal(3, 3, 2), 1)], [Sample(normal(0, 2))]),
    case(
        "einsum",
        [
            einsum("bij,bjk->bki", (2, 3, 4), (2, 4, 2)),
            einsum("ij,jk,kl", (2, 3), (3, 4), (4, 2)),
            einsum("iij->ji", (3, 3, 2)),
            einsum("...ij,...j->...i", (2, 1, 3, 4), (3, 4)),
            einsum("ij,ij->i", (3, 1), (3, 4)),
            einsum("ab,c,->b", (2, 3), (4,), ()),
        ],
        [einsum("ij,jk", (2, 0), (0, 3)), einsum("ii", (3, 3)), einsum("i,i->i", (1,), (0,))],
        [
            Raises(ValueError, "'j' has extents 3 and 4", einsum("ij,jk", (2, 3), (4, 2))),
            Raises(ValueError, "has 2 terms; expected 1", einsum("i,i", (2,))),
            Raises(ValueError, "a letter for each axis", einsum("i", (2, 2))),
        ],
    ),
]
