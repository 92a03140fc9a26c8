"""The calls of a traced function, as plain data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opwire.array_api.dispatch import Prepared
from opwire.array_api.tensor import Tensor
from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Layout


class Use(NamedTuple):
    """An operand: a handle or a constant's bytes, and a view of that."""

    handle: Any
    offset: int
    layout: Layout

    @classmethod
    def of(cls, x: Tensor) -> "Use":
        handle = x.buffer.handle
        return cls(handle if type(handle) is bytes else int(handle), x.offset, x.layout)

    @property
    def start(self) -> int:
        """The offset in bytes."""
        return self.offset * self.layout.dtype.itemsize


class Node(NamedTuple):
    prepared: Prepared
    inputs: list[Use]
    outputs: list[int]
    site: int

    @property
    def primitive(self) -> Primitive:
        return self.prepared.call.primitive

    @property
    def attrs(self) -> Attrs:
        return self.prepared.call.attrs

    @property
    def targets(self) -> list[Use]:
        return self.inputs[: len(self.inputs) // 2] if self.primitive.writes else []


def span_of(views: Sequence[Tensor | Use]) -> tuple[int, int]:
    """The first byte that views of one buffer touch, aligned for them all, and the end."""
    sizes = [x.layout.dtype.itemsize for x in views]
    pairs = list(zip(views, sizes, strict=True))
    start = min((x.offset + x.layout.lowest) * size for x, size in pairs)
    end = max((x.offset + x.layout.highest + bool(x.layout.size)) * size for x, size in pairs)
    return start - start % max(sizes), end
