import numpy as np
import pytest
from scipy import special

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import dense
from opwire_kernels.cpu.fused import fused_ops
from opwire_kernels.devices import open_device
from opwire_kernels.fusion import FusedOp, Fusion, Stage
from tests.kernels.guarded import (
    assert_agrees_with_reference,
    layout_of,
    random_array,
    run_fusion,
    run_tuned,
)

SPECIAL = np.array([0, np.inf, np.nan, 1, 1e-45, 1e-30, 3e38, 0.5, 0.7, 2.5, 88.5, 2**23], "f")
VALUES = np.concatenate([SPECIAL, -SPECIAL, np.linspace(-30, 30, 2001, dtype="f") ** 3 / 900])


def assert_close(got, exact, ulps):
    with np.errstate(all="ignore"):
        expected = exact.astype(np.float32)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(expected))
    got, expected = got[got == got], expected[got == got]
    np.testing.assert_array_equal(np.signbit(got), np.signbit(expected))
    np.testing.assert_array_max_ulp(got, expected, ulps)


@pytest.mark.parametrize(
    ("name", "ulps"),
    [("floor", 0), ("ceil", 0), ("trunc", 0), ("sign", 0), ("expm1", 4), ("log1p", 4)],
)
def test_functions_at_special_and_plain_values(name, ulps):
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(VALUES.astype(np.float64))
    assert_close(*run_tuned(getattr(prims, name), VALUES), exact, ulps)


@pytest.mark.parametrize("primitive", [prims.isnan, prims.isinf, prims.isfinite])
def test_classes_of_values(primitive):
    assert_agrees_with_reference(primitive, VALUES)


@pytest.mark.parametrize(
    "exponent", [0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 1.5, 0.01, 65, -66, 1e30, np.inf, np.nan]
)
def test_powers_with_one_exponent(exponent):
    power = np.array(exponent, np.float32)
    with np.errstate(all="ignore"):  # with an array of exponents, NumPy takes no short cut
        exact = np.power(VALUES.astype(np.float64), np.full(VALUES.shape, power, np.float64))
    assert_close(*run_tuned(prims.pow, VALUES, power), exact, 1)


def test_powers_that_are_exact():
    (got,) = run_tuned(prims.pow, np.arange(200, dtype="f") ** 2, np.array(1.5, "f"))
    np.testing.assert_array_equal(got, np.arange(200) ** 3)


def chain(arrays, result, reduction=None):
    """max(a · b, c) - a, in which NumPy rounds each op as a fused kernel must."""
    dtype = result.dtype
    ops = (
        FusedOp(prims.multiply, (0, 1), dtype),
        FusedOp(prims.maximum, (3, 2), dtype),
        FusedOp(prims.subtract, (4, 0), dtype),
    )
    a, b, c = arrays
    return Fusion(tuple(map(layout_of, arrays)), ops, result, reduction=reduction), np.maximum(
        a * b, c
    ) - a


def random_case(seed):
    rng = np.random.default_rng(seed)
    shape = [(3, 70, 7, 7), (130, 90), (5000,), (2, 3, 2100), (900, 3)][seed % 5]
    dtype = [dtypes.float32, dtypes.float16, dtypes.bfloat16, dtypes.float64][seed % 4]
    shapes = [shape, *([int(rng.choice([1, n])) for n in shape] for _ in range(2))]
    order = tuple(map(int, rng.permutation(len(shape))))
    arrays = [random_array(rng, shapes[k], dtype) for k in rng.permutation(3)]
    return rng, arrays, dense(dtype, shape, order)


@pytest.mark.parametrize("streaming", [False, True])
def test_chains_on_any_layout(monkeypatch, streaming):
    if streaming:
        monkeypatch.setattr(fused_ops, "_STREAMING_BYTES", 0)
    for seed in range(60):
        _, arrays, result = random_case(seed)
        fusion, expected = chain(arrays, result)
        got = run_fusion(open_device("cpu").plan_fusion(fusion), result, arrays)
        np.testing.assert_array_equal(got, expected, f"seed {seed}", strict=True)


def test_a_reduction_of_a_chain_associates_as_it_does_alone():
    taken = 0
    for seed in range(90):
        rng, arrays, result = random_case(seed)
        axes = tuple(axis for axis in range(result.ndim) if rng.random() < 0.6)
        (spec,) = prims.reduce_sum.infer([result.spec], {"axes": axes})
        reduction = Stage(prims.reduce_sum, (result,), dense(*spec), (("axes", axes),))
        device = open_device("cpu")
        if plan := device.plan_fusion(chain(arrays, result, reduction)[0]):
            taken += 1
            values = run_fusion(device.plan_fusion(chain(arrays, result)[0]), result, arrays)
            (expected,) = run_tuned(prims.reduce_sum, values, axes=axes)
            np.testing.assert_array_equal(run_fusion(plan, reduction.out, arrays), expected)
    assert taken > 45


