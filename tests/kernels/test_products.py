"""Each way that a product or a convolution is planned, against the reference kernels."""

from itertools import product

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import binary_dilation

from opwire import bfloat16, float16, float32, prims
from opwire.prims import dtypes
from opwire.prims.window import window_positions
from opwire.wire.calls import Call
from opwire_kernels.cpu.convolutions import winograd
from opwire_kernels.cpu.products import contraction
from opwire_kernels.devices import open_device
from opwire_kernels.fusion import FusedOp, Fusion, Stage
from tests.kernels.guarded import (
    assert_agrees_with_reference,
    layout_of,
    random_array,
    run_both_ways,
    run_tuned,
)
from tests.kernels.test_layouts_and_pairs import laid_out, whole_numbers
from tests.kernels.test_nn_backward import sliding
from tests.operators.table import assert_matches

FIRST, LAST = (0, 1, 2, 3), (0, 2, 3, 1)


def geometry(stride=1, padding=0, groups=1):
    pairs = ((padding, padding),) * 2
    return {"stride": (stride,) * 2, "padding": pairs, "dilation": (1, 1), "groups": groups}


def operands(make, shape, filters, window, attrs):
    """The image, the weight, and the gradient of the result."""
    sliding = {name: attrs[name] for name in ("stride", "padding", "dilation")}
    positions = window_positions(shape[2:], window, **sliding)
    weight = (filters, shape[1] // attrs["groups"], *window)
    return make(shape), make(weight), make((shape[0], filters, *positions))


def check_all_directions(x, weight, y, attrs, order, looseness):
    attrs = {**attrs, "looseness": looseness}
    of_y, of_x = (np.arange(a.shape[1]).astype(a.dtype) % 3 for a in (y, x))
    assert_agrees_with_reference(prims.conv, x, weight, of_y.astype(x.dtype), order=order, **attrs)
    assert_agrees_with_reference(
        prims.conv_transpose,
        y,
        weight,
        of_x.astype(x.dtype),
        extents=x.shape[2:],
        order=order,
        **attrs,
    )
    assert_agrees_with_reference(prims.conv_weight_gradient, x, y, window=weight.shape[2:], **attrs)


@pytest.mark.parametrize("terms", [1, 3, 12])
def test_large_products_of_few_terms(terms):
    rng = np.random.default_rng(0)
    a, b = (whole_numbers(rng, shape, float32) for shape in ((3, 67, terms), (2, 1, terms, 301)))
    for left, right in ((a, b), (a[0, ::-1], b[1, 0]), (a.mT.copy().mT, b.mT.copy().mT)):
        np.testing.assert_array_equal(run_tuned(prims.matmul, left, right)[0], left @ right)


@pytest.mark.parametrize("dtype", [float32, float16, bfloat16])
def test_every_shape_of_tile(dtype):
    rng = np.random.default_rng(0)
    for rows, columns in product(range(1, 8), (3, 9, 16, 31, 40, 64, 65)):
        a, b = whole_numbers(rng, (rows, 6), dtype), whole_numbers(rng, (6, columns), dtype)
        assert_agrees_with_reference(prims.matmul, a, b, looseness=0)


@pytest.mark.parametrize("dtype", [float32, float16, bfloat16])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 900), (900, 200)),
        ((8, 400), (400, 128)),
        ((1100, 20), (20, 70)),
        ((101, 1), (1, 300)),
        ((300, 70), (70, 3)),
        ((13, 9000), (9000, 20)),
        ((5, 1, 50, 34), (3, 34, 80)),
        ((200, 4, 4), (200, 4, 5)),
    ],
)
def test_matrices_in_every_order(left, right, dtype):
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, left, dtype), whole_numbers(rng, right, dtype)
    transposed = (*range(len(left) - 2), len(left) - 1, len(left) - 2)
    forms = ([x, x.copy(), x.mT.copy().mT] for x in (a, b))
    for number, (x1, x2) in enumerate(product(*forms)):
        order = transposed if number % 2 else None
        assert_agrees_with_reference(prims.matmul, x1, x2, order=order, looseness=0)


