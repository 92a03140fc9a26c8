"""`compile`: a program for each signature of a function's arguments."""

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from functools import update_wrapper
from numbers import Number
from types import MethodType
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from opwire.array_api.tensor import Tensor
from opwire.runtime.context import Context
from opwire.transforms.compiling.program import Program, can_replay, recorded
from opwire.transforms.compiling.recorder import GraphRecorder
from opwire.transforms.compiling.signature import Arguments
from opwire.transforms.trees import Rebuild, flatten

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_PROGRAMS = 64
# What a function may return besides tensors: nothing that could hold one.
_PLAIN = (Number, str, bytes, range, slice, type, Enum, np.generic, np.dtype, np.ndarray, Context)


class _Entry(NamedTuple):
    program: Program
    # The result's leaves, with None where each tensor goes, and how to put them together.
    leaves: list[Any]
    rebuild: Rebuild | None

    def result(self, tensors: list[Tensor]) -> Any:
        if self.rebuild is None:
            return tensors[0]
        supply = iter(tensors)
        return self.rebuild([next(supply) if leaf is None else leaf for leaf in self.leaves])


class _Programs:
    """The latest programs of one function, or of one method on one object."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._entries: dict[Hashable, _Entry] = {}
        self._lock = threading.Lock()
        self._has_warned = False

    def call(self, fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not can_replay():
            return fun(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        if arguments.are_traced:  # by a transform of another thread
            return fun(*args, **kwargs)
        tensors = arguments.tensors
        entry = self._find(arguments.key) or self._trace(arguments.key, fun, arguments, {})
        if clashes := entry.program.clashes(tensors):
            sharing = arguments.sharing(clashes, entry.program.captures)
            key = (arguments.key, *sharing.items())
            entry = self._find(key) or self._trace(key, fun, arguments, sharing)
            tensors = [x for n, x in enumerate(tensors) if not sharing.get(n, (False,))[0]]
            return entry.result(entry.program.replay(tensors))
        return entry.result(entry.program.send(tensors))

    def _find(self, key: Hashable) -> _Entry | None:
        with self._lock:
            entry = self._entries.pop(key, None)
            if entry is None or entry.program.is_stale:
                return None
            self._entries[key] = entry  # as the latest
            return entry

    def _trace(
        self,
        key: Hashable,
        fun: Callable[..., Any],
        arguments: Arguments,
        sharing: dict[int, tuple[bool, int, int]],
    ) -> _Entry:
        recorder = GraphRecorder(None)
        given, dynamic = _stand_ins(recorder, arguments.tensors, sharing)
        shape: list[Any] = []

        def call() -> list[Tensor]:
            args, kwargs = arguments.rebuilt(given)
            returned = fun(*args, **kwargs)
            leaves, rebuild = flatten(returned)
            shape.append([None if isinstance(x, Tensor) else _plain(x) for x in leaves])
            shape.append(None if isinstance(returned, Tensor) else rebuild)
            return [x for x in leaves if isinstance(x, Tensor)]

        entry = _Entry(recorded(recorder, call, dynamic), *shape)
        self._keep(key, entry)
        return entry

    def _keep(self, key: Hashable, entry: _Entry) -> None:
        with self._lock:
            entries = {k: x for k, x in self._entries.items() if not x.program.context.closed}
            entries[key] = entry
            if is_full := len(entries) > _MOST_PROGRAMS:
                del entries[next(iter(entries))]
            self._entries = entries
        if is_full and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"opwire.compile: {self._name} has been traced for over {_MOST_PROGRAMS} "
                "signatures; keep shapes fixed, and pass values that change as tensors",
                RuntimeWarning,
                stacklevel=5,
            )


def _stand_ins(
    recorder: GraphRecorder, tensors: Sequence[Tensor], sharing: dict[int, tuple[bool, int, int]]
) -> tuple[list[Tensor], list[Tensor]]:
    """What the function gets for each tensor, and those among them that are not captured."""
    groups: dict[int, list[int]] = {}
    for position in range(len(tensors)):
        is_captured, leader, _ = sharing.get(position, (False, position, 0))
        if not is_captured:
            groups.setdefault(leader, []).append(position)
    stand_ins: dict[int, Tensor] = {}
    for group in groups.values():
        stand_ins.update(zip(group, recorder.stand_ins([tensors[n] for n in group]), strict=True))
    given = [stand_ins.get(position, x) for position, x in enumerate(tensors)]
    return given, [stand_ins[position] for position in sorted(stand_ins)]


def _plain(leaf: Any) -> Any:
    if not isinstance(leaf, _PLAIN):
        raise TypeError(
            f"opwire.compile: the function returned a {type(leaf).__name__}; expected tensors, "
            "numbers and strings, in tuples, lists and dicts"
        )
    return leaf


class Compiled:
    """What `compile` returns. As a method, it keeps programs for each object while that lives."""

    def __init__(self, fun: Callable[..., Any]) -> None:
        update_wrapper(self, fun, updated=())
        self._fun = fun
        self._name = getattr(fun, "__qualname__", type(fun).__name__)
        self._programs = _Programs(self._name)
        self._of_objects: dict[int, tuple[_Programs, object]] = {}

    def __repr__(self) -> str:
        return f"<compiled {self._name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._programs.call(self._fun, args, kwargs)

    def __get__(self, instance: object, _: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self._call_on, instance)

    def __deepcopy__(self, _: object) -> "Compiled":
        return self

    def _call_on(self, instance: object, /, *args: Any, **kwargs: Any) -> Any:
        known, key = self._of_objects, id(instance)
        if key not in known:
            if not type(instance).__weakrefoffset__:
                return self._programs.call(self._fun, (instance, *args), kwargs)
            known[key] = (
                _Programs(self._name),
                weakref.ref(instance, lambda _: known.pop(key, None)),
            )
        return known[key][0].call(MethodType(self._fun, instance), args, kwargs)


def compile(fun: Function) -> Function:
    """`fun`, traced once for each signature of its arguments, and then replayed by the engine.

    Each call sends one small message, however much `fun` does. Its Python code runs only while it
    is traced, and cannot read a tensor's values then. Tensors that it closes over are captured by
    reference, and its writes to them and to its arguments are replayed.
    """
    if not callable(fun):
        raise TypeError(f"opwire.compile: fun is a {type(fun).__name__}; expected a function")
    return cast(Function, Compiled(fun))
