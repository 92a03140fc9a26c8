"""Matrix products of other types and layouts, and with an operand that is new each time."""

from functools import partial

import numpy as np
import torch

import opwire
from benchmarks.harness import OPWIRE, Contenders, Finished, Row, Rows, normal
from benchmarks.peers.local import ONNX_RUNTIME, PYTORCH, eager, onnx_node
from benchmarks.rows.kdnn import operands
from benchmarks.rows.kernels import Shape, size
from opwire import prims
from opwire.array_api.dispatch import bind

MLP, QKV, TOKEN = ((128, 768), (768, 3072)), ((1024, 768), (768, 2304)), ((1, 768), (768, 50257))


def halves(left: Shape, right: Shape, dtype: str) -> Contenders:
    ours, theirs = operands(dtype, normal(*left), normal(*right, seed=1))
    return {OPWIRE: Finished(opwire.matmul, *ours), PYTORCH: eager(torch.matmul, *theirs)}


def integers(left: Shape, right: Shape, dtype: str) -> Contenders:
    a, b = ((20 * normal(*shape)).astype(dtype) for shape in (left, right))
    if dtype != "int8":
        return {OPWIRE: Finished(opwire.matmul, a, b), PYTORCH: eager(torch.matmul, a, b)}
    return {
        OPWIRE: Finished(partial(bind, prims.int8_matmul), a, b),
        PYTORCH: eager(torch._int_mm, a, b),
        ONNX_RUNTIME: onnx_node("MatMulInteger", a, b),
    }


def by_transposed(left: Shape, right: Shape) -> Contenders:
    arrays = normal(*left), normal(*right[::-1], seed=1)
    product = lambda a, b: a @ b.T  # noqa: E731
    return {OPWIRE: Finished(product, *arrays), PYTORCH: eager(product, *arrays)}


def backward(left: Shape, right: Shape) -> Contenders:
    """Both gradients. As in training, the operands change between steps, so none stays packed."""

    def gradients(a: np.ndarray, b: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        b[0, 0] = t[0, 0] = 1
        return t @ b.T, a.T @ t

    arrays = normal(*left), normal(*right, seed=1), normal(left[0], right[1], seed=2)
    return {OPWIRE: Finished(gradients, *arrays), PYTORCH: eager(gradients, *arrays)}


def rows() -> Rows:
    def problem(shapes: tuple[Shape, Shape]) -> str:
        return " · ".join(map(size, shapes))

    for shapes, dtype in ((MLP, "float16"), (QKV, "bfloat16"), (TOKEN, "bfloat16")):
        yield Row("matmul", f"{problem(shapes)}, {dtype}", partial(halves, *shapes, dtype), 2e-2)
    for shapes, dtype in ((MLP, "int8"), (QKV, "int8"), (MLP, "int64")):
        yield Row("matmul", f"{problem(shapes)}, {dtype}", partial(integers, *shapes, dtype), 0)
    yield Row("matmul", f"{problem(TOKEN)}, transposed", partial(by_transposed, *TOKEN))
    for shapes in (MLP, QKV):
        yield Row("matmul backward", problem(shapes), partial(backward, *shapes))
