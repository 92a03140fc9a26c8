"""Finds what a function reads besides its arguments, and guards it.

The walk starts at the function, and follows the globals and closure variables that its code names,
the items of containers, and each attribute whose name is in any code that it has met.
"""

import array
import marshal
import os
import queue
import random
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter, itemgetter, methodcaller
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, ClassVar

import numpy as np

from opwire.array_api.recording import Symbol
from opwire.array_api.tensor import Tensor
from opwire.array_api.traced_numbers import TracedNumber
from opwire.transforms.compiling import foreign
from opwire.transforms.compiling.guards import Found, Guards
from opwire.transforms.compiling.libraries import OURS, is_library, note_own_code
from opwire.transforms.compiling.names import names_in

_SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes))
_NOTES = (set, np.ndarray, np.generic, TracedNumber)
_CONTAINERS = (tuple, list, deque, dict)
_BUFFERS = (bytearray, memoryview, array.array)
_SIZED = (np.ndarray, list, tuple, dict, set)
# Other special methods may run without being named.
_CONSTRUCTORS = frozenset(("__init__", "__new__", "__post_init__"))
_UNUSED = frozenset(("__repr__", "__str__", "__del__", "__getstate__", "__setstate__"))


class Declared:
    """A class of opwire's own that names what its code reads, since that code is not walked."""

    # Attributes that are compared by value. One of them must change when a first child is added.
    _guarded_values: ClassVar[tuple[str, ...]]
    # The container of the objects that it calls.
    _guarded_children: ClassVar[str]
    # What it calls on itself, which a user's subclass may define.
    _guarded_methods: ClassVar[tuple[str, ...]]


def guards_of(function: Any, statics: Sequence[Any]) -> Guards:
    """`statics` are the arguments that are compared by value. The roots are these two."""
    note_own_code(getattr(function, "__module__", None))
    return _Walk(function, statics).guards


class _Owner:
    """A user's object, class or module, whose attributes are guarded as their names turn up."""

    def __init__(self, found: Found, table: Found | None, slots: set[str]) -> None:
        self.found, self.table, self.slots = found, table, slots
        self.done: dict[str, bool] = {}


