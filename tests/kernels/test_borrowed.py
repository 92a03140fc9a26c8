"""The kernels for the dtypes and functions that formulas do not hold."""

import inspect

import numpy as np
import pytest

from opwire import prims
from opwire.prims import dtypes
from opwire_kernels.reference.elementwise import PLAIN_UFUNCS
from tests.kernels.guarded import assert_agrees_with_reference, random_array

SHAPES = [(37, 211), (3, 9001, 3)]


def by_name(items):
    return sorted(items, key=lambda item: item.name)


@pytest.mark.parametrize("primitive", by_name(PLAIN_UFUNCS), ids=lambda x: x.name)
def test_ufuncs(primitive):
    rng, (ufunc, accepted) = np.random.default_rng(0), PLAIN_UFUNCS[primitive]
    count = len(inspect.signature(primitive.rule).parameters)
    for dtype in by_name(accepted & prims.ELEMENTWISE[primitive]):
        code = "f" if dtype in dtypes.HALF else dtype.char
        if any(types.startswith(code * count + "-") for types in ufunc.types):
            with np.errstate(all="ignore"):
                operands = [random_array(rng, shape, dtype) for shape in ((37, 211), (211,))]
            assert_agrees_with_reference(primitive, *operands[:count], looseness=2)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", by_name(dtypes.ALL), ids=str)
def test_moving_and_converting(shape, dtype):
    rng = np.random.default_rng(1)
    x, condition = rng.uniform(0, 100, shape).astype(dtype), rng.random(shape) < 0.5
    one = x[(0,) * len(shape)]
    for yes, no in ((x, x[::-1]), (x, np.array(one)), (np.array(one), x), (x[..., ::-1], x[0])):
        assert_agrees_with_reference(prims.where, condition, yes, no)
    assert_agrees_with_reference(prims.copy, np.broadcast_to(one, shape))
    assert_agrees_with_reference(prims.copy, x[..., ::-2].T)
    targets = dtypes.ORDERED - dtypes.HALF
    if dtype in dtypes.FLOATING:
        targets -= dtypes.INTEGRAL - {dtypes.int32, dtypes.int64}
    for target in by_name(targets) if dtype in targets else ():
        assert_agrees_with_reference(prims.cast, x, dtype=target)


@pytest.mark.parametrize("shape", [(5,), (19, 1), (21, 700), (700, 21), (3, 40, 1100)])
@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64, dtypes.int64, dtypes.int32])
def test_scans(shape, dtype):
    rng = np.random.default_rng(2)
    for axis in range(len(shape)):
        for primitive in (prims.cumulative_sum, prims.cumulative_prod):
            assert_agrees_with_reference(primitive, random_array(rng, shape, dtype), axis=axis)


@pytest.mark.parametrize("dtype", by_name(dtypes.HALF))
def test_a_long_dot_product_of_16_bit_floats(dtype):
    x = np.random.default_rng(3).random(70_001).astype(dtype) / dtype.type(8)
    assert_agrees_with_reference(prims.matmul, x[None], x[:, None])
