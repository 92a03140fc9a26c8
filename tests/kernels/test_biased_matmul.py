"""16-bit products take their bias before they are rounded."""

from itertools import product

import numpy as np
import pytest

import opwire
from opwire import bfloat16, float16, float32, prims
from opwire.array_api.dispatch import bind
from opwire.wire.calls import Call
from opwire_kernels.devices import open_device
from tests.kernels.guarded import layout_of, run_tuned
from tests.kernels.test_layouts_and_pairs import whole_numbers


@pytest.mark.parametrize("dtype", [float16, bfloat16])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 900), (900, 200)),
        ((1, 5), (5, 1)),
        ((50, 40), (40, 1)),
        ((1100, 20), (20, 70)),
        ((300, 70), (70, 3)),
        ((5, 1, 50, 34), (3, 34, 80)),
        ((3, 40, 4), (3, 4, 2)),
    ],
)
def test_every_layout_gives_the_rounded_exact_sums(left, right, dtype):
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, left, dtype), whole_numbers(rng, right, dtype)
    vector = whole_numbers(rng, (2 * right[-1],), dtype)
    biases = (vector[: right[-1]], vector[::-2], vector[0, ...], vector[::2].astype(float32))
    for x1, x2, bias in product((a, a.mT.copy().mT), (b, b.mT.copy().mT), biases):
        exact = x1.astype(float) @ x2.astype(float) + bias.astype(float)
        (result,) = run_tuned(prims.biased_matmul, x1, x2, bias)
        np.testing.assert_array_equal(result, exact.astype(bias.dtype), strict=True)


def test_the_weight_is_packed_as_for_matmul():
    x, weight = np.zeros((4, 256), bfloat16), np.zeros((128, 256), bfloat16).T
    forms = []
    for primitive, *bias in ((prims.matmul,), (prims.biased_matmul, weight[0])):
        call = Call(primitive, [layout_of(array) for array in (x, weight, *bias)], {}, None)
        forms.append(open_device("cpu").plan(primitive, call.inputs, call.outputs, {}).packing[:3])
    assert forms[0] == forms[1]


def test_linear_is_one_call_whose_product_may_pass_the_largest_float16(context):
    x, weight = (opwire.full(shape, 300, float16) for shape in ((1, 1), (8192, 1)))
    bias = opwire.full(8192, -60000, float16)
    opwire.synchronize()
    with opwire.profile() as profile:
        results = [opwire.nn.linear(x, weight, bias) for _ in range(3)]  # the last finds it packed
        opwire.synchronize()
    assert set(profile.operators()) == {"biased_matmul"}
    np.testing.assert_array_equal([result.numpy() for result in results], 30000)


def test_transforms_agree_with_float32(embedded):
    rng = np.random.default_rng(0)
    arrays = [whole_numbers(rng, shape, float16) for shape in ((2, 3, 4), (2, 5, 4), (2, 5))]

    def results(dtype):
        stacks = [opwire.asarray(x, dtype) for x in arrays]
        firsts = [x[0] for x in stacks]
        value, pull = opwire.vjp(opwire.nn.linear, *firsts)
        yield from pull(opwire.ones_like(value))
        yield opwire.jvp(opwire.nn.linear, firsts, [x[1] for x in stacks])[1]
        for axes in ((0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)):
            given = [x if axis == 0 else x[0] for x, axis in zip(stacks, axes, strict=True)]
            yield opwire.vmap(opwire.nn.linear, axes)(*given)

    for narrow, wide in zip(results(float16), results(float32), strict=True):
        np.testing.assert_array_equal(narrow.numpy(), wide.numpy().astype(float16), strict=True)


def test_a_bias_of_another_length_is_refused(embedded):
    x = opwire.ones((2, 2), float16)
    with pytest.raises(ValueError, match=r"bias has shape \(3,\); expected \(2,\)"):
        bind(prims.biased_matmul, x, x, opwire.ones(3, float16))
