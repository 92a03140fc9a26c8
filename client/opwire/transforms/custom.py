"""`custom_vjp`: a function whose reverse-mode derivative is given by hand."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import update_wrapper
from typing import Any, Protocol

from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor
from opwire.array_api.tracing import innermost, placed, tensor_of
from opwire.prims import dtypes
from opwire.prims.layout import Spec, memory_order
from opwire.transforms.batching import BatchTrace
from opwire.transforms.boundary import (
    argument_places,
    copy_or_zeros,
    differentiable_outputs,
    left_unwritten,
    tensor_like,
)
from opwire.transforms.reverse import RecordingTrace
from opwire.transforms.rules.families import zero
from opwire.transforms.trees import flatten, spread_prefix


class _FlatCall(Protocol):
    """One call of a function that has a custom vjp, on lists of tensors."""

    name: str

    def plain(self, inputs: Sequence[Tensor]) -> list[Tensor]: ...

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and the residuals."""

    def backward(
        self, residuals: Sequence[Tensor], cotangents: Sequence[Tensor]
    ) -> Sequence[Tensor | None]: ...


class _Skeleton:
    """A tree without its tensors. Other leaves stay in it."""

    def __init__(self, tree: Any) -> None:
        leaves, self._rebuild = flatten(tree)
        self.leaves = [x.layout.spec if isinstance(x, Tensor) else x for x in leaves]

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        supply = iter(tensors)
        return self._rebuild(next(supply) if isinstance(x, Spec) else x for x in self.leaves)


def _tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in flatten(tree)[0] if isinstance(x, Tensor)]


