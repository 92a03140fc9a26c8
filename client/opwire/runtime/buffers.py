"""The client's side of a buffer: a handle that is freed when its last tensor goes."""

from operator import attrgetter
from types import MethodType
from typing import Any

from opwire.prims.layout import Layout, Shape
from opwire.runtime.context import Context


class Swaps:
    """`latest` changes whenever a buffer gets another handle, so that a check for that is cheap."""

    latest = object()


class Buffer:
    """What the views of one tensor share."""

    __slots__ = (
        "__weakref__", "_free", "context", "handle", "layout", "storage_format", "traced",
        "version",
    )  # fmt: skip

    writable = True

    def __init__(self, context: Context | None, handle: Any, layout: Layout) -> None:
        # What frees the handle. `tuple` stands for a function that does nothing.
        self._free: Any = MethodType(context.free, handle) if type(handle) is int else tuple  # type: ignore[union-attr]
        # None only for a constant that may go to any context.
        self.context = context
        # A number; or a constant's bytes; or None while `traced` stands for the contents.
        self.handle = handle
        self.layout = layout
        self.traced: Any = None
        # Counts writes, so that a gradient can tell that a saved tensor has changed.
        self.version = 0
        # A vendor's format number, and the shape of the tensor that was given it.
        self.storage_format: tuple[Shape, int] | None = None

    # No Python code runs in it. A Ctrl-C that landed there would be ignored, and lose the handle.
    __del__: Any = property(attrgetter("_free"))

    def disown(self) -> None:
        """Leave the handle to last as long as its context."""
        self.handle, self._free = None, tuple
        Swaps.latest = object()

    def take_contents(self, other: "Buffer") -> None:
        """Swap contents with a new buffer of the same size, which then frees the old ones."""
        self.handle, other.handle = other.handle, self.handle
        self._free, other._free = other._free, self._free
        self.traced, other.traced = other.traced, self.traced
        Swaps.latest = object()


class ReadOnlyBuffer(Buffer):
    """That of a constant or of a published tensor."""

    __slots__ = ()

    writable = False