@pytest.mark.parametrize(("name", "ulps"), [("remainder", 0), ("hypot", 4), ("floor_divide", 1)])
def test_functions_of_two_at_special_and_plain_values(name, ulps):
    some = np.concatenate([VALUES[:40], VALUES[40 :: len(VALUES) // 200], np.float32([0.1, 1, 6])])
    a, b = some[:, None], some
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(a.astype(np.float64), b.astype(np.float64))
        if name == "floor_divide":  # the Array API's values
            exact = np.where(np.isinf(a) | np.isinf(b), a / b, exact)
    (got,) = run_tuned(getattr(prims, name), a, b)
    assert_close(got, exact, ulps)
    if name == "floor_divide":
        np.testing.assert_array_equal(got[abs(exact) < 2**24], exact[abs(exact) < 2**24])


def test_logaddexp_at_special_and_plain_values():
    assert_agrees_with_reference(prims.logaddexp, VALUES[:300, None], VALUES[:300])


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16], ids=str)
@np.errstate(invalid="ignore")  # some NaNs are signalling
def test_cheap_ops_take_16_bit_floats_as_they_lie(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(256, 256)[:, 3:]
    other = np.random.default_rng(0).standard_normal(x.shape).astype(dtype)
    assert_agrees_with_reference(prims.relu, x, looseness=0)
    for y in (other, other[0], other[:, :1], other[:, ::-1]):
        for primitive in (prims.add, prims.subtract, prims.multiply):
            assert_agrees_with_reference(primitive, y, x, looseness=0)
        alpha = y.astype(np.float32)
        assert_agrees_with_reference(prims.leaky_relu, x, alpha, looseness=0)
        assert_agrees_with_reference(
            prims.activation_jacobian, y, x, alpha[..., :1], function="leaky_relu", looseness=0
        )


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((2**24 + 3,), (0,)), ((300, 1001), (0,)), ((300, 1001), (1,)), ((90_000, 3), (0,))],
)
def test_a_sum_counts_booleans_exactly_whatever_their_bytes(shape, axes):
    x = np.full(shape, 7, np.uint8)
    x.flat[:5000:3] = 0
    result, expected = dense(dtypes.int64, shape), np.count_nonzero(x, axes, keepdims=True)
    reduction = Stage(prims.reduce_sum, (result,), layout_of(expected), (("axes", axes),))
    ops = (FusedOp(prims.cast, (0,), dtypes.int64),)
    plan = open_device("cpu").plan_fusion(
        Fusion((dense(dtypes.bool_, shape),), ops, result, reduction=reduction)
    )
    np.testing.assert_array_equal(
        run_fusion(plan, reduction.out, [x.view(bool)]), expected, strict=True
    )


@pytest.mark.parametrize("whole", [dtypes.int8, dtypes.uint8, dtypes.int32], ids=str)
@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16], ids=str)
@np.errstate(all="ignore")
def test_saturation_at_the_end_of_a_chain_and_inside_one(dtype, whole):
    values = np.concatenate([VALUES, np.arange(-300, 300, dtype="f") / 2]).astype(dtype)
    ops = (FusedOp(prims.multiply, (0, 1), dtype), FusedOp(prims.saturate, (2,), whole))
    back, limits = FusedOp(prims.cast, (3,), dtypes.float32), np.iinfo(whole)
    for x in (values, values[::-3]):
        arrays = [x, np.array(3, dtype)]
        product = np.nan_to_num(np.multiply(*arrays).astype(float))
        exact = np.rint(product.clip(limits.min, min(limits.max, 2**31 - 128))).astype(whole)
        for each in (ops, (*ops, back)):
            result = dense(each[-1].dtype, x.shape)
            plan = open_device("cpu").plan_fusion(Fusion((*map(layout_of, arrays),), each, result))
            assert (
                run_fusion(plan, result, arrays).tobytes() == exact.astype(result.dtype).tobytes()
            )


@pytest.mark.parametrize("small", sorted(dtypes.FLOAT8, key=str), ids=str)
@np.errstate(all="ignore")
def test_casts_of_8_bit_floats_have_the_bits_of_ml_dtypes(small):
    patterns = np.arange(2**16, dtype=np.uint32)
    # Each tie, and the floats on either side of it.
    floats = np.concatenate([patterns << 16, (patterns << 16) + 1, (patterns << 16) - 1]).view("f")
    for wide in (floats, *(patterns.astype(np.uint16).view(half) for half in dtypes.HALF)):
        for values, dtype in ((wide, small), (patterns.astype(np.uint8).view(small), wide.dtype)):
            rows = values.reshape(-1, 256)
            for x in (values[1:], values[::-3], rows.T, rows[:, 125:128]):
                (got,) = run_tuned(prims.cast, x, dtype=dtype)
                assert got.tobytes() == x.astype(dtype).tobytes()


@pytest.mark.parametrize(("dtype", "rtol", "atol"), [("f", 2e-5, 3e-7), ("d", 1e-12, 1e-15)])
@np.errstate(all="ignore")
def test_the_slope_of_gelu(dtype, rtol, atol):
    x, one = VALUES.astype(float), np.ones((), dtype)
    exact = special.ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    (got,) = run_tuned(prims.activation_jacobian, one, x.astype(dtype), one, function="gelu")
    np.testing.assert_allclose(got, exact, rtol=0, atol=atol)
    tail = (x > -12) & (x < -1)
    np.testing.assert_allclose(got[tail], exact[tail], rtol=rtol)
