"""Finds the stretches of a batch that can run from C, with no step for each call.

What is remembered is each signature's routine, and not any sequence of them. So it does not matter
where a batch is cut, or that a few of its calls have new shapes.
"""

import sys
from collections.abc import Sequence
from itertools import compress, count
from operator import attrgetter, gt, not_

from opwire.wire.messages import Batch
from opwire_kernels.linking import Linker
from opwire_service.engine.memory.buffers import Buffer
from opwire_service.engine.memory.registry import Registry
from opwire_service.engine.planning.plans import Planned, Plans
from opwire_service.engine.scheduling.stretches import Stretch

# Fewer calls than this cost less as steps of their own.
LEAST_CALLS = 8
_MOST_CALLS = 1024
# A stretch holds all its results from its start, so this bounds what it takes beyond its steps.
_MOST_BYTES = 4 * 2**20
_nbytes_of = attrgetter("layout.nbytes")


class Stretches:
    """`planned` has an entry for each of the batch's instructions, which is None for a replay."""

    def __init__(
        self,
        batch: Batch,
        planned: Sequence[Planned | None],
        linker: Linker,
        registry: Registry,
        plans: Plans,
    ) -> None:
        self._batch, self._planned = batch, planned
        self._linker, self._registry, self._plans = linker, registry, plans
        self._routines = [x and x.routine for x in planned]
        # The positions of the calls that need steps of their own, the next one last.
        self._stops = [len(planned), *[*compress(count(), map(not_, self._routines))][::-1]]
        # No stretch starts before this position.
        self._resume = 0
        self._last_uses: dict[int, int] | None = None
        self._freed: set[int] = set()

    def starting_at(self, first: int) -> Stretch | None:
        """The longest stretch from `first`, with its results entered. Ask in rising order."""
        while self._stops[-1] < first:
            self._stops.pop()
        stop = min(self._stops[-1], first + _MOST_CALLS)
        if stop - first < LEAST_CALLS or first < self._resume:
            return None
        calls, buffers = self._batch.work, self._registry.buffers
        if self._last_uses is None:
            self._last_uses, self._freed = self._find_last_uses(), set(self._batch.free)
        linked = self._linker.link(
            calls, self._routines, range(first, stop), self._freed, self._last_uses, _MOST_BYTES
        )
        # If it will not do, the calls' own steps say what is wrong.
        self._resume = stop = linked.stop
        if stop - first < LEAST_CALLS:
            return None
        try:
            given: list[Buffer] = list(map(buffers.__getitem__, linked.given))
        except KeyError:
            return None
        if (
            any(map(gt, linked.needs, map(_nbytes_of, given)))
            or not all(given[position].writable for position in linked.written)
            or not buffers.keys().isdisjoint(linked.made)
        ):
            return None
        tape = self._linker.tape(self._routines[first:stop], linked)
        planned: Sequence[Planned] = self._planned[first:stop]  # type: ignore[assignment]
        return Stretch(calls[first:stop], planned, linked, tape, given, self._registry, self._plans)

    def _find_last_uses(self) -> dict[int, int]:
        uses = self._linker.last_uses(self._batch.work)
        for read in self._batch.reads:
            held = read.source[0] if isinstance(read.source, tuple) else read.source
            if isinstance(held, int):
                uses[held] = sys.maxsize
        return uses
