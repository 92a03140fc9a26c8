"""A 16-bit function, and its gradient, is the wide one rounded once, or as good as PyTorch's."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opwire
from opwire import bfloat16, float16, float32, float64, kdnn, nn, random, torch_npu
from opwire.mindspore.functions.registry import OPERATORS
from opwire.prims import dtypes
from tests.operators.table import all_cases, convert, leaves

# Not one operator each, in the library that is mimicked or in the table.
SEVERAL_STEPS = {"diff", "torch_npu.npu_add_rms_norm", "eigh-invariant", "svd-invariant"}
# PyTorch too sums rounded terms for these gradients, or works from the rounded result.
ROUNDED_TERMS = {
    "multiply", "outer", "kron", "linalg.outer", "pad", "nn.pad", "nn.softmax", "nn.log_softmax",
    "scatter", "scatter_along_axis", "torch_npu.npu_masked_fill_range", "torch_npu.npu_rms_norm",
    *(f"mindspore.ops.{name}" for name in (
        "ger", "grid_sample", "softmax", "log_softmax", "scatter_mul", "scatter_nd_mul",
        "tensor_scatter_mul",
    )),
}  # fmt: skip


def takes_halves(case):
    """MindSpore's cases list only float32, the dtype of the vendor's worked examples."""
    is_mindspore = case.id.startswith("mindspore") and float32 in case.dtypes
    return is_mindspore or {float16, float32} <= set(case.dtypes)


CASES = [
    case
    for case in all_cases()
    if case.samples and takes_halves(case) and case.id not in SEVERAL_STEPS
    and not case.id.startswith("random")
]  # fmt: skip


def error_in_ulps(got, exact):
    """The worst element's, past what sums in float32 may lose."""
    limits, exact = ml_dtypes.finfo(got.dtype), exact.astype(float64)
    with np.errstate(all="ignore"):
        nearest, got = exact.astype(got.dtype).astype(float64), got.astype(float64)
        ulp = 2 ** np.floor(np.log2(np.abs(exact))) * float(limits.eps)
        slack = 2e-6 * np.abs(exact[np.isfinite(exact)]).max(initial=0)
        error = (np.abs(got - exact) - slack) / np.maximum(ulp, float(limits.smallest_subnormal))
    right = (got == nearest) | (np.isnan(got) & np.isnan(exact))
    return np.where(right, 0, np.nan_to_num(error, nan=np.inf)).max(initial=0)


def results(case, sample, half, dtype, *, gradients=False):
    """In `dtype`, at a point and for cotangents that `half` holds exactly."""
    arguments, points = sample.arrays(half), []
    convert(arguments, np.ndarray, lambda x: x.dtype == half and points.append(x))
    points = [opwire.asarray(x.astype(dtype)) for x in points]

    def function(*tensors):
        supply = iter(tensors)
        args, kwargs = convert(
            arguments,
            np.ndarray,
            lambda x: next(supply).copy() if x.dtype == half else opwire.asarray(x),
        )
        found = leaves(case.function(*args, **kwargs))
        return [x for x in found if isinstance(x, opwire.Tensor) and x.dtype in dtypes.FLOATING]

    if not (gradients and points):
        return [x.numpy() for x in function(*points)]
    outputs, pullback = opwire.vjp(function, *points)
    rng = np.random.default_rng(0)
    seeds = [rng.standard_normal(y.shape).astype(half).astype(y.dtype) for y in outputs]
    return [x.numpy() for x in pullback(seeds)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_results_and_gradients_are_rounded_once(embedded, case):
    """The table checks the wide results against their oracles."""
    wide = float64 if float64 in case.dtypes else float32
    trials = [(float16, {})]
    if not case.no_grad and case.id not in ROUNDED_TERMS:
        trials.append((bfloat16 if bfloat16 in case.dtypes else float16, {"gradients": True}))
    for sample in case.samples[:3]:
        for half, options in trials:
            got, exact = (results(case, sample, half, dtype, **options) for dtype in (half, wide))
            for x, y in zip(got, exact, strict=True):
                assert x.dtype not in dtypes.HALF or error_in_ulps(x, y) <= 0.51, (half, options)


LIKE_PYTORCH = {
    "broadcast product": lambda f, x: x[:, :1] * x[:, 1:],
    "softmax": lambda f, x: f.softmax(x, 1),
    "log_softmax": lambda f, x: f.log_softmax(x, 1),
    "pad": lambda f, x: f.pad(x[None], (9, 9, 9, 9), "reflect"),
}


@pytest.mark.parametrize("half", [float16, bfloat16], ids=str)
@pytest.mark.parametrize("name", LIKE_PYTORCH)
def test_gradients_of_rounded_terms_are_as_accurate_as_pytorch_s(embedded, name, half):
    function, rng = LIKE_PYTORCH[name], np.random.default_rng(0)
    x = rng.standard_normal((40, 30)).astype(half)
    y, pullback = opwire.vjp(lambda x: function(nn, x), x)
    seed = rng.standard_normal(y.shape).astype(half)

    def by_pytorch(dtype):
        point, cotangent = (torch.tensor(a.astype(float64)).to(dtype) for a in (x, seed))
        function(F, point.requires_grad_()).backward(cotangent)
        return point.grad.double().numpy()

    exact, theirs = by_pytorch(torch.float64), by_pytorch(getattr(torch, half.name))
    ours = pullback(seed)[0].numpy().astype(float64)
    # The order of a sum decides which errors cancel.
    assert np.linalg.norm(ours - exact) <= 1.1 * np.linalg.norm(theirs - exact)


@pytest.mark.parametrize("linear", [nn.linear, torch_npu.npu_linear, kdnn.inner_product])
def test_a_product_may_overflow_before_its_bias(embedded, linear):
    x = opwire.full((1, 1), 300, float16)
    assert linear(x, x, opwire.asarray([-60000], float16)).item() == 30000


def test_no_step_of_a_cross_product_or_a_power_overflows(embedded):
    x = opwire.full(3, 300, float16)
    assert opwire.linalg.cross(x, x).tolist() == [0, 0, 0]
    shift = opwire.eye(3, k=1, dtype=float16) * 300
    assert not opwire.linalg.matrix_power(shift, 3).any()


@pytest.mark.parametrize("half", [float16, bfloat16], ids=str)
@pytest.mark.parametrize("compare", ["equal", "less", "greater_equal"])
def test_a_number_is_compared_in_the_tensor_s_dtype_as_the_standard_says(embedded, half, compare):
    x = np.array([0.1, 256, 2048], half)
    for number in (0.1, 257, 2049):
        expected = getattr(np, compare)(x, half.type(number))
        assert getattr(opwire, compare)(opwire.asarray(x), number).tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", [float16, bfloat16, float32], ids=str)
@pytest.mark.parametrize(("low", "high"), [(0, 1), (0.1, 0.102), (-1.01, -1), (1, 1 + 2e-7)])
def test_uniform_draws_stay_inside_their_bounds(embedded, dtype, low, high):
    draws = [random.uniform(low, high, 20000, dtype=dtype, seed=0)]
    if dtype is float32:
        draws.append(OPERATORS["uniform"]((20000,), low, high, seed=1))
    if (low, high) == (0, 1):
        draws.append(OPERATORS["rand"](20000, dtype=dtype, seed=1))
    for x in draws:
        assert low <= float(x.min()) <= float(x.max()) < high
