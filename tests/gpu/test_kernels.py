"""The card's kernels beside the reference ones, at sizes that take each of their paths."""

import numpy as np
import pytest

import opwire
from opwire import bfloat16, float16, float32, float64, int32, int64, prims
from opwire.array_api.dispatch import bind_all
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire_kernels.arrays import array_over
from tests.kernels.guarded import layout_of, random_array
from tests.operators.table import assert_matches

FLOATS = (float32, float64, float16, bfloat16)


@pytest.fixture
def check(gpu):
    """Runs a primitive on both devices, and requires that the card itself did the work."""
    with (
        opwire.connect("embedded", device="reference") as reference,
        opwire.connect("embedded", device=gpu) as card,
    ):

        def check(primitive, *arrays, looseness=1, **attrs):
            operands = [[placed(x, device) for x in arrays] for device in (card, reference)]
            with opwire.profile(card) as profile:
                results, expected = (bind_all(primitive, inputs, attrs) for inputs in operands)
            assert primitive.name in profile.operators()
            for got, wanted in zip(results, expected, strict=True):
                assert_matches(got.numpy(), wanted.numpy(), looseness)
            again = bind_all(primitive, operands[0], attrs)
            assert [x.numpy().tobytes() for x in again] == [x.numpy().tobytes() for x in results]
            return [x.numpy() for x in results]

        yield check


def placed(array, device):
    """With the array's strides, off alignment, and amid bytes that are NaN in every float."""
    layout = layout_of(array)
    memory = np.full((layout.highest - layout.lowest + 3) * array.itemsize, 0xFF, np.uint8)
    array_over(memory, layout, 1 - layout.lowest)[...] = array
    return Tensor(opwire.asarray(memory, device=device).buffer, layout, 1 - layout.lowest)


@pytest.fixture
def draw():
    rng = np.random.default_rng(0)
    return lambda *shape, dtype=float32: random_array(rng, shape, dtype)


ROWS = [
    ((3, 5, 7), (0, 2)),
    ((700, 49), (1,)),
    ((33, 5001), (1,)),
    ((5001, 33), (0,)),
    ((2, 300_001), (1,)),
    ((300_001, 3), (0,)),
    ((9, 40, 31, 33), (0, 2, 3)),
    ((1_200_007,), (0,)),
]


@pytest.mark.parametrize(("shape", "axes"), ROWS)
@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_rows(check, draw, shape, axes, dtype):
    x, t = draw(*shape, dtype=dtype), draw(*shape, dtype=dtype)
    check(prims.reduce_mean, abs(x), axes=axes)
    check(prims.reduce_max, x, axes=axes)
    check(prims.argmin, x, axis=axes[0])
    check(prims.softmax, x, axis=axes[0], log=False)
    weight, bias, options = draw(shape[-1]), draw(shape[-1]), {"axes": axes, "eps": 1e-5}
    _, mean, variance = check(
        prims.normalize, x + dtype.type(3), weight, bias, center=True, **options
    )
    # A sum of terms that cancel has the error of its terms.
    check(
        prims.normalize_backward,
        *(t, x, mean, variance, weight),
        **{"shared": axes, "center": True, "looseness": 8, **options},
    )


@pytest.mark.parametrize("dtype", [*FLOATS, int32])
def test_elements(check, draw, dtype):
    x = draw(37, 129, 131, dtype=dtype)
    check(prims.multiply, x, draw(129, 1, dtype=dtype))
    check(prims.cast, x, dtype=float16)
    check(prims.concat, x, x[:, :0], x[:, ::2], axis=1)
    check(prims.copy, x, order=(2, 0, 1))


def test_subnormal_numbers_are_kept(check):
    tiny = np.array([1e-40, -3e-42, 1e-45], float32)
    assert check(prims.add, tiny, tiny)[0].tobytes() == (tiny + tiny).tobytes()


