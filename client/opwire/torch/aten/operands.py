"""PyTorch's rules for operands: type promotion, result strides, numbers and dimensions."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache, reduce
from typing import Any, TypeAlias

import torch

from opwire import prims
from opwire.array_api.dispatch import bind, bind_all
from opwire.array_api.promotion import scalar, wide
from opwire.array_api.tensor import Scalar, Tensor
from opwire.prims import dtypes
from opwire.prims.core import Primitive, broadcast_shapes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape, dense, memory_order
from opwire.torch.tensors import TORCH_DTYPES, dtype_of

Operand: TypeAlias = Tensor | Scalar
Dims: TypeAlias = int | Sequence[int] | None


class DimensionError(IndexError, RuntimeError):
    """Programs for the CPU catch the first kind, and those for Ascend the second."""


def converted(x: Tensor, dtype: DType, order: Shape | None) -> Tensor:
    """A copy in another dtype. PyTorch's float8_e4m3fn stops at its largest value."""
    if dtype is dtypes.float8_e4m3fn:
        x = bind(prims.cast, x, dtype=dtypes.float32, order=order)
        for bounding, limit in zip((prims.maximum, prims.minimum), range_of(dtype), strict=True):
            x = bind(bounding, x, scalar(limit, x.dtype), order=order)
    return bind(prims.cast, x, dtype=dtype, order=order)


def number(value: Operand, dtype: DType) -> Tensor:
    """`value` as a tensor of `dtype`. An integer that does not fit wraps round."""
    if isinstance(value, Tensor):
        if value.layout.dtype is dtype:
            return value
        dtypes.refuse_float8(value.layout.dtype)
        return converted(value, dtype, memory_order(value.layout))
    if type(value) is int and dtype in dtypes.INTEGRAL:
        span = 1 << 8 * dtype.itemsize
        lowest = -span // 2 if dtype in dtypes.SIGNED else 0
        value = (value - lowest) % span + lowest
    return scalar(value, dtype)


def held(value: Any, dtype: DType) -> Any:
    """The number as an element of `dtype` takes it. Like PyTorch, this refuses one out of range."""
    if dtype is dtypes.bool_:
        return bool(value)
    least, most = range_of(dtype)
    # A negative integer stands for an unsigned one, as in C.
    least = -most if type(value) is int and not least else least
    parts = (value.real, value.imag) if isinstance(value, complex) else (value,)
    for part in parts:
        if not least <= part <= most and (dtype in dtypes.INTEGRAL or math.isfinite(part)):
            raise OverflowError(f"{value} cannot be converted to type {dtype} without overflow")
    if dtype in dtypes.REAL and len(parts) > 1:
        if value.imag:
            raise TypeError(f"{value} is complex; expected a real number for dtype {dtype}")
        value = value.real
    if dtype in dtypes.INTEGRAL and type(value) is float:
        return int(value)
    return value + most + 1 if dtype in dtypes.UNSIGNED and value < 0 else value


@cache
def range_of(dtype: DType) -> tuple[Any, Any]:
    limits: Any = (torch.iinfo if dtype in dtypes.INTEGRAL else torch.finfo)(TORCH_DTYPES[dtype])
    return limits.min, limits.max


def is_exact_in(dtype: DType, value: Operand) -> bool:
    """Whether the operand is known to lose nothing as a 16-bit float of `dtype`."""
    if isinstance(value, Tensor):
        return value.layout.dtype is dtype
    return type(value) in (int, float) and _survives(value, dtype)


@lru_cache(maxsize=1024)
def _survives(value: float, dtype: DType) -> bool:
    return abs(value) <= range_of(dtype)[1] and float(dtype.type(float(value))) == value


def common_dtype(*operands: Operand, inexact: bool = False) -> DType:
    """The dtype in which the operands meet. With `inexact`, integers become the default float."""
    kinds: list[Any] = [x.layout if isinstance(x, Tensor) else type(x) for x in operands]
    return _promotion(torch.get_default_dtype(), inexact, *kinds)


def promoted(*operands: Operand, inexact: bool = False) -> list[Tensor]:
    dtype = common_dtype(*operands, inexact=inexact)
    return [number(x, dtype) for x in operands]


