"""Matrix products."""

import math
from functools import lru_cache, partial
from typing import Any

import torch

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.functions.affine import product_plus, scaled_sum, wide_product
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_dtype, require_rank, require_same_dtype
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout
from opwire.torch.aten.operands import held, number, promoted, reshaped, widened
from opwire.torch.aten.table import call_lowering, kernel, lowering, raised


def _require_matrices(x: Tensor, y: Tensor, rank: int) -> None:
    if x.ndim != rank or y.ndim != rank or x.shape[:-2] != y.shape[:-2]:
        raise ValueError(
            f"shapes {x.shape} and {y.shape} cannot be multiplied; "
            f"expected {rank} axes each, and equal batches"
        )


def _product(x: Tensor, y: Tensor, rank: int) -> Tensor:
    _require_matrices(x, y, rank)
    return bind(prims.matmul, x, y)


@lowering("mm", direct=True)
def _mm(x: Tensor, y: Tensor) -> Tensor:
    """As on Ascend, a 16-bit matrix may meet a float32 one. The result has the first's dtype."""
    if x.dtype is not y.dtype and {x.dtype, y.dtype} - dtypes.HALF == {dtypes.float32}:
        return number(_product(widened(x), widened(y), 2), x.dtype)
    return _product(x, y, 2)


lowering("bmm", direct=True)(partial(_product, rank=3))


def _scales(dtype: DType, scales: dict[str, Any]) -> dict[str, Any]:
    if dtype in dtypes.INEXACT:
        return scales
    return {name: held(value, dtype) for name, value in scales.items()}


def _addmm(rank: int, addend: Tensor, x: Tensor, y: Tensor, **scales: Any) -> Tensor:
    _require_matrices(x, y, rank)
    return product_plus(x, y, addend, **_scales(x.dtype, scales))


lowering("addmm", direct=True)(partial(_addmm, 2))
lowering("baddbmm", direct=True)(partial(_addmm, 3))


@lowering("addbmm")
def _addbmm(addend: Tensor, x: Tensor, y: Tensor, **scales: Any) -> Tensor:
    _require_matrices(x, y, 3)
    require_same_dtype(batch1=x.layout.spec, input=addend.layout.spec)
    products = wide_product(x, y)
    total = xp.sum(products, 0, dtype=products.dtype)
    return scaled_sum(total, addend, **_scales(x.dtype, scales))


@lowering("addmv", direct=True)
def _addmv(addend: Tensor, x: Tensor, y: Tensor, **scales: Any) -> Tensor:
    require_rank("input", addend.layout.spec, 0, 1)
    require_rank("vec", y.layout.spec, 1, 1)
    require_same_dtype(input=addend.layout.spec, mat=x.layout.spec, vec=y.layout.spec)
    if x.dtype is dtypes.bool_:  # as on Ascend: a logical product, and int64 once it is scaled
        found = _product(number(x, dtypes.float32), number(y[:, None], dtypes.float32), 2)[:, 0] > 0
        if all(scale == 1 for scale in scales.values()):
            return xp.broadcast_to(addend, found.shape) | found
        found, addend = number(found, dtypes.int64), number(addend, dtypes.int64)
        return scaled_sum(found, addend, **_scales(dtypes.int64, scales))
    return _addmm(2, addend[..., None], x, y[:, None], **scales)[:, 0]


@lowering("addr", direct=True)
def _addr(addend: Tensor, x: Tensor, y: Tensor, **scales: Any) -> Tensor:
    require_rank("vec1", x.layout.spec, 1, 1)
    require_rank("vec2", y.layout.spec, 1, 1)
    addend, x, y = promoted(addend, x, y)
    return scaled_sum(widened(x)[:, None] * widened(y), addend, **_scales(x.dtype, scales))


@lowering("dot")
def _dot(x: Tensor, y: Tensor) -> Tensor:
    require_rank("input", x.layout.spec, 1, 1)
    if x.dtype is y.dtype and x.dtype in dtypes.HALF and x.shape == y.shape:
        return number(xp.sum(widened(x) * widened(y)), x.dtype)  # one pass, with no wide copies
    return _product(x[None], y[..., None], 2).reshape(())


@lowering("vdot")
def _vdot(x: Tensor, y: Tensor) -> Tensor:
    return _dot(xp.conj(x), y)


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))


@lru_cache(maxsize=1024)
def _transposed(layout: Layout) -> Layout:
    return layout.permuted((1, 0))


@lowering("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    require_rank("input", x.layout.spec, 1)
    require_rank("weight", weight.layout.spec, 1, 2)
    columns = Tensor(weight.buffer, _transposed(_rows(weight).layout), weight.offset)
    shape = (*x.shape[:-1], *weight.shape[:-1])
    if bias is None:
        result = bind(prims.matmul, _rows(x), columns)
    elif bias.ndim > 1:
        require_same_dtype(input=x.layout.spec, bias=bias.layout.spec)
        result = scaled_sum(reshaped(wide_product(_rows(x), columns), shape), bias)
    else:
        result = product_plus(_rows(x), columns, bias)
    return result if result.shape == shape else reshaped(result, shape)


def _linear_gradients(x: Tensor, grad: Tensor, weight: Tensor, wanted: Any) -> Any:
    rows, matrix = _rows(x), _rows(weight)
    flat = reshaped(grad, (len(rows), len(matrix)))
    return (
        reshaped(bind(prims.matmul, flat, matrix), x.shape) if wanted[0] else None,
        reshaped(bind(prims.matmul, flat.T, rows), weight.shape) if wanted[1] else None,
    )


@kernel("linear_backward")
def _linear_backward(x: torch.Tensor, grad: torch.Tensor, weight: torch.Tensor, wanted: Any) -> Any:
    gradients = raised(call_lowering(_linear_gradients, (x, grad, weight, wanted), {}))
    # Autograd sums the last down to the shape of the bias, whatever that is.
    if not wanted[2]:
        return *gradients, None
    # For a second derivative it gives each result a history, which `grad` has already.
    return *gradients, grad.clone() if torch.is_grad_enabled() else grad


@lowering("_grouped_mm", direct=True)
def _grouped_mm(
    x: Tensor, y: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    if bias is not None:
        raise ValueError("bias is not supported, as on the CPU; expected None")
    if out_dtype not in (None, x.dtype):
        raise TypeError(f"out_dtype is {out_dtype}; expected that of the matrices, {x.dtype}")
    require_dtype("self", x.layout.spec, dtypes.FLOATING)
    if (offs is None) != (x.ndim == y.ndim == 3):
        raise ValueError("expected offs if, and only if, one of the matrices has 2 axes")
    if offs is None:
        return _product(x, y, 3)
    if x.ndim == y.ndim:
        return bind(prims.grouped_outer, x.mT, y, offs, widens=False)
    if x.ndim == 2:
        return bind(prims.grouped_matmul, x, y, offs, widens=False)
    return bind(prims.grouped_matmul, y.mT, x.mT, offs, widens=False).mT.copy()
