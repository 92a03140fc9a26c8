"""Takes a call's arguments apart into tensors, numbers, and a key for everything else."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opwire.array_api import tracing
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor
from opwire.array_api.traced_numbers import TracedFloat, TracedInt
from opwire.runtime.current import current_context
from opwire.transforms.trees import NODES, flatten, map_leaves

_ARRAYS = (Tensor, np.ndarray)
_NUMBERS = (int, float, TracedInt, TracedFloat)


class Shared(NamedTuple):
    """An argument whose buffer the function also has under another name."""

    captured: bool
    # The captured handle, or else the position of the first argument on the buffer.
    owner: int
    # Bytes from the start of that.
    start: int


Sharing: TypeAlias = dict[int, Shared]


class Arguments:
    """Calls with equal keys differ only in their numbers, and in which tensors they pass."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._tree = (args, kwargs)
        self.tensors: list[Any] = []
        self.numbers: list[Any] = []
        # The other arguments, which the key holds.
        self.statics: list[Any] = []
        # The positions of the tensors that are copies of NumPy arrays.
        self.copied: list[int] = []
        self.are_traced = False
        self._parts: list[Any] = []
        self._describe(args)
        if kwargs:
            self._describe(kwargs)
        if self.copied:
            self.tensors = [tensor(x, *self.tensors) for x in self.tensors]
        # New tensors go to the current context, and the overflow flag needs a program of its own.
        context = self.tensors[0].device if self.tensors else current_context()
        self.key: Hashable = (context, context.overflow_flag is None, *self._parts)

    def _describe(self, node: Any) -> None:
        parts = self._parts
        parts += (type(node), len(node))
        if isinstance(node, dict):
            parts += [(type(name), name) for name in node]
            node = node.values()
        for x in node:
            if isinstance(x, Tensor):
                buffer = x.buffer
                if buffer.traced is not None and tracing.innermost([x]):
                    self.are_traced = True
                self.tensors.append(x)
                parts += (x.layout, buffer.context, buffer.writable, buffer.storage_format)
            elif type(x) in _NUMBERS:
                self.numbers.append(x.real)  # a plain number, even of one that left a trace
                parts.append(x.__class__)
            elif type(x) in NODES:
                children, static = NODES[type(x)][0](x)
                self.statics += (type(x), *flatten(static)[0])
                parts += (type(x), _static(static))
                self._describe(tuple(children))
            elif isinstance(x, tuple | list | dict):
                self._describe(x)
            elif isinstance(x, np.ndarray):
                self.copied.append(len(self.tensors))
                self.tensors.append(x)
                parts += (np.ndarray, x.dtype.str, x.dtype.type, x.shape)
            else:
                self.statics.append(x)
                parts.append(_static(x))

    def rebuilt(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
        """The arguments and the keywords, with these in the places of their own."""
        next_tensor, next_number = iter(tensors).__next__, iter(numbers).__next__

        def replaced(x: Any) -> Any:
            if isinstance(x, _ARRAYS):
                return next_tensor()
            return next_number() if type(x) in _NUMBERS else x

        return map_leaves(replaced, self._tree)

    def sharing(self, handles: Collection[int], is_captured: Callable[[int], bool]) -> Sharing:
        """How the tensors on these buffers lie."""
        found: Sharing = {}
        firsts: dict[int, tuple[int, int]] = {}
        for position, x in enumerate(self.tensors):
            handle, start = x.buffer.handle, x.offset * x.itemsize
            if handle in handles and is_captured(handle):
                found[position] = Shared(True, handle, start)
            elif handle in handles:
                first, origin = firsts.setdefault(handle, (position, start))
                found[position] = Shared(False, first, start - origin)
        return found


def _static(value: Any) -> tuple[type, object]:
    # 0.0 and -0.0 are equal, and NaN is not equal to itself.
    if isinstance(value, float | complex | np.inexact):
        return type(value), repr(value)
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"opwire.compile: an argument holds a {type(value).__name__}, which cannot be hashed; "
            "expected tensors and hashable values, in tuples, lists and dicts"
        ) from None
    return type(value), (value, *map(_static, _compared_parts(value)))


def _compared_parts(value: Any) -> Iterable[Any]:
    """What `==` looks at inside it, finding 1 equal to 1.0."""
    if is_dataclass(value) and type(value).__eq__ is not object.__eq__:
        return (getattr(value, x.name) for x in fields(value) if x.compare and x.hash is not False)
    return value if isinstance(value, tuple) else ()
