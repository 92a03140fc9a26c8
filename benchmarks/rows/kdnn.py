"""KDNN's functions in both directions. kernels.py has the plain float32 forward rows they share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.harness import EXACT, OPWIRE, Contenders, Finished, Row, Rows, normal
from benchmarks.peers.local import PYTORCH, eager
from benchmarks.rows.kernels import CONVOLUTIONS, NORMS, POOLS, SOFTMAXES, Shape, size
from opwire import kdnn

Function = Callable[..., Any]
# For each form of a row: the dtype, and the tag of the operands that have four axes.
FORMS = {
    "": ("float32", "abcd"),
    "channels last": ("float32", "acdb"),
    "float16": ("float16", "abcd"),
    "bfloat16": ("bfloat16", "abcd"),
}


def operands(form: str, *arrays: np.ndarray) -> tuple[list[Any], list[Any]]:
    """Our tensors and PyTorch's."""
    dtype, tag = FORMS[form]
    ours, theirs = [], []
    for x in arrays:
        ours.append(kdnn.reorder(x, tag=tag if x.ndim == 4 else None, dst_dtype=dtype))
        peer = torch.tensor(x).to(getattr(torch, dtype))
        last = x.ndim == 4 and tag == "acdb"
        theirs.append(peer.contiguous(memory_format=torch.channels_last) if last else peer)
    return ours, theirs


def forward(ours: Function, theirs: Function, *arrays: np.ndarray, form: str = "") -> Contenders:
    mine, peers = operands(form, *arrays)
    return {OPWIRE: Finished(ours, *mine), PYTORCH: eager(theirs, *peers)}


def backward(
    ours: Function, theirs: Function, *arrays: np.ndarray, wrt: slice = slice(1), form: str = ""
) -> Contenders:
    """`ours(diff_dst, *operands)`, beside autograd on a graph of `theirs` that is built once."""
    mine, peers = operands(form, *arrays)
    inputs = [x.requires_grad_() for x in peers[wrt]]
    result = theirs(*peers)
    (diff_dst,), (cotangent,) = operands(form, normal(*result.shape, seed=9))
    gradients = partial(torch.autograd.grad, result, inputs, cotangent, retain_graph=True)
    contenders = {OPWIRE: Finished(ours, diff_dst, *mine), PYTORCH: gradients}
    if form == "bfloat16":  # PyTorch sums some of these gradients in 16 bits
        wide = [x.detach().double().requires_grad_() for x in peers]
        contenders[EXACT] = lambda: torch.autograd.grad(
            theirs(*wide), wide[wrt], cotangent.double()
        )
    return contenders


def layer(
    direction: str, family: str, *shapes: Shape, form: str = "", **geometry: int
) -> Contenders:
    """`shapes` are those of src and weights."""
    arrays = [normal(*shapes[0]), normal(*shapes[1]), normal(shapes[1][0])]
    s, p, g = (geometry.get(name, 1) for name in ("strides", "padding_l", "groups"))
    # PyTorch stores a deconvolution's weights the other way round, and is not charged for that.
    turned = torch.tensor(arrays[1]).transpose(0, 1).contiguous()
    peers: dict[str, Function] = {
        "convolution": lambda x, w, b: F.conv2d(x, w, b, s, p, 1, g),
        "deconvolution": lambda x, w, b: F.conv_transpose2d(
            x, w.transpose(0, 1) if w.requires_grad else turned, b, s, p
        ),
        "inner_product": lambda x, w, b: F.linear(x.flatten(1), w.flatten(1), b),
    }
    ours, theirs = partial(getattr(kdnn, family + direction), **geometry), peers[family]
    if not direction:
        return forward(ours, theirs, *arrays, form=form)
    if direction == "_backward_data":
        extra = {"src_shape": shapes[0]} if geometry else {}
        return backward(lambda t, x, w, b: ours(t, w, **extra), theirs, *arrays, form=form)
    extra = {"weights_shape": shapes[1]} if geometry else {}
    return backward(
        lambda t, x, w, b: ours(x, t, **extra), theirs, *arrays, wrt=slice(1, 3), form=form
    )


def from_source(
    name: str, theirs: Function, shape: Shape, direction: str, form: str = "", **options: Any
) -> Contenders:
    """A function of `src` alone, whose backward form takes `src` and `diff_dst`."""
    ours = partial(getattr(kdnn, name + direction), **options)
    if direction:
        return backward(lambda t, x: ours(x, t), theirs, normal(*shape), form=form)
    return forward(ours, theirs, normal(*shape), form=form)


def softmax_backward(shape: Shape, axis: int) -> Contenders:
    x = normal(*shape)
    y = kdnn.softmax(x, axis=axis)
    return backward(
        lambda t, _: kdnn.softmax_backward(y, t, axis=axis), partial(F.softmax, dim=axis), x
    )


