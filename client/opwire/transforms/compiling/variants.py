"""The programs of one function: which one serves a call, and how another is traced."""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from itertools import count
from numbers import Number
from typing import Any

import numpy as np

from opwire.array_api.tensor import Tensor
from opwire.array_api.traced_numbers import NumberTape, TracedNumber, exact
from opwire.runtime.context import Context
from opwire.transforms.compiling.guards import Guards
from opwire.transforms.compiling.program import can_replay, recorded
from opwire.transforms.compiling.recorder import GraphRecorder
from opwire.transforms.compiling.signature import Arguments, Sharing
from opwire.transforms.compiling.walk import guards_of
from opwire.transforms.trees import flatten

_MOST_PROGRAMS = 64
# What a function may return besides tensors: nothing that could hold one.
_PLAIN = (Number, str, bytes, range, slice, type, Enum, np.generic, np.dtype, np.ndarray, Context)

_WRITES_ARRAY = (
    "opwire.compile: the function writes to an argument that is a NumPy array, of which it has "
    "only a copy; pass opwire.asarray(array), or write to x.copy()"
)
_REPLACES_ITEM = (
    "opwire.compile: the function puts a new tensor in a list or dict argument, of which it has "
    "only a copy; return the tensor, or write it into the old one with x[...] = value"
)

_tick = count().__next__


class _Variant:
    """One trace. The numbers at the positions in `varying` are traced too, and the rest fixed."""

    guards: Guards

    def __init__(
        self, fun: Callable[..., Any], arguments: Arguments, sharing: Sharing, varying: set[int]
    ) -> None:
        recorder = GraphRecorder()
        self.numbers = arguments.numbers
        self.tape = tape = NumberTape(recorder, self.numbers)
        for position in range(len(self.numbers)):
            if position not in varying:
                tape.step(exact, tape.number(position))
        numbers = [tape.number(n) if n in varying else x for n, x in enumerate(self.numbers)]
        given, dynamic = _stand_ins(recorder, arguments.tensors, sharing)

        def call() -> list[Tensor]:
            args, kwargs = arguments.rebuilt(given, numbers)
            versions = {n: given[n].buffer.version for n in arguments.copied}
            returned = fun(*args, **kwargs)
            leaves, rebuild = flatten(returned)
            if any(given[n].buffer.version != version for n, version in versions.items()):
                raise TypeError(_WRITES_ARRAY)
            known = set(map(id, (*given, *leaves)))
            if any(
                isinstance(x, Tensor) and id(x) not in known for x in flatten((args, kwargs))[0]
            ):
                raise TypeError(_REPLACES_ITEM)
            self._leaves = [None if isinstance(x, Tensor) else _plain(x) for x in leaves]
            self._rebuild = None if isinstance(returned, Tensor) else rebuild
            tape.finish(tensors := [x for x in leaves if isinstance(x, Tensor)])
            return tensors

        self.program = recorded(recorder, call, dynamic)
        self.used_at = _tick()

    def result(self, tensors: list[Tensor], values: list[Any]) -> Any:
        if self._rebuild is None:
            return tensors[0]
        supply = iter(tensors)
        return self._rebuild(
            next(supply) if x is None else self._value(x, values) for x in self._leaves
        )

    def _value(self, leaf: Any, values: list[Any]) -> Any:
        if self.tape.owns(leaf):
            return values[leaf.position]
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


