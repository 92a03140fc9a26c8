"""Reverse-mode differentiation: record what the jvp rules do to tangents, then transpose it."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

from opwire.array_api.creation import zeros_like
from opwire.array_api.tensor import Tensor
from opwire.array_api.tracing import Trace, Tracer, UnreadableError, tensor_of
from opwire.prims import dtypes
from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Spec
from opwire.transforms.forward import Dual, ForwardTrace, Rule
from opwire.transforms.trees import flatten

# Called as `rule(cotangent, *inputs, **attrs)`, where each input that the call is linear in is
# just its Spec. A rule returns a cotangent, or None, for each input.
TRANSPOSE_RULES: dict[Primitive, Callable[..., Sequence[Tensor | None]]] = {}


def transpose_rule(primitive: Primitive) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        TRANSPOSE_RULES[primitive] = rule
        return rule

    return register


class _Unknown(Tracer):
    """A tangent, of which only the spec is known."""

    __slots__ = ("number",)

    def __init__(self, trace: Trace, spec: Spec, number: int) -> None:
        super().__init__(trace, spec)
        self.number = number


class _Entry(NamedTuple):
    primitive: Primitive
    attrs: Attrs
    # For each input, an unknown's number and spec, or a tensor's version and the tensor.
    inputs: list[tuple[int, Spec | Tensor]]
    outputs: list[int]


class Tape(Trace):
    """Records the calls on tangents, and runs none of them."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[_Entry] = []
        self._numbers = count()

    def unknown(self, spec: Spec) -> _Unknown:
        return _Unknown(self, spec, next(self._numbers))

    def process(
        self,
        primitive: Primitive,
        inputs: Sequence[Tracer | Tensor],
        attrs: Attrs,
        outputs: Sequence[Spec],
    ) -> Sequence[Tracer | Tensor]:
        if primitive not in TRANSPOSE_RULES:
            raise TypeError(f"{primitive.name} is not linear, so it cannot be applied to a tangent")
        saved = [
            (x.number, x.spec) if isinstance(x, _Unknown) else (x.buffer.version, x)  # type: ignore[union-attr]
            for x in inputs
        ]
        results = [self.unknown(spec) for spec in outputs]
        self.entries.append(_Entry(primitive, attrs, saved, [x.number for x in results]))  # type: ignore[arg-type]
        return results

    def plain_value(self, tracer: Tracer, *, as_array: bool) -> Tensor:
        raise UnreadableError("a tangent has no value while a gradient is being recorded")


def _transpose(entries: list[_Entry], cotangents: dict[int, Tensor]) -> None:
    """Carry the cotangents back through the entries, dropping each entry's tensors on the way."""
    while entries:
        primitive, attrs, inputs, outputs = entries.pop()
        given = [cotangents.pop(number, None) for number in outputs]
        if all(cotangent is None for cotangent in given):
            continue
        if any(isinstance(x, Tensor) and x.buffer.version != version for version, x in inputs):
            raise RuntimeError(
                f"a tensor that the gradient of {primitive.name} needs was written to after its "
                "use; write to a copy of it"
            )
        rule = TRANSPOSE_RULES[primitive]
        found = rule(given[0] if len(given) == 1 else given, *(x for _, x in inputs), **attrs)
        for (number, x), cotangent in zip(inputs, found, strict=True):
            if isinstance(x, Spec) and cotangent is not None:
                so_far = cotangents.get(number)
                cotangents[number] = cotangent if so_far is None else so_far + cotangent


def grad(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """The gradient of a scalar function in its first argument: a tensor, or a tree of them."""

    def gradient(tree: Any, *args: Any, **kwargs: Any) -> Any:
        primals, rebuild = flatten(tree)
        if any(not isinstance(x, Tensor) or x.dtype not in dtypes.INEXACT for x in primals):
            raise TypeError("opwire.grad: expected floating-point tensors to differentiate")
        with Tape() as tape, ForwardTrace() as trace:
            unknowns = [tape.unknown(x.layout.spec) for x in primals]
            duals = [
                tensor_of(Dual(trace, x, tensor_of(tangent, x.device)), x.device)
                for x, tangent in zip(primals, unknowns, strict=True)
            ]
            loss = function(rebuild(duals), *args, **kwargs)
            if loss.shape:
                raise TypeError(f"opwire.grad: the result has shape {loss.shape}; expected ()")
            cotangents = {}
            if isinstance(dual := trace.tracer_of(loss), Dual) and isinstance(
                tangent := tape.tracer_of(dual.tangent), _Unknown
            ):
                cotangents[tangent.number] = zeros_like(dual.primal) + 1
        _transpose(tape.entries, cotangents)
        return rebuild(
            cotangents[x.number].copy() if x.number in cotangents else zeros_like(primal)
            for x, primal in zip(unknowns, primals, strict=True)
        )

    return gradient
