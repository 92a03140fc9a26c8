"""Single operators on float32 operands that are already resident, at sizes from real models."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import opwire
from benchmarks.harness import EXACT, OPWIRE, Contenders, Finished, Row, Rows, normal
from benchmarks.peers.local import ONNX_RUNTIME, PYTORCH, eager, onnx_node
from opwire import nn

Shape = tuple[int, ...]


def size(shape: Shape) -> str:
    return "×".join(map(str, shape))


def contenders(
    ours: Callable[..., Any],
    theirs: Callable[..., Any],
    arrays: list[np.ndarray],
    op: str,
    **attrs: Any,
) -> Contenders:
    return {
        OPWIRE: Finished(ours, *arrays),
        PYTORCH: eager(theirs, *arrays),
        ONNX_RUNTIME: onnx_node(op, *arrays, **attrs),
    }


def conv(shape: Shape, filters: int, k: int, s: int, p: int, g: int) -> Contenders:
    arrays = [normal(*shape), normal(filters, shape[1] // g, k, k), normal(filters)]
    ours, theirs = (partial(f.conv2d, stride=s, padding=p, groups=g) for f in (nn, F))
    return contenders(ours, theirs, arrays, "Conv", strides=[s, s], pads=[p] * 4, group=g)


def matmul(left: Shape, right: Shape) -> Contenders:
    return contenders(
        opwire.matmul, torch.matmul, [normal(*left), normal(*right, seed=1)], "MatMul"
    )


def softmax(shape: Shape, axis: int) -> Contenders:
    ours, theirs = partial(nn.softmax, axis=axis), partial(F.softmax, dim=axis)
    return contenders(ours, theirs, [normal(*shape)], "Softmax", axis=axis)


def layer_norm(shape: Shape) -> Contenders:
    arrays = [normal(*shape), normal(shape[-1], seed=1), normal(shape[-1], seed=2)]
    ours, theirs = (lambda x, w, b, f=f: f.layer_norm(x, shape[-1:], w, b) for f in (nn, F))
    return contenders(ours, theirs, arrays, "LayerNormalization")


def group_norm(shape: Shape) -> Contenders:
    arrays = [normal(*shape), normal(shape[1], seed=1), normal(shape[1], seed=2)]
    ours, theirs = (lambda x, w, b, f=f: f.group_norm(x, 32, w, b) for f in (nn, F))
    return contenders(ours, theirs, arrays, "GroupNormalization", num_groups=32)


def batch_norm(shape: Shape) -> Contenders:
    arrays = [normal(*shape), *(1 + abs(normal(shape[1], seed=seed)) for seed in range(4))]
    ours, theirs = (lambda x, w, b, m, v, f=f: f.batch_norm(x, m, v, w, b) for f in (nn, F))
    return contenders(ours, theirs, arrays, "BatchNormalization")


def pool(shape: Shape, kind: str, k: int, s: int, p: int) -> Contenders:
    rank = len(shape) - 2
    name, geometry = f"{kind}_pool{rank}d", {"kernel_size": k, "stride": s, "padding": p}
    ours, theirs = (partial(getattr(f, name), **geometry) for f in (nn, F))
    attrs = {"kernel_shape": [k] * rank, "strides": [s] * rank, "pads": [p] * 2 * rank}
    op = "MaxPool" if kind == "max" else "AveragePool"
    return contenders(ours, theirs, [normal(*shape)], op, **attrs)


def reduction(shape: Shape, name: str, axes: Shape) -> Contenders:
    ours = partial(getattr(opwire, name), axis=axes, keepdims=True)
    theirs = partial(getattr(torch, name.replace("max", "amax")), dim=axes, keepdim=True)
    x = abs(normal(*shape))  # so that a total is not small beside its rounding errors
    peer = onnx_node(f"Reduce{name.title()}", x, np.array(axes))
    timed = {OPWIRE: Finished(ours, x), PYTORCH: eager(theirs, x), ONNX_RUNTIME: peer}
    return {**timed, EXACT: eager(theirs, x.astype(np.float64))}  # ONNX Runtime's long sums drift


def activation(shape: Shape, name: str) -> Contenders:
    ours, theirs = (
        getattr(f, name, None) or getattr(g, name) for f, g in ((nn, opwire), (F, torch))
    )
    return contenders(ours, theirs, [normal(*shape)], name.title())


def binary(left: Shape, name: str, right: Shape) -> Contenders:
    arrays = [normal(*left), normal(*right, seed=1)]
    return contenders(getattr(opwire, name), getattr(torch, name), arrays, name[:3].title())


CONVOLUTIONS = [
    ((1, 1, 32, 32), 6, 5, 1, 0, 1),
    ((1, 128, 56, 56), 128, 3, 1, 1, 128),
    ((1, 1024, 14, 14), 256, 1, 1, 0, 1),
    ((1, 3, 224, 224), 64, 7, 2, 3, 1),
    ((1, 512, 7, 7), 512, 3, 1, 1, 1),
    ((8, 64, 56, 56), 64, 3, 1, 1, 1),
    ((1, 64, 138, 138), 64, 3, 1, 0, 1),
]
PRODUCTS = [
    ((16, 16), (16, 16)),
    ((12, 128, 64), (12, 64, 128)),
    ((1, 4096), (4096, 11008)),
    ((128, 768), (768, 3072)),
    ((1024, 768), (768, 2304)),
    ((128, 4096), (4096, 4096)),
]
SOFTMAXES = [
    ((1, 1000), -1),
    ((12, 128, 128), -1),
    ((16, 32000), -1),
    ((1, 2, 388, 388), 1),
    ((12, 1024, 1024), -1),
]
NORMS = [
    (layer_norm, [(1, 768), (8, 128, 768), (8, 384, 1024), (2048, 4096)]),
    (group_norm, [(1, 1280, 8, 8), (2, 640, 32, 32), (2, 320, 64, 64)]),
    (batch_norm, [(1, 512, 7, 7), (8, 1024, 14, 14), (8, 256, 56, 56), (16, 64, 112, 112)]),
]
POOLS = [
    ((1, 6, 28, 28), "avg", 2, 2, 0),
    ((8, 2048, 7, 7), "avg", 7, 1, 0),
    ((8, 64, 112, 112), "max", 3, 2, 1),
    ((1, 64, 64, 64, 64), "max", 2, 2, 0),
]
REDUCTIONS = [
    ((1, 1000), "max", (1,)),
    ((8, 2048, 7, 7), "mean", (2, 3)),
    ((1024, 3072), "sum", (0,)),
    ((8, 256, 56, 56), "sum", (0, 2, 3)),
    ((4096, 4096), "sum", (0, 1)),
]
ACTIVATIONS = [
    ((1024,), "relu"),
    ((128, 4096), "sigmoid"),
    ((128, 4096), "tanh"),
    ((12, 512, 512), "exp"),
    ((8, 256, 56, 56), "relu"),
    ((1024, 3072), "gelu"),
    ((1024, 3072), "mish"),
]
BINARIES = [
    ((1024,), "add", (1024,)),
    ((8, 128, 768), "add", (1, 1, 768)),
    ((8, 256, 56, 56), "multiply", (1, 256, 1, 1)),
    ((512, 11008), "multiply", (512, 11008)),
    ((8, 256, 56, 56), "add", (8, 256, 56, 56)),
]


def rows() -> Rows:
    for shape, filters, k, s, p, g in CONVOLUTIONS:
        problem = f"{size(shape)} → {filters}, k{k} s{s} p{p} g{g}"
        yield Row("conv", problem, partial(conv, shape, filters, k, s, p, g))
    for left, right in PRODUCTS:
        yield Row("matmul", f"{size(left)} · {size(right)}", partial(matmul, left, right))
    for shape, axis in SOFTMAXES:
        yield Row("softmax", f"{size(shape)}, axis {axis}", partial(softmax, shape, axis))
    for norm, shapes in NORMS:
        for shape in shapes:
            yield Row(norm.__name__.replace("_", " "), size(shape), partial(norm, shape))
    for shape, kind, k, s, p in POOLS:
        yield Row(
            "pooling", f"{size(shape)}, {kind} k{k} s{s} p{p}", partial(pool, shape, kind, k, s, p)
        )
    for shape, name, axes in REDUCTIONS:
        yield Row(
            "reduction", f"{size(shape)}, {name} over {axes}", partial(reduction, shape, name, axes)
        )
    for shape, name in ACTIVATIONS:
        yield Row("activation", f"{size(shape)}, {name}", partial(activation, shape, name))
    for left, name, right in BINARIES:
        yield Row(
            "binary", f"{size(left)} {name} {size(right)}", partial(binary, left, name, right)
        )
