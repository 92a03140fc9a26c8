"""Transposed convolution, adaptive pooling, resizing, embeddings, attention and the like."""

import numpy as np

from opwire import float32, int8, int32, int64, nn, uint8
from tests.operators import language_oracles as oracles
from tests.operators.cases.nn import CHANNEL, IMAGES, VOLUME, activation, case
from tests.operators.table import OpCase, Raises, Sample, indices, normal, uniform, values

SIGNAL = normal(2, 3, 11)
QUERY, KEY, VALUE = normal(2, 4, 3, 6), normal(2, 4, 5, 6), normal(2, 4, 5, 2)
SEES = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]]) == 1
TOKENS, CACHES = normal(2, 3, 4, 6), (normal(5, 2, 2, 6), normal(5, 2, 2, 3))
TABLES = values([[4, 0, 2], [1, 3, 2]], int32)


def paged(lengths, *rest, tables=TABLES, **options):
    return Sample(TOKENS, *CACHES, tables, values(lengths, int64), *rest, **options)


def stored(*shape, dtype=int8):
    return indices(256, *shape, dtype=dtype)


def whole_multiples(weight, bits=8, group_size=None, *, symmetric=True):
    """What `quantize_weight` gives for WHOLE, whose groups span 4 bits in steps of 1 and 2."""
    scales = np.array([[1.0, 2.0 if not symmetric else -2.0]])
    codes = np.array([[-8, 7, 1, 0, -8, 7, 0, 1] if symmetric else [-8, 7, 1, 0, 7, -8, -1, -2]])
    packed = (codes[:, ::2] % 16 + 16 * codes[:, 1::2]).astype(int8)
    return packed, scales, np.array([[0.0, 0.0 if symmetric else -1.0]])


WHOLE = values([[-8, 7, 1.2, 0, 16, -14, 0.5, -2.4]])

