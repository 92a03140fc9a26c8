"""KDNN's functions, against PyTorch and its autograd. The recurrent ones have their own module."""

import numpy as np

from opwire import bfloat16, float16, float32, int32, kdnn
from tests.operators.table import OpCase, Raises, Sample, normal, through_torch, uniform, values

FLOATS = (float32, float16, bfloat16)
IMAGE = normal(2, 4, 5, 6)


class _Torch:
    """PyTorch's functions, imported on first use."""

    def __getattr__(self, name):
        import torch  # noqa: PLC0415

        return getattr(torch.nn.functional, name, None) or getattr(torch, name)


T = _Torch()


def case(function, oracle, *samples, blames=(), dtypes=FLOATS, **options):
    """`blames` pairs a bad call with the parameter that its error has to open with."""
    errors = [Raises((TypeError, ValueError), f": {name}", sample) for name, sample in blames]
    no_grad = "finite differences need float64, which KDNN does not have"
    oracle = through_torch(oracle)
    return OpCase(function, oracle, list(samples), [], errors, dtypes, no_grad=no_grad, **options)


def gradients(function, inputs, cotangent):
    inputs = [x.clone().requires_grad_() for x in inputs]
    return T.autograd.grad(function(*inputs), inputs, cotangent)


def backward(forward):
    """The oracle of f_backward(src, diff_dst, **options)."""
    return lambda x, t, **options: gradients(lambda x: forward(x, **options), [x], t)


def zeros(shape):
    return T.zeros(tuple(shape), dtype=T.float64)


def eltwise(x, algorithm, alpha=0.0, beta=0.0):
    special = {
        "relu": lambda x: T.leaky_relu(x, alpha),
        "elu": lambda x: T.elu(x, alpha),
        "linear": lambda x: alpha * x + beta,
        "logistic": T.sigmoid,
    }
    return (special.get(algorithm) or getattr(T, algorithm))(x)


def eltwise_samples(*rest):
    for name in ("abs", "exp", "tanh", "logistic", "relu", "elu", "linear"):
        yield Sample(normal(3, 21), *rest, algorithm=name, alpha=0.25, beta=-2.0)
    for name in ("log", "sqrt"):
        yield Sample(uniform(0.01, 50, 3, 21), *rest, algorithm=name)


def prelu(x, weights):
    return T.where(x > 0, x, x * weights)


def shuffle(x, group_size, axis=1):
    order = T.arange(x.shape[axis]).reshape(-1, group_size).T.flatten()
    return x.index_select(axis, order)


def reduction(x, algorithm, dst_shape):
    function = getattr(T, {"max": "amax", "min": "amin", "mul": "prod"}.get(algorithm, algorithm))
    for axis in np.flatnonzero(np.equal(dst_shape, 1)):
        x = function(x, int(axis), keepdim=True)
    return x


def inner_product(x, w, bias=None):
    return T.linear(x.flatten(1), w.flatten(1), bias)


def sparse_gemm(entries, indices, pointers, b, c, alpha, beta):
    result = beta * c
    for row in range(len(c)):
        for p in range(pointers[row], pointers[row + 1]):
            result[row] += alpha * entries[p] * b[indices[p]]
    return result


def convolution(x, w, bias=None, *, strides, padding_l, padding_r, dilation, groups):
    padded = T.pad(x, (padding_l, padding_r) * 2)
    return T.conv2d(padded, w, bias, strides, 0, dilation + 1, groups)


def deconvolution(x, w, bias=None, *, strides, padding_l, padding_r, dilation, groups):
    w = w.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    full = T.conv_transpose2d(x, w, None, strides, 0, 0, groups, dilation + 1)
    return T.pad(full, (-padding_l, -padding_r) * 2) + (0 if bias is None else bias[:, None, None])