class _Walk:
    def __init__(self, function: Any, statics: Sequence[Any]) -> None:
        self.guards = guards = Guards(2)
        # Each has whether it is read or only updated, and the ids of the containers around it.
        self._waiting: deque[tuple[Found, bool, tuple[int, ...]]] = deque()
        self._seen: dict[tuple[int, bool], object] = {}
        self._owners: list[_Owner] = []
        self._attributes: dict[str, bool] = {}
        self._globals: set[str] = set()
        self._opened: set[str] = set()
        # Arrays and containers by name, of which the code met so far reads only the size.
        self._measured: list[tuple[str, Found]] = []
        # By the id of a table of globals: that table, and the names that it lacks.
        self._unbound: dict[int, tuple[Found, set[str]]] = {}
        self._computes_attributes = self._has_iterator = self._has_queue = False
        self._has_random_module = False
        self._add(Found(function, 0, "the function"))
        for n, value in enumerate(statics):
            if type(value) not in _SCALARS:
                self._look_into(guards.step(Found(statics, 1, "an argument"), itemgetter(n)))
        while self._waiting or self._follow_attributes() or self._follow_opened():
            self._visit(*self._waiting.popleft())
        self._finish()

    def _add(self, found: Found, is_read: bool = True, around: tuple[int, ...] = ()) -> None:
        self._waiting.append((found, is_read, around))

    def _add_named(self, name: str, found: Found, is_read: bool) -> None:
        if is_read and (type(found.value) in _SIZED or foreign.is_torch_tensor(found.value, "cpu")):
            self._measured.append((name, found))
        else:
            self._add(found, is_read)

    def _follow_opened(self) -> bool:
        """Whether there is more to visit."""
        measured, self._measured = self._measured, []
        for name, found in measured:
            if name in self._opened or self._computes_attributes:
                self._add(found)
            else:
                self._measured.append((name, found))
        return bool(self._waiting)

    def _visit(self, found: Found, is_read: bool, around: tuple[int, ...]) -> None:
        guards, value = self.guards, found.value
        kind = type(value)
        if not is_read and _is_note(value):
            return
        if kind in (str, bytes):
            guards.expect(found, _typed)
        elif kind in _SCALARS:
            guards.expect(found, _exactly)
        elif _is_left_by_a_trace(value):  # It has no values, so only these can be read.
            guards.expect(found, _outline)
        elif issubclass(kind, np.ndarray) and value.dtype == object:
            self._add(guards.step(found, methodcaller("tolist")), around=around)
        elif issubclass(kind, (np.ndarray, np.generic, *_BUFFERS)):
            guards.expect(found, _contents, np.asarray(value).nbytes)
        elif issubclass(kind, set | frozenset):
            guards.expect(found, frozenset, 32 * len(value))
        elif issubclass(kind, _CONTAINERS):
            if id(value) not in around:
                self._container(found, is_read, (*around, id(value)))
        elif kind in foreign.PARTS:
            for part in foreign.PARTS[kind]:
                self._add(guards.step(found, attrgetter(part)), around=around)
        elif getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
            self._look_into(found)
        else:
            guards.expect(found, id)
            guards.watch(value)
            if (id(value), is_read) not in self._seen:
                self._seen[id(value), is_read] = value
                self._look_into(found, is_read)

    def _container(self, found: Found, is_read: bool, around: tuple[int, ...]) -> None:
        guards, value = self.guards, found.value
        guards.expect(found, type)
        if not is_library(type(value).__module__):
            self._object(found)
        if not is_read:  # so it may grow
            getter: Any = partial(methodcaller, "get") if isinstance(value, dict) else itemgetter
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if not _is_note(item):
                    self._add(guards.step(found, getter(key)), False, around)
            if any(map(_may_be_written, _values(value) if isinstance(value, dict) else value)):
                guards.expect(found, len)  # which decides what `[-1]` is
            return
        if isinstance(value, dict):
            guards.expect(found, list, 8 * len(value))
        items = guards.step(found, _values if isinstance(value, dict) else list)
        if _SCALARS.issuperset(map(type, items.value)):
            guards.expect(items, _exactly, len(_exactly(items.value)))
        elif all(type(x) is Tensor and not _is_left_by_a_trace(x) for x in items.value):
            guards.expect(items, _ids, 8 * len(value))
            for x in items.value:
                guards.watch(x)
        else:
            guards.expect(items, len)
            for n in range(len(value)):
                self._add(guards.step(items, itemgetter(n)), around=around)

    def _look_into(self, found: Found, is_read: bool = True) -> None:
        guards, value = self.guards, found.value
        kind = type(value)
        if issubclass(kind, Declared):
            self._declared(found)
        if kind is FunctionType:
            self._function(found)
        elif kind is BuiltinMethodType:
            if not isinstance(value.__self__, ModuleType | None):
                self._add(guards.step(found, attrgetter("__self__")), value.__name__ != "append")
        elif kind in foreign.PARTS:
            self._add(found)
        elif issubclass(kind, type):
            if not is_library(value.__module__):
                self._class(found, is_constructed=is_read)
        elif issubclass(kind, ModuleType):
            if not is_library(value.__name__):
                self._owners.append(_Owner(found, guards.step(found, vars), set()))
            self._has_random_module |= value.__name__ in foreign.RANDOM_MODULES
        elif issubclass(kind, foreign.GENERATORS):
            guards.is_blind |= kind is random.SystemRandom
            if kind is not random.SystemRandom:
                guards.watch_draws(lambda: value)
        elif kind.__module__.partition(".")[0] in OURS or hasattr(kind, "cache_info"):
            # Such as another compiled function, which holds the user's.
            for name, held in getattr(value, "__dict__", {}).items():
                if _may_hold_code(held):
                    self._add(guards.step(found, attrgetter(name)))
        else:
            self._has_iterator |= issubclass(kind, Iterator) and not issubclass(
                kind, foreign.NOT_DRAWN
            )
            self._has_queue |= issubclass(kind, queue.Queue | queue.SimpleQueue)
            for getter in foreign.getters_of(value, is_read):
                self._add(guards.step(found, getter), is_read)
            if is_read and foreign.guard_torch_tensor(guards, found):
                self._owners.append(_Owner(found, None, {"grad"}))
            self._object(found)

    def _declared(self, found: Found) -> None:
        guards, value = self.guards, found.value
        guards.expect(found, attrgetter(*value._guarded_values))
        if getattr(value, value._guarded_children):
            self._add(guards.step(found, attrgetter(value._guarded_children)))
        self._attributes.update(dict.fromkeys(value._guarded_methods, True))

    def _function(self, found: Found) -> None:
        guards, function = self.guards, found.value
        module = function.__globals__.get("__name__")
        names = None if is_library(module) else names_in(function.__code__)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for place, (name, cell) in enumerate(cells):
            with suppress(ValueError):  # not yet bound
                if name in names.cells if names else _may_hold_code(cell.cell_contents):
                    held = guards.step(found, partial(_in_cell, place), name)
                    if names:
                        self._add_named(name, held, names.cells[name])
                    else:
                        self._add(held)
        if names is None:
            if type(getattr(function, "registry", None)) is MappingProxyType:  # singledispatch
                self._add(guards.step(found, attrgetter("registry")))
            return
        guards.expect(found, attrgetter("__code__"))
        for part in ("__defaults__", "__kwdefaults__"):
            if getattr(function, part):
                self._add(guards.step(found, attrgetter(part), f"a default of {found.name}"))
        self._globals_of(found, names.globals)
        self._opened |= names.opened
        for name in names.imports & sys.modules.keys():
            if not is_library(name):
                self._add(guards.step(found, partial(sys.modules.get, name), name))
        if vars(function):
            self._object(found)
        for name, is_read in names.attributes.items():
            self._attributes[name] = is_read or self._attributes.get(name, False)
        self._globals |= names.globals.keys() | names.cells.keys() | names.imports
        self._computes_attributes |= names.computes_attributes
        guards.tests_types |= "type" in names.globals and not {"int", "float"}.isdisjoint(
            names.globals
        )

    def _globals_of(self, function: Found, names: dict[str, bool]) -> None:
        if not names:
            return
        guards = self.guards
        table = guards.step(function, attrgetter("__globals__"))
        for name, is_read in names.items():
            if name not in table.value:
                self._unbound.setdefault(id(table.value), (table, set()))[1].add(name)
            elif _is_library_module(value := table.value[name]):
                guards.expect(table, itemgetter(name))
                self._has_random_module |= value.__name__ in foreign.RANDOM_MODULES
            else:
                self._add_named(name, guards.step(table, itemgetter(name), name), is_read)

    def _class(self, found: Found, is_constructed: bool) -> None:
        table = self.guards.step(found, vars)
        self._owners.append(owner := _Owner(found, table, set()))
        unused = _UNUSED if is_constructed else _UNUSED | _CONSTRUCTORS
        for name, method in table.value.items():
            is_special = name.startswith("__") and name.endswith("__")
            if is_special and name not in unused and _may_hold_code(method):
                self._attribute(owner, name, True)
        for n, base in enumerate(found.value.__bases__):
            if not is_library(base.__module__):
                bases = self.guards.step(found, attrgetter("__bases__"))
                self._add(self.guards.step(bases, itemgetter(n)), is_constructed)

    def _object(self, found: Found) -> None:
        kind, slots = type(found.value), set()
        if not is_library(kind.__module__):
            self._add(self.guards.step(found, type), False)
            members = (pair for base in kind.__mro__ for pair in vars(base).items())
            slots = {name for name, x in members if type(x) is MemberDescriptorType}
        table = None
        if kind.__dictoffset__ or issubclass(kind, foreign.FORWARDING):
            with suppress(TypeError, ReferenceError):  # a proxy's object has none, or has gone
                table = self.guards.step(found, vars)
        self._owners.append(_Owner(found, table, slots))

    def _follow_attributes(self) -> bool:
        """Whether there is more to visit."""
        for owner in self._owners:
            for name in (*(owner.table.value if owner.table else ()), *owner.slots):
                is_any = self._computes_attributes and not str(name).startswith("__")
                is_read = self._attributes.get(name, True if is_any else None)
                if is_read is not None and owner.done.get(name) not in (True, is_read):
                    self._attribute(owner, name, is_read)
        return bool(self._waiting)

    def _attribute(self, owner: _Owner, name: str, is_read: bool) -> None:
        owner.done[name] = is_read
        full_name = f"{owner.found.name}.{name}"
        if name in owner.slots:
            with suppress(AttributeError):  # not yet set
                self._add(self.guards.step(owner.found, attrgetter(name), full_name), is_read)
        elif owner.table:
            held = self.guards.step(owner.table, itemgetter(name), full_name)
            self._add_named(name, held, is_read)

    def _finish(self) -> None:
        guards = self.guards
        read = frozenset(name for name, is_read in self._attributes.items() if is_read)
        for owner in self._owners:
            # One that is set later would hide its class's, or change what `hasattr` says.
            if owner.table and (absent := read.difference(owner.table.value)):
                guards.expect(owner.table, absent.isdisjoint)
        for table, unbound in self._unbound.values():  # One that is bound later hides a builtin.
            keys = guards.step(table, dict.keys)
            guards.expect(keys, methodcaller("isdisjoint", unbound))
        for _, found in self._measured:
            guards.expect(found, _length if type(found.value) in (*_CONTAINERS, set) else _outline)
        # Where all attributes are followed, an iterator among them need not be one that is used.
        guards.is_blind |= self._has_iterator and (
            "next" in self._globals or not self._computes_attributes
        )
        guards.is_blind |= self._has_queue and not read.isdisjoint(("get", "get_nowait"))
        guards.is_blind |= not self._globals.isdisjoint(("eval", "exec", "globals"))
        names = self._globals | self._attributes.keys()
        if not names.isdisjoint(("environ", "getenv")):
            guards.expect(Found(None, 0, "os.environ"), lambda _: dict(os.environ))
        if "random" in names or self._has_random_module:
            guards.watch_draws(lambda: (random.getstate(), np.random.get_state()))


