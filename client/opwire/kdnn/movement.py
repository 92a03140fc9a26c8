"""Operators that move elements, and the functions through which a layout can be seen."""

import math
from collections.abc import Sequence
from typing import Any

from opwire import prims
from opwire.array_api.arguments import integer, integers, wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.kdnn.operands import (
    ALL_SIX,
    ANY_RANK,
    alike,
    converted,
    laid_out_as,
    listed,
    operand,
    result_dtype,
)
from opwire.kdnn.tags import LETTERS, bind_as, bind_in, order_of, parse_tag, split_order
from opwire.prims.layout import Shape

__all__ = [
    "concat", "from_memory", "layout_of", "reorder", "shuffle", "shuffle_backward", "to_memory",
]  # fmt: skip


def _order(tag: str | None, x: Tensor) -> Shape:
    return order_of(x.layout) if tag is None else parse_tag(tag, x.ndim)


@api("kdnn")
def reorder(src: TensorLike, *, tag: str | None = None, dst_dtype: Any = None) -> Tensor:
    """The same values stored under `tag`, and converted with rounding and saturation."""
    x = operand("src", src, ALL_SIX)
    return converted(x, result_dtype("dst_dtype", dst_dtype, x, ALL_SIX), _order(tag, x))


@api("kdnn")
def layout_of(src: TensorLike) -> str:
    """The tensor's tag: a letter for each axis, from the outermost in memory to the innermost."""
    return "".join(LETTERS[axis] for axis in order_of(operand("src", src, ALL_SIX).layout))


@api("kdnn")
def to_memory(src: TensorLike, *, tag: str | None = None) -> Tensor:
    """The elements in the memory order of `tag`, or of the tensor's own, along one axis."""
    x = operand("src", src, ALL_SIX)
    return bind(prims.copy, x.transpose(_order(tag, x))).reshape(-1)


@api("kdnn")
def from_memory(flat: TensorLike, *, shape: Sequence[int], tag: str) -> Tensor:
    """The tensor of `shape` whose memory under `tag` is `flat`."""
    x = operand("flat", flat, ALL_SIX, 1)
    shape = integers("shape", shape)
    if len(shape) not in ANY_RANK or min(shape) < 1 or math.prod(shape) != x.size:
        raise ValueError(f"shape is {shape}; expected 1 to 5 extents whose product is {x.size}")
    order = parse_tag(tag, len(shape))
    stored = x.reshape([shape[axis] for axis in order])
    return bind_in(order, prims.copy, stored.transpose(list(map(order.index, range(len(shape))))))


@api("kdnn")
def concat(srcs: Sequence[TensorLike], *, axis: int) -> Tensor:
    """The tensors joined along `axis`."""
    first = operand("srcs[0]", listed(srcs)[0], ALL_SIX)
    axis = wrap_axis(axis, first.shape)
    parts = [first]
    for place, src in enumerate(srcs[1:], 1):
        x = alike(f"srcs[{place}]", src, first, first.ndim)
        shape = (*first.shape[:axis], x.shape[axis], *first.shape[axis + 1 :])
        parts.append(alike(f"srcs[{place}]", x, first, shape))
    return bind_as(first, prims.concat, *parts, axis=axis)


def _shuffled(x: Tensor, axis: int, group_size: int, *, undo: bool) -> Tensor:
    axis, size = wrap_axis(axis, x.shape), integer("group_size", group_size)
    extent = x.shape[axis]
    if size < 1 or extent % size:
        raise ValueError(f"group_size is {size}; expected a divisor of the axis's extent, {extent}")
    rows = size if undo else extent // size
    grid = x.reshape(*x.shape[:axis], rows, extent // rows, *x.shape[axis + 1 :])
    order = split_order(order_of(x.layout), axis)
    turned = bind(prims.copy, grid.swapaxes(axis, axis + 1), order=order)
    return laid_out_as(x, turned.reshape(x.shape))


@api("kdnn")
def shuffle(src: TensorLike, *, axis: int = 1, group_size: int) -> Tensor:
    """Read `axis` as rows of `group_size`, and write it out column by column."""
    return _shuffled(operand("src", src, ALL_SIX), axis, group_size, undo=False)


@api("kdnn")
def shuffle_backward(diff_dst: TensorLike, *, axis: int = 1, group_size: int) -> Tensor:
    """Undo a `shuffle` that had the same `group_size`."""
    return _shuffled(operand("diff_dst", diff_dst, ALL_SIX), axis, group_size, undo=True)
