"""Counts what contexts hold, a little at a time, so that a large registry holds nobody up."""

import heapq
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from opwire.prims.layout import Layout
from opwire_service.engine.context import Context
from opwire_service.engine.memory.buffers import ReadOnlyBuffer

_HANDLES_PER_TURN = 1024


class Holding(NamedTuple):
    nbytes: int
    # Unique, so that two holdings never compare by the fields after it.
    serial: int
    tenant: str
    context: str
    layout: Layout
    published: bool


class Census:
    """Keeps no buffer alive, so counting delays no free. Work goes on meanwhile."""

    def __init__(self, most_largest: int) -> None:
        self.allocated: dict[Context, int] = {}
        self._most_largest = most_largest
        self._largest: list[Holding] = []
        self._serials = count()
        self._published: set[int] = set()

    @property
    def largest(self) -> list[Holding]:
        return sorted(self._largest, reverse=True)

    def count(self, tenant: str, context: Context) -> Iterator[None]:
        """Add a context. This yields wherever the caller should let others run."""
        handles = list(context.registry.buffers)
        self.allocated[context] = 0
        for start in range(0, len(handles), _HANDLES_PER_TURN):
            self._add(tenant, context, handles[start : start + _HANDLES_PER_TURN])
            yield

    def _add(self, tenant: str, context: Context, handles: list[int]) -> None:
        largest = self._largest
        for buffer in map(context.registry.buffers.get, handles):
            if buffer is None or (block := buffer.block) is None:
                continue
            self.allocated[context] += len(block)
            nbytes, is_full = buffer.layout.nbytes, len(largest) == self._most_largest
            if (is_full and nbytes <= largest[0].nbytes) or id(buffer) in self._published:
                continue
            if published := isinstance(buffer, ReadOnlyBuffer):  # one copy for all contexts
                self._published.add(id(buffer))
            serial = next(self._serials)
            holding = Holding(nbytes, serial, tenant, context.label, buffer.layout, published)
            (heapq.heapreplace if is_full else heapq.heappush)(largest, holding)
