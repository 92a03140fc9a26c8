"""What a cell may do around `construct`: hooks, casts, and a gradient given by `bprop`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import opwire.array_api as xp
from opwire import transforms
from opwire.array_api import recording
from opwire.array_api.promotion import cast
from opwire.array_api.tracing import innermost
from opwire.mindspore.composites import with_gradient
from opwire.mindspore.differential import standing_in
from opwire.mindspore.dtype import Type, element_of
from opwire.mindspore.tensors import Tensor, unwrapped, wrapped
from opwire.prims import dtypes
from opwire.transforms.trees import map_leaves

Function = Callable[..., Any]


def cast_floats(values: Any, float_type: Type) -> Any:
    element = element_of(float_type)

    def leaf(x: Any) -> Any:
        if isinstance(x, Tensor) and x.dtype.element in dtypes.FLOATING and x.dtype != float_type:
            return Tensor.from_opwire(cast(x.to_opwire(), element))
        return x

    return map_leaves(leaf, values, Tensor)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


@dataclass(eq=False)
class HookHandle:
    kind: str
    hook: Function
    _handles: list["HookHandle"]
    _note_change: Callable[[], None]

    def remove(self) -> None:
        if self in self._handles:
            self._note_change()
            self._handles.remove(self)


class Hooks:
    def __init__(self) -> None:
        self._handles: list[HookHandle] = []

    def __bool__(self) -> bool:
        return bool(self._handles)

    def add(self, kind: str, hook: Function, note_change: Callable[[], None]) -> HookHandle:
        if not callable(hook):
            raise TypeError(f"the hook is a {type(hook).__name__}; expected a function")
        self._handles.append(handle := HookHandle(kind, hook, self._handles, note_change))
        return handle

    def run(self, cell: Any, construct: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if recording.thread.recorder is not None:
            raise recording.UnreadableError("a cell's hooks must run at every call")
        handles = list(self._handles)
        for handle in handles:
            if handle.kind == "before_with_kwargs":
                args, kwargs = handle.hook(cell, args, kwargs) or (args, kwargs)
            elif handle.kind == "before" and (new := handle.hook(cell, args)) is not None:
                args = new if isinstance(new, tuple) else (new,)
        watches = recording.thread.transforms and any("backward" in x.kind for x in handles)
        if watches:
            args = (backward := _Backward(cell, handles)).watch_inputs(args)
        output = construct(*args, **kwargs)
        for handle in handles:
            if handle.kind in ("after", "after_with_kwargs"):
                keywords = [] if handle.kind == "after" else [kwargs]
                new = handle.hook(cell, args, *keywords, output)
                output = output if new is None else new
        return _watched(output, backward.at_outputs) if watches else output


def _watched(values: Any, change: Function) -> Any:
    """`values`, a tensor or a tuple, whose tensors' gradients go through `change` as a tuple."""
    items = _as_tuple(values)
    tensors = iter(with_gradient(tuple(x for x in items if isinstance(x, Tensor)), change))
    items = tuple(next(tensors) if isinstance(x, Tensor) else x for x in items)
    return type(values)(items) if isinstance(values, tuple | list) else items[0]


class _Backward:
    """The backward hooks of one call."""

    def __init__(self, cell: Any, handles: list[HookHandle]) -> None:
        self._cell, self._handles = cell, handles

    def watch_inputs(self, args: tuple[Any, ...]) -> Any:
        self._inputs = [x.to_opwire() for x in args if isinstance(x, Tensor)]
        self._reaches_inputs = innermost(self._inputs) is not None
        return _watched(args, self._at_inputs)

    def _through(self, kind: str, gradients: Any, *rest: Any) -> Any:
        for handle in self._handles:
            if (
                handle.kind == kind
                and (new := handle.hook(self._cell, gradients, *rest)) is not None
            ):
                gradients = _as_tuple(new)
        return gradients

    def at_outputs(self, gradients: Any) -> Any:
        self._of_outputs = self._through("before_backward", gradients)
        if not self._reaches_inputs:
            self._at_inputs((None,) * len(self._inputs))
        return self._of_outputs

    def _at_inputs(self, gradients: Any) -> Any:
        return self._through("after_backward", gradients, self._of_outputs)


def run_with_bprop(cell: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`bprop(*inputs, out, dout)` gives the inputs' gradients, and may add {weight: gradient}."""
    bound = inspect.signature(cell.construct).bind(*args, **kwargs)
    bound.apply_defaults()
    weights = cell.trainable_params()

    def plain(inputs: Any, values: list[xp.Tensor]) -> Any:
        with standing_in(weights, values):
            return unwrapped(cell.construct(*wrapped(inputs), **bound.kwargs))

    def forward(inputs: Any, values: list[xp.Tensor]) -> Any:
        return (output := plain(inputs, values)), (inputs, output)

    def backward(saved: Any, gradient: Any) -> Any:
        inputs, output = saved
        found, of_weights = _as_tuple(cell.bprop(*wrapped((*inputs, output, gradient)))), {}
        if len(found) == 2 and isinstance(found[1], dict):
            found, of_weights = _as_tuple(found[0]), found[1]
        if len(found) != len(inputs):
            raise TypeError(
                f"{cell.cls_name}.bprop returned {len(found)} gradients; expected {len(inputs)}"
            )
        return unwrapped((found, [of_weights.get(weight) for weight in weights]))

    function = transforms.custom_vjp(plain)
    function.defvjp(forward, backward)
    return wrapped(function(*unwrapped((bound.args, weights))), set())