def test_a_product_has_the_same_bits_whatever_the_strides_and_the_other_rows():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((40, 900), float32), rng.standard_normal((900, 150), float32)
    (expected,) = run_tuned(prims.matmul, a, b)
    for x1, x2 in product((a, np.asfortranarray(a), a[:1]), (b, np.asfortranarray(b))):
        np.testing.assert_array_equal(run_tuned(prims.matmul, x1, x2)[0], expected[: len(x1)])


@pytest.mark.parametrize("dtype", sorted(dtypes.INTEGRAL, key=str))
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(7, 800, 70), (50, 37, 21), (2, 2200, 4), (50, 38, 21)]
)
def test_integer_products_wrap(dtype, rows, depth, columns):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    a = rng.integers(limits.min, limits.max, (2, rows, depth), dtype, endpoint=True)
    b = rng.integers(limits.min, limits.max, (2, depth, columns), dtype, endpoint=True)
    for x1, x2 in ((a, b), (a[0], b), (a.mT.copy().mT, b[0]), (a[:, ::-1], b[0].T.copy().T)):
        np.testing.assert_array_equal(run_tuned(prims.matmul, x1, x2)[0], x1 @ x2, strict=True)
        if dtype is dtypes.int8:
            expected = x1.astype(np.int32) @ x2.astype(np.int32)
            np.testing.assert_array_equal(run_tuned(prims.int8_matmul, x1, x2)[0], expected)


@pytest.mark.parametrize("depth", [3000, 3001, 3002])
def test_int8_sums_stay_exact_past_what_float32_holds(depth):
    a, b = np.full((2, depth), -127, np.int8), np.full((depth, 5), 127, np.int8)
    assert (run_tuned(prims.int8_matmul, a, b)[0] == -127 * 127 * depth).all()
    assert_agrees_with_reference(prims.int8_matmul, a, b)


LAYERS = {
    "small image": ((2, 50, 7, 7), 70, 3, geometry(1, 1)),
    "aliasing channels": ((1, 256, 4, 5), 20, 3, geometry(2, 1)),
    "large 1×1": ((2, 20, 24, 24), 30, 1, geometry()),
    "strided 1×1": ((2, 20, 9, 9), 30, 1, geometry(2)),
    "stem": ((2, 3, 30, 30), 20, 7, geometry(2, 3)),
    "windows side by side": ((2, 20, 10, 14), 18, 2, geometry(2)),
    "one window": ((3, 9, 4, 4), 18, 4, geometry()),
    "groups": ((2, 36, 8, 8), 54, 3, geometry(1, 1, 3)),
    "depthwise": ((2, 70, 9, 70), 70, 3, geometry(1, 1, 70)),
    "strided depthwise": ((2, 19, 11, 12), 19, 5, geometry(2, 2, 19)),
    "wide stem": ((1, 3, 9, 150), 19, 5, geometry(1, 2)),
    "large odd 1×1": ((2, 21, 24, 25), 35, 1, geometry()),
    "many positions": ((2, 2, 70, 70), 10, 3, geometry()),
}


@pytest.mark.parametrize("dtype", [float32, float16, bfloat16])
@pytest.mark.parametrize("order", [FIRST, LAST])
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, order, dtype):
    rng, (shape, filters, taps, attrs) = np.random.default_rng(0), LAYERS[name]
    arrays = operands(
        lambda shape: laid_out(whole_numbers(rng, shape, dtype), order),
        shape,
        filters,
        (taps, taps),
        attrs,
    )
    check_all_directions(*arrays, attrs, order, looseness=0)


@pytest.mark.parametrize("seed", range(40))
def test_random_geometry_for_any_number_of_cores(seed, monkeypatch):
    monkeypatch.setattr(contraction, "GRAIN", 64)
    monkeypatch.setattr(contraction, "THREADS", contraction.THREADS + seed)
    rng = np.random.default_rng(seed)
    extents, _, window, attrs = sliding(rng)
    channels, filters, groups = [(9, 12, 1), (1, 1, 11), (3, 17, 2), (16, 2, 1)][seed % 4]
    order = (0, *range(2, 2 + len(window)), 1) if seed % 3 else None
    attrs["groups"] = groups
    x, weight, y = operands(
        lambda shape: whole_numbers(rng, shape, float32),
        (2, channels * groups, *extents),
        filters * groups,
        window,
        attrs,
    )
    x, y = (laid_out(a, order) if order else a for a in (x, y))
    check_all_directions(x, weight, y, attrs, order, looseness=0)