def pointwise(primitive: Primitive, *operands: Operand, inexact: bool = False) -> Tensor:
    """An elementwise primitive, with the dtype and strides that PyTorch gives its result."""
    kinds: list[Any] = [x.layout if isinstance(x, Tensor) else type(x) for x in operands]
    dtype, order = _plan(torch.get_default_dtype(), inexact, *kinds)
    inputs = [
        x if type(x) is Tensor and x.layout.dtype is dtype else number(x, dtype) for x in operands
    ]
    return bind_all(primitive, inputs, {"order": order} if order else {})[0]


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    """`x.reshape(shape)`, in fewer steps where that is a plain view."""
    if x.layout.contiguous and (layout := dense(x.layout.dtype, shape)).size == x.layout.size:
        return Tensor(x.buffer, layout, x.offset)
    return x.reshape(shape)


def widened(x: Tensor) -> Tensor:
    return wide(x, memory_order(x.layout))  # in ATen's kernels, results are row-major by default


@lru_cache(maxsize=8192)
def _promotion(default: torch.dtype, inexact: bool, *kinds: Any) -> DType:
    layouts = [x for x in kinds if isinstance(x, Layout)]
    if len({x.dtype for x in layouts}) > 1:
        dtypes.refuse_float8(*[x.dtype for x in layouts])
    weak = {bool: torch.bool, int: torch.int64, float: default}
    tiers = (
        [weak.get(x) or _complex(default) for x in kinds if not isinstance(x, Layout)],
        [TORCH_DTYPES[x.dtype] for x in layouts if not x.ndim],
        [TORCH_DTYPES[x.dtype] for x in layouts if x.ndim],
    )
    dtype = reduce(_outranked, [reduce(torch.promote_types, tier) for tier in tiers if tier])
    if inexact and not (dtype.is_floating_point or dtype.is_complex):
        dtype = default
    return dtype_of(dtype)


@lru_cache(maxsize=8192)
def _plan(default: torch.dtype, inexact: bool, *kinds: Any) -> tuple[DType, Shape | None]:
    """The dtype, and the memory order of the first operand that spans the result."""
    layouts = [x for x in kinds if isinstance(x, Layout)]
    shape = reduce(_broadcast, [(), *(x.shape for x in layouts)])
    spanning = (x for x in layouts if x.shape == shape and not x.overlaps_itself())
    return _promotion(default, inexact, *kinds), next(map(memory_order, spanning), None)


def _broadcast(first: Shape, second: Shape) -> Shape:
    """With PyTorch's words for a mismatch, which programs and their users look for."""
    rank = max(len(first), len(second))
    for back, (a, b) in enumerate(zip(reversed(first), reversed(second), strict=False), 1):
        if a != b and 1 not in (a, b):
            raise ValueError(
                f"The size of tensor a ({a}) must match the size of tensor b ({b}) at "
                f"non-singleton dimension {rank - back}: {first} and {second} do not broadcast"
            )
    return broadcast_shapes(first, second)


def _complex(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.complex64)


def _outranked(lower: torch.dtype, higher: torch.dtype) -> torch.dtype:
    """Numbers, then tensors of shape (), only count where they are of a wider kind."""
    if torch.can_cast(lower, higher):
        return higher
    return _complex(higher) if higher.is_floating_point else torch.promote_types(lower, higher)


def axis_of(dim: int, rank: int) -> int:
    """A non-negative axis. As in PyTorch, shape () counts as having one."""
    rank = max(rank, 1)
    if not -rank <= dim < rank:
        raise DimensionError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], "
            f"but got {dim})"
        )
    return dim % rank


def axes_of(dims: Dims, rank: int) -> Shape:
    """The ascending axes that a reduction covers. None or an empty list means all."""
    listed = (dims,) if isinstance(dims, int) else dims
    axes = sorted(axis_of(dim, rank) for dim in listed or range(rank))
    if len(set(axes)) < len(axes):
        raise ValueError(f"dim is {dims}; expected each dimension once")
    return tuple(axes) if rank else ()


def lanes(x: Tensor, dim: int) -> tuple[Tensor, int]:
    """`x` with at least one axis, and the axis that `dim` names."""
    return x if x.ndim else x.reshape(1), axis_of(dim, x.ndim)
