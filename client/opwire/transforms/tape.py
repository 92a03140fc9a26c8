"""The tape: a record of the linear calls that jvp rules make on tangents, to be run backwards."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor
from opwire.array_api.tracing import Trace, Tracer, UnreadableError, Values
from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Spec

# Called as `rule(cotangent, *inputs, **attrs)`, where each input that the call is linear in is
# just its Spec. A rule returns a cotangent, or None, for each input.
TransposeRule = Callable[..., Sequence[Tensor | None]]
TRANSPOSE_RULES: dict[Primitive, TransposeRule] = {}


class Unknown(Tracer):
    """A tangent, of which only the spec is known."""

    __slots__ = ("number",)

    def __init__(self, trace: Trace, spec: Spec, number: int) -> None:
        self.trace = trace
        self.spec = spec
        self.number = number


class Entry(NamedTuple):
    name: str
    rule: TransposeRule
    attrs: Attrs
    inputs: list[Spec | Tensor]
    # For each input, an unknown's number or a tensor's version.
    marks: list[int]
    outputs: list[int]


class Tape(Trace):
    """Records the calls on tangents, and runs none of them."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self._numbers = count()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self.entries = []  # a tracer that outlives the run must not keep the saved tensors

    def unknown(self, spec: Spec) -> Unknown:
        return Unknown(self, spec, next(self._numbers))

    def process(
        self, primitive: Primitive, inputs: Values, attrs: Attrs, outputs: Sequence[Spec]
    ) -> Values:
        rule = TRANSPOSE_RULES.get(primitive)
        if rule is None:
            raise TypeError(f"{primitive.name} is not linear, so it cannot be applied to a tangent")
        return self.record(primitive.name, rule, inputs, attrs, outputs)

    def record(
        self,
        name: str,
        rule: TransposeRule,
        inputs: Sequence[Any],
        attrs: Attrs,
        outputs: Sequence[Spec],
    ) -> list[Unknown]:
        saved = [x.spec if type(x) is Unknown else x for x in inputs]
        marks = [x.number if type(x) is Unknown else x.buffer.version for x in inputs]
        results = [self.unknown(spec) for spec in outputs]
        self.entries.append(Entry(name, rule, attrs, saved, marks, [x.number for x in results]))
        return results

    def plain_value(self, tracer: Tracer, *, as_array: bool) -> Tensor:
        raise UnreadableError("a tangent has no value while a gradient is being recorded")


def accumulate(cotangents: dict[int, Tensor], number: int, cotangent: Tensor) -> None:
    so_far = cotangents.get(number)
    cotangents[number] = cotangent if so_far is None else bind(prims.add, so_far, cotangent)


def transpose(latest_first: Iterable[Entry], cotangents: dict[int, Tensor]) -> None:
    """Carry the cotangents, which are keyed by unknown, back through the entries."""
    for name, rule, attrs, inputs, marks, outputs in latest_first:
        if cotangents.keys().isdisjoint(outputs):
            continue
        for x, version in zip(inputs, marks, strict=True):
            if isinstance(x, Tensor) and x.buffer.version != version:
                raise RuntimeError(
                    f"a {x.dtype} tensor of shape {x.shape} that the gradient of {name} needs was "
                    "written to after its use; write to a copy of it"
                )
        given = [cotangents.pop(number, None) for number in outputs]
        found = rule(given[0] if len(given) == 1 else given, *inputs, **attrs)
        for x, number, cotangent in zip(inputs, marks, found, strict=True):
            if cotangent is not None and isinstance(x, Spec):
                accumulate(cotangents, number, cotangent)