CASES = [
    *map(activation, ("tanh", "logsigmoid", "softsign", "selu", "relu6")),
    *map(activation, ("hardsigmoid", "hardswish")),
    activation("leaky_relu", Sample(normal(9), 0.3)),
    activation("elu", Sample(normal(9), 0.3)),
    activation("celu", Sample(normal(9), 0.3)),
    activation("hardtanh", Sample(normal(19), -0.5, 0.25)),
    case(
        "prelu",
        Sample(IMAGES, CHANNEL),
        Sample(normal(9), normal(1)),
        errors=[Raises(ValueError, "weight has shape", Sample(IMAGES, normal(3)))],
    ),
    case(
        "glu",
        Sample(IMAGES),
        Sample(IMAGES, 1),
        errors=[Raises(ValueError, "expected an even extent", Sample(IMAGES, 2))],
    ),
    case("unfold", Sample(IMAGES, 2), Sample(normal(2, 6, 7), (2, 3), (2, 1), (1, 0), 2)),
    case("fold", Sample(normal(2, 8, 12), (4, 5), 2), Sample(normal(9, 9), 5, 3, 1, 1, 2)),
    case(
        "conv_transpose1d",
        Sample(normal(2, 4, 9), normal(4, 3, 3), normal(6), 3, 1, 2, 2, 2),
        Sample(normal(4, 9), normal(4, 3, 2), output_padding=2, dilation=3),
    ),
    case(
        "conv_transpose2d",
        Sample(IMAGES, normal(4, 3, 3, 3), normal(3), 2, 1, 1),
        Sample(IMAGES, normal(4, 1, 1, 2), CHANNEL, (2, 3), (3, 0), groups=4),
        edges=[Sample(normal(0, 4, 5, 5), normal(4, 3, 3, 3))],
        errors=[
            Raises(ValueError, "x has 4 channels", Sample(IMAGES, normal(3, 4, 3, 3))),
            Raises(ValueError, "padding is 9", Sample(IMAGES, normal(4, 4, 3, 3), padding=9)),
            Raises(
                ValueError, "output_padding is 1", Sample(IMAGES, normal(4, 4, 3, 3), None, 1, 0, 1)
            ),
        ],
    ),
    case("conv_transpose3d", Sample(VOLUME, normal(2, 2, 2, 3, 3), normal(2), (1, 2, 1), 1)),
    *(
        case(f"adaptive_{kind}_pool{rank}d", *samples, errors=errors)
        for kind in ("avg", "max")
        for rank, samples, errors in (
            (1, [Sample(SIGNAL, 4), Sample(SIGNAL, 13)], []),
            (
                2,
                [Sample(IMAGES, 1), Sample(IMAGES, (None, 3)), Sample(normal(2, 7, 9), (3, 5))],
                [Raises(ValueError, "output_size is", Sample(IMAGES, 0))],
            ),
            (3, [Sample(VOLUME, (3, 2, 4))], []),
        )
    ),
    case(
        "instance_norm",
        Sample(IMAGES, None, None, CHANNEL, CHANNEL),
        Sample(IMAGES, CHANNEL, uniform(0.5, 2, 4), use_input_stats=False),
    ),
    case(
        "normalize",
        Sample(IMAGES),
        Sample(SIGNAL, 3.0, -1),
        Sample(SIGNAL, np.inf, 0),
        edges=[Sample(values([[0, 0], [300, 400]]))],
    ),
    case(
        "cosine_similarity",
        Sample(IMAGES, IMAGES),
        Sample(normal(3, 1, 5), normal(4, 5), -1),
        edges=[Sample(values([[0, 0], [3, 4]]), values([[2]]))],
    ),
    case(
        "interpolate",
        *(
            Sample(x, size, mode=mode)
            for mode in ("nearest", "nearest-exact", "area")
            for x, size in ((SIGNAL, 4), (IMAGES, (16, 4)))
        ),
        *(
            Sample(x, size, mode=mode, align_corners=corners)
            for corners in (False, True)
            for x, size, mode in (
                (SIGNAL, 17, "linear"),
                (IMAGES, (3, 13), "bilinear"),
                (IMAGES, (9, 4), "bicubic"),
                (VOLUME, (1, 7, 4), "trilinear"),
            )
        ),
        Sample(IMAGES, scale_factor=2),
        Sample(IMAGES, scale_factor=(1.5, 0.7), mode="bilinear"),
        Sample(IMAGES, scale_factor=1.7, mode="bilinear", recompute_scale_factor=True),
        edges=[
            Sample(SIGNAL, scale_factor=1.7),
            Sample(IMAGES, scale_factor=(1.1, 1.4), mode="bilinear"),
            Sample(values([[[np.inf, 1, np.nan, 2]]]), scale_factor=3),
            Sample(normal(0, 2, 3), 5),
        ],
        errors=[
            Raises(ValueError, "size and scale_factor", Sample(IMAGES)),
            Raises(ValueError, "expected 3 axes", Sample(IMAGES, 3, mode="linear")),
            Raises(ValueError, "mode is 'cubic'", Sample(IMAGES, 3, mode="cubic")),
            Raises(ValueError, "positive extents", Sample(IMAGES, 0)),
        ],
    ),
    case("interpolate", Sample(IMAGES, (3, 9)), dtypes=(uint8,), label="integers"),
    case(
        "pad",
        Sample(IMAGES, (1, 2, 0, 3), value=1.5),
        *(
            Sample(SIGNAL, amounts, mode)
            for mode in ("constant", "reflect", "replicate", "circular")
            for amounts in ((2, 3), (-8, 3))
        ),
        edges=[Sample(normal(), ())],
        errors=[Raises(ValueError, "expected pairs", Sample(IMAGES, (1, 2, 3)))],
    ),
    case(
        "embedding",
        Sample(indices(5, 2, 7), normal(5, 3)),
        edges=[Sample(indices(5, 9, dtype=int32), normal(5, 3), -1)],
        errors=[Raises(TypeError, "ids has dtype", Sample(normal(2), normal(5, 3)))],
    ),
    case(
        "one_hot",
        Sample(indices(5, 2, 7), 6),
        edges=[Sample(indices(5, 9))],
        dtypes=(int64,),
        errors=[Raises(TypeError, "ids has dtype", Sample(normal(2), 3), float32)],
    ),
    case(
        "dropout",
        Sample(IMAGES, 0.5, False),
        edges=[Sample(IMAGES, 0.0), Sample(IMAGES, 1.0)],
        errors=[Raises(ValueError, "p is 1.5", Sample(IMAGES, 1.5))],
    ),
    case(
        "scaled_dot_product_attention",
        Sample(QUERY, KEY, VALUE),
        Sample(QUERY, KEY, VALUE, is_causal=True, scale=0.3),
        Sample(QUERY, KEY, VALUE, normal(2, 1, 3, 5)),
        Sample(QUERY, KEY, VALUE, values(SEES, np.dtype(bool))),
        Sample(QUERY, normal(2, 2, 5, 6), normal(2, 2, 5, 3), is_causal=True, enable_gqa=True),
        edges=[Sample(QUERY, KEY, VALUE, values(np.where(SEES, 0, -np.inf)))],
        errors=[
            Raises(ValueError, "key has shape", Sample(QUERY, VALUE, VALUE)),
            Raises(ValueError, "do not broadcast", Sample(QUERY, KEY, VALUE, normal(4))),
        ],
    ),
    OpCase(
        nn.paged_attention,
        oracles.paged_attention,
        [
            paged([6, 3]),
            paged([5, 4], is_causal=False, scale=0.3),
            paged([6, 4], normal(4, 3, 6), window=2),
            paged([[1, 6, 0], [4, 2, 3]]),
        ],
        [
            paged([0, 1], tables=values([[9, 9], [1, -1]], int64)),
            paged([6, 4], values([1, 0, 1, 1, 0, 1], np.dtype(bool))),
        ],
        [
            Raises(ValueError, "block_tables has shape", paged([1], tables=indices(5, 3, 2))),
            Raises(ValueError, "window is 0", paged([1, 1], window=0)),
        ],
    ),
    OpCase(
        nn.quantized_linear,
        oracles.quantized_linear,
        [
            Sample(normal(2, 3, 7), stored(5, 7), normal(5)),
            Sample(normal(2, 16), stored(3, 8), normal(3, 2), normal(3, 2), normal(3), bits=4),
            Sample(normal(6), stored(2, 6, dtype=uint8), normal(4, 2), offsets=normal(4), bits=4),
            Sample(normal(2, 20), stored(3, 20, dtype=uint8), normal(3, 3), group_size=8),
        ],
        [
            Sample(normal(0, 8), stored(3, 8), normal(3)),
            Sample(normal(2, 0), stored(3, 0), normal(3), None, normal(3)),
        ],
        [
            Raises(ValueError, "weight has shape", Sample(normal(8), stored(3, 4), normal(3))),
            Raises(ValueError, "pass group_size", Sample(normal(8), stored(3, 8), normal(3, 3))),
            Raises(TypeError, "weight has dtype", Sample(normal(8), normal(3, 8), normal(3))),
        ],
    ),
    OpCase(
        nn.quantized_linear,
        oracles.quantized_linear,
        [Sample(normal(3, 32), stored(5, 32), normal(5, 2), activation_group_size=8)],
        dtypes=(float32,),
        no_grad="rounding has steps, which the derivative passes straight through",
        label="rounded_activations",
    ),
    OpCase(
        nn.quantize_weight,
        whole_multiples,
        [Sample(WHOLE, 4, 4), Sample(WHOLE, 4, 4, symmetric=False)],
        errors=[
            Raises(ValueError, "bits is 3", Sample(WHOLE, 3)),
            Raises(ValueError, "whole bytes", Sample(normal(2, 3), 4)),
        ],
        no_grad="the values are integers",
    ),
]