@pytest.mark.parametrize("dtype", [*FLOATS, dtypes.complex64, int64])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((257, 301), (301, 129)),
        ((1, 777), (777, 1001)),
        ((3, 1, 33, 65), (5, 65, 17)),
        ((4, 31, 64), (64, 1)),
        ((2, 5000), (5000, 3)),
    ],
)
def test_products(check, draw, left, right, dtype):
    for order in (None, (*range(len(left) - 2), len(left) - 1, len(left) - 2)):
        operands = draw(*left, dtype=dtype), draw(*right, dtype=dtype)
        check(prims.matmul, *operands, order=order, looseness=2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "filters", "groups", "geometry"),
    [
        ((3, 16, 19, 21), 24, 1, ((3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1))),
        ((1, 16, 19, 21), 24, 1, ((3, 3), (2, 1), ((0, 2), (1, 1)), (1, 2))),
        ((1, 64, 7, 7), 32, 1, ((1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1))),
        ((2, 12, 20, 9), 12, 12, ((5, 2), (2, 3), ((3, 0), (0, 1)), (1, 1))),
        ((2, 6, 50), 4, 2, ((4,), (3,), ((2, 2),), (2,))),
        ((2, 3, 6, 7, 8), 5, 1, ((2, 3, 1), (1, 2, 1), ((1, 1), (0, 1), (0, 0)), (1, 1, 1))),
    ],
)
def test_windows(check, draw, shape, filters, groups, geometry, dtype):
    window, *rest = geometry
    sliding = dict(zip(("stride", "padding", "dilation"), rest, strict=True))
    x, weight = draw(*shape, dtype=dtype), draw(filters, shape[1] // groups, *window, dtype=dtype)
    options = {"groups": groups, "looseness": 2, **sliding}
    (y,) = check(prims.conv, x, weight, draw(filters, dtype=dtype), **options)
    check(prims.conv, x, weight, order=(0, *range(2, x.ndim), 1), **options)
    check(prims.conv_transpose, y, weight, extents=shape[2:], **options)
    check(prims.conv_weight_gradient, x, y, window=window, **options)
    sliding["window"] = window
    (pooled,) = check(prims.max_pool, x, **sliding)
    # Of one sign, since most of the results are zeros, beside which no sum may cancel.
    y, counted = abs(draw(*pooled.shape, dtype=dtype)), sliding["padding"]
    check(prims.max_pool_scatter, x, y, **sliding)
    check(prims.avg_pool, x, counted=counted, **sliding)
    check(prims.avg_pool_transpose, y, extents=shape[2:], counted=counted, **sliding)
    check(prims.col2im, *check(prims.im2col, x, **sliding), extents=shape[2:], **sliding)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("queries", [1, 2, 70])
def test_attention_ignores_what_lies_past_a_length(check, draw, queries, dtype):
    query, key, value = (draw(2, *n, 24, dtype=dtype) for n in ((4, queries), (2, 90), (2, 90)))
    key[0, :, 50:] = value[0, :, 50:] = np.nan
    first, end = np.arange(queries) % 3, np.array([[50], [90]])
    for masks in (
        (),
        (draw(2, 1, queries, 90) > -1,),
        (draw(90, dtype=dtypes.accumulator(dtype)),),
    ):
        check(prims.attention, query, key, value, first, end, *masks, scale=0.2, looseness=2)


@pytest.mark.parametrize("count", [1, 300, 9000])
@pytest.mark.parametrize("mode", ["set", "add", "max"])
def test_repeated_indices(check, draw, count, mode):
    rng, x = np.random.default_rng(1), draw(3, 40, 7, 5)
    indices = rng.integers(-40, 40, count), rng.integers(0, 7, count).astype(np.uint8)
    check(prims.gather, x, *indices, axis=1)
    check(prims.scatter, x, draw(3, count, 5), *indices, axis=1, mode=mode)


@pytest.mark.parametrize(("numbers", "count"), [(4, 70), (5, 200), (4, 5000)])
def test_boxes(check, numbers, count):
    rng = np.random.default_rng(2)
    boxes = rng.uniform(0, 200, (2, count, numbers))
    boxes[..., 2:4] = rng.uniform(5, 40, (2, count, 2)) + (numbers == 4) * boxes[..., :2]
    check(
        prims.box_overlap,
        boxes[:, :60],
        boxes,
        over="union",
        margin=0.0,
        epsilon=0.0,
        looseness=1000,
    )
    scores, thresholds = (
        rng.random((2, count)).round(2),
        (np.array([0.3, 0.1]), np.array([0.1, 0.5])),
    )
    for limit in (5, count + 3):
        check(prims.nms, boxes, scores, *thresholds, limit=limit, inclusive=True)


@pytest.mark.parametrize(
    ("method", "samples"), [("bilinear", 0), ("bilinear", 2), ("position_sensitive", 0)]
)
def test_regions(check, draw, method, samples):
    regions = np.random.default_rng(3).uniform(-5, 30, (50, 5)).astype(float32)
    regions[:, 0], regions[0, 1], regions[1, 3] = np.arange(50) % 2, np.nan, 1e9
    check(prims.roi_pool, draw(2, 12, 33, 41), regions, bins=(2, 3), method=method, samples=samples)
