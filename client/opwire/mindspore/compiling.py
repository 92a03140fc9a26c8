"""`jit`: `opwire.compile`, but a function that cannot be compiled runs as it is written."""

import threading
from collections.abc import Callable
from functools import update_wrapper, wraps
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from opwire.mindspore import release
from opwire.mindspore.functions import random
from opwire.mindspore.parameters import Parameter
from opwire.transforms.compiling.function import Compiled
from opwire.transforms.compiling.program import can_replay
from opwire.transforms.trees import map_leaves

Function = Callable[..., Any]

# After this many traces, a function must have been replayed as often, or it is traced no more.
_TRIAL_TRACES = 16


class SideEffectError(Exception):
    """Raised while tracing, before a change to a Python object that no replay would repeat."""


class _Thread(threading.local):
    traces = 0


_thread = _Thread()


class _History:
    """How compiling has gone for one function, or for one method on one object."""

    calls = traces = side_effects = 0
    gave_up = False


def _snapshot(leaf: Any) -> Any:
    return leaf.value() if isinstance(leaf, Parameter) else leaf


class Jitted:
    def __init__(self, function: Function) -> None:
        update_wrapper(self, function, updated=())

        @wraps(function, updated=())
        def traced(*args: Any, _settings: str, **kwargs: Any) -> Any:
            _thread.traces += 1
            return map_leaves(_snapshot, function(*args, **kwargs))

        self._function, self._compiled = function, Compiled(traced)
        self._history = _History()
        self._histories: WeakKeyDictionary[object, _History] = WeakKeyDictionary()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self._function, self._compiled, self._history, args, kwargs)

    def __get__(self, instance: object, _: type | None = None) -> Function:
        return self if instance is None else MethodType(self.call_on, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._function,)

    def call_on(self, instance: object, /, *args: Any, **kwargs: Any) -> Any:
        try:
            history = self._histories.setdefault(instance, _History())
        except TypeError:  # it cannot be hashed, or has no weak references
            history = self._history
        method = MethodType(self._function, instance)
        return _run(method, self._compiled.__get__(instance), history, args, kwargs)


def _run(
    function: Function,
    compiled: Function,
    history: _History,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    # `compile` would hand the function an opwire tensor for a NumPy array.
    has_arrays = any(isinstance(x, np.ndarray) for x in (*args, *kwargs.values()))
    if history.gave_up or has_arrays or not can_replay():
        return function(*args, **kwargs)
    before = _thread.traces
    settings = f"{release.version()} {Parameter.changes} {random.seedings}"
    try:
        result = compiled(*args, **kwargs, _settings=settings)
    except SideEffectError:
        # Often only the first call has any, such as filling a cache.
        history.side_effects += 1
        hopeless = history.side_effects >= _TRIAL_TRACES
    except Exception:  # No tensor call has run, and a fault of the function's own comes again.
        hopeless = True
    else:
        history.calls += 1
        history.traces += _thread.traces != before
        history.gave_up = history.traces >= max(_TRIAL_TRACES, history.calls / 2)
        return result
    result = function(*args, **kwargs)
    history.gave_up = hopeless
    return result


def jit(function: Function | None = None, *, fn: Function | None = None, **_options: Any) -> Any:
    """Compile a function, a method or a cell. The options only tune MindSpore's own compiler."""
    function = fn if function is None else function
    return jit if function is None else Jitted(function)


def jit_class(cls: type) -> type:
    """Compiled code can use any class."""
    return cls


def lazy_inline(fn: Function | None = None, **_options: Any) -> Function:
    """A hint for MindSpore's own compiler."""
    return lazy_inline if fn is None else fn


def recompute(block: Function, *args: Any, **kwargs: Any) -> Any:
    """MindSpore would run `block` again for its gradient, to save memory."""
    return block(*args, **kwargs)


class JitConfig:
    """Options for MindSpore's own compiler."""

    def __init__(self, jit_level: str = "", **options: Any) -> None:
        self.jit_config_dict = {"jit_level": jit_level, **options}
