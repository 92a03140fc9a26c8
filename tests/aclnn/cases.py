"""A few calls of every operator, each with the same computation in PyTorch."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from opwire.aclnn import ACL_DOUBLE, ACL_FLOAT, ACL_FLOAT16, ACL_INT64

OUT = object()
_generator = torch.Generator().manual_seed(0)


class Case(NamedTuple):
    name: str
    # In the order of the C parameters. Each `OUT` takes the shape and dtype of a result.
    arguments: list[Any]
    results: list[torch.Tensor]


CASES = []


def case(name, reference, *arguments):
    """`reference` takes the arguments that are not outputs. If none is marked, one comes last."""
    found = reference(*[x for x in arguments if x is not OUT])
    is_marked = name.startswith("Inplace") or any(x is OUT for x in arguments)
    results = list(found) if isinstance(found, tuple) else [found]
    CASES.append(Case(name, [*arguments, *([] if is_marked else [OUT])], results))


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=_generator).to(dtype)


def whole(*shape, dtype=torch.int32, low=-8, high=8):
    return torch.randint(low, high, shape, generator=_generator, dtype=dtype)


def half(*shape):
    return normal(*shape, dtype=torch.float16)


x, row, ints = 3 * normal(2, 3, 4), normal(4), whole(2, 3, 4)
positive, image = x.abs() + 0.5, normal(2, 4, 6, 7)

for name in ("Abs", "Cos", "Exp", "Neg", "Relu", "Sigmoid", "Sign", "Sin", "Tanh"):
    for each in (x, ints, x.bfloat16()):
        case(name, getattr(torch, name.lower()), each)
for name in ("Log", "Sqrt"):
    case(name, getattr(torch, name.lower()), positive)
for name in ("Hardsigmoid", "Hardswish", "Silu"):
    case(name, getattr(F, name.lower()), x)
case("LogicalNot", torch.logical_not, ints > 0)
for name, function in (("Add", torch.add), ("Sub", torch.sub)):

    def scaled(a, b, alpha, function=function):
        return function(a, b, alpha=alpha)

    case(name, scaled, x, row.half(), 0.5)
    case(name, scaled, ints, ints[0].short(), 3)
    case(f"{name}s", scaled, x, 2, 0.5)
    case(f"{name}s", scaled, ints, 2.5, 1)
for name, function in (("Mul", torch.mul), ("Div", torch.div)):
    case(name, function, x, row)
    case(name, function, ints, ints[0].abs() + 1)
    case(f"{name}s", function, x.half() / 1000, 1e5)
case("Addcdiv", lambda a, b, c, k: torch.addcdiv(a, b, c, value=k), x, row, positive, 2.0)
case("PowTensorTensor", torch.pow, positive, row)
case("PowScalarTensor", torch.pow, 0.5, x)
case("Clamp", torch.clamp, x, -1, 2.0)
case("Clamp", torch.clamp, ints, None, 0)
case("ClampMin", torch.clamp_min, x, 0)
case("ClampMax", torch.clamp_max, x, 0.5)
case("EqTensor", torch.eq, ints > 0, ints[0] > 0)
case("GtScalar", torch.gt, ints, 0.5)
case("GtScalar", torch.gt, ints > 0, 0)
case("GtScalar", lambda a, k: a.long() > k, ints.char(), 200)

case("Gelu", lambda a: F.gelu(a, approximate="tanh"), x)
for mode, form in enumerate(("none", "tanh")):
    case("GeluV2", lambda a, _, form=form: F.gelu(a, approximate=form), x, mode)
case("Elu", torch.ops.aten.elu, x, 2.0, 1.5, 0.5)
case("LeakyRelu", F.leaky_relu, x, 0.1)
case("Softplus", F.softplus, x, 2.0, 3.0)
case("Threshold", F.threshold, x, 0.5, -7.0)
case("SwiGlu", lambda a, _: F.silu(a[:1]) * a[1:], x, 0)
gelu = F.gelu(x[..., 2:])
case("GeGluV3", lambda *_: (x[..., :2] * gelu, gelu), x, -1, 0, False, OUT, OUT)
case("Softmax", torch.softmax, x, 1)
case("Softmax", torch.softmax, normal(), -1)
case("LogSoftmax", torch.log_softmax, x, -1)
case(
    "SoftmaxCrossEntropyWithLogits",
    lambda a, p: (F.cross_entropy(a, p, reduction="none"), a.softmax(1) - p),
    *(x[0], x[1].softmax(1), OUT, OUT),
)

case("ReduceSum", lambda a, d, keep, _: a.sum(d, keep), ints, [0, -1], True, ACL_INT64)
case("ReduceSum", lambda a, *_: a.double().sum(), x, [], False, ACL_DOUBLE)
case("Mean", lambda a, d, keep, _: a.float().mean(d, keep), ints, [1], False, ACL_FLOAT)
for order in (0, 1, 2.0, 3, math.inf):
    case("Norm", torch.linalg.vector_norm, x, order, [1, 2], True)
case("Sum", sum, [x, row, x])
case("Cumsum", lambda a, d, _: a.cumsum(d), ints, 1, ACL_INT64)
case("ArgMax", lambda *a: torch.argmax(*a).int(), ints, 1, False)
case("Argsort", lambda a, d, down: a.argsort(dim=d, descending=down, stable=True), ints, -1, True)

case("InplaceCopy", lambda a, b: a.clone().copy_(b), ints, 3 * row)
case("InplaceZero", torch.zeros_like, x)
case("InplaceFillScalar", torch.full_like, ints, 2.5)
case("Cast", lambda a, _: a.half(), x, ACL_FLOAT16)
case("Arange", torch.arange, 5, -2, -2)
case("Arange", torch.arange, 0.5, 2, 0.4)
case("Cat", torch.cat, [x, normal(0), ints[:, :1]], -2)
case("Slice", torch.ops.aten.slice, x, -1, -3, 99, 2)
case("Permute", torch.permute, x, [2, 0, -2])
case("Repeat", torch.Tensor.repeat, ints, [2, 1, 3, 2])
case("RepeatInterleaveIntWithDim", lambda a, n, d, _: a.repeat_interleave(n, d), x, 2, 1, 6)
case("Roll", torch.roll, x, [1, -5], [0, 2])
case("Roll", torch.roll, x, [5], [])
case("ConstantPadNd", torch.constant_pad_nd, x, [2, -1, -1, 1], 9.0)
case("ReflectionPad1d", lambda a, p: F.pad(a, p, "reflect"), x, [3, 1])
case("Tril", torch.tril, x, -1)
case("Triu", torch.triu, ints, 1)

picks = torch.tensor([2, 0])
case("GatherV2", lambda a, _, i: a[:, i], x, 1, whole(2, 5, low=0, high=3))
case("IndexSelect", torch.index_select, x, -1, picks)
case("Embedding", lambda w, i: w[i], x[0], picks)
case("IndexCopy", torch.index_copy, x, 1, picks, normal(2, 2, 4))
case("IndexFillTensor", lambda a, d, _, k: a.index_fill(d, picks, k), x, 2, [2, 0], 1.5)
case("InplaceMaskedFillScalar", torch.masked_fill, x, row > 0, -math.inf)


def layer_norm(a, shape, *rest):
    return torch.native_layer_norm(a, shape, *rest)


def rms_norm(a, gamma, eps):
    return F.rms_norm(a, gamma.shape, gamma, eps), (a.square().mean(-1, True) + eps).rsqrt()


case("LayerNorm", layer_norm, x, [3, 4], normal(3, 4), None, 1e-3, OUT, OUT, OUT)
case("RmsNorm", rms_norm, x, row, 1e-3, OUT, OUT)
case(
    "AddRmsNorm",
    lambda a, b, *rest: (*rms_norm(a + b, *rest), a + b),
    *(x, positive, row, 1e-3, OUT, OUT, OUT),
)
case("GroupNorm", torch.native_group_norm, image, row, -row, 2, 4, 42, 2, 1e-3, OUT, OUT, OUT)


def product(a, b, _):
    return a.float() @ b.float()


def dequantized_product(a, weight, scale, offset, _, __, bias, size):
    scale, offset = (t.float().repeat_interleave(size, 0)[: len(weight)] for t in (scale, offset))
    return (a.float() @ ((weight + offset) * scale) + bias).half()


case("Matmul", product, x, row, OUT, 0)
case("Matmul", product, x, half(5, 1, 4, 2), OUT, 1)
case("Mm", product, half(3, 40), half(40, 5), OUT, 0)
case("Mm", lambda a, b, _: product(a.half(), b, _), x[0], half(4, 5), OUT, 2)
case("BatchMatMul", product, x, normal(1, 4, 5), OUT, 2)
case("Mv", product, x[0], row, OUT, 0)
case("Ger", torch.outer, row, ints[0, 0])
CASES.append(Case("TransMatmulWeight", [x], [x]))
case(
    "WeightQuantBatchMatmulV2",
    dequantized_product,
    *(half(3, 80), whole(80, 5, dtype=torch.int8), half(3, 5), half(3, 5), None, None, half(5), 32),
)
triangles = normal(3, 3) + 4 * torch.eye(3)
case(
    "TriangularSolve",
    lambda b, a, *_: (torch.linalg.solve(a.triu().T, b), a.expand(2, 3, 3)),
    *(x, triangles, True, True, False, OUT, OUT),
)
case("Addr", lambda *a: torch.addr(*a[:3], beta=2), x[0], row[:3], row, 2, None)


def convolution(a, weight, bias, stride, padding, dilation, transposed, extra, groups, _):
    if len(padding) > len(stride):
        a, padding = F.pad(a, padding[2:] + padding[:2]), [0] * len(stride)
    return torch.convolution(a, weight, bias, stride, padding, dilation, transposed, extra, groups)


for operands in [
    (image, normal(6, 2, 3, 2), normal(6), [2, 1], [1, 0], [1, 2], False, [0, 0], 2),
    (image, normal(3, 4, 3, 3), None, [1, 1], [0, 1, 2, 0], [1, 1], False, [0, 0], 1),
    (x, normal(3, 2, 3), normal(2), [2], [1], [1], True, [1], 1),
]:
    case("Convolution", convolution, *operands, OUT, 0)
case("Im2col", F.unfold, image, [2, 3], [2, 1], [1, 0], [1, 2])
for options in [(False, False, 0), (True, True, 0), (True, False, 5)]:
    case(
        "AvgPool2d",
        lambda *a: F.avg_pool2d(*a[:6], a[6] or None),
        *(image, [3, 2], [2], [1, 0], *options, 0),
    )
case("MaxPool", lambda a, *_: F.max_pool2d(a, 3, 2, 1, 1, True), image, [3], [2], 0, [1], [], 1)
case(
    "MaxPool",
    lambda a, *_: F.max_pool2d(F.pad(a, [0, 1, 1, 0], value=-math.inf), 2, 1),
    *(image[0], [2, 2], [], 0, [1, 0, 0, 1], [1, 1], 0),
)
case("UpsampleNearest2d", F.interpolate, image, [9, 3])


def rotary(a, cos, sin, mode):
    def turned(part):
        return torch.cat([-part.chunk(2, -1)[1], part.chunk(2, -1)[0]], -1)

    if mode == 1:
        return a * cos + torch.stack([-a[..., 1::2], a[..., ::2]], -1).flatten(-2) * sin
    if mode == 3:
        a = torch.cat([a[..., ::2], a[..., 1::2]], -1)
    return a * cos + torch.cat([turned(t) for t in a.chunk(2 if mode == 2 else 1, -1)], -1) * sin


for mode in range(4):
    case("RotaryPositionEmbedding", rotary, normal(2, 3, 2, 8), *normal(2, 1, 3, 1, 8), mode)

LAYOUTS = {
    "BNSD": lambda t: t,
    "BSND": lambda t: t.transpose(1, 2),
    "BSH": lambda t: t.transpose(1, 2).flatten(2),
}


def attention(layout, seen, *, pse=None, mask=None, lengths=None, mode=0, band=(99, 99)):
    """Three queries in 4 heads, and five keys in 2. `seen` says what the options should mean."""
    q, k, v, laid_out = half(2, 4, 3, 8), half(2, 2, 5, 8), half(2, 2, 5, 8), LAYOUTS[layout]
    scores = 0.3 * q.float() @ k.float().repeat_interleave(2, 1).mT + (0 if pse is None else pse)
    scores = scores.masked_fill(~seen, -math.inf)
    result = (scores.softmax(-1) @ v.float().repeat_interleave(2, 1)).half()
    operands = [laid_out(q), [laid_out(k)], [laid_out(v)], pse, mask, None, lengths, *[None] * 17]
    options = [4, 0.3, *band, layout, 2, mode, 0, 0, 0, True, 0, 0, OUT, OUT]
    results = [laid_out(result), scores.logsumexp(-1, True)]
    CASES.append(Case("FusedInferAttentionScoreV2", [*operands, *options], results))


every, triangle = torch.ones(3, 5, dtype=torch.bool), torch.ones(8, 8, dtype=torch.bool).triu(1)
hidden = ~every.triu().tril(2) & (normal(2, 1, 3, 5) > 0)
attention("BSND", every, pse=half(1, 4, 3, 5))
attention("BSH", ~hidden, mask=hidden, pse=half(2, 4, 3, 5), mode=1)
attention("BNSD", ~hidden & every.triu(-1).tril(3), mask=hidden, band=(1, 3))
attention("BNSD", every.tril(), mask=triangle, mode=2)
own = torch.stack([every.tril(2), every.tril(1)])[:, None]
attention("BNSD", own, mask=triangle, mode=3, lengths=[5, 4])
attention("BNSD", every.tril(2).triu(1), mask=triangle, mode=4, band=(1, 0))
