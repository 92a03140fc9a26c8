"""Layout tags, which are read from a tensor's strides and nothing else."""

from functools import lru_cache
from itertools import permutations
from typing import Any

from opwire.array_api.dispatch import bind_all
from opwire.array_api.tensor import Tensor
from opwire.prims.core import Primitive
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape, dense, strided

LETTERS = "abcde"


def plain_order(rank: int) -> Shape:
    return tuple(range(rank))


def parse_tag(tag: object, rank: int) -> Shape:
    """The axes from the outermost in memory to the innermost."""
    if not isinstance(tag, str) or sorted(tag) != list(LETTERS[:rank]):
        raise ValueError(f"tag is {tag!r}; expected a permutation of {LETTERS[:rank]!r}")
    return tuple(map(LETTERS.index, tag))


@lru_cache(maxsize=4096)
def tagged_layout(dtype: DType, shape: Shape, order: Shape) -> Layout:
    """A dense layout that no other order shares.

    Two axes of extent 1 can change places without changing a stride. Nothing ever steps along
    them, so their strides are free to hold their places, as numbers above any true stride.
    """
    layout = dense(dtype, shape, order)
    if shape.count(1) < 2 or order == plain_order(len(shape)):
        return layout
    strides = tuple(
        layout.size + 1 + order.index(axis) if shape[axis] == 1 else stride
        for axis, stride in enumerate(layout.strides)
    )
    return strided(dtype, shape, strides)


@lru_cache(maxsize=4096)
def order_of(layout: Layout) -> Shape:
    """A view that has no tag's strides counts as plain, or as the tag it was cut from."""
    for order in permutations(range(layout.ndim)):
        if tagged_layout(layout.dtype, layout.shape, order).strides == layout.strides:
            return order
    if layout.contiguous or 0 in layout.strides:
        return plain_order(layout.ndim)
    return tuple(sorted(range(layout.ndim), key=lambda axis: -abs(layout.strides[axis])))


def retagged(x: Tensor, order: Shape) -> Tensor | None:
    """`x` with the tag of `order`, if its elements already lie that way."""
    layout = tagged_layout(x.dtype, x.shape, order)
    if x.layout is layout:
        return x
    return Tensor(x.buffer, layout, x.offset) if x.layout.permuted(order).contiguous else None


def bind_in(order: Shape, primitive: Primitive, *inputs: Tensor, **attrs: Any) -> Tensor:
    """`bind`, with the result tagged. A transform may lay results out in its own way."""
    result = bind_all(primitive, inputs, {**attrs, "order": order})[0]
    tagged = retagged(result, order)
    return result if tagged is None else tagged


def bind_as(source: Tensor, primitive: Primitive, *inputs: Tensor, **attrs: Any) -> Tensor:
    """`bind`, for a result that takes the tag of `source`."""
    return bind_in(order_of(source.layout), primitive, *inputs, **attrs)


def split_order(order: Shape, axis: int) -> Shape:
    """The same order of memory once `axis` has been split in two."""
    moved = [other + (other > axis) for other in order]
    moved.insert(order.index(axis) + 1, axis + 1)
    return tuple(moved)
