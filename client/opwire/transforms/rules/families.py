"""Rules and steps that whole families of primitives share."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NoReturn, TypeAlias

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind, bind_all
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import PRIMITIVES, Kind, Primitive
from opwire.prims.layout import Shape, Spec
from opwire.transforms.batching import Batch, batch_rule
from opwire.transforms.forward import BILINEAR, LINEAR, Rule, jvp_rule
from opwire.transforms.reverse import transpose_rule

# None stands for zero.
Tangents: TypeAlias = Sequence[Tensor | None]


def zero(like: Tensor | Spec) -> Tensor:
    """Zeros that take no memory."""
    context = like.buffer.context if isinstance(like, Tensor) else None
    return xp.broadcast_to(scalar(0, like.dtype, context), like.shape)


def or_zero(tangent: Tensor | None, like: Tensor | Spec) -> Tensor:
    return zero(like) if tangent is None else tangent


def total(*terms: Tensor | None) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return reduce(xp.add, present) if present else None


def difference(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if second is None:
        return first
    return -second if first is None else first - second


def masked(mask: Tensor, tangent: Tensor | None) -> Tensor | None:
    """Zero outside the mask. Unlike a product, this stops an infinite or NaN tangent too."""
    return None if tangent is None else bind(prims.where, mask, tangent, scalar(0, tangent.dtype))


def unbroadcast(cotangent: Tensor, shape: Shape) -> Tensor:
    """The transpose of broadcasting from `shape`."""
    if cotangent.shape == shape:
        return cotangent
    added = cotangent.ndim - len(shape)
    axes = [a for a, n in enumerate(cotangent.shape) if a < added or shape[a - added] != n]
    return xp.reshape(xp.sum(cotangent, axes), shape)


def wide_jvp_rule(primitive: Primitive, out_for: Iterable[int] = (0,)) -> Callable[[Rule], Rule]:
    """`jvp_rule`, for a rule of several steps. For 16-bit floats it runs in float32.

    The result is then worked out again, unrounded, if an input at a place in `out_for` moves.
    Otherwise the rule gets None for it.
    """

    def register(rule: Rule) -> Rule:
        @jvp_rule(primitive)
        def rounding_once(tangents: Tangents, *inputs: Tensor, out: Any, **attrs: Any) -> Any:
            if (dtype := inputs[0].layout.dtype) not in dtypes.HALF:
                return rule(tangents, *inputs, out=out, **attrs)
            operands, exact = list(map(wide, inputs)), None
            if any(tangents[place] is not None for place in out_for):
                results = bind_all(primitive, operands, attrs)
                exact = results if len(results) > 1 else results[0]
            moved = [None if dx is None else wide(dx) for dx in tangents]
            found = rule(moved, *operands, out=exact, **attrs)

            def rounded(dy: Tensor | None) -> Tensor | None:
                return cast(dy, dtype) if dy is not None and dy.dtype is dtypes.float32 else dy

            return list(map(rounded, found)) if isinstance(found, Sequence) else rounded(found)

        return rule

    return register


def linear(primitive: Primitive) -> None:
    """Give the jvp rule of a primitive that is linear in all its inputs together."""
    LINEAR.add(primitive)

    @jvp_rule(primitive)
    def rule(tangents: Tangents, *inputs: Tensor, out: Tensor, **attrs: Any) -> Tensor:
        return bind(primitive, *map(or_zero, tangents, inputs), **attrs)


def bilinear(primitive: Primitive) -> None:
    """Give the jvp rule of a primitive that is linear in each of its first two inputs."""
    BILINEAR.add(primitive)

    @jvp_rule(primitive)
    def rule(tangents: Tangents, *inputs: Tensor, out: Tensor, **attrs: Any) -> Any:
        (dx1, dx2), (x1, x2, *rest) = tangents[:2], inputs
        return total(
            None if dx1 is None else bind(primitive, dx1, x2, *rest, **attrs),
            None if dx2 is None else bind(primitive, x1, dx2, *rest, **attrs),
        )


def piecewise_linear(primitive: Primitive) -> Callable[[Rule], Rule]:
    """`jvp_rule`, for a rule that uses the inputs only to choose among the tangents."""
    LINEAR.add(primitive)
    return jvp_rule(primitive)


def linear_in(place: int, primitive: Primitive) -> None:
    """Give the jvp rule of a primitive whose other inputs only choose among the one at `place`."""

    @piecewise_linear(primitive)
    def rule(tangents: Tangents, *inputs: Tensor, out: Tensor, **attrs: Any) -> Tensor | None:
        if (dx := tangents[place]) is None:
            return None
        return bind(primitive, *inputs[:place], dx, *inputs[place + 1 :], **attrs)


def piecewise_constant(primitive: Primitive) -> None:
    """Give the jvp rule of a primitive whose derivative is zero wherever it has one."""
    piecewise_linear(primitive)(lambda *_, **__: None)


def no_derivative(primitive: Primitive, reason: str) -> None:
    """Make differentiating a primitive an error that gives `reason`."""

    @jvp_rule(primitive)
    def rule(*_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{primitive.name} has no derivative: {reason}")


def no_batching(primitive: Primitive, reason: str) -> None:
    """Make batching a primitive an error that gives `reason`."""

    @batch_rule(primitive)
    def rule(*_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{primitive.name} cannot be batched: {reason}")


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


def aligned(inputs: Sequence[Tensor], has_axis: Sequence[bool]) -> list[Tensor]:
    """Inputs that broadcast against each other, with the batch axis in front of all the rest."""
    flagged = list(zip(inputs, has_axis, strict=True))
    rank = 1 + max(x.ndim - batched for x, batched in flagged)
    return [
        xp.expand_dims(x, range(1, 1 + rank - x.ndim)) if batched and x.ndim < rank else x
        for x, batched in flagged
    ]


def merged(x: Tensor, axis: int = 0) -> Tensor:
    """`x` with its batch axis joined to the front of what is `axis` in each element."""
    size, *shape = x.shape
    shape[axis] *= size
    return xp.moveaxis(x, 0, axis).reshape(shape)


def split(x: Tensor, size: int, extent: int, axis: int = 0) -> Tensor:
    """The inverse of `merged`, for an axis that has `extent` in each element."""
    return xp.moveaxis(x.reshape(*x.shape[:axis], size, extent, *x.shape[axis + 1 :]), axis, 0)


def empty_batch(primitive: Primitive, batch: Batch, *inputs: Tensor, **attrs: Any) -> list[Tensor]:
    """The results for a batch of no elements."""
    specs = primitive.infer([Spec(x.dtype, x.shape[1:]) for x in batch.everywhere(*inputs)], attrs)
    return [xp.zeros((0, *x.shape), x.dtype, device=inputs[0].device) for x in specs]


def by_sample(primitive: Primitive) -> None:
    """Give the batching rule of a primitive that treats each sample, along axis 0, alone."""

    @batch_rule(primitive)
    def rule(batch: Batch, *inputs: Tensor, **attrs: Any) -> Tensor:
        stacks = batch.everywhere(*inputs)
        return split(bind(primitive, *map(merged, stacks), **attrs), *stacks[0].shape[:2])


def image_transposes(first: Primitive, second: Primitive) -> None:
    """Give all the rules of two linear maps of images, of which each is the other's transpose."""

    def transposed(other: Primitive, cotangent: Tensor, x: Spec, **attrs: Any) -> Tangents:
        attrs["extents"] = x.shape[2:]
        taken = {name: attrs[name] for name in other.attrs_type.__struct_fields__}
        return [bind(other, cotangent, **taken)]

    for primitive, other in ((first, second), (second, first)):
        linear(primitive)
        by_sample(primitive)
        transpose_rule(primitive)(partial(transposed, other))


def broadcasting(primitive: Primitive) -> None:
    """Give the batching rule of a primitive whose inputs broadcast against each other."""

    @batch_rule(primitive)
    def rule(batch: Batch, *inputs: Tensor, **attrs: Any) -> list[Tensor]:
        return bind_all(primitive, aligned(inputs, batch.has_axis), attrs)


# Batching rules that follow from a primitive's kind. Its own module may give another.
for _primitive in PRIMITIVES.values():
    if _primitive.kind is Kind.ELEMENTWISE:
        broadcasting(_primitive)
    elif _primitive.kind in (Kind.REDUCTION, Kind.ALONG_AXIS):
        along_axes(_primitive)