class Variants:
    """The latest programs of one function, or of one method on one object."""

    def __init__(self, name: str) -> None:
        self._name = name
        # Replaced whole, so that a call needs no lock.
        self._by_key: dict[Hashable, list[_Variant]] = {}
        self._lock = threading.Lock()
        self._has_warned = False
        # How many traces have come to nothing because of what the function reads.
        self._outdated = 0

    def call(self, fun: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not can_replay():
            return fun(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        if arguments.are_traced:  # by a transform of another thread
            return fun(*args, **kwargs)
        tensors = arguments.tensors
        variant, values = self._serving(arguments.key, fun, arguments, {})
        if not (clashes := variant.program.clashes(tensors)):
            return variant.result(variant.program.send(tensors, values), values)
        sharing = arguments.sharing(clashes, variant.program.captures)
        variant, values = self._serving((arguments.key, *sharing.items()), fun, arguments, sharing)
        tensors = [x for n, x in enumerate(tensors) if n not in sharing or not sharing[n].captured]
        return variant.result(variant.program.replay(tensors, values), values)

    def _serving(
        self, key: Hashable, fun: Callable[..., Any], arguments: Arguments, sharing: Sharing
    ) -> tuple[_Variant, list[Any]]:
        known = self._by_key.get(key, ())
        roots = fun, arguments.statics
        for variant in known:
            values = variant.tape.evaluate(arguments.numbers)
            if values is not None and variant.guards.hold(roots) and not variant.program.is_stale:
                variant.used_at = _tick()
                return variant, values
        before = guards_of(*roots)
        variant = _traced(fun, arguments, sharing, () if before.tests_types else known)
        variant.guards = guards_of(*roots)  # again, for the names that it has bound
        if before.survived_tracing(roots):
            programs = self._keep(key, variant)
        else:
            self._outdated += 1
            programs = 0
        if max(programs, self._outdated) > _MOST_PROGRAMS:
            self._warn()
        return variant, variant.tape.values

    def _keep(self, key: Hashable, newest: _Variant) -> int:
        """Returns how many programs there were to choose from."""
        with self._lock:
            kept = [(key, newest)] + [
                (key, x)
                for key, variants in self._by_key.items()
                for x in variants
                if not x.program.context.closed and not x.program.is_stale
            ]
            self._outdated += sum(bool(x.guards.lost) for _, x in kept)
            kept = [(key, x) for key, x in kept if not x.guards.lost]
            kept.sort(key=lambda pair: -pair[1].used_at)
            by_key: dict[Hashable, list[_Variant]] = {}
            for its_key, variant in kept[:_MOST_PROGRAMS]:
                by_key.setdefault(its_key, []).append(variant)
            self._by_key = by_key
        return len(kept)

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"opwire.compile: {self._name} has been traced over {_MOST_PROGRAMS} times; keep "
                "its shapes and slices fixed, pass the values that change as arguments, and keep "
                "its own state in tensors",
                RuntimeWarning,
                stacklevel=5,
            )


def _traced(
    fun: Callable[..., Any], arguments: Arguments, sharing: Sharing, known: Sequence[_Variant]
) -> _Variant:
    """A number is traced once it has been seen to change, unless the function needs its value."""
    numbers = arguments.numbers
    needed = {position for variant in known for position in variant.tape.needed}
    changed = {
        position
        for variant in known
        for position, number in enumerate(variant.numbers)
        if position not in needed and exact(number) != exact(numbers[position])
    }
    floats = {position for position in changed if type(numbers[position]) is float}
    for varying in dict.fromkeys(map(frozenset, filter(None, (changed, floats)))):
        try:
            variant = _Variant(fun, arguments, sharing, set(varying))
        except Exception:  # noqa: S112  (if the fault is not the stand-ins', it comes again below)
            continue
        variant.tape.needed |= needed | (changed - varying)
        return variant
    variant = _Variant(fun, arguments, sharing, set())
    variant.tape.needed |= needed | changed
    return variant


def _stand_ins(
    recorder: GraphRecorder, tensors: Sequence[Tensor], sharing: Sharing
) -> tuple[list[Tensor], list[Tensor]]:
    """What the function gets for each tensor, and those among them that are not captured."""
    groups: dict[int, list[int]] = {}
    for position in range(len(tensors)):
        if position not in sharing:
            groups[position] = [position]
        elif not sharing[position].captured:
            groups.setdefault(sharing[position].owner, []).append(position)
    stand_ins: dict[int, Tensor] = {}
    for group in groups.values():
        stand_ins.update(zip(group, recorder.stand_ins([tensors[n] for n in group]), strict=True))
    given = [stand_ins.get(position, x) for position, x in enumerate(tensors)]
    return given, [stand_ins[position] for position in sorted(stand_ins)]


def _plain(leaf: Any) -> Any:
    if not isinstance(leaf, (*_PLAIN, TracedNumber)):
        if type(leaf).__module__.partition(".")[0] == "torch":
            raise TypeError(
                f"opwire.compile: the function returned PyTorch's {type(leaf).__name__}; expected "
                "opwire's tensors. For PyTorch code, use torch.compile"
            )
        raise TypeError(
            f"opwire.compile: the function returned a {type(leaf).__name__}; expected tensors, "
            "numbers and strings, in tuples, lists and dicts"
        )
    return leaf
