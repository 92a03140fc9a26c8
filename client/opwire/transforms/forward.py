"""Forward-mode differentiation: each value carries its tangent."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from opwire.array_api.dispatch import bind_all
from opwire.array_api.tensor import Tensor
from opwire.array_api.tracing import Trace, Tracer, UnreadableError
from opwire.prims import dtypes
from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Spec

Rule = TypeVar("Rule", bound=Callable[..., Any])

# Called as `rule(tangents, *inputs, out=..., **attrs)`, where a tangent of None is zero.
# A rule is linear in the tangents, and returns one for each output.
JVP_RULES: dict[Primitive, Callable[..., Any]] = {}


def jvp_rule(primitive: Primitive) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        JVP_RULES[primitive] = rule
        return rule

    return register


class Dual(Tracer):
    __slots__ = ("primal", "tangent")

    def __init__(self, trace: Trace, primal: Tensor, tangent: Tensor) -> None:
        super().__init__(trace, primal.layout.spec)
        self.primal = primal
        self.tangent = tangent


class ForwardTrace(Trace):
    def process(
        self,
        primitive: Primitive,
        inputs: Sequence[Tracer | Tensor],
        attrs: Attrs,
        outputs: Sequence[Spec],
    ) -> Sequence[Tracer | Tensor]:
        primals: list[Any] = [x.primal if isinstance(x, Dual) else x for x in inputs]
        results = bind_all(primitive, primals, attrs)
        if not any(spec.dtype in dtypes.INEXACT for spec in outputs):
            return results
        if primitive not in JVP_RULES:
            raise TypeError(f"{primitive.name} has no derivative")
        tangents = [x.tangent if isinstance(x, Dual) else None for x in inputs]
        single = len(results) == 1
        found = JVP_RULES[primitive](
            tangents, *primals, out=results[0] if single else results, **attrs
        )
        return [
            result if tangent is None else Dual(self, result, tangent)
            for result, tangent in zip(results, [found] if single else found, strict=True)
        ]

    def plain_value(self, tracer: Tracer, *, as_array: bool) -> Tensor:
        assert isinstance(tracer, Dual)
        if as_array:
            raise UnreadableError(
                "a tensor that is being differentiated cannot become a NumPy array, "
                "since its derivative would be lost"
            )
        return tracer.primal