@pytest.mark.parametrize("seed", range(72))
def test_depthwise_windows(seed):
    rng, order = np.random.default_rng(seed), (FIRST, LAST)[seed % 2]
    dtype, channels = (float32, bfloat16, float16)[seed // 2 % 3], int(rng.choice([8, 19, 70]))
    window = (3, 5, 7)[seed // 6 % 3], int(rng.integers(1, 8))
    extents = (
        int(rng.integers(14, 24)),
        int(rng.choice([13, 32, 75, 2100 if channels == 8 else 40])),
    )
    attrs = {
        "stride": (1 + seed // 18 % 2, int(rng.choice([1, 1, 2, 3]))),
        "padding": tuple(map(tuple, rng.choice([0, 1, 3, 20], (2, 2)).tolist())),
        "dilation": (1, int(rng.choice([1, 1, 2]))),
        "groups": channels,
    }
    x, weight, y = operands(
        lambda shape: laid_out(whole_numbers(rng, shape, dtype), order),
        (1 + (extents[1] < 50), channels, *extents),
        channels,
        window,
        attrs,
    )
    bias, options = whole_numbers(rng, (channels,), dtype), {"order": order, "looseness": 0}
    assert_agrees_with_reference(prims.conv, x, weight, bias, **options, **attrs)
    assert_agrees_with_reference(
        prims.conv_transpose, y, weight, extents=extents, **options, **attrs
    )
    check_epilogue(prims.conv, [x, weight], attrs, order)


@pytest.fixture(params=[(2, 0), (4, 0), (4, 61)], ids=["side 2", "side 4", "many cores"])
def by_winograd(request, monkeypatch):
    """Sizes that are quick to test would not choose it."""
    side, more_threads = request.param
    monkeypatch.setattr(winograd, "_choose_side", lambda *_, **__: side)
    monkeypatch.setattr(winograd, "THREADS", winograd.THREADS + more_threads)


@pytest.mark.usefixtures("by_winograd")
@pytest.mark.parametrize("dtype", [float32, float16])
@pytest.mark.parametrize("order", [FIRST, LAST])
@pytest.mark.parametrize(
    ("shape", "filters", "padding"),
    [((3, 33, 7, 6), 70, 1), ((1, 70, 5, 71), 19, 0), ((2, 32, 21, 22), 32, 3)],
)
def test_winograd(shape, filters, padding, order, dtype):
    rng, attrs = np.random.default_rng(0), geometry(1, padding)
    x, weight, y = operands(
        lambda shape: random_array(rng, shape, dtype), shape, filters, (3, 3), attrs
    )
    check_all_directions(x, weight, y, attrs, None, looseness=1)
    check_all_directions(laid_out(x, order), weight, laid_out(y, order), attrs, order, looseness=1)


@pytest.mark.usefixtures("by_winograd")
@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("position", range(3))
def test_winograd_keeps_what_is_not_finite_in_its_place(value, position):
    rng, attrs = np.random.default_rng(0), geometry(1, 1)
    arrays = operands(
        lambda shape: rng.uniform(0.5, 1, shape).astype(float32), (1, 32, 9, 9), 32, (3, 3), attrs
    )
    arrays[position][0, 5, 1:3, 2] = value, value / 8
    x, weight, y = arrays
    for primitive, inputs, more in (
        (prims.conv, (x, weight), {}),
        (prims.conv_weight_gradient, (x, y), {"window": (3, 3)}),
    ):
        call = Call(primitive, list(map(layout_of, inputs)), attrs | more, None)
        expected = np.empty(call.outputs[0].shape, float32)
        with np.errstate(all="ignore"):
            open_device("reference").plan(primitive, call.inputs, call.outputs, call.attrs).run(
                *inputs, out=expected
            )
        (got,) = run_tuned(primitive, *inputs, **attrs, **more)
        np.testing.assert_array_equal(np.isfinite(got), np.isfinite(expected))
        if not np.isfinite(value):
            assert_matches(got, expected)


@pytest.mark.usefixtures("by_winograd")
@pytest.mark.parametrize("value", [100, 300, 1000, -9999, 1e8, -3.4e38])
@pytest.mark.parametrize("kind", ["one", "a stripe", "most", "among zeros", "in a quiet channel"])
def test_winograd_keeps_a_huge_value_in_its_windows(value, kind):
    rng, attrs = np.random.default_rng(0), geometry(1, 1)
    x, weight, y = operands(
        lambda shape: rng.standard_normal(shape, float32), (1, 32, 18, 19), 32, (3, 3), attrs
    )
    marked = np.zeros(x.shape[2:], bool)
    marked[{"a stripe": np.s_[:, 18], "most": np.s_[:, :14]}.get(kind, (5, 6))] = True
    if kind == "among zeros":
        x[..., :10, :10] = 0
    x[0, 5, marked] = value
    clean = ~binary_dilation(marked, np.ones((3, 3)))
    y *= clean  # as a loss that is masked where there are no data
    got = run_tuned(prims.conv_weight_gradient, x, y, window=(3, 3), **attrs)[0]
    x64, y64 = x[0].astype(float), y[0].astype(float)
    windows = sliding_window_view(np.pad(x64, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
    assert_matches(got, np.einsum("chwij,fhw->fcij", windows, y64).astype(float32), 10)

    expected = np.einsum("chwij,fcij->fhw", windows, weight)[:, clean].astype(float32)
    if kind == "in a quiet channel":
        x[:, 6] *= 2**20
        weight[:, 6] /= 2**20
    turned = weight.swapaxes(0, 1)[..., ::-1, ::-1]
    for (got,) in (
        run_tuned(prims.conv, x, weight, **attrs),
        run_tuned(prims.conv_transpose, x, turned, extents=x.shape[2:], **attrs),
    ):
        assert_matches(got[0][:, clean], expected, 10)


@pytest.mark.usefixtures("by_winograd")
def test_winograd_minds_a_huge_value_where_squares_underflow(monkeypatch):
    rng, attrs, scale = np.random.default_rng(0), geometry(1, 1), 2.0**-110
    x, weight, y = operands(
        lambda shape: rng.standard_normal(shape, float32), (1, 32, 18, 19), 32, (3, 3), attrs
    )
    x[0, 5, 5, 6], y[..., 4:7, 5:8] = 1e7, 0
    for primitive, other, more in (
        (prims.conv, weight, {}),
        (prims.conv_weight_gradient, y, {"window": (3, 3)}),
    ):
        (got,) = run_tuned(primitive, x * scale, other, **attrs, **more)
        with monkeypatch.context() as directly:
            directly.setattr(winograd, "_choose_side", lambda *_, **__: None)
            (expected,) = run_tuned(primitive, x, other, **attrs, **more)
        np.testing.assert_allclose(got / scale, expected, 1e-5, 1e-3)


ORDINARY = {
    "rectified": lambda x, rng: np.maximum(x - 1, 0),
    "zero tiles": lambda x, rng: x * (np.arange(x.shape[-1]) > 9),
    "channels of many scales": lambda x, rng: x * 10 ** rng.uniform(-3, 3, (x.shape[1], 1, 1)),
    "samples of many scales": lambda x, rng: x * np.reshape([1e-8, 1], (2, 1, 1, 1)),
    "dead channels": lambda x, rng: x * (rng.random((x.shape[1], 1, 1)) < 0.5),
    "sparse": lambda x, rng: x * (rng.random(x.shape[2:]) < 0.1),
}


@pytest.mark.usefixtures("by_winograd")
@pytest.mark.parametrize("kind", ORDINARY)
def test_winograd_does_not_start_again_on_ordinary_data(kind, monkeypatch):
    rng, attrs = np.random.default_rng(0), geometry(1, 1)
    x, weight, y = operands(
        lambda shape: rng.standard_normal(shape, float32), (2, 33, 18, 19), 65, (3, 3), attrs
    )
    x, y = (ORDINARY[kind](a, rng).astype(float32) for a in (x, y))

    def results():
        (forward,) = run_tuned(prims.conv, x, weight, **attrs)
        (gradient,) = run_tuned(prims.conv_weight_gradient, x, y, window=(3, 3), **attrs)
        return forward, gradient

    by_tiles = results()
    monkeypatch.setattr(winograd, "_choose_side", lambda *_, **__: None)
    assert not any(map(np.array_equal, by_tiles, results()))


def test_a_large_3x3_convolution_is_within_the_usual_tolerance():
    rng, attrs = np.random.default_rng(0), geometry(1, 1)
    x, weight, y = operands(
        lambda shape: rng.standard_normal(shape, float32), (1, 64, 40, 40), 64, (3, 3), attrs
    )
    check_all_directions(x, weight, y, attrs, None, looseness=1)


def check_epilogue(primitive, arrays, attrs, order):
    """(result + a residual) · a scale for each index of axis 1."""
    rng = np.random.default_rng(1)
    (sums,) = run_tuned(primitive, *arrays, order=order, **attrs)
    residual = random_array(rng, sums.shape, sums.dtype)
    scale = random_array(rng, (sums.shape[1], *[1] * (sums.ndim - 2)), sums.dtype)
    call = Call(primitive, list(map(layout_of, arrays)), attrs, order)
    (out,) = call.outputs
    head = Stage(primitive, tuple(call.inputs), out, tuple(call.attrs.items()))
    terms = (FusedOp(prims.add, (0, 1), out.dtype), FusedOp(prims.multiply, (3, 2), out.dtype))
    fusion = Fusion((out, layout_of(residual), layout_of(scale)), terms, out, head)
    plan = open_device("cpu").plan_fusion(fusion)
    (got,) = run_both_ways(plan, call, [*arrays, residual, scale])
    np.testing.assert_array_equal(got, (sums + residual) * scale)


@pytest.mark.parametrize("dtype", [float32, bfloat16])
@pytest.mark.parametrize("order", [FIRST, LAST])
@pytest.mark.parametrize("name", LAYERS)
def test_epilogues_of_layers(name, order, dtype):
    rng, (shape, filters, taps, attrs) = np.random.default_rng(0), LAYERS[name]
    x, weight, y = operands(
        lambda shape: rng.standard_normal(shape).astype(dtype), shape, filters, (taps, taps), attrs
    )
    if dtype is float32 or y.size // filters > contraction.TILE_ROWS:
        check_epilogue(prims.conv, [laid_out(x, order), weight], attrs, order)


@pytest.mark.usefixtures("by_winograd")
@pytest.mark.parametrize("order", [FIRST, LAST])
@pytest.mark.parametrize("width", [7, 70])
@pytest.mark.parametrize("dtype", [float32, float16])
def test_epilogues_of_winograd(order, width, dtype):
    rng, attrs = np.random.default_rng(0), geometry(1, 1)
    x, weight, y = operands(
        lambda shape: rng.standard_normal(shape).astype(dtype), (2, 33, 7, width), 70, (3, 3), attrs
    )
    check_epilogue(prims.conv, [x, weight], attrs, order)
    check_epilogue(prims.conv_transpose, [y, weight], {**attrs, "extents": x.shape[2:]}, order)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 500, 90), (130, 40, 70), (99, 20, 2)])
def test_epilogues_of_matrices(rows, depth, columns):
    rng = np.random.default_rng(0)
    arrays = [random_array(rng, shape, float32) for shape in ((rows, depth), (depth, columns))]
    check_epilogue(prims.matmul, arrays, {}, None)


@pytest.mark.parametrize("dtype", [float16, bfloat16])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(130, 41, 70), (5000, 20, 7)])
def test_epilogues_of_16_bit_matrices(rows, depth, columns, dtype):
    rng = np.random.default_rng(0)
    shapes = (rows, depth), (depth, columns), (columns,)
    arrays = [random_array(rng, shape, dtype) for shape in shapes]
    check_epilogue(prims.matmul, arrays[:2], {}, None)
    check_epilogue(prims.biased_matmul, arrays, {}, None)


def test_bfloat16_matrices_on_more_axes_than_a_nest_has():
    rng = np.random.default_rng(0)
    x1, x2 = (rng.standard_normal(shape).astype(bfloat16) for shape in ((2,) * 11, (2, 40)))
    call = Call(prims.matmul, [layout_of(x1.T), layout_of(x2)], {}, None)
    plan = open_device("cpu").plan(prims.matmul, call.inputs, call.outputs, call.attrs)
    (got,) = run_both_ways(plan, call, [x1.T, x2])
    assert_matches(got, (x1.T.astype(float) @ x2.astype(float)).astype(bfloat16))