def _is_library_module(value: object) -> bool:
    return type(value) is ModuleType and is_library(value.__name__)


def _may_hold_code(value: Any) -> bool:
    """Whether it may lead to code of the user's."""
    if type(value) is FunctionType:
        return bool(value.__closure__) or not is_library(value.__globals__.get("__name__"))
    return callable(value) and not isinstance(value, type)


def _is_note(value: Any) -> bool:
    """What a function leaves in a counter or a log, and so changes nothing unless it is read."""
    return type(value) in _SCALARS or issubclass(type(value), _NOTES) or _is_left_by_a_trace(value)


def _is_left_by_a_trace(value: Any) -> bool:
    return type(value) is Tensor and type(value.buffer.handle) is Symbol


def _may_be_written(value: Any) -> bool:
    return not _is_note(value) if type(value) is Tensor else not is_library(type(value).__module__)


def _in_cell(place: int, function: Any) -> Any:
    return function.__closure__[place].cell_contents


def _exactly(value: Any) -> bytes:
    """Tells 1 from 1.0 and 0.0 from -0.0. Later versions of the format depend on identity."""
    return marshal.dumps(value, 2)


def _typed(value: Any) -> tuple[type, Any]:
    return type(value), value


def _contents(value: Any) -> tuple[Any, ...]:
    data = np.asarray(value) if isinstance(value, _BUFFERS) else value
    return type(value), data.dtype, data.shape, data.tobytes()


def _outline(value: Any) -> tuple[Any, ...]:
    return type(value), value.dtype, value.shape, _is_left_by_a_trace(value)


def _length(value: Any) -> tuple[type, int]:
    return type(value), len(value)


def _values(table: dict[Any, Any]) -> list[Any]:
    return list(table.values())


def _ids(items: list[Any]) -> list[int]:
    return list(map(id, items))
