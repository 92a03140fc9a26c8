"""Reductions, running totals and sorting."""

import opwire.array_api as xp
from opwire import linalg
from opwire.aclnn.descriptors import Number
from opwire.aclnn.ops.operands import (
    ARITHMETIC,
    FLOATS,
    NUMBERS,
    REALS,
    require_castable,
    with_axis,
    working,
)
from opwire.aclnn.table import Cast, Out, operator
from opwire.array_api.arguments import wrap_axes
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_dtype
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape


def _axes(x: Tensor, dims: Shape) -> Shape | None:
    """None, which is every axis, if `dims` is empty."""
    axes = wrap_axes(dims, x.shape or (1,), name="dim")
    return axes if axes and x.ndim else None


@operator("reduce_sum", ARITHMETIC, Cast.ANY)
def ReduceSum(self: Tensor, dims: Shape, keepDims: bool, dtype: DType, out: Out) -> Tensor:
    """The sum in `dtype` over `dims`, or over every axis if that is empty."""
    require_dtype("out", out.layout.spec, frozenset({dtype}))
    return xp.sum(cast(self, dtype), _axes(self, dims), keepdims=keepDims)


@operator("mean", NUMBERS, Cast.ANY)
def Mean(self: Tensor, dim: Shape, keepDim: bool, dtype: DType, out: Out) -> Tensor:
    """The mean in `dtype` over `dim`, or over every axis if that is empty."""
    require_castable("self", self.dtype, "the mean", dtype)
    require_castable("the mean", dtype, "out", out.dtype)
    return cast(xp.mean(cast(self, dtype), _axes(self, dim), keepdims=keepDim), dtype)


@operator("norm", FLOATS, Cast.SAFE)
def Norm(self: Tensor, pScalar: Number, dim: Shape, keepdim: bool, out: Out) -> Tensor:
    """The p-norm over `dim`, or over every axis if that is empty."""
    (x,) = working(self)
    return linalg.vector_norm(x, axis=_axes(x, dim), keepdims=keepdim, ord=pScalar.value)


@operator("sum", ARITHMETIC, Cast.SAFE)
def Sum(tensors: list[Tensor], out: Out) -> Tensor:
    """The tensors added together."""
    if not tensors:
        raise ValueError("tensors is empty; expected at least one")
    first, *rest = working(*tensors)
    return sum(rest, first)


@operator("cumsum", ARITHMETIC, Cast.ANY)
def Cumsum(self: Tensor, dim: int, dtype: DType, out: Out) -> Tensor:
    """The running total in `dtype` along `dim`."""
    require_dtype("out", out.layout.spec, NUMBERS)
    require_dtype("out", out.layout.spec, frozenset({dtype}))
    require_castable("self", self.dtype, "out", dtype)
    return xp.cumsum(*with_axis(cast(self, dtype), dim)).reshape(self.shape)


@operator("argmax", REALS, Cast.ANY)
def ArgMax(self: Tensor, dim: int, keepdim: bool, out: Out) -> Tensor:
    """The index of the first largest element along `dim`."""
    require_dtype("out", out.layout.spec, frozenset({dtypes.int32, dtypes.int64}))
    return xp.argmax(*with_axis(self, dim), keepdims=keepdim and self.ndim > 0)


@operator("argsort", dtypes.REAL, Cast.ANY)
def Argsort(self: Tensor, dim: int, descending: bool, out: Out) -> Tensor:
    """The indices that sort self along `dim`. Equal elements keep their order."""
    require_dtype("out", out.layout.spec, frozenset({dtypes.int64}))
    return xp.argsort(*with_axis(self, dim), descending=descending).reshape(self.shape)
