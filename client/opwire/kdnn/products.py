"""Dense and sparse matrix products."""

from typing import Any

from opwire import prims
from opwire.array_api.arguments import real
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.functions.affine import product_plus, wide_product
from opwire.array_api.promotion import tensor, wide
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.kdnn.operands import (
    FLOAT32,
    FLOATS,
    affine,
    alike,
    laid_out_as,
    operand,
    require_repeats_to,
    result_dtype,
    summed,
)
from opwire.prims.core import require_dtype
from opwire.prims.dtypes import HALF, DType

__all__ = [
    "inner_product", "inner_product_backward_data", "inner_product_backward_weights", "matmul",
    "sparse_gemm",
]  # fmt: skip

_RANKS = range(2, 6)


def _product(left: Tensor, right: Tensor, dtype: DType, bias: Tensor | None = None) -> Tensor:
    """A result that is in `dtype`, or else has yet to be rounded."""
    if bias is None:
        return bind(prims.matmul, left, right) if dtype is left.dtype else wide_product(left, right)
    if (
        bias.dtype is left.dtype is dtype
        and dtype in HALF
        and bias.size == bias.shape[-1] == right.shape[-1]
    ):
        return product_plus(left, right, bias.reshape(-1))
    return bind(prims.add, wide_product(left, right), wide(bias))


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(len(x), -1)


@api("kdnn")
def matmul(
    src: TensorLike, weights: TensorLike, bias: TensorLike | None = None, *, dst_dtype: Any = None
) -> Tensor:
    """(..., M, K) times (..., K, N), plus `bias`. All have one rank, and extents of 1 repeat."""
    x = operand("src", src, FLOATS, _RANKS)
    w = alike("weights", weights, x, x.ndim)
    dtype = result_dtype("dst_dtype", dst_dtype, x)
    batch = tuple(m if n == 1 else n for n, m in zip(x.shape[:-2], w.shape, strict=False))
    if w.shape[-2] != x.shape[-1]:
        raise ValueError(f"weights has shape {w.shape}; expected {x.shape[-1]} rows, to match src")
    require_repeats_to("weights", w.shape, batch + w.shape[-2:])
    if bias is not None:
        bias = operand("bias", bias, frozenset({x.dtype, dtype}), x.ndim, x)
        require_repeats_to("bias", bias.shape, (*batch, x.shape[-2], w.shape[-1]))
    return laid_out_as(x, _product(x, w, dtype, bias), dtype)


@api("kdnn")
def inner_product(
    src: TensorLike, weights: TensorLike, bias: TensorLike | None = None, *, dst_dtype: Any = None
) -> Tensor:
    """(N, IC, ...) and (OC, IC, ...), contracted over every axis but the first, plus `bias`."""
    x = operand("src", src, FLOATS, _RANKS)
    w = alike("weights", weights, x, x.ndim)
    alike("weights", w, x, (len(w), *x.shape[1:]))
    dtype = result_dtype("dst_dtype", dst_dtype, x)
    if bias is not None:
        bias = operand("bias", bias, frozenset({dtype}), (len(w),), x)
    return laid_out_as(x, _product(_rows(x), _rows(w).mT, dtype, bias), dtype)


@api("kdnn")
def inner_product_backward_data(
    diff_dst: TensorLike, weights: TensorLike, *, diff_src_dtype: Any = None
) -> Tensor:
    """The gradient of `inner_product` in `src`."""
    t = operand("diff_dst", diff_dst, FLOATS, 2)
    w = operand("weights", weights, frozenset({t.dtype}), _RANKS, t)
    alike("weights", w, t, (t.shape[1], *w.shape[1:]))
    dtype = result_dtype("diff_src_dtype", diff_src_dtype, t)
    return laid_out_as(t, _product(t, _rows(w), dtype).reshape(len(t), *w.shape[1:]), dtype)


@api("kdnn")
def inner_product_backward_weights(
    src: TensorLike, diff_dst: TensorLike, *, diff_weights_dtype: Any = None
) -> tuple[Tensor, Tensor]:
    """The gradients of `inner_product` in its parameters: (diff_weights, diff_bias)."""
    x = operand("src", src, FLOATS, _RANKS)
    t = alike("diff_dst", diff_dst, x, 2)
    alike("diff_dst", t, x, (len(x), t.shape[1]))
    dtype = result_dtype("diff_weights_dtype", diff_weights_dtype, x)
    diff_weights = _product(t.mT, _rows(x), dtype).reshape(-1, *x.shape[1:])
    return laid_out_as(None, diff_weights, dtype), summed(t, (0,), dtype).reshape(-1)


@api("kdnn")
def sparse_gemm(
    values: TensorLike,
    indices: TensorLike,
    pointers: TensorLike,
    b: TensorLike,
    c: TensorLike | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Tensor:
    """alpha · A · b + beta · c, where A is in compressed sparse rows."""
    b = operand("b", b, FLOAT32, 2)
    alpha, beta = real("alpha", alpha), real("beta", beta)
    values, indices, pointers = (tensor(x, b) for x in (values, indices, pointers))
    require_dtype("values", values.layout.spec, FLOAT32)
    if pointers.size < 2:
        raise ValueError(f"pointers has shape {pointers.shape}; expected at least 2 entries")
    if beta and c is None:
        raise ValueError(f"c is None and beta is {beta}; expected a tensor, or a beta of 0")
    result = bind(prims.csr_matmul, values, indices, pointers, b)
    if alpha != 1:
        result = affine(result, alpha, -0.0)
    if c is not None:
        c = alike("c", c, result)
        if beta:
            result = bind(prims.add, result, c if beta == 1 else affine(c, beta, -0.0))
    return result