class custom_vjp:  # noqa: N801
    """Decorates a function whose reverse-mode derivative is then given with `defvjp`.

    The arguments at `nondiff_argnums` may be anything, and get no cotangent.
    """

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        update_wrapper(self, fun, updated=())
        self.fun = fun
        self.name = getattr(fun, "__name__", "a function")
        self.nondiff_argnums = nondiff_argnums
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` returns (result, residuals).

        `bwd(*nondiff_args, residuals, cotangent)` returns a tuple with a cotangent, or None for
        zero, for each of the other arguments.
        """
        self._rules = fwd, bwd

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._rules is None:
            raise TypeError(f"opwire.custom_vjp: {self.name} has no rule yet; call its defvjp")
        bound = inspect.signature(self.fun).bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(
                f"opwire.custom_vjp: {self.name} has keyword-only arguments {list(bound.kwargs)}; "
                "expected positional ones"
            )
        args = bound.args
        places = argument_places("custom_vjp", "nondiff_argnums", self.nondiff_argnums, len(args))
        fixed = {place: args[place] for place in sorted(places)}
        rest = tuple(x for place, x in enumerate(args) if place not in fixed)
        inputs = _tensors_in(rest)
        if innermost(inputs) is None:
            return self.fun(*args)
        call = _UserCall(self.name, self.fun, *self._rules, fixed, _Skeleton(rest))
        outputs = _apply(call, inputs)
        return call.rebuild_result(outputs)


@dataclass
class _UserCall:
    name: str
    _fun: Callable[..., Any]
    _fwd: Callable[..., Any]
    _bwd: Callable[..., Any]
    _fixed: dict[int, Any]
    _arguments: _Skeleton

    def _run(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        args = list(self._arguments.filled(inputs))
        for place, value in self._fixed.items():
            args.insert(place, value)
        problem = f"{self.name} or its fwd wrote to an argument; write to a copy of it"
        with left_unwritten("custom_vjp", inputs, problem):
            return function(*args)

    def _outputs(self, result: Any) -> list[Tensor]:
        outputs, self.rebuild_result, _ = differentiable_outputs("custom_vjp", result, False)
        return outputs

    def plain(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._outputs(self._run(self._fun, inputs))

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        pair = self._run(self._fwd, inputs)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"opwire.custom_vjp: fwd of {self.name} returned a {type(pair).__name__}; "
                "expected a pair, (result, residuals)"
            )
        self._residuals, self._context = _Skeleton(pair[1]), inputs[0].device
        return self._outputs(pair[0]), _tensors_in(pair[1])

    def backward(
        self, residuals: Sequence[Tensor], cotangents: Sequence[Tensor]
    ) -> list[Tensor | None]:
        kept = self._residuals.filled(residuals)
        found = self._bwd(*self._fixed.values(), kept, self.rebuild_result(cotangents))
        name = f"what bwd of {self.name} returned"
        if not isinstance(found, tuple | list):
            raise TypeError(
                f"opwire.custom_vjp: {name} is a {type(found).__name__}; "
                "expected a tuple with a cotangent for each argument"
            )
        specs = [x for x in self._arguments.leaves if isinstance(x, Spec)]
        models = self._arguments.filled([placed(zero(spec), self._context) for spec in specs])
        pairs = zip(
            spread_prefix("custom_vjp", name, found, models), flatten(models)[0], strict=True
        )
        return [
            tensor_like("custom_vjp", name, x, like)
            if x is not None and like.dtype in dtypes.INEXACT
            else None
            for x, like in pairs
            if isinstance(like, Tensor)
        ]


class _BatchedCall:
    """A call on a whole batch, made of the call on one element."""

    def __init__(self, call: _FlatCall, trace: BatchTrace, has_axis: Sequence[bool]) -> None:
        self.name = call.name
        self._call, self._trace, self._has_axis = call, trace, has_axis

    def _stacked(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        _refuse_closure(self.name, outputs, self._trace.level + 1)
        return [_laid_like(self._trace.split(x), x) for x in outputs]

    def plain(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._stacked(self._call.plain(_joined(self._trace, inputs, self._has_axis)))

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        outputs, residuals = self._call.forward(_joined(self._trace, inputs, self._has_axis))
        residuals, self._residual_has_axis = _taken_apart(self._trace, residuals)
        return self._stacked(outputs), residuals

    def backward(
        self, residuals: Sequence[Tensor], cotangents: Sequence[Tensor]
    ) -> list[Tensor | None]:
        # The trace that ran `forward` has ended by now.
        with BatchTrace(self._trace.size, self._trace.context) as trace:
            kept = _joined(trace, residuals, self._residual_has_axis)
            found = self._call.backward(kept, [trace.join(x) for x in cotangents])
            stacks = [None if x is None else trace.split(x) for x in found]
        pairs = zip(stacks, self._has_axis, strict=True)
        return [x if x is None or has_axis else x.sum(0) for x, has_axis in pairs]


def _joined(trace: BatchTrace, values: Sequence[Tensor], has_axis: Sequence[bool]) -> list[Tensor]:
    return [trace.join(x) if batched else x for x, batched in zip(values, has_axis, strict=True)]


def _taken_apart(trace: BatchTrace, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[bool]]:
    has_axis = [trace.traces(x) for x in tensors]
    return [_laid_like(trace.split(x), x) if trace.traces(x) else x for x in tensors], has_axis


def _laid_like(value: Tensor, x: Tensor) -> Tensor:
    """`value`, which is `x` with a transform taken off, in the memory order of `x`."""
    if (order := memory_order(x.layout)) is None:
        return value
    added = value.ndim - x.ndim
    return bind(prims.copy, value, order=(*range(added), *(added + axis for axis in order)))


def _copy(x: Tensor) -> Tensor:
    return bind(prims.copy, x, order=memory_order(x.layout))


def _refuse_closure(name: str, outputs: Sequence[Tensor], level: int) -> None:
    if (trace := innermost(outputs)) is not None and trace.level >= level:
        raise TypeError(
            f"opwire.custom_vjp: {name} uses a tensor under a transform that is not among its "
            "differentiable arguments; pass it as one"
        )


def _apply(call: _FlatCall, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Take off one transform after another, until a gradient is reached or none is left."""
    trace = innermost(inputs)
    if trace is None:
        return call.plain(inputs)
    if isinstance(trace, BatchTrace):
        values, has_axis = _taken_apart(trace, inputs)
        return [trace.join(_copy(x)) for x in _apply(_BatchedCall(call, trace, has_axis), values)]
    if isinstance(trace, RecordingTrace):
        return _record(call, trace, inputs)
    raise TypeError(
        f"opwire.custom_vjp: {call.name} has only a reverse-mode derivative; use grad or vjp"
    )


def _record(call: _FlatCall, trace: RecordingTrace, inputs: Sequence[Tensor]) -> list[Tensor]:
    primals, tangents = zip(*map(trace.split, inputs), strict=True)
    outputs, residuals = call.forward(list(map(_laid_like, primals, inputs)))
    _refuse_closure(call.name, outputs, trace.level)
    specs, context = [x.layout.spec for x in outputs], primals[0].device
    places = [place for place, tangent in enumerate(tangents) if tangent is not None]

    def transposed(cotangents: Any, *saved: Any) -> list[Tensor | None]:
        given = zip(cotangents if len(specs) > 1 else [cotangents], specs, strict=True)
        # Copies, since `bwd` may write to them.
        whole = [copy_or_zeros(x, placed(zero(spec), context)) for x, spec in given]
        found = call.backward(saved[len(places) :], whole)
        return [*(found[place] for place in places), *[None] * (len(saved) - len(places))]

    saved = [*(trace.tape.tracer_of(tangents[place]) for place in places), *residuals]
    unknowns = trace.tape.record(call.name, transposed, saved, {}, specs)
    return [
        trace.join(_copy(x), tensor_of(unknown, context)) if x.dtype in dtypes.INEXACT else _copy(x)
        for x, unknown in zip(outputs, unknowns, strict=True)
    ]
