"""Python numbers that may differ in each replay of a compiled function.

Arithmetic on them is noted, and done again in Python before each replay. Whatever else is asked of
one is answered truly, and the program then serves only the calls that would answer alike.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwire.array_api.recording import Recorder
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import dense
from opwire.runtime.context import Context

_UNHASHABLE = "a number that opwire.compile traces cannot be hashed"


class _Earlier(NamedTuple):
    position: int


def exact(number: Any) -> Hashable:
    """Equal only for numbers that behave alike, as 0.0 and -0.0 do not and two NaNs do."""
    return (number.hex() if type(number) is float else number,)


def _outcome(result: Any) -> Any:
    """What of a step's result the traced code may have depended on."""
    return type(result) if type(result) in (int, float, bytes) else result


def _bytes_of(number: float, dtype: DType) -> bytes:
    with np.errstate(over="ignore"):
        return np.array(number, dtype).tobytes()


class NumberTape:
    """What a function did with its number arguments. Its values are those, then each step's."""

    def __init__(self, recorder: Recorder, numbers: Sequence[Any]) -> None:
        self.recorder = recorder
        self.values = list(numbers)
        # The arguments whose very values were needed.
        self.needed: set[int] = set()
        self.was_hashed = False
        self._sources = [frozenset([position]) for position in range(len(numbers))]
        self._steps: list[tuple[Callable[..., Any], list[Any], Any]] = []
        self._known: dict[Hashable, int] = {}
        self._scalars: dict[int, Tensor] = {}
        self._picks: list[tuple[Tensor, int, Tensor]] = []

    def evaluate(self, numbers: Sequence[Any]) -> list[Any] | None:
        """The values for other arguments, or None if the function would have gone another way."""
        values = list(numbers)
        for function, operands, outcome in self._steps:
            try:
                result = function(*[values[x[0]] if type(x) is _Earlier else x for x in operands])
            except (ArithmeticError, ValueError):
                return None
            if _outcome(result) != outcome:
                return None
            values.append(result)
        return values

    def number(self, position: int) -> Any:
        value = self.values[position]
        kind = {int: TracedInt, float: TracedFloat}.get(type(value))
        return kind(self, position) if kind else value

    def step(self, function: Callable[..., Any], *operands: Any) -> int:
        """The position of the result."""
        noted = [_Earlier(x.position) if self.owns(x) else x for x in operands]
        key = (function, *[(type(x), exact(x)) for x in noted])
        if key not in self._known:
            try:
                result = function(*[x.value if self.owns(x) else x for x in operands])
            except Exception:  # which the traced code may catch, and so go a way of its own
                for x in filter(self.owns, operands):
                    self.step(exact, x)
                raise
            earlier = [self._sources[x.position] for x in noted if type(x) is _Earlier]
            self._known[key] = len(self.values)
            self._steps.append((function, noted, _outcome(result)))
            self._sources.append(frozenset().union(*earlier))
            self.values.append(result)
        return self._known[key]

    def pin(self, position: int) -> None:
        self.step(exact, self.number(position))
        self.needed |= self._sources[position]

    def scalar(self, number: "TracedNumber", dtype: DType, context: Context | None) -> Tensor:
        position = self.step(_bytes_of, number, dtype)
        if position not in self._scalars:
            make = operator.itemgetter(position)
            self._scalars[position] = self.recorder.fed(dense(dtype, ()), context, make)
        return self._scalars[position]

    def note_pick(self, base: Tensor, picked: Tensor) -> None:
        self._picks.append((base, base.buffer.version, picked))

    def finish(self, results: Iterable[Tensor]) -> None:
        """Raise if the function may have seen that a number, or a view, had a stand-in."""
        if self.was_hashed:
            raise TypeError(_UNHASHABLE)
        returned = {x.buffer for x in results}
        for base, version, picked in self._picks:
            if base.buffer.version != version or picked.buffer.version or picked.buffer in returned:
                raise TypeError("a view needs an index that is the same in each replay")
        self._picks, self._scalars, self._known = [], {}, {}

    def owns(self, x: object) -> bool:
        return isinstance(x, TracedNumber) and x.tape is self


class TracedNumber:
    """It passes `isinstance` for its value's type, but C code cannot read that value unseen."""

    __slots__ = ("position", "tape")
    __array_ufunc__ = None

    def __init__(self, tape: NumberTape, position: int) -> None:
        self.tape = tape
        self.position = position

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    @property
    def value(self) -> Any:
        return self.tape.values[self.position]

    @property
    def is_live(self) -> bool:
        return not self.tape.recorder.finished

    def pinned(self) -> Any:
        """The plain number, which the program then depends on."""
        if self.is_live:
            self.tape.pin(self.position)
        return self.value

    def __hash__(self) -> int:
        """Refused, so that no cache keeps one."""
        self.tape.was_hashed = True
        raise TypeError(_UNHASHABLE)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.value, name):
            raise AttributeError(name)
        return getattr(self.pinned(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.pinned(), dtype)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return type(self.value), (self.pinned(),)


class TracedFloat(TracedNumber):
    __slots__ = ()


class TracedInt(TracedNumber):
    __slots__ = ()

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def as_index(self, extent: int) -> "Tensor | int":
        """A tensor that picks this position, or else a plain integer to be refused."""
        if self.is_live and -extent <= self < extent:  # type: ignore[operator]
            return self.tape.scalar(self, dtypes.int64, None)
        return operator.index(self)


def note_pick(key: Any, base: Tensor, picked: Tensor) -> None:
    """`base[key]` gave a copy, where plain integers might have given a view."""
    for item in key if isinstance(key, tuple) else (key,):
        if type(item) is TracedInt and item.is_live:
            item.tape.note_pick(base, picked)


def _noted(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: TracedNumber, *others: Any) -> Any:
        if any(isinstance(x, Tensor) for x in others):
            return NotImplemented
        operands = [*others, self] if reflected else [self, *others]
        tape = self.tape
        if self.is_live and all(type(x) in (int, float, bool) or tape.owns(x) for x in others):
            return tape.number(tape.step(function, *operands))
        return function(*[self.pinned() if x is self else x for x in operands])

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self.pinned(), *others)


_BITWISE = ("and", "or", "xor", "lshift", "rshift")
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", *_BITWISE):
    _function = getattr(operator, f"__{_name}__")
    setattr(TracedNumber, f"__{_name}__", _noted(_function))
    setattr(TracedNumber, f"__r{_name}__", _noted(_function, reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(TracedNumber, f"__{_name}__", _noted(getattr(operator, _name)))
for _function in (bool, round, math.floor, math.ceil, math.trunc):
    setattr(TracedNumber, f"__{_function.__name__}__", _noted(_function))
for _function in (int, float, complex, repr, str, format, divmod):
    setattr(TracedNumber, f"__{_function.__name__}__", _pinning(_function))