def normalization(kind: str, shape: Shape, direction: str, form: str = "") -> Contenders:
    channels = shape[-1 if kind == "layer" else 1]
    arrays = [normal(*shape), normal(channels, seed=1), normal(channels, seed=2)]
    options = {"groups": 32} if kind == "group" else {}
    peers: dict[str, Function] = {
        "layer": lambda x, w, b: F.layer_norm(x, (channels,), w, b),
        "group": lambda x, w, b: F.group_norm(x, 32, w, b),
        "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    }
    ours, gradient = (
        partial(getattr(kdnn, f"{kind}_normalization{end}"), **options) for end in ("", direction)
    )
    if not direction:
        return forward(lambda *inputs: ours(*inputs)[0], peers[kind], *arrays, form=form)
    _, *statistics = ours(*arrays)
    return backward(
        lambda t, x, w, b: gradient(x, t, *statistics, w),
        peers[kind],
        *arrays,
        wrt=slice(3),
        form=form,
    )


def resampling(shape: Shape, extents: Shape, algorithm: str, direction: str) -> Contenders:
    theirs = partial(
        F.interpolate, size=extents, mode="bilinear" if algorithm == "linear" else "nearest-exact"
    )
    if direction:
        ours = partial(kdnn.resampling_backward, src_shape=shape, algorithm=algorithm)
        return backward(lambda t, _: ours(t), theirs, normal(*shape))
    ours = partial(kdnn.resampling, dst_shape=shape[:2] + extents, algorithm=algorithm)
    return forward(ours, theirs, normal(*shape))


def reorder(shape: Shape, source: str, source_tag: str, target: str, tag: str) -> Contenders:
    x = kdnn.reorder(40 * normal(*shape), tag=source_tag, dst_dtype=source)
    before, after = ([ord(letter) - ord("a") for letter in each] for each in (source_tag, tag))
    peer = torch.tensor(x.numpy()).permute(before).contiguous().permute(np.argsort(before).tolist())

    def theirs(x: torch.Tensor) -> torch.Tensor:
        x = x.round().clamp_(-128, 127) if target == "int8" else x
        return torch.empty_permuted(shape, after, dtype=getattr(torch, target)).copy_(x)

    ours = partial(kdnn.reorder, tag=tag, dst_dtype=target)
    return {OPWIRE: Finished(ours, x), PYTORCH: eager(theirs, peer)}


def sparse_gemm(rows: int, depth: int, entries: int, columns: int) -> Contenders:
    places = np.sort(np.random.default_rng(0).choice(rows * depth, entries, replace=False))
    pointers = np.searchsorted(places, np.arange(rows + 1) * depth).astype(np.int32)
    matrix, b = (
        (normal(entries), (places % depth).astype(np.int32), pointers),
        normal(depth, columns),
    )
    peer = torch.sparse_csr_tensor(
        *map(torch.tensor, matrix[::-1]), (rows, depth), check_invariants=True
    )
    return {OPWIRE: Finished(kdnn.sparse_gemm, *matrix, b), PYTORCH: eager(torch.mm, peer, b)}


def random_choice(count: int) -> Contenders:
    weights = abs(normal(1, count))
    weights /= weights.sum()
    # The generators differ, so only the number of draws can agree.
    return {
        OPWIRE: lambda: kdnn.ext.random_choice(weights, 0).size,
        PYTORCH: eager(lambda x: torch.multinomial(x, 1).numel(), weights),
    }


DIRECTIONS = ("", "_backward")
LAYER_DIRECTIONS = ("", "_backward_data", "_backward_weights")
DECONVOLUTIONS = [
    ((1, 100, 1, 1), 512, 4, 1, 0),
    ((8, 256, 8, 8), 128, 4, 2, 1),
    ((32, 256, 14, 14), 256, 2, 2, 0),
    ((1, 1024, 28, 28), 512, 2, 2, 0),
]
INNER_PRODUCTS = [((1, 13), 512), ((8, 2048), 1000), ((2048, 512), 256), ((256, 256, 7, 7), 1024)]
RESAMPLINGS = [
    ((1, 3, 32, 32), (64, 64), "linear"),
    ((1, 256, 34, 25), (68, 50), "nearest"),
    ((1, 3, 1080, 1920), (224, 224), "linear"),
    ((1, 128, 128, 128), (256, 256), "linear"),
    ((1, 256, 136, 100), (272, 200), "nearest"),
]
RES2 = (8, 256, 56, 56)
REORDERS = [
    ((64, 64), "float32", "ab", "float32", "ba"),
    ((512, 512, 3, 3), "float32", "abcd", "float32", "cdba"),
    ((8, 3, 224, 224), "uint8", "acdb", "float32", "abcd"),
    (RES2, "float32", "abcd", "float32", "acdb"),
    ((4096, 4096), "float32", "ab", "bfloat16", "ab"),
    ((4096, 4096), "float32", "ab", "int8", "ab"),
]
ELTWISE = [
    ((1024,), "relu"),
    ((128, 4096), "logistic"),
    ((128, 4096), "tanh"),
    ((12, 512, 512), "exp"),
    (RES2, "relu"),
]
SPARSE_PRODUCTS = [
    (64, 64, 400, 16),
    (2708, 2708, 13264, 16),
    (2048, 1000000, 65536, 16),
    (3072, 768, 235930, 128),
]


def row(family: str, problem: str, prepare: Function, *args: Any, **options: Any) -> Row:
    form = options.get("form", "")
    # PyTorch works out a resampling's coordinates in float32.
    tolerance = 2e-2 if "16" in form else 1e-3 if "resampling" in family else 1e-4
    problem += f", {form}" if form else ""
    return Row(f"kdnn.{family}", problem, partial(prepare, *args, **options), tolerance)


def _layers() -> Rows:
    for direction in LAYER_DIRECTIONS:
        for shape, filters, k, s, p, g in CONVOLUTIONS:
            problem = f"{size(shape)} → {filters}, k{k} s{s} p{p} g{g}"
            arguments = (direction, "convolution", shape, (filters, shape[1] // g, k, k))
            for form in ("", "channels last", "bfloat16") if shape[0] > 1 else ("",):
                if form or direction:
                    yield row(
                        f"convolution{direction}",
                        problem,
                        layer,
                        *arguments,
                        form=form,
                        strides=s,
                        padding_l=p,
                        groups=g,
                    )
        for shape, filters, k, s, p in DECONVOLUTIONS:
            problem = f"{size(shape)} → {filters}, k{k} s{s} p{p}"
            arguments = (direction, "deconvolution", shape, (filters, shape[1], k, k))
            yield row(
                f"deconvolution{direction}", problem, layer, *arguments, strides=s, padding_l=p
            )
        for source, outputs in INNER_PRODUCTS:
            yield row(
                f"inner_product{direction}",
                f"{size(source)} → {outputs}",
                layer,
                direction,
                "inner_product",
                source,
                (outputs, *source[1:]),
            )


def _directed(direction: str) -> Rows:
    for norm, shapes in NORMS:
        kind = norm.__name__.removesuffix("_norm")
        # The batch rows of kernels.py are given their statistics.
        forms = [(shape, "") for shape in shapes if direction or kind == "batch"]
        for shape, form in (
            *forms,
            (shapes[-1], "bfloat16" if kind == "layer" else "channels last"),
        ):
            yield row(
                f"{kind}_normalization{direction}",
                size(shape),
                normalization,
                kind,
                shape,
                direction,
                form=form,
            )
    for shape, kind, k, s, p in POOLS:
        theirs = partial(
            getattr(F, f"{kind}_pool{len(shape) - 2}d"), kernel_size=k, stride=s, padding=p
        )
        options = {
            "algorithm": kind.replace("avg", "avg_p"),
            "kernel": k,
            "strides": s,
            "padding_l": p,
        }
        for form in ("", "channels last") if shape[0] > 1 else ("",):
            if form or direction:
                yield row(
                    f"pooling{direction}",
                    f"{size(shape)}, {kind} k{k} s{s} p{p}",
                    from_source,
                    "pooling",
                    theirs,
                    shape,
                    direction,
                    form=form,
                    **options,
                )
    for shape in ((1, 256, 27, 27), (8, 96, 55, 55), (8, 96, 112, 112)):
        yield row(
            f"lrn{direction}",
            size(shape),
            from_source,
            "lrn",
            partial(F.local_response_norm, size=5),
            shape,
            direction,
        )
    for shape, extents, name in RESAMPLINGS:
        yield row(
            f"resampling{direction}",
            f"{size(shape)} → {size(extents)}, {name}",
            resampling,
            shape,
            extents,
            name,
            direction,
        )
    for shape, name in ELTWISE:
        peer = getattr(torch, name.replace("logistic", "sigmoid"))
        for form in ("", "float16") if shape == RES2 else ("",):
            if form or direction:
                yield row(
                    f"eltwise{direction}",
                    f"{size(shape)}, {name}",
                    from_source,
                    "eltwise",
                    peer,
                    shape,
                    direction,
                    form=form,
                    algorithm=name,
                )


def _matmul(form: str) -> Contenders:
    return forward(kdnn.matmul, torch.matmul, normal(128, 768), normal(768, 3072), form=form)


def rows() -> Rows:
    yield from _layers()
    for direction in DIRECTIONS:
        yield from _directed(direction)
    yield row("matmul", "128×768 · 768×3072", _matmul, form="bfloat16")
    for shape, axis in SOFTMAXES:
        yield row("softmax_backward", f"{size(shape)}, axis {axis}", softmax_backward, shape, axis)
    for shape, *names in REORDERS:
        yield row(
            "reorder", "{}, {} {} → {} {}".format(size(shape), *names), reorder, shape, *names
        )
    for sizes in SPARSE_PRODUCTS:
        yield row(
            "sparse_gemm", "{}×{} with {} entries, {} columns".format(*sizes), sparse_gemm, *sizes
        )
    for count in (10, 1000, 32000, 70336):
        yield row("ext.random_choice", f"1×{count}", random_choice, count)
