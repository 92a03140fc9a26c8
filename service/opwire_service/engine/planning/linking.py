"""Finds the ranges of a batch's calls that need no step for each call.

Light calls are linked into stretches. What those remember is each signature's routine, and not any
sequence. Larger calls are fused by the planner, and each of its groups is remembered as a run.
So it does not matter where a batch is cut, or that a few of its calls have new shapes.
"""

import sys
from collections.abc import Iterable
from functools import cached_property
from itertools import chain, compress, count
from operator import attrgetter, gt, not_
from typing import Any

from opwire.wire.messages import Batch
from opwire_kernels.linking import Linked, Linker
from opwire_service.engine.memory.buffers import Buffer
from opwire_service.engine.memory.registry import Registry
from opwire_service.engine.planning.plans import Planned, Plans
from opwire_service.engine.planning.runs import parts_of, run_of
from opwire_service.engine.scheduling.linked import CallRange, LinkedStep, RememberedRun, Stretch
from opwire_service.engine.scheduling.steps import Step

# Fewer calls than this cost less as steps of their own than as a stretch.
LEAST_CALLS = 8
_MOST_CALLS = 1024
# A stretch holds all its results from its start, so this bounds what it takes beyond its steps.
_MOST_BYTES = 4 * 2**20
_nbytes_of, _outputs_of = attrgetter("layout.nbytes"), attrgetter("outputs")
_routine_of, _is_light = attrgetter("routine"), attrgetter("light")


class Linking:
    """Of one batch. `planned` and `signatures` have an entry for each of its instructions."""

    def __init__(
        self,
        batch: Batch,
        signatures: list[bytes],
        planned: list[Planned],
        linker: Linker,
        registry: Registry,
        plans: Plans,
    ) -> None:
        self._batch, self._signatures, self._planned = batch, signatures, planned
        self._calls: list[Any] = batch.work
        self._linker, self._registry, self._plans = linker, registry, plans
        self._routines = list(map(_routine_of, planned))
        self._freed = set(batch.free)
        self._last_uses = linker.last_uses(self._calls)
        for read in batch.reads:
            held = read.source[0] if isinstance(read.source, tuple) else read.source
            if isinstance(held, int):
                self._last_uses[held] = sys.maxsize
        # The positions of the calls that cannot join a stretch, the next one last.
        self._stops = [*compress(count(), map(not_, map(_is_light, planned))), len(planned)][::-1]
        # No stretch starts before this position.
        self._resume = 0

    def step_at(self, first: int) -> LinkedStep | None:
        """A step for several calls from `first`, with its results entered. Ask in rising order."""
        while self._stops[-1] < first:
            self._stops.pop()
        stop = self._stops[-1]
        if stop - first >= LEAST_CALLS and first >= self._resume:
            # A large write may be merged with the call before it.
            stop -= stop < len(self._calls) and not self._calls[stop].outputs
            if stretch := self._stretch(first, min(stop, first + _MOST_CALLS)):
                return stretch
        for signatures in self._planned[first].runs:
            stop = first + len(signatures)
            if self._signatures[first:stop] == signatures and (step := self._run(first, stop)):
                return step
        return None

    def remember(self, steps: Iterable[Step], positions: dict[Step, int]) -> None:
        """Keep the planner's merged steps. `positions` has the call of each step that it got."""
        for step in steps:
            if not (parts := parts_of(step)):
                continue
            first, stop = positions[parts[0]], positions[parts[-1]] + 1
            if stop - first == len(parts) and (linked := self._link_whole(first, stop)):
                given = self._given(linked)
                if given is not None and (run := run_of(step, linked, given, self._linker)):
                    key, signatures = self._key(first, linked), self._signatures[first:stop]
                    self._plans.remember(key, run, self._planned[first], signatures)

    def _stretch(self, first: int, stop: int) -> Stretch | None:
        linked = self._link(first, stop, _MOST_BYTES)
        self._resume = linked.stop
        if linked.stop - first < LEAST_CALLS or not (work := self._checked(first, linked)):
            return None
        tape = self._linker.tape(self._routines[first : linked.stop], linked.places, linked.slots)
        return Stretch(work, tape, self._registry, self._plans)

    def _run(self, first: int, stop: int) -> RememberedRun | None:
        linked = self._link_whole(first, stop)
        run = linked and self._plans.run(self._key(first, linked))
        if not linked or not run or not (work := self._checked(first, linked)):
            return None
        if run.donor is not None and _nbytes_of(work.given[run.donor]) > linked.layouts[0].nbytes:
            return None
        tape = self._linker.tape([run.routine], run.places, linked.slots)
        return RememberedRun(work, tape, run, self._registry, self._plans)

    def _link(self, first: int, stop: int, most_bytes: int) -> Linked:
        return self._linker.link(
            self._calls, self._routines, first, stop, self._freed, self._last_uses, most_bytes
        )

    def _link_whole(self, first: int, stop: int) -> Linked | None:
        linked = self._link(first, stop, sys.maxsize) if all(self._routines[first:stop]) else None
        return linked if linked and linked.stop == stop else None

    def _key(self, first: int, linked: Linked) -> tuple[object, ...]:
        """The calls, how their operands connect, and what else the planner's choice rests on."""
        stop, last_uses, made = linked.stop, self._last_uses, self._made_and_freed
        # Inputs whose blocks could be taken, or whose makers could join the group.
        spare = [k for k, x in enumerate(linked.given) if x in made and last_uses[x] < stop]
        # The call that the group could grow to.
        use = last_uses.get(linked.results[0], 0) if made.intersection(linked.results) else None
        user = None if use is None else tuple(self._signatures[use : use + 1])
        return (*self._signatures[first:stop], linked.places, len(linked.given), user, *spare)

    @cached_property
    def _made_and_freed(self) -> set[int]:
        return self._freed.intersection(chain.from_iterable(map(_outputs_of, self._calls)))

    def _given(self, linked: Linked) -> list[Buffer] | None:
        try:
            return list(map(self._registry.buffers.__getitem__, linked.given))
        except KeyError:
            return None

    def _checked(self, first: int, linked: Linked) -> CallRange | None:
        """None if anything is wrong, which the calls' own steps will then name."""
        if (
            (given := self._given(linked)) is None
            or any(map(gt, linked.needs, map(_nbytes_of, given)))
            or (linked.written and not all(given[k].writable for k in linked.written))
            or not self._registry.buffers.keys().isdisjoint(linked.made)
        ):
            return None
        span = slice(first, linked.stop)
        return CallRange(self._calls[span], self._planned[span], linked, given)