def convolution_cases(forward, *problems):
    """Each problem is the shapes of src, weights and dst, and the geometry."""

    def data(t, w, src_shape, **geometry):
        return gradients(lambda x: forward(x, w, **geometry), [zeros(src_shape)], t)

    def weights(x, t, weights_shape, **geometry):
        parameters = zeros(weights_shape), zeros(weights_shape[:1])
        return gradients(lambda w, b: forward(x, w, b, **geometry), parameters, t)

    names = ("strides", "padding_l", "padding_r", "dilation", "groups")
    problems = [(*shapes, dict(zip(names, rest, strict=True))) for *shapes, rest in problems]
    kernel = normal(6, 4, 1, 1)
    yield case(
        getattr(kdnn, forward.__name__),
        forward,
        *(Sample(normal(*x), normal(*w), normal(w[0]), **g) for x, w, _, g in problems),
        blames=[
            ("src", Sample(normal(2, 4, 5), kernel)),
            ("weights", Sample(IMAGE, normal(6, 3, 1, 1))),
            ("bias", Sample(IMAGE, kernel, normal(5))),
            ("groups", Sample(IMAGE, kernel, groups=3)),
            ("strides", Sample(IMAGE, kernel, strides=[1])),
            ("dilation", Sample(IMAGE, kernel, dilation=-1)),
            ("padding_r", Sample(IMAGE, kernel, padding_r=-1)),
            ("dst_dtype", Sample(IMAGE, kernel, dst_dtype=float16)),
        ],
    )
    yield case(
        getattr(kdnn, f"{forward.__name__}_backward_data"),
        data,
        *(Sample(normal(*y), normal(*w), src_shape=x, **g) for x, w, y, g in problems),
        blames=[("diff_dst", Sample(IMAGE, kernel, src_shape=(2, 4, 5, 6)))],
    )
    yield case(
        getattr(kdnn, f"{forward.__name__}_backward_weights"),
        weights,
        *(Sample(normal(*x), normal(*y), weights_shape=w, **g) for x, w, y, g in problems),
        blames=[("weights_shape", Sample(IMAGE, IMAGE, weights_shape=(4, 4, 1)))],
    )


def pooling(x, algorithm, kernel, strides, padding_l):
    if algorithm == "max":
        return T.max_pool2d(x, kernel, strides, padding_l)
    return T.avg_pool2d(x, kernel, strides, padding_l, count_include_pad=algorithm == "avg_p")


def pooling_samples(*rest):
    for name in ("max", "avg_p", "avg_np"):
        yield Sample(IMAGE, *rest, algorithm=name, kernel=3, strides=2, padding_l=1)


def resampling(x, dst_shape, algorithm):
    mode = {"nearest": "nearest-exact", "linear": "bilinear"}[algorithm]
    return T.interpolate(x, tuple(dst_shape[2:]), mode=mode)


