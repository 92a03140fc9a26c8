import numpy as np
import torch
import torch.nn.functional as F

from opwire import aclnn, bfloat16, float16, float32, float64, int8, int16, int32, prims, uint32
from opwire.array_api.dispatch import bind
from opwire.prims.dtypes import bool_, complex64
from tests.operators.table import (
    FLOATS,
    INTEGERS,
    OpCase,
    Raises,
    Sample,
    normal,
    through_torch,
    values,
)


def torch_addr(base, vec1, vec2, beta=1, alpha=1):
    if base.dtype == torch.bool:
        beta, alpha = bool(beta), bool(alpha)
    return torch.addr(base, vec1, vec2, beta=beta, alpha=alpha)


def _geometry(window, dilation, padding, stride):
    pairs = tuple((amount, amount) for amount in padding)
    return {"window": window, "dilation": dilation, "padding": pairs, "stride": stride}


def im2col_primitive(x, *geometry):
    return bind(prims.im2col, x, **_geometry(*geometry))


def col2im_primitive(columns, extents, *geometry):
    return bind(prims.col2im, columns, extents=extents, **_geometry(*geometry))


UNEVEN = (2, 3), (2, 1), (1, 2), (1, 2)
NO_FLOAT64 = "it refuses float64, so the case of its primitive covers this"
SQUARE = [
    Sample(normal(3, 4), normal(3), normal(4)),
    Sample(normal(2, 19), normal(2), normal(19), 2, 3),
    Sample(normal(2, 3), normal(2), normal(3), beta=0, alpha=2),
]
BROADCAST = [Sample(normal(*shape), normal(3), normal(4), 3, 2) for shape in [(), (4,), (3, 1)]]
EMPTY = [Sample(normal(0, 3), normal(0), normal(3)), Sample(normal(2, 0), normal(2), normal(0))]
ADDR_DTYPES = (*FLOATS, *INTEGERS, int8, int16, bool_)

CASES = [
    OpCase(
        aclnn.im2col,
        through_torch(F.unfold),
        samples=[
            Sample(normal(2, 3, 6, 7), *UNEVEN),
            Sample(normal(2, 5, 5), (3, 3), padding=(1, 1)),
            Sample(normal(1, 2, 9, 40), (3, 4), stride=(2, 2)),
        ],
        edges=[
            Sample(normal(0, 2, 4, 4), (2, 2)),
            Sample(normal(1, 1, 1), (2, 2), (3, 3), (4, 4), (2, 3)),
        ],
        errors=[
            Raises(TypeError, "self has dtype int32", Sample(normal(1, 4, 4), (2, 2)), int32),
            Raises(ValueError, "the kernel spans", Sample(normal(1, 4, 4), (5, 2))),
        ],
        dtypes=(float32, float16, bfloat16),
        no_grad=NO_FLOAT64,
    ),
    OpCase(
        im2col_primitive,
        through_torch(F.unfold),
        samples=[Sample(normal(2, 2, 4, 5), *UNEVEN)],
        dtypes=(float64, complex64),
    ),
    OpCase(
        col2im_primitive,
        through_torch(F.fold),
        samples=[
            Sample(normal(2, 12, 16), (4, 5), *UNEVEN),
            Sample(normal(1, 24, 4), (4, 6), (3, 4), (1, 1), (0, 0), (1, 2)),
        ],
    ),
    OpCase(
        aclnn.addr,
        through_torch(torch_addr),
        samples=SQUARE + BROADCAST,
        edges=EMPTY,
        errors=[
            Raises(TypeError, "self has dtype uint32", SQUARE[0], uint32),
            Raises(ValueError, "broadcasts to", Sample(normal(3), normal(3), normal(4))),
        ],
        dtypes=ADDR_DTYPES,
    ),
    OpCase(
        aclnn.addr,
        through_torch(torch_addr),
        samples=[Sample(normal(3, 4), normal(3), normal(4), -0.5, 1.5)],
        edges=[
            Sample(values([np.nan, np.inf]), values([1, 2]), values([4, 5]), 0.0, 2.0),
            Sample(values([1]), values([np.inf]), values([1]), alpha=0.0),
        ],
        label="floating",
    ),
    OpCase(
        aclnn.addr_,
        through_torch(torch_addr),
        samples=SQUARE,
        edges=EMPTY,
        errors=[Raises(ValueError, "selfRef has shape", BROADCAST[2])],
        dtypes=ADDR_DTYPES,
    ),
]
