"""torch_npu's formats, shapes, indexing, activations, norms, products and bits."""

import numpy as np
import torch
import torch.nn.functional as F

from opwire import float16, float32, int32, torch_npu, uint8
from tests.operators.table import OpCase, Raises, Sample, indices, normal, through_torch, values

X, IMAGES, VOLUME = normal(2, 3, 4), normal(2, 4, 6, 5), normal(1, 2, 4, 4, 5)
TAILS = Sample(values([-6e4, -30, 0, 30, 6e4]))


def case(name, reference, *samples, refuses=(), **more):
    """`refuses` pairs the opening of a ValueError's message with a call that raises it."""
    errors = [Raises(ValueError, *pair) for pair in refuses]
    return OpCase(getattr(torch_npu, name), reference, list(samples), errors=errors, **more)


def ints(data):
    return values(data, int32)


def stored(x, label):
    """Each element placed by the vendor's index maps."""
    n, c, h, w = np.indices(x.shape)
    (samples, channels, height, width), k = x.shape, 32 if x.itemsize == 1 else 16
    shape, place = {
        3: ((samples, (channels + 15) // 16, height, width, 16), (n, c // 16, h, w, c % 16)),
        4: (
            ((channels + 15) // 16 * height * width, (samples + 15) // 16, 16, 16),
            ((c // 16 * height + h) * width + w, n // 16, n % 16, c % 16),
        ),
        29: (
            (samples, channels, (width + k - 1) // k, (height + 15) // 16, 16, k),
            (n, c, w // k, h // 16, h % 16, w % k),
        ),
    }[label]
    out = np.zeros(shape, x.dtype)
    out[place] = x
    return out


def loaded(storage, size, label):
    numbers = np.arange(1, np.prod(size) + 1).reshape(size)
    order = stored(numbers, label).ravel()
    return storage.ravel()[np.argsort(order)[-numbers.size :]].reshape(size)


def filled_ranges(x, start, end, value, axis=-1):
    out = x.copy()
    for place in np.ndindex(x.shape):
        sample = place[0] if x.ndim > 1 else 0
        for r in range(len(value) if sample < start.shape[1] else 0):
            if start[r, sample] <= place[axis] < end[r, sample]:
                out[place] = value[r]
    return out


def stride_add(x1, x2, offset1, offset2, count):
    a, b = (np.pad(x, [(0, 0), (0, 16), (0, 0)]) for x in (x1, x2))
    return a[:, 16 * offset1 :][:, : 16 * count] + b[:, 16 * offset2 :][:, : 16 * count]


def scatter_nd(x, places, updates):
    for row in np.ndindex(places.shape[:-1]):
        x[tuple(places[row])] = updates[row]
    return x


def normalize_batch(x, lengths, kind=0):
    axes = (0, 1) if kind else 1
    heads = [sample[:, :n] for sample, n in zip(x, lengths, strict=True)]
    mean = np.stack([head.mean(axes, keepdims=True) for head in heads])
    return (x - mean) / (np.stack([head.std(axes, ddof=1, keepdims=True) for head in heads]) + 1e-5)


def rms_norm(x, gamma, epsilon=1e-6):
    rstd = (np.mean(x * x, tuple(range(-gamma.ndim, 0)), keepdims=True) + epsilon) ** -0.5
    return x * rstd * gamma, rstd


def geglu(x, dim=-1, approximate=1, activate_left=False):
    left, right = x.chunk(2, dim)
    gelu = F.gelu(left if activate_left else right, approximate=("none", "tanh")[approximate])
    return gelu * (right if activate_left else left), gelu


def rotary(x, cos, sin, mode="half"):
    a, b = np.split(x, 2, -1) if mode == "half" else (x[..., ::2], x[..., 1::2])
    turned = np.concatenate([-b, a], -1) if mode == "half" else np.stack([-b, a], -1)
    return x * cos + turned.reshape(x.shape) * sin


def grouped(x, weight, *, bias=None, group_list=None, split_item=0, group_list_type=0):
    if group_list is not None:
        x = np.split(x[0], (np.cumsum(group_list) if group_list_type else group_list)[:-1])
        weight, bias = weight[0], bias and bias[0]
    parts = [part @ weight[g] + (0 if bias is None else bias[g]) for g, part in enumerate(x)]
    return parts if split_item < 2 else [np.concatenate(parts)]


def permute(tokens, experts, kept=None):
    order = sorted(range(experts.size), key=experts.ravel().__getitem__)
    rows = [tokens[p // (experts.size // len(tokens))] for p in order[:kept]]
    return np.stack(rows), np.array([order.index(p) for p in range(experts.size)], np.int32)


def unpermute(x, places, probs=None):
    if probs is None:
        return x[places]
    return np.einsum("tk,tkh->th", probs, x[places.reshape(probs.shape)])


def extreme(name):
    def reference(x, dim, keepdim=False):
        found, where = getattr(torch, name)(x, dim, keepdim)
        return found, where.int()

    edge = Sample(values([[1, np.nan, np.nan], [2, 2, 2]]), 1)
    samples = Sample(X, 1), Sample(X, -1, True)
    return case(
        f"npu_{name}",
        through_torch(reference),
        *samples,
        edges=[edge],
        refuses=[("dim 3", Sample(X, 3))],
    )


@through_torch
def convolution(x, *rest):
    return (F.conv2d if x.ndim == 4 else F.conv3d)(x, *rest)


@through_torch
def transposed(x, weight, bias, padding, extra, stride, dilation, groups):
    spread = F.conv_transpose2d if x.ndim == 4 else F.conv_transpose3d
    return spread(x, weight, bias, stride, padding, extra, groups, dilation)


def unpacked(x, size):
    return (np.unpackbits(x, bitorder="little") * 2.0 - 1).reshape(size, -1)


CONV2D = Sample(IMAGES, normal(6, 2, 3, 2), normal(6), [2, 1], [1, 0], [1, 2], 2)
CONV3D = Sample(VOLUME, normal(3, 2, 2, 2, 3), None, [1, 2, 1], [0, 1, 1], [1, 1, 1], 1)
SPREAD2D = Sample(IMAGES, normal(4, 3, 3, 2), normal(6), [1, 0], [1, 0], [2, 1], [1, 2], 2)
SPREAD3D = Sample(VOLUME, normal(2, 2, 2, 2, 2), None, [0] * 3, [0] * 3, [1] * 3, [1] * 3, 1)
BYTES, GATES = values([159, 15, 0], uint8), normal(2, 3, 6)
ROWS, EXPERTS = normal(5, 3), normal(3, 3, 2)
PLACES = ints([3, 0, 5, 1, 4, 2])
FORMATS = [
    case(
        "get_npu_format",
        lambda x: {4: 0, 5: 30}.get(x.ndim, 2),
        Sample(X),
        Sample(IMAGES),
        Sample(VOLUME),
        no_grad="it gives a number",
        no_vmap="it gives a number",
    ),
    case(
        "npu_format_cast",
        lambda x, _: x,
        Sample(X, 29),
        refuses=[("acl_format is 5", Sample(X, 5))],
    ),
    case(
        "npu_format_cast_", lambda x, _: x, Sample(X, 3), refuses=[("src is 3", Sample(VOLUME, 3))]
    ),
    case(
        "empty_with_format", lambda size: np.empty(size, float32), Sample([2, 0]), dtypes=(float32,)
    ),
    case(
        "to_storage",
        stored,
        Sample(normal(2, 17, 2, 3), 3),
        Sample(normal(17, 18, 2, 1), 4),
        Sample(normal(1, 2, 17, 35), 29),
        dtypes=(float32, float16, uint8),
        refuses=[("acl_format is 16", Sample(X, 16))],
    ),
    case(
        "from_storage",
        loaded,
        Sample(normal(2, 2, 2, 3, 16), [2, 17, 2, 3], 3),
        Sample(normal(2048), [17, 18, 2, 1], 4),
        Sample(normal(1, 1, 2, 2, 16, 16), [1, 1, 17, 19], 29),
        refuses=[("storage has", Sample(X, [2, 2], 29))],
    ),
]
SHAPES = [
    case("one_", np.ones_like, Sample(X)),
    case(
        "copy_memory_",
        lambda _, src: src,
        Sample(X, X),
        refuses=[("src has", Sample(X, normal(4)))],
    ),
    case("npu_dtype_cast", lambda x, dtype: x.astype(dtype), Sample(X, int32)),
    case(
        "npu_transpose",
        np.transpose,
        Sample(X, [2, 0, 1]),
        refuses=[("perm is", Sample(X, [0, 1]))],
    ),
    case(
        "npu_broadcast",
        np.broadcast_to,
        Sample(normal(3, 1), [2, 3, 4]),
        refuses=[("size is", Sample(X, [4]))],
    ),
    case("npu_reshape", np.reshape, Sample(X, [4, -1])),
    case(
        "npu_confusion_transpose",
        lambda x, perm, shape, first: (
            x.transpose(perm).reshape(shape) if first else x.reshape(shape).transpose(perm)
        ),
        Sample(X, [2, 0, 1], [8, 3], True),
        Sample(X, [1, 0], [8, 3], False),
    ),
    case(
        "npu_slice",
        lambda x, *_: x[1:, :2, 1:3],
        Sample(X, [1, 0, 1], [1, 2, 2]),
        refuses=[("size is", Sample(X, [0, 0, 0], [1, 1, -1]))],
    ),
    case(
        "npu_indexing",
        lambda x, *_: x[-1, None, ..., ::-2],
        Sample(X, [-1, 0, 0, 1], [0, 0, 0, 1], [1, 1, 1, -2], 8, 8, 4, 2, 1),
        refuses=[("strides is", Sample(X, [0], [1], [0]))],
    ),
    case(
        "npu_pad",
        lambda x, _: np.pad(x, [(1, 0), (2, 0), (0, 0)]),
        Sample(X, [1, 0, 2]),
        refuses=[("paddings is", Sample(X, [-1]))],
    ),
    case(
        "npu_stride_add",
        stride_add,
        Sample(normal(2, 35, 2), normal(2, 20, 2), 1, 0, 2),
        refuses=[("offset1 is 1", Sample(X, X, 1, 0, 1))],
    ),
    case(
        "npu_one_hot",
        lambda x, axis, depth, on, off: np.moveaxis(
            np.where(x[..., None] == np.arange(depth), on, off), -1, axis
        ).astype(float32),
        Sample(ints([[0, 2], [-1, 3]]), -1, 3, 5, -1),
        Sample(ints([1, 0]), 0, 3, 1, 0),
        dtypes=(int32,),
    ),
    case(
        "npu_scatter",
        through_torch(
            lambda x, at, new, dim: x.scatter(dim, at.long().unsqueeze(dim), new.unsqueeze(dim))
        ),
        Sample(X, indices(3, 2, 4, dtype=int32), normal(2, 4), 1),
        refuses=[("indices has", Sample(X, ints([0]), X, 1))],
    ),
    *(
        case(
            name,
            scatter_nd,
            Sample(X, ints([[1, 0], [0, 1], [1, 0]]), normal(3, 4)),
            Sample(X, ints([1]), normal(3, 4)),
        )
        for name in ("npu_scatter_nd_update", "npu_scatter_nd_update_")
    ),
    case(
        "npu_masked_fill_range",
        filled_ranges,
        Sample(normal(5), ints([[0], [2]]), ints([[3], [4]]), normal(2)),
        *(
            Sample(normal(3, 3, 4), ints([[0, 1], [1, 2]]), ints([[2, 9], [3, 3]]), normal(2), axis)
            for axis in (0, 1, -1)
        ),
    ),
    case(
        "npu_sort_v2",
        through_torch(lambda x, *rest: torch.sort(x, *rest).values),
        Sample(X),
        Sample(X, 1, True),
        edges=[Sample(values([1, np.nan, 2]), 0, True)],
    ),
    extreme("max"),
    extreme("min"),
]
LAYERS = [
    *(
        case(name, through_torch(lambda x: x * torch.sigmoid(1.702 * x)), Sample(X), edges=[TAILS])
        for name in ("fast_gelu", "npu_fast_gelu")
    ),
    case("npu_silu", through_torch(F.silu), Sample(X), edges=[TAILS]),
    case("npu_mish", through_torch(F.mish), Sample(X), edges=[TAILS]),
    case(
        "npu_swiglu",
        through_torch(lambda x, dim=-1: F.silu(x.chunk(2, dim)[0]) * x.chunk(2, dim)[1]),
        Sample(GATES),
        Sample(GATES, 0),
        refuses=[("even length", Sample(X, 1))],
    ),
    case(
        "npu_geglu",
        through_torch(geglu),
        Sample(GATES),
        Sample(GATES, 0, 0, True),
        refuses=[("even length", Sample(X, 1)), ("approximate is 2", Sample(GATES, -1, 2))],
    ),
    case(
        "npu_rotary_mul",
        rotary,
        Sample(GATES, normal(3, 6), normal(1, 3, 6)),
        Sample(GATES, GATES, normal(6), "interleave"),
        refuses=[
            ("rotary_mode is", Sample(X, X, X, "quarter")),
            ("r1 has", Sample(X, normal(1), X)),
        ],
    ),
    case(
        "npu_softmax_cross_entropy_with_logits",
        through_torch(lambda x, y: F.cross_entropy(x, y, reduction="none")),
        Sample(ROWS, ROWS),
        refuses=[("labels has", Sample(ROWS, X))],
    ),
    case(
        "npu_layer_norm_eval",
        through_torch(F.layer_norm),
        Sample(X, [4]),
        Sample(X, [3, 4], normal(3, 4), normal(3, 4), 0.1),
    ),
    case(
        "npu_normalize_batch",
        normalize_batch,
        Sample(GATES, ints([4, 6])),
        Sample(GATES, ints([2, 5]), 1),
        refuses=[("normalize_type is 2", Sample(X, ints([2, 2]), 2))],
    ),
    case(
        "npu_rms_norm",
        rms_norm,
        Sample(X, normal(4)),
        Sample(X, normal(3, 4), 0.1),
        dtypes=(np.dtype(float), float32),
        refuses=[("gamma has", Sample(X, normal(3)))],
    ),
    case(
        "npu_rms_norm",
        lambda x, gamma: (rms_norm(x, gamma)[0], rms_norm(x, gamma)[1].astype(float32)),
        Sample(X, normal(4)),
        dtypes=(float16,),
        label="half",
        no_grad="see the wide case",
    ),
    case(
        "npu_add_rms_norm",
        lambda a, b, gamma: (*rms_norm(a + b, gamma), a + b),
        Sample(X, X, normal(4)),
        dtypes=(np.dtype(float), float32),
    ),
    case(
        "npu_linear",
        through_torch(F.linear),
        Sample(ROWS, normal(4, 3)),
        Sample(ROWS, normal(4, 3), normal(4)),
        refuses=[("weight has", Sample(ROWS, normal(3, 4)))],
    ),
    case(
        "npu_bmmV2",
        lambda a, b, size: (a @ b).reshape(size or (2, 3, 2)),
        Sample(X, normal(4, 2), []),
        Sample(X, normal(2, 4, 2), [6, 2]),
        refuses=[("mat2 has", Sample(X, X, []))],
    ),
    case("npu_conv2d", convolution, CONV2D, refuses=[("input has", CONV3D)]),
    case("npu_conv3d", convolution, CONV3D),
    case("npu_convolution", convolution, CONV2D, CONV3D),
    case("npu_conv_transpose2d", transposed, SPREAD2D, refuses=[("input has", SPREAD3D)]),
    case("npu_convolution_transpose", transposed, SPREAD2D, SPREAD3D),
    case(
        "npu_grouped_matmul",
        grouped,
        Sample([ROWS], [EXPERTS], bias=[normal(3, 2)], group_list=[2, 2, 5], split_item=2),
        Sample([ROWS], [EXPERTS], group_list=[1, 0, 4], group_list_type=1),
        Sample([ROWS, X], [normal(3, 2), normal(4, 1)]),
        refuses=[
            ("group_list is", Sample([ROWS], [EXPERTS], group_list=[3, 2, 5])),
            ("act_type is 3", Sample([ROWS], [EXPERTS], act_type=3)),
        ],
    ),
    case(
        "npu_moe_token_permute",
        permute,
        Sample(ROWS, indices(3, 5, 2)),
        Sample(ROWS, indices(3, 5), 4),
    ),
    case(
        "npu_moe_token_unpermute",
        unpermute,
        Sample(normal(6, 4), PLACES),
        Sample(normal(6, 4), PLACES, normal(3, 2)),
    ),
]
BITS = [
    *(
        case(
            name,
            lambda x, size: np.packbits(x >= 0, bitorder="little").reshape(size, -1),
            Sample(normal(27), 2),
            edges=[Sample(values([0, -0.0, np.nan]), 1)],
            refuses=[("size is 3", Sample(normal(27), 3))],
        )
        for name in ("npu_sign_bits_pack", "sign_bits_pack")
    ),
    case(
        "npu_sign_bits_unpack",
        lambda x, size, dtype: unpacked(x, size).astype(dtype),
        Sample(BYTES, 2, float16),
        dtypes=(uint8,),
    ),
    case(
        "sign_bits_unpack",
        lambda x, _, size: unpacked(x, size).astype(float32),
        Sample(BYTES, 0, 4),
        dtypes=(uint8,),
        refuses=[("dtype is 2", Sample(BYTES, 2, 4))],
    ),
    *(
        case(f"npu_{verb}_float_status", lambda _: np.zeros(8, float32), Sample(X), dtypes=(int32,))
        for verb in ("alloc", "get", "clear")
    ),
]
CASES = [*FORMATS, *SHAPES, *LAYERS, *BITS]
