"""Checks KDNN's tensors under their own names, and gives results their dtype and layout."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opwire import prims
from opwire.array_api.arguments import integers
from opwire.array_api.promotion import cast, scalar, tensor
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.kdnn.tags import bind_as, bind_in, order_of, plain_order, retagged
from opwire.prims import dtypes
from opwire.prims.core import require_dtype, require_rank, require_shape
from opwire.prims.dtypes import DType, float32
from opwire.prims.layout import Shape

FLOAT32 = frozenset({float32})
FLOATS = FLOAT32 | {dtypes.float16, dtypes.bfloat16}
ALL_SIX = FLOATS | {dtypes.int32, dtypes.int8, dtypes.uint8}
ANY_RANK = range(1, 6)
SPATIAL_RANKS = range(3, 6)


def operand(
    name: str,
    value: TensorLike,
    kinds: frozenset[DType],
    form: int | range | Shape = ANY_RANK,
    beside: Tensor | None = None,
) -> Tensor:
    """`value` as a tensor that is not empty and has the rank, or the shape, that `form` gives."""
    if value is None:
        raise TypeError(f"{name} is None; expected a tensor")
    x = tensor(value, beside)
    require_dtype(name, x.layout.spec, kinds)
    if isinstance(form, int):
        require_rank(name, x.layout.spec, form, form)
    elif isinstance(form, range):
        require_rank(name, x.layout.spec, form[0], form[-1])
    else:
        require_shape(name, x.layout.spec, form)
    if not x.size:
        raise ValueError(f"{name} has shape {x.shape}; expected every extent to be at least 1")
    return x


def alike(name: str, value: TensorLike, x: Tensor, form: int | Shape | None = None) -> Tensor:
    """An operand with the dtype of `x`, and its shape unless `form` says otherwise."""
    return operand(name, value, frozenset({x.dtype}), x.shape if form is None else form, x)


def listed(srcs: Sequence[TensorLike]) -> Sequence[TensorLike]:
    if not isinstance(srcs, list | tuple):
        raise TypeError(f"srcs is a {type(srcs).__name__}; expected a list of tensors")
    if not srcs:
        raise ValueError("srcs is empty; expected at least one tensor")
    return srcs


def require_repeats_to(name: str, shape: Shape, whole: Shape) -> None:
    if len(shape) != len(whole) or any(n not in (1, m) for n, m in zip(shape, whole, strict=True)):
        raise ValueError(f"{name} has shape {shape}; expected {whole}, with 1 for any extent")


def shape_argument(name: str, value: Any, rank: int) -> Shape:
    shape = integers(name, value)
    if len(shape) != rank or min(shape) < 1:
        raise ValueError(f"{name} is {shape}; expected {rank} extents of at least 1")
    return shape


def constant(value: float) -> Tensor:
    return scalar(value, float32)


def own_or_float32(x: Tensor) -> frozenset[DType]:
    return FLOAT32 | {x.dtype}


def result_dtype(name: str, value: Any, x: Tensor, kinds: frozenset[DType] | None = None) -> DType:
    """The dtype that a keyword asks for, among `kinds` or else that of `x` and float32."""
    if value is None:
        return x.dtype
    kinds = kinds or own_or_float32(x)
    try:
        return next(kind for kind in kinds if kind == np.dtype(value))
    except (TypeError, StopIteration):
        raise TypeError(f"{name} is {value!r}; expected {dtypes.describe(kinds)}") from None


def working(dtype: DType, *operands: Tensor) -> list[Tensor]:
    """Operands on which one primitive computes in float32 and rounds at most once, to `dtype`."""
    if dtype in FLOATS and all(x.dtype is dtype for x in operands):
        return list(operands)
    return [cast(x, float32) for x in operands]


def converted(x: Tensor, dtype: DType, order: Shape) -> Tensor:
    """A new tensor, rounded to nearest and saturated."""
    saturates = dtype in dtypes.INTEGRAL and x.dtype not in (dtype, dtypes.bool_)
    return bind_in(order, prims.saturate if saturates else prims.cast, x, dtype=dtype)


def laid_out_as(source: Tensor | None, result: Tensor, dtype: DType | None = None) -> Tensor:
    """A fresh `result` with the tag of `source` if it has that rank, else plain.

    Its dtype is that of `source` unless one is given.
    """
    if dtype is None:
        dtype = (result if source is None else source).dtype
    if source is not None and source.ndim == result.ndim:
        order = order_of(source.layout)
    else:
        order = plain_order(result.ndim)
    tagged = retagged(result, order) if result.dtype is dtype else None
    return converted(result, dtype, order) if tagged is None else tagged


def affine(x: Tensor, factor: float, offset: float) -> Tensor:
    """factor · x + offset, in one pass and rounded once."""
    parameters = map(constant, (0.0, 1.0, factor, offset))
    return bind_as(x, prims.standardize, x, *parameters, eps=0.0)


def summed(x: Tensor, axes: Shape, dtype: DType) -> Tensor:
    """The plain sum over `axes`, which stay with extent 1."""
    return cast(
        bind_in(plain_order(x.ndim), prims.reduce_sum, *working(dtype, x), axes=axes), dtype
    )
