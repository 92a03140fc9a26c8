"""Rules and steps that whole families of primitives share."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeAlias

import opwire.array_api as xp
from opwire.array_api.dispatch import bind, bind_all
from opwire.array_api.promotion import scalar
from opwire.array_api.tensor import Tensor
from opwire.prims.core import Primitive
from opwire.prims.layout import Shape, Spec
from opwire.transforms.batching import Batch, batch_rule
from opwire.transforms.forward import jvp_rule

# None stands for zero.
Tangents: TypeAlias = Sequence[Tensor | None]


def zero(like: Tensor | Spec) -> Tensor:
    """Zeros that take no memory."""
    return xp.broadcast_to(scalar(0, like.dtype), like.shape)


def or_zero(tangent: Tensor | None, like: Tensor | Spec) -> Tensor:
    return zero(like) if tangent is None else tangent


def total(*terms: Tensor | None) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return reduce(xp.add, present) if present else None


def unbroadcast(cotangent: Tensor, shape: Shape) -> Tensor:
    """The transpose of broadcasting from `shape`."""
    added = cotangent.ndim - len(shape)
    axes = [a for a, n in enumerate(cotangent.shape) if a < added or shape[a - added] != n]
    return xp.reshape(xp.sum(cotangent, axes), shape) if axes else cotangent


def linear(primitive: Primitive) -> None:
    """Give the jvp rule of a primitive that is linear in all its inputs together."""

    @jvp_rule(primitive)
    def rule(tangents: Tangents, *inputs: Tensor, out: Tensor, **attrs: Any) -> Tensor:
        return bind(primitive, *map(or_zero, tangents, inputs), **attrs)


def bilinear(primitive: Primitive) -> None:
    """Give the jvp rule of a primitive that is linear in each of its two inputs."""

    @jvp_rule(primitive)
    def rule(tangents: Tangents, x1: Tensor, x2: Tensor, *, out: Tensor, **attrs: Any) -> Any:
        dx1, dx2 = tangents
        return total(
            None if dx1 is None else bind(primitive, dx1, x2, **attrs),
            None if dx2 is None else bind(primitive, x1, dx2, **attrs),
        )


def along_axes(primitive: Primitive) -> None:
    """Give the batching rule of a primitive that leaves alone what `axis` or `axes` do not name.

    With neither attribute, that is a primitive on the last axes of a stack.
    """

    @batch_rule(primitive)
    def rule(batch: Batch, *inputs: Tensor, **attrs: Any) -> list[Tensor]:
        if "axis" in attrs:
            attrs["axis"] += 1
        if "axes" in attrs:
            attrs["axes"] = tuple(axis + 1 for axis in attrs["axes"])
        return bind_all(primitive, batch.everywhere(*inputs), attrs)


def broadcasting(primitive: Primitive) -> None:
    """Give the batching rule of a primitive whose inputs broadcast against each other."""

    @batch_rule(primitive)
    def rule(batch: Batch, *inputs: Tensor, **attrs: Any) -> list[Tensor]:
        flagged = list(zip(inputs, batch.has_axis, strict=True))
        rank = 1 + max(x.ndim - has_axis for x, has_axis in flagged)
        aligned = [
            xp.expand_dims(x, range(1, 1 + rank - x.ndim)) if has_axis else x
            for x, has_axis in flagged
        ]
        return bind_all(primitive, aligned, attrs)
