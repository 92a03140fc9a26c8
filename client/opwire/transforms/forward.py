"""Forward-mode differentiation: each value carries its tangent."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from opwire.array_api.dispatch import bind_all
from opwire.array_api.tensor import Tensor
from opwire.array_api.tracing import Trace, Tracer, UnreadableError, Values
from opwire.array_api.views import broadcast_to
from opwire.prims import dtypes
from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Spec
from opwire.runtime.buffers import Buffer
from opwire.transforms.boundary import (
    argument,
    argument_tuple,
    copy_or_zeros,
    differentiable_inputs,
    differentiable_outputs,
    left_unwritten,
    row_major,
    tensors_like,
)
from opwire.transforms.trees import map_leaves

Rule = TypeVar("Rule", bound=Callable[..., Any])

# Called as `rule(tangents, *inputs, out=..., **attrs)`, where a tangent of None is zero.
# A rule is linear in the tangents, and returns one for each output.
JVP_RULES: dict[Primitive, Callable[..., Any]] = {}
# What `jet` can expand directly. A linear primitive may be so only piece by piece, as `relu` is.
LINEAR: set[Primitive] = set()
BILINEAR: set[Primitive] = set()


def entering(table: dict[Primitive, Any], primitive: Primitive) -> Callable[[Rule], Rule]:
    """A decorator that makes its function the primitive's rule in `table`."""

    def register(rule: Rule) -> Rule:
        table[primitive] = rule
        return rule

    return register


def jvp_rule(primitive: Primitive) -> Callable[[Rule], Rule]:
    return entering(JVP_RULES, primitive)


class Varying(Tracer):
    """A value with derivatives attached."""

    __slots__ = ("primal",)

    def __init__(self, trace: Trace, primal: Tensor) -> None:
        self.trace = trace
        self.spec = primal.layout.spec
        self.primal = primal

    def check_write(self, target: Buffer) -> None:
        if self.primal.buffer.traced is not None:
            self.primal.buffer.traced.check_write(target)


class DerivativeTrace(Trace):
    """A trace whose tracers are `Varying`."""

    def plain_value(self, tracer: Tracer, *, as_array: bool) -> Tensor:
        assert isinstance(tracer, Varying)
        if as_array:
            raise UnreadableError(
                "a tensor that is being differentiated cannot become a NumPy array, since its "
                "derivative would be lost; use opwire's functions, or opwire.stop_gradient first"
            )
        return tracer.primal


def output_tangents(
    primitive: Primitive,
    tangents: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    attrs: Attrs,
) -> list[Tensor | None]:
    """Apply the jvp rule. Each tangent that comes back has the shape of its result."""
    rule = JVP_RULES.get(primitive)
    if rule is None:
        raise TypeError(f"{primitive.name} has no derivative")
    if len(results) == 1:
        found = [rule(tangents, *inputs, out=results[0], **attrs)]
    else:
        found = rule(tangents, *inputs, out=results, **attrs) or [None] * len(results)
    return [
        tangent
        if tangent is None or tangent.layout.shape == result.layout.shape
        else broadcast_to(tangent, result.shape)
        for result, tangent in zip(results, found, strict=True)
    ]


class Dual(Varying):
    __slots__ = ("tangent",)

    def __init__(self, trace: Trace, primal: Tensor, tangent: Tensor) -> None:
        super().__init__(trace, primal)
        self.tangent = tangent


class ForwardTrace(DerivativeTrace):
    def process(
        self, primitive: Primitive, inputs: Values, attrs: Attrs, outputs: Sequence[Spec]
    ) -> Values:
        primals: list[Any] = [x.primal if type(x) is Dual else x for x in inputs]
        results = bind_all(primitive, primals, attrs)
        if dtypes.INEXACT.isdisjoint([spec.dtype for spec in outputs]):
            require_no_float8(outputs)
            return results
        tangents = [x.tangent if type(x) is Dual else None for x in inputs]
        found = output_tangents(primitive, tangents, primals, results, attrs)
        return [
            result if tangent is None else Dual(self, result, tangent)
            for result, tangent in zip(results, found, strict=True)
        ]

    def join(self, primal: Tensor, tangent: Tensor) -> Tensor:
        dual = Dual(self, row_major(primal), row_major(tangent))
        return argument(dual, primal.device, primal.layout)

    def split(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        dual = self.tracer_of(x)
        return (dual.primal, dual.tangent) if isinstance(dual, Dual) else (x, None)

    def primals_of(self, tree: Any) -> Any:
        """The tree with each tensor replaced by a copy that this trace does not trace."""
        return map_leaves(lambda x: self.split(x)[0].copy() if isinstance(x, Tensor) else x, tree)


def jvp(fun: Callable[..., Any], primals: Any, tangents: Any, has_aux: bool = False) -> Any:
    """`fun(*primals)` and its derivative in the direction of `tangents`.

    With `has_aux`, `fun` returns (result, aux), and aux comes back third, undifferentiated.
    """
    primals = argument_tuple("jvp", "primals", primals)
    tangents = argument_tuple("jvp", "tangents", tangents)
    points, rebuild = differentiable_inputs("jvp", primals)
    directions = tensors_like("jvp", "tangents", rebuild(points), tangents)
    with left_unwritten("jvp", [*points, *directions]), ForwardTrace() as trace:
        returned = fun(*rebuild(map(trace.join, points, directions)))
        outputs, rebuild, aux = differentiable_outputs("jvp", returned, has_aux)
        pairs = [trace.split(x) for x in outputs]
        return (
            rebuild(x.copy() for x, _ in pairs),
            rebuild(copy_or_zeros(tangent, x) for x, tangent in pairs),
            *trace.primals_of(aux),
        )


def require_no_float8(outputs: Sequence[Spec | Tensor]) -> None:
    """Taken for integers, they would give a derivative of zero."""
    for x in outputs:
        if x.dtype in dtypes.FLOAT8:
            raise TypeError(
                f"a conversion to {x.dtype} has no derivative; convert stop_gradient(x) instead"
            )
