"""Functions that return views. They are arithmetic on strides, and send nothing."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from opwire import prims
from opwire.array_api.arguments import integer, integers, wrap_axes, wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Axes, Tensor, tensor_method
from opwire.prims import core
from opwire.prims.core import require_rank
from opwire.prims.layout import Shape, check_shape, dense, strided

__all__ = [
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "diagonal", "expand_dims", "flip",
    "matrix_transpose", "moveaxis", "permute_dims", "reshape", "squeeze", "swapaxes", "unstack",
]  # fmt: skip


def restrided(x: Tensor, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Tensor:
    """A view of the buffer of `x`, starting `shift` elements on from where `x` does."""
    layout = strided(x.layout.dtype, tuple(shape), tuple(strides))
    return Tensor(x.buffer, layout, x.offset + shift if layout.size else 0)


def sliced(x: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    """The view `x[start:stop]`, taken along a non-negative `axis`."""
    return x[(*[slice(None)] * axis, slice(start, stop))]


@api()
def reshape(x: Tensor, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The same elements under another shape, in which one extent may be -1. A view if it can be."""
    x, wanted = tensor(x), integers("shape", shape)
    known = math.prod(extent for extent in wanted if extent != -1)
    if wanted.count(-1) == 1 and known > 0:
        wanted = tuple(x.size // known if extent == -1 else extent for extent in wanted)
    if math.prod(wanted) != x.size or min(wanted, default=0) < 0:
        raise ValueError(
            f"shape {shape} does not hold the {x.size} elements of shape {x.shape}; "
            "expected extents with that product, of which one may be -1"
        )
    check_shape(wanted)
    if not copy and (layout := x.layout.reshaped(wanted)):
        return Tensor(x.buffer, layout, x.offset)
    if copy is False:
        raise ValueError(f"copy is False, but no view with strides {x.strides} has shape {wanted}")
    return Tensor(bind(prims.copy, x).buffer, dense(x.dtype, wanted), 0)


def along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """`x` and a non-negative axis of it. None means the one axis of `x` flattened."""
    return (reshape(x, -1), 0) if axis is None else (x, wrap_axis(axis, x.shape))


@api()
def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    """A view whose axis i is axis `axes[i]` of `x`."""
    x = tensor(x)
    order = wrap_axes(axes, x.shape, name="axes")
    if len(order) != x.ndim:
        raise ValueError(f"axes is {axes}; expected each of the {x.ndim} axes of shape {x.shape}")
    return Tensor(x.buffer, x.layout.permuted(order), x.offset)


@api()
def swapaxes(x: Tensor, /, axis1: int, axis2: int) -> Tensor:
    """A view with two axes exchanged."""
    x = tensor(x)
    first, second = wrap_axis(axis1, x.shape, name="axis1"), wrap_axis(axis2, x.shape, name="axis2")
    order = list(range(x.ndim))
    order[first], order[second] = second, first
    return Tensor(x.buffer, x.layout.permuted(order), x.offset)


@api()
def matrix_transpose(x: Tensor, /) -> Tensor:
    """A view with the last two axes exchanged."""
    x = tensor(x)
    require_rank("x", x.layout.spec, 2)
    return swapaxes(x, -1, -2)


@api()
def moveaxis(x: Tensor, source: Axes, destination: Axes, /) -> Tensor:
    """A view with the `source` axes at the `destination` places, and the rest in order."""
    x = tensor(x)
    sources = wrap_axes(source, x.shape, name="source")
    places = wrap_axes(destination, x.shape, name="destination")
    if len(sources) != len(places):
        raise ValueError(f"destination is {destination}; expected as many axes as source, {source}")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return Tensor(x.buffer, x.layout.permuted(order), x.offset)


@api()
def expand_dims(x: Tensor, /, axis: int | Sequence[int] = 0) -> Tensor:
    """A view with new axes of extent 1 at the given places in the result."""
    x = tensor(x)
    shape = list(x.shape)
    for place in sorted(wrap_axes(axis, x.shape, added=len(integers("axis", axis)))):
        shape.insert(place, 1)
    return reshape(x, shape)


@api()
def squeeze(x: Tensor, /, axis: Axes = None) -> Tensor:
    """A view without the given axes of extent 1, or without all such axes."""
    x = tensor(x)
    axes = [a for a in wrap_axes(axis, x.shape) if axis is not None or x.shape[a] == 1]
    if any(x.shape[a] != 1 for a in axes):
        raise ValueError(f"axis is {axis}; expected only axes of extent 1 in shape {x.shape}")
    return reshape(x, [extent for a, extent in enumerate(x.shape) if a not in axes])


@api()
def broadcast_to(x: Tensor, /, shape: Any) -> Tensor:
    """A view that repeats `x` to fill `shape`. It cannot be written to."""
    x, shape = tensor(x), integers("shape", shape)
    return x if shape == x.shape else Tensor(x.buffer, x.layout.broadcast(shape), x.offset)


@api()
def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """The shape that all of these broadcast to."""
    return core.broadcast_shapes(*(integers("shape", shape) for shape in shapes))


@api()
def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    """Views of the arrays, all of one shape."""
    tensors = [tensor(x, *arrays) for x in arrays]
    shape = core.broadcast_shapes(*(x.shape for x in tensors))
    return tuple(broadcast_to(x, shape) for x in tensors)


@api()
def flip(x: Tensor, /, axis: Axes = None) -> Tensor:
    """A view with the given axes, or all, reversed."""
    x = tensor(x)
    axes = wrap_axes(axis, x.shape)
    strides = [-stride if a in axes else stride for a, stride in enumerate(x.strides)]
    return restrided(x, x.shape, strides, sum((x.shape[a] - 1) * x.strides[a] for a in axes))


@api()
def diagonal(x: Tensor, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A view whose last axis runs along the diagonal that lies `offset` above the main one."""
    x, offset = tensor(x), integer("offset", offset)
    require_rank("x", x.layout.spec, 2)
    x = moveaxis(x, wrap_axes((axis1, axis2), x.shape, name="(axis1, axis2)"), (-2, -1))
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    return restrided(x, (*x.shape[:-2], min(x.shape[-2:])), (*x.strides[:-2], sum(x.strides[-2:])))


@api()
def unstack(x: Tensor, /, axis: int = 0) -> tuple[Tensor, ...]:
    """A view of each slice along `axis`."""
    x = tensor(x)
    return tuple(rows(moveaxis(x, wrap_axis(axis, x.shape), 0)))


@tensor_method("__iter__")
def rows(x: Tensor) -> Iterator[Tensor]:
    """The views along the first axis, each made when it is asked for."""
    count, each = len(x), strided(x.dtype, x.shape[1:], x.strides[1:])
    first, step = (x.offset, x.strides[0]) if each.size else (0, 0)
    return (Tensor(x.buffer, each, first + place * step) for place in range(count))
