import numpy as np
import pytest

from opwire import bfloat16, float16, float32, float64, int32, prims
from opwire.prims.dtypes import bool_
from tests.kernels.guarded import assert_agrees_with_reference

shapes = pytest.mark.parametrize("shape", [(1,), (7,), (3, 87_391)])


def check(distribution, parameters, shape, dtype, looseness):
    inputs = np.array([5, 2**63 + 7], np.uint64), *map(np.array, parameters)
    attrs = {"distribution": distribution, "shape": shape, "dtype": dtype}
    assert_agrees_with_reference(prims.draw, *inputs, looseness=looseness, **attrs)


@shapes
@pytest.mark.parametrize(
    ("distribution", "parameters", "dtype"),
    [
        ("uniform", (1.0, 1 + 2**-21), float32),
        *(("uniform", (-1.0, 3.0), dtype) for dtype in (float64, float32, float16, bfloat16)),
        ("bernoulli", (0.3,), bool_),
        ("bernoulli", (0.3,), int32),
        ("normal", (1.0, 2.0), float32),
        ("normal", (1.0, 2.0), float16),
        ("exponential", (2.0,), float32),
    ],
)
def test_a_draw_has_the_values_of_the_reference(distribution, parameters, dtype, shape):
    check(distribution, parameters, shape, dtype, 0)


@shapes
@pytest.mark.parametrize(("name", "parameters"), [("normal", (1.0, 2.0)), ("exponential", (2.0,))])
def test_a_float64_draw_through_a_logarithm_differs_only_by_rounding(name, parameters, shape):
    check(name, parameters, shape, float64, 1)
