"""The kernels for the dtypes and functions that fused kernels do not hold."""

import inspect

import numpy as np
import pytest

import opwire
from opwire import prims
from opwire.prims import dtypes
from opwire_kernels.reference.elementwise import PLAIN_UFUNCS
from opwire_kernels.table import REFERENCE
from tests.kernels.guarded import assert_agrees_with_reference, layout_of, random_array, run_tuned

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


@pytest.mark.parametrize("name", ["negative", "isnan", "isinf", "isfinite", "signbit"])
@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64, dtypes.float16])
def test_short_rows_of_the_functions_that_numpy_mishandles_when_strided(context, name, dtype):
    values = np.random.default_rng(4).choice([np.nan, -np.inf, -1, 2], (3001, 8)).astype(dtype)
    got = getattr(opwire, name)(opwire.asarray(values)[:, :3])
    np.testing.assert_array_equal(got.numpy(), getattr(np, name)(values[:, :3].copy()))


@pytest.mark.parametrize("dtype", [dtypes.int32, dtypes.int64, dtypes.float64])
def test_a_column_is_negated_into_a_column(embedded, dtype):
    values = np.arange(40 * 64 // dtype.itemsize).reshape(40, -1).astype(dtype)
    for columns in (values, values[:, :4].copy()):
        x, out = opwire.asarray(columns), np.zeros((40, 2), dtype)
        REFERENCE[prims.negative](layout_of(columns[:, 0]), out=layout_of(out[:, 0])).run(
            columns[:, 0], out=out[:, 0]
        )
        x[:, 0] = -x[:, 0]
        assert out[:, 0].tolist() == x[:, 0].tolist() == [-n for n in columns[:, 0].tolist()]


def test_a_long_float32_dot_product_does_not_drift():
    x = np.full(2**22, 0.1, np.float32)
    (total,) = run_tuned(prims.matmul, x[None], np.ones((x.size, 1), np.float32))
    np.testing.assert_allclose(total, 0.1 * x.size, rtol=1e-3)
