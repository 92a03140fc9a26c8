"""Reverse-mode differentiation: record what the jvp rules do to tangents, then transpose it."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any

from opwire.array_api.functions.creation import ones_like
from opwire.array_api.tensor import Tensor
from opwire.array_api.tracing import tensor_of
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.transforms.boundary import (
    argument_places,
    copy_or_zeros,
    differentiable_inputs,
    differentiable_outputs,
    left_unwritten,
    tensors_like,
)
from opwire.transforms.forward import ForwardTrace, Rule, entering
from opwire.transforms.tape import TRANSPOSE_RULES, Entry, Tape, Unknown, accumulate, transpose


def transpose_rule(primitive: Primitive) -> Callable[[Rule], Rule]:
    return entering(TRANSPOSE_RULES, primitive)


class RecordingTrace(ForwardTrace):
    """A forward trace whose tangents are the unknowns of a tape."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape


class Recording:
    """One run of a function, with what its gradient needs."""

    def __init__(self, name: str, fun: Callable[..., Any], primals: Any, has_aux: bool) -> None:
        self.inputs, self._rebuild_inputs = differentiable_inputs(name, primals)
        with left_unwritten(name, self.inputs), Tape() as tape, RecordingTrace(tape) as trace:
            self.entries = tape.entries
            unknowns = [tape.unknown(x.layout.spec) for x in self.inputs]
            self._input_numbers = [unknown.number for unknown in unknowns]
            duals = [
                trace.join(x, tensor_of(unknown, x.device))
                for x, unknown in zip(self.inputs, unknowns, strict=True)
            ]
            returned = fun(*self._rebuild_inputs(duals))
            outputs, rebuild, aux = differentiable_outputs(name, returned, has_aux)
            pairs = [trace.split(x) for x in outputs]
            ends = [None if tangent is None else tape.tracer_of(tangent) for _, tangent in pairs]
            self._output_numbers = [x.number if isinstance(x, Unknown) else None for x in ends]
            self.outputs = [x.copy() for x, _ in pairs]
            self.result = rebuild(self.outputs)
            self.aux = trace.primals_of(aux)
        self._rebuild_outputs = rebuild

    def pullback(self, cotangent: Any) -> Any:
        """The cotangent of each argument, given one for the result."""
        seeds = tensors_like("vjp", "the cotangent", self._rebuild_outputs(self.outputs), cotangent)
        return self.pull(seeds, reversed(self.entries))

    def pull(self, seeds: Sequence[Tensor], latest_first: Iterable[Entry]) -> Any:
        first_handle = {x.device: x.device.next_number() for x in self.inputs}
        cotangents: dict[int, Tensor] = {}
        for number, seed in zip(self._output_numbers, seeds, strict=True):
            if number is not None:
                accumulate(cotangents, number, seed)
        transpose(latest_first, cotangents)
        gradients, taken = [], set()
        for x, number in zip(self.inputs, self._input_numbers, strict=True):
            found = cotangents.pop(number, None)
            if found is None or found.buffer in taken or not _is_new(found, first_handle[x.device]):
                found = copy_or_zeros(found, x)
            taken.add(found.buffer)
            gradients.append(found)
        return self._rebuild_inputs(gradients)


def _is_new(x: Tensor, first_handle: int) -> bool:
    """Whether `x` is the whole of a buffer made since `first_handle`, and so needs no copy."""
    handle, whole = x.buffer.handle, x.layout.contiguous and x.size == x.buffer.layout.size
    return whole and x.buffer.writable and isinstance(handle, int) and handle > first_handle


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> Any:
    """`fun(*primals)`, and a function from a cotangent of that to a tuple of the primals'.

    With `has_aux`, `fun` returns (result, aux), and aux comes back third, undifferentiated.
    """
    recording = Recording("vjp", fun, primals, has_aux)
    return recording.result, recording.pullback, *recording.aux


def with_chosen_arguments(
    name: str, fun: Callable[..., Any], argnums: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[[Any], Any], Any]:
    """`fun` as a function of what `argnums` picks, an argument or a tuple of them; and that."""
    places = argument_places(name, "argnums", argnums, len(args))
    several = isinstance(argnums, Iterable)

    def partial(chosen: Any) -> Any:
        replaced = dict(zip(places, chosen if several else [chosen], strict=True))
        return fun(*(replaced.get(place, x) for place, x in enumerate(args)), **kwargs)

    return partial, tuple(args[place] for place in places) if several else args[places[0]]


def _require_scalar(name: str, result: Any, holomorphic: bool) -> None:
    if not isinstance(result, Tensor):
        raise TypeError(
            f"opwire.{name}: the function returned a {type(result).__name__}; expected a tensor "
            "of shape (), or has_aux=True for a pair"
        )
    if result.shape:
        raise TypeError(
            f"opwire.{name}: the result has shape {result.shape}; expected a scalar, of shape (). "
            "Sum it, or use vjp"
        )
    if result.dtype not in (dtypes.COMPLEX if holomorphic else dtypes.FLOATING):
        raise TypeError(
            f"opwire.{name}: the result has dtype {result.dtype}; expected a real floating-point "
            "one, or a complex one with holomorphic=True"
        )


def _value_and_grad(
    name: str, fun: Callable[..., Any], argnums: Any, has_aux: bool, holomorphic: bool
) -> Callable[..., Any]:
    @wraps(fun)
    def both(*args: Any, **kwargs: Any) -> Any:
        partial, chosen = with_chosen_arguments(name, fun, argnums, args, kwargs)
        recording = Recording(name, partial, (chosen,), has_aux)
        value, entries = recording.result, recording.entries
        _require_scalar(name, value, holomorphic)
        if holomorphic and any(x.dtype not in dtypes.COMPLEX for x in recording.inputs):
            raise TypeError(f"opwire.{name}: holomorphic is True; expected complex inputs only")
        # Each entry's tensors are freed as soon as it has been used.
        (gradient,) = recording.pull(
            [ones_like(value)], (entries.pop() for _ in range(len(entries)))
        )
        return (value, *recording.aux) if has_aux else value, gradient

    return both


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[..., Any]:
    """Like `grad`, but the function returns (value, gradient), or ((value, aux), gradient)."""
    return _value_and_grad("value_and_grad", fun, argnums, has_aux, holomorphic)


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[..., Any]:
    """The gradient of a scalar function in the argument at `argnums`, or a tuple for several.

    With `has_aux`, `fun` returns (value, aux), and the new function (gradient, aux).
    """
    both = _value_and_grad("grad", fun, argnums, has_aux, holomorphic)

    @wraps(fun)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient
