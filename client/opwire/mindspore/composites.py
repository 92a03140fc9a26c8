"""The operators that take functions: `GradOperation`, `HyperMap` and their kin."""

import threading
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any, NamedTuple

import opwire.array_api as xp
from opwire import transforms
from opwire.array_api import recording
from opwire.mindspore.differential import Pullback, parameters_in
from opwire.mindspore.dtype import Type
from opwire.mindspore.parameters import Parameter
from opwire.mindspore.tensors import Tensor, lifted, unwrapped, wrapped
from opwire.transforms.trees import flatten, map_leaves

__all__ = [
    "GradOperation",
    "HookBackward",
    "HyperMap",
    "InsertGradientOf",
    "Map",
    "MultitypeFuncGraph",
]

Function = Callable[..., Any]


class _Run(NamedTuple):
    pullback: Pullback
    # The objects are held so that their ids stay theirs.
    held: object
    weights: dict[int, Parameter]
    versions: list[Any]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.runs: dict[int, _Run] = {}


_thread = _Thread()


def _versions(values: Sequence[Any]) -> list[Any]:
    plain = unwrapped(list(values))
    marks = [x.buffer.version if isinstance(x, xp.Tensor) else None for x in plain]
    return [recording.thread.recorder, *map(id, values), *marks]


def run_for_gradient(
    cell: Any, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run a cell so that a `GradOperation` on the same inputs need not run it again.

    Programs call a network for its loss and then for its gradient. A second run would move batch
    statistics twice, and draw other dropout masks.
    """
    _thread.runs.pop(id(cell), None)
    inputs, weights = flatten((args, kwargs))[0], cell.trainable_params()
    pullback = Pullback(function, args, kwargs, (), weights)
    versions = _versions([*inputs, *weights])
    _thread.runs[id(cell)] = _Run(pullback, (cell, inputs), {id(w): w for w in weights}, versions)
    return pullback.value


def forget_runs(but: object) -> None:
    if runs := _thread.runs:
        _thread.runs = {key: run for key, run in runs.items() if key == id(but)}


def _earlier_run(
    fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any], weights: Sequence[Parameter]
) -> Pullback | None:
    run = _thread.runs.get(id(fn))
    if run is None or recording.thread.transforms or any(id(w) not in run.weights for w in weights):
        return None
    now = _versions([*flatten((args, kwargs))[0], *run.weights.values()])
    return run.pullback if now == run.versions else None


class GradOperation:
    """Gradients in the first input, in all tensor inputs, in a list of weights, or in both."""

    def __init__(
        self, get_all: bool = False, get_by_list: bool = False, sens_param: bool = False
    ) -> None:
        self.get_all, self.get_by_list, self.sens_param = get_all, get_by_list, sens_param

    def __call__(self, fn: Function, weights: Any = None) -> Function:
        return lambda *args, **kwargs: self.with_value(fn, weights, args, kwargs)[1]

    def with_value(self, fn: Any, weights: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.get_by_list and weights is None:
            weights = fn.trainable_params() if hasattr(fn, "trainable_params") else ()
        sens, parameters = 1, parameters_in(weights if self.get_by_list else None)
        if self.sens_param:
            args, sens = (args, kwargs.pop("sens")) if "sens" in kwargs else (args[:-1], args[-1])
        places = [n for n, x in enumerate(args) if isinstance(x, Tensor)]
        places = places if self.get_all else places[: not self.get_by_list]
        earlier = None if places else _earlier_run(fn, args, kwargs, parameters)
        pullback = earlier or Pullback(fn, args, kwargs, places, parameters)
        of_args, of_weights = pullback(parameters, sens)
        if not self.get_by_list:
            return pullback.value, of_args[0] if of_args and not self.get_all else of_args
        found = of_weights[0] if isinstance(weights, Parameter) else of_weights
        return pullback.value, (of_args, found) if self.get_all else found


def with_gradient(value: Any, change: Function) -> Any:
    """A copy of a tensor, or of a tuple of them, whose gradient goes through `change`."""
    copied = transforms.custom_vjp(lambda x: map_leaves(xp.Tensor.copy, x))

    def backward(_: None, gradient: Any) -> tuple[Any]:
        changed = change(wrapped(gradient))
        return (gradient if changed is None else unwrapped(changed),)

    copied.defvjp(lambda x: (copied.fun(x), None), backward)
    return lifted(copied)(value)


class InsertGradientOf:
    def __init__(self, f: Function) -> None:
        self.f = f

    def __call__(self, x: Any) -> Any:
        return with_gradient(x, self.f)


class HookBackward(InsertGradientOf):
    def __init__(self, hook_fn: Function, cell_id: str = "") -> None:
        def change(gradient: Tensor) -> Any:
            changed = hook_fn((gradient,))
            return changed[0] if isinstance(changed, tuple) else changed

        super().__init__(change)


_KINDS: dict[str, Any] = {
    "Tensor": Tensor, "Number": Number, "Bool": bool, "Tuple": tuple, "List": list, "String": str,
    "None": type(None), "TypeType": Type, "Function": Callable,
    **dict.fromkeys(("Int", "Int32", "Int64"), int),
    **dict.fromkeys(("Float", "Float32", "Float64"), float),
}  # fmt: skip


def _is_kind(value: Any, kind: str) -> bool:
    return isinstance(value, _KINDS[kind]) if kind in _KINDS else type(value).__name__ == kind


class MultitypeFuncGraph:
    """A function with one body for each list of argument types."""

    def __init__(self, name: str, read_value: bool = False) -> None:
        self.name = name
        self._bodies: list[tuple[tuple[str, ...], Function]] = []

    def register(self, *type_names: Any) -> Callable[[Function], Function]:
        def add(body: Function) -> Function:
            self._bodies.append((tuple(map(str, type_names)), body))
            return body

        return add

    def __call__(self, *args: Any) -> Any:
        for kinds, body in self._bodies:
            if len(kinds) == len(args) and all(map(_is_kind, args, kinds)):
                return body(*args)
        if len(self._bodies) == 1:  # MindSpore checks no types then
            return self._bodies[0][1](*args)
        raise ValueError(
            f"MultitypeFuncGraph {self.name!r} got {[type(x).__name__ for x in args]}; "
            f"expected one of {[kinds for kinds, _ in self._bodies]}"
        )


class Map:
    """Applies a function to the items of tuples or lists, side by side."""

    _nests = False

    def __init__(self, ops: Function | None = None, reverse: bool = False) -> None:
        self.ops, self.reverse = ops, reverse

    def __call__(self, *args: Any) -> Any:
        return self._mapped(args[0], args[1:]) if self.ops is None else self._mapped(self.ops, args)

    def _mapped(self, function: Function, values: Sequence[Any]) -> Any:
        if not isinstance(values[0], tuple | list):
            return function(*values)
        rows, step = list(zip(*values, strict=True)), -1 if self.reverse else 1
        results = [self._mapped(function, x) if self._nests else function(*x) for x in rows[::step]]
        return tuple(results[::step])


class HyperMap(Map):
    """As `Map`, through nested tuples and lists."""

    _nests = True
