"""Linear layers whose weights are stored as 8-bit or 4-bit integers."""

import math
from typing import NamedTuple

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import integer
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, floating, tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_dtype, require_rank
from opwire.prims.dtypes import DType
from opwire.prims.layout import dense

__all__ = ["quantize_weight", "quantized_linear"]


class QuantizedWeight(NamedTuple):
    values: Tensor
    scales: Tensor
    zero_points: Tensor


def _require_bits(bits: int) -> int:
    if bits not in (4, 8):
        raise ValueError(f"bits is {bits}; expected 4 or 8")
    return int(bits)


def _group_size(name: str, size: int, depth: int) -> int:
    if integer(name, size) < 1:
        raise ValueError(f"{name} is {size}; expected at least 1, or None")
    return min(int(size), max(depth, 1))


def _no_wider(y: Tensor, x: Tensor) -> Tensor:
    """Sums are kept in the accumulator of `x`, so 64-bit numbers gain nothing."""
    return cast(y, dtypes.accumulator(x.dtype)) if y.dtype in (dtypes.float64, dtypes.int64) else y


def in_groups(x: Tensor, size: int) -> Tensor:
    """A matrix as (rows, groups, size). Zeros fill the last group."""
    rows, depth = x.shape
    if missing := -depth % size:
        x = xp.concat([x, xp.zeros((rows, missing), x.dtype, device=x.device)], axis=1)
    return x.reshape(rows, x.shape[1] // size, size)


def joined(groups: Tensor, depth: int) -> Tensor:
    """Undoes `in_groups`."""
    return groups.reshape(groups.shape[0], math.prod(groups.shape[1:]))[:, :depth]


def packed_pairs(values: Tensor) -> Tensor:
    """A matrix of 4-bit numbers, each in a byte, with two neighbours of a row to a byte."""
    return (values[:, ::2] & 15) | (values[:, 1::2] << 4)


def reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    """The bytes of each row of `x` as another dtype, as int32s that hold packed numbers need."""
    if x.buffer.traced is not None:
        raise TypeError("a tensor of packed numbers has no derivative, and cannot be batched")
    start = x.offset * x.itemsize
    if not x.layout.contiguous or type(x.buffer.handle) is bytes or start % dtype.itemsize:
        x, start = bind(prims.copy, x), 0
    shape = (*x.shape[:-1], x.shape[-1] * x.itemsize // dtype.itemsize)
    return Tensor(x.buffer, dense(dtype, shape), start // dtype.itemsize)


@api("nn")
def quantize_weight(
    weight: Tensor, bits: int = 8, group_size: int | None = None, *, symmetric: bool = True
) -> QuantizedWeight:
    """An (outputs, inputs) weight as the values, scales and zero points of `quantized_linear`.

    Each `group_size` inputs of a row share a scale, or the whole row does. The values are int8,
    two to a byte with 4 bits. Scales and zero points are (outputs, groups), in the weight's dtype.
    If `symmetric`, the zero points are all 0, and the layer is faster without them.
    """
    weight, half = floating(weight), 2 ** (_require_bits(bits) - 1)
    require_dtype("weight", weight.layout.spec, dtypes.FLOATING)
    require_rank("weight", weight.layout.spec, 2, 2)
    depth = weight.shape[1]
    if not depth or depth * bits % 8:
        raise ValueError(f"weight has {depth} inputs; expected enough to fill whole bytes")
    size = depth if group_size is None else _group_size("group_size", group_size, depth)
    groups = in_groups(wide(weight), size)
    low = xp.minimum(xp.min(groups, 2, keepdims=True), 0)
    high = xp.maximum(xp.max(groups, 2, keepdims=True), 0)
    # There is one more negative value than positive, so the element of largest size gets that one.
    steps = xp.where(high > -low, high, low) / -half if symmetric else (high - low) / (2 * half - 1)
    scales = cast(steps, weight.dtype)
    # Values are rounded against the scales as they are stored.
    steps = xp.where(scales == 0, 1, wide(scales))
    zero_points = xp.zeros_like(steps) if symmetric else xp.round(-low / steps) - half
    values = xp.clip(xp.round(groups / steps) + zero_points, -half, half - 1)
    values = cast(joined(values, depth), dtypes.int8)
    # The kernel reads one group's scales for many outputs at a time.
    scales, zero_points = (
        bind(prims.cast, x[..., 0].T, dtype=weight.dtype).T for x in (scales, zero_points)
    )
    return QuantizedWeight(packed_pairs(values) if bits == 4 else values, scales, zero_points)


@api("nn")
def quantized_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    bits: int = 8,
    group_size: int | None = None,
    offsets: Tensor | None = None,
    activation_group_size: int | None = None,
) -> Tensor:
    """`linear` with the weight (weight - zero_points) · scales, which is never built in memory.

    `weight` is (outputs, inputs), of int8 or uint8. With 4 bits it is (outputs, inputs / 2) or
    (outputs / 2, inputs): a byte holds two neighbours, the first in its low half, and they are
    signed if the dtype is. `scales` is (outputs,), or (outputs, groups) for groups of inputs. Give
    `group_size` if the last group is short. `offsets` are added after scaling, in place of
    `zero_points`. Both are shaped as `scales` may be.

    `activation_group_size` rounds `x` to 8 bits first, with a scale for each so many inputs. That
    loses some accuracy, and is faster for many rows. It must divide the weight's group size.
    """
    x = floating(tensor(x, weight))
    require_rank("x", x.layout.spec, 1)
    if zero_points is not None and offsets is not None:
        raise ValueError("got both zero_points and offsets; expected one at most")
    by_group = [tensor(y, x) for y in (scales, zero_points, offsets) if y is not None]
    by_group = [_no_wider(y, x) for y in by_group]
    by_group = [y[:, None] if y.ndim == 1 else y for y in by_group]
    depth, groups = x.shape[-1], max(y.shape[-1] if y.ndim else 1 for y in by_group)
    if group_size is None and (not groups or depth % groups):
        raise ValueError(f"{groups} groups do not divide {depth} inputs evenly; pass group_size")
    size = max(depth // groups, 1) if group_size is None else group_size
    rounded = activation_group_size
    result = bind(
        prims.quantized_matmul,
        x.reshape(math.prod(x.shape[:-1]), depth),
        tensor(weight, x),
        *by_group,
        *([] if bias is None else [_no_wider(tensor(bias, x), x)]),
        bits=_require_bits(bits),
        group_size=_group_size("group_size", size, depth),
        shift="none" if len(by_group) == 1 else "zero_points" if offsets is None else "offsets",
        activation_group_size=(
            0 if rounded is None else _group_size("activation_group_size", rounded, depth)
        ),
    )
    return result.reshape(*x.shape[:-1], result.shape[1])
