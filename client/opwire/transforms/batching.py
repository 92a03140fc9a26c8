"""Batching: each value has a hidden first axis, and each call works on the whole batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opwire.array_api.tensor import Tensor
from opwire.array_api.tracing import Trace, Tracer, UnreadableError
from opwire.array_api.views import broadcast_to
from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Spec
from opwire.transforms.forward import Rule


class Batch(NamedTuple):
    """The batch's size, and which of a call's inputs have it as their first axis."""

    size: int
    has_axis: tuple[bool, ...]

    def everywhere(self, *inputs: Tensor) -> list[Tensor]:
        """The inputs, with the axis broadcast onto those that lack it."""
        return [
            x if has_axis else broadcast_to(x, (self.size, *x.shape))
            for x, has_axis in zip(inputs, self.has_axis, strict=True)
        ]


# Called as `rule(batch, *inputs, **attrs)`. A rule returns the outputs with the batch axis first.
BATCH_RULES: dict[Primitive, Callable[..., Any]] = {}


def batch_rule(primitive: Primitive) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        BATCH_RULES[primitive] = rule
        return rule

    return register


class Batched(Tracer):
    __slots__ = ("value",)

    def __init__(self, trace: Trace, value: Tensor) -> None:
        super().__init__(trace, Spec(value.dtype, value.shape[1:]))
        self.value = value


class BatchTrace(Trace):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def process(
        self,
        primitive: Primitive,
        inputs: Sequence[Tracer | Tensor],
        attrs: Attrs,
        outputs: Sequence[Spec],
    ) -> Sequence[Tracer | Tensor]:
        if primitive not in BATCH_RULES:
            raise TypeError(f"{primitive.name} cannot be batched")
        batch = Batch(self.size, tuple(isinstance(x, Batched) for x in inputs))
        values = [x.value if isinstance(x, Batched) else x for x in inputs]
        found = BATCH_RULES[primitive](batch, *values, **attrs)
        return [Batched(self, value) for value in ([found] if isinstance(found, Tensor) else found)]

    def plain_value(self, tracer: Tracer, *, as_array: bool) -> Tensor:
        raise UnreadableError(
            "a tensor that vmap is batching has a value for each element of the batch, so it "
            "cannot be read or kept; return it, and choose with opwire.where"
        )