def lrn(x, algorithm, local_size, alpha):
    if algorithm == "across_channels":
        return T.local_response_norm(x, local_size, alpha)
    return x * (1 + alpha * T.avg_pool2d(x * x, local_size, 1, local_size // 2)) ** -0.75


def lrn_samples(*rest):
    for name in ("across_channels", "within_channel"):
        yield Sample(IMAGE, *rest, algorithm=name, local_size=3, alpha=0.5)


def normalization_cases(kind, channels, normalize, sets, **options):
    """`sets` puts the elements that share statistics along the last axis."""

    def forward(x, scale, shift, **_):
        variance, mean = T.var_mean(sets(x), -1, correction=0)
        return normalize(x, scale, shift), mean.float(), variance.float()

    def given_statistics(x, t, mean, variance, **_):
        # The true statistics are those of `FIXED`, so that autograd is an oracle.
        parameters = zeros([channels]) + 1, zeros([channels])
        dx, *others = gradients(normalize, [x, *parameters], t)
        return dx, *(each.float() for each in others)

    parameter = normal(channels, dtype=float32)
    statistics = [values(f(sets(FIXED), axis=-1), float32) for f in (np.mean, np.var)]
    yield case(
        getattr(kdnn, f"{kind}_normalization"),
        forward,
        Sample(IMAGE, parameter, parameter, **options),
        blames=[("scale", Sample(IMAGE, normal(9), **options))],
    )
    yield case(
        getattr(kdnn, f"{kind}_normalization_backward"),
        given_statistics,
        Sample(values(FIXED), IMAGE, *statistics, **options),
        blames=[("mean", Sample(IMAGE, IMAGE, normal(9), normal(9), **options))],
    )


# Exact in every float type.
FIXED = np.random.default_rng(0).integers(-32, 32, (2, 4, 5, 6)) / 8
CSR = normal(5), values([2, 0, 2, 1, 3], int32), values([0, 3, 3, 5], int32), normal(4, 19)
HOST = "it returns a NumPy array"

CASES = [
    case(
        kdnn.eltwise,
        eltwise,
        *eltwise_samples(),
        Sample(values([0.5, 1.5, -2.5, 7.25]), algorithm="round"),
        blames=[
            ("algorithm", Sample(IMAGE, algorithm="gelu")),
            ("src", Sample(normal(0), algorithm="abs")),
        ],
    ),
    case(
        kdnn.eltwise_backward,
        backward(eltwise),
        *eltwise_samples(normal(3, 21)),
        blames=[("algorithm", Sample(IMAGE, IMAGE, algorithm="round"))],
    ),
    case(
        kdnn.prelu,
        prelu,
        Sample(IMAGE, normal(1, 4, 1, 1)),
        blames=[("weights", Sample(IMAGE, normal(4)))],
    ),
    case(
        kdnn.prelu_backward,
        lambda x, w, t: gradients(prelu, [x, w], t),
        Sample(IMAGE, normal(1, 4, 1, 1), IMAGE),
        Sample(IMAGE, IMAGE, IMAGE),
    ),
    case(
        kdnn.binary,
        lambda x, y, algorithm: getattr(
            T, {"min": "minimum", "max": "maximum"}.get(algorithm, algorithm)
        )(x, y).double(),
        *(
            Sample(normal(3, 1, 5), normal(1, 4, 5), algorithm=name)
            for name in [
                "add",
                "sub",
                "mul",
                "div",
                "min",
                "max",
                "gt",
                "ge",
                "lt",
                "le",
                "ne",
                "eq",
            ]
        ),
        blames=[
            ("src1", Sample(IMAGE, normal(6), algorithm="add")),
            ("src1", Sample(normal(2), normal(3), algorithm="add")),
        ],
    ),
    case(
        kdnn.sum,
        lambda xs, scales: sum(x * scale for x, scale in zip(xs, scales, strict=True)),
        *(Sample([IMAGE] * len(scales), scales=scales) for scales in ([3], [1, 1], [2, 1, -0.5])),
        blames=[("scales", Sample([IMAGE], scales=[1, 2])), ("srcs", Sample([]))],
    ),
    case(
        kdnn.reorder,
        lambda x, tag: x,
        Sample(IMAGE, tag="cdba"),
        blames=[("tag", Sample(IMAGE, tag="abc"))],
    ),
    case(kdnn.to_memory, lambda x, tag: x.permute(0, 2, 3, 1).flatten(), Sample(IMAGE, tag="acdb")),
    case(
        kdnn.from_memory,
        lambda x, shape, tag: x.reshape(2, 4, 3).permute(0, 2, 1),
        Sample(normal(24), shape=(2, 3, 4), tag="acb"),
        blames=[("shape", Sample(normal(24), shape=(5, 5), tag="ab"))],
    ),
    OpCase(kdnn.layout_of, lambda x: "a", [], [Sample(normal(3))], dtypes=FLOATS),
    case(
        kdnn.concat,
        lambda xs, axis: T.cat(xs, axis),
        Sample([IMAGE, normal(2, 4, 1, 6)], axis=-2),
        blames=[(r"srcs\[1\]", Sample([IMAGE, normal(2, 4, 1, 6)], axis=0))],
    ),
    case(
        kdnn.shuffle,
        shuffle,
        Sample(IMAGE, axis=3, group_size=2),
        blames=[("group_size", Sample(IMAGE, group_size=3))],
    ),
    case(
        kdnn.shuffle_backward,
        lambda t, **options: backward(shuffle)(t, t, **options),
        Sample(IMAGE, axis=3, group_size=2),
    ),
    case(
        kdnn.reduction,
        reduction,
        *(
            Sample(IMAGE, algorithm=name, dst_shape=(1, 4, 1, 6))
            for name in ("max", "min", "sum", "mul", "mean")
        ),
        blames=[("dst_shape", Sample(IMAGE, algorithm="sum", dst_shape=(2, 4)))],
    ),
    case(
        kdnn.softmax,
        lambda x, axis: x.softmax(axis),
        Sample(IMAGE, axis=1),
        blames=[("axis", Sample(IMAGE, axis=4))],
    ),
    case(
        kdnn.softmax_backward,
        lambda y, t, axis: y * (t - (t * y).sum(axis, keepdim=True)),
        Sample(uniform(0, 1, 2, 4, 5, 6), IMAGE, axis=1),
    ),
    case(
        kdnn.matmul,
        lambda x, w, bias: x @ w + bias,
        Sample(normal(2, 1, 3, 5), normal(1, 4, 5, 6), normal(1, 4, 1, 6)),
        blames=[
            ("weights", Sample(normal(3, 5), normal(4, 2))),
            ("bias", Sample(normal(3, 5), normal(5, 2), normal(2))),
        ],
    ),
    case(
        kdnn.inner_product,
        inner_product,
        Sample(IMAGE, normal(3, 4, 5, 6), normal(3)),
        blames=[("weights", Sample(IMAGE, normal(3, 4, 6, 5)))],
    ),
    case(
        kdnn.inner_product_backward_data,
        lambda t, w: T.tensordot(t, w, 1),
        Sample(normal(3, 2), IMAGE),
    ),
    case(
        kdnn.inner_product_backward_weights,
        lambda x, t: (T.tensordot(t.T, x, 1), t.sum(0)),
        Sample(IMAGE, normal(2, 3)),
    ),
    case(
        kdnn.sparse_gemm,
        sparse_gemm,
        Sample(*CSR, normal(3, 19), alpha=2.0, beta=-0.5),
        blames=[("c", Sample(*CSR, beta=1.0))],
        dtypes=(float32,),
        no_vmap="the sparse matrix has no batch axis",
    ),
    *convolution_cases(
        convolution,
        ((2, 4, 7, 8), (6, 2, 3, 2), (2, 6, 3, 5), (2, 1, 2, 1, 2)),
        ((2, 3, 4, 4), (5, 3, 4, 4), (2, 5, 1, 1), (1, 0, 0, 0, 1)),
    ),
    *convolution_cases(
        deconvolution,
        ((2, 4, 3, 4), (6, 2, 3, 2), (2, 6, 9, 9), (2, 1, -1, 1, 2)),
        ((2, 3, 1, 1), (5, 3, 4, 4), (2, 5, 4, 4), (1, 0, 0, 0, 1)),
    ),
    case(
        kdnn.pooling,
        pooling,
        *pooling_samples(),
        blames=[
            ("kernel", Sample(IMAGE, algorithm="max", kernel=6)),
            ("padding_l", Sample(IMAGE, algorithm="max", kernel=2, padding_l=2, padding_r=0)),
            (
                "padding_l",
                Sample(normal(1, 1, 1), algorithm="max", kernel=2, padding_l=2, dilation=1),
            ),
            ("src", Sample(normal(2, 3), algorithm="max", kernel=1)),
        ],
    ),
    case(kdnn.pooling_backward, backward(pooling), *pooling_samples(normal(2, 4, 3, 3))),
    case(
        kdnn.resampling,
        resampling,
        *(Sample(IMAGE, dst_shape=(2, 4, 9, 3), algorithm=name) for name in ("nearest", "linear")),
        blames=[("dst_shape", Sample(IMAGE, dst_shape=(2, 3, 5, 6)))],
    ),
    case(
        kdnn.resampling_backward,
        lambda t, src_shape, algorithm: backward(resampling)(
            zeros(src_shape), t, dst_shape=t.shape, algorithm=algorithm
        ),
        *(Sample(IMAGE, src_shape=(2, 4, 10, 2), algorithm=name) for name in ("nearest", "linear")),
    ),
    case(kdnn.lrn, lrn, *lrn_samples(), blames=[("local_size", Sample(IMAGE, local_size=0))]),
    case(kdnn.lrn_backward, backward(lrn), *lrn_samples(IMAGE)),
    *normalization_cases("layer", 6, lambda x, *rest: T.layer_norm(x, (6,), *rest), lambda x: x),
    *normalization_cases(
        "batch",
        4,
        lambda x, *rest: T.batch_norm(x, None, None, *rest, True),
        lambda x: x.swapaxes(0, 1).reshape(4, -1),
    ),
    *normalization_cases(
        "group",
        4,
        lambda x, *rest: T.group_norm(x, 2, *rest),
        lambda x: x.reshape(2, 2, -1),
        groups=2,
    ),
    case(
        kdnn.ext.softmax,
        lambda x: x.softmax(-1),
        Sample(normal(3, 5)),
        blames=[("arr", Sample(IMAGE))],
        dtypes=(float32,),
        no_vmap=HOST,
    ),
    case(
        kdnn.ext.random_choice,
        # Seed 0 draws the fraction 0.8833.
        lambda x, seed: (x.cumsum(0) <= 0.8833108 * x.sum()).sum().reshape(1).int(),
        Sample(uniform(0, 1, 50), 0),
        dtypes=(float32,),
        no_vmap=HOST,
    ),
    # It takes no tensor, so its values are checked with the other KDNN conventions.
    OpCase(kdnn.ext.get_version, dict, [], dtypes=(float32,)),
]
