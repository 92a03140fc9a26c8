"""How `opwire.compile` takes over a thread's calls: they go to a recorder, and none is run."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Layout
from opwire.runtime.buffers import Buffer
from opwire.runtime.context import Context

if TYPE_CHECKING:
    from opwire.array_api.tensor import Tensor

# Makes a constant's bytes for one replay, given the values of that replay's traced numbers.
Feed: TypeAlias = Callable[[Sequence[Any]], bytes]


class UnreadableError(TypeError):
    """A tensor under a transform was read in a way that would give a wrong result."""


class Recorder(ABC):
    """Takes the calls that every other transform has finished with."""

    finished = False

    @abstractmethod
    def record(
        self, primitive: Primitive, inputs: Sequence["Tensor"], attrs: Attrs
    ) -> list["Tensor"]:
        """The results of a call, as tensors that have no values."""

    @abstractmethod
    def fed(self, layout: Layout, context: Context | None, make: Feed) -> "Tensor":
        """A constant whose bytes are made anew for each replay."""

    @abstractmethod
    def repeat(self, effect: Callable[[], object]) -> None:
        """Call `effect` for each replay, in its turn among the makers of constants."""

    @abstractmethod
    def keep_displaced(self, buffer: Buffer, contents: Buffer) -> None:
        """Note that a transform gave `buffer` new contents, and that `contents` has the old."""


class Symbol(int):
    """The handle of a buffer that exists only inside a program."""

    recorder: Recorder

    def __new__(cls, number: int, recorder: Recorder) -> Self:
        self = super().__new__(cls, number)
        self.recorder = recorder
        return self


class _Thread(threading.local):
    recorder: Recorder | None = None
    # How many transforms of other kinds are under way.
    transforms = 0


thread = _Thread()


@contextmanager
def recording_to(recorder: Recorder | None) -> Iterator[None]:
    outer, thread.recorder = thread.recorder, recorder
    try:
        yield
    finally:
        thread.recorder = outer


def require_values(tensors: Sequence["Tensor"]) -> None:
    """Refuse a read whose result could not be the same in every replay."""
    recorder = thread.recorder
    for x in tensors:
        if type(x.buffer.handle) is Symbol:
            recorder = x.buffer.handle.recorder
            if recorder.finished:
                raise escaped()
    if recorder is not None:
        raise UnreadableError(
            "a tensor's values are not known while opwire.compile traces a function or a graph "
            "is captured, so they cannot be read, steer an `if` or set a shape (as nonzero, unique "
            "and boolean indexing do); use `where`, or return the tensor and read it outside"
        )


def escaped() -> UnreadableError:
    return UnreadableError(
        "the tensor was made while opwire.compile traced a function, and has no values outside "
        "it; return it from the function, or write it into an existing tensor with x[...] = value"
    )
