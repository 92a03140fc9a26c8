"""The steps that stand for a range of a batch's calls, and run them from a tape.

Whatever goes wrong, such a step puts the ordinary steps of its remaining calls in its place, and
those report the error.
"""

from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense
from opwire_kernels.arrays import Array
from opwire_kernels.cancellation import check, current_flag
from opwire_kernels.linking import Linked, Tape
from opwire_kernels.schedule import OpError
from opwire_service.engine.memory.account import Account
from opwire_service.engine.memory.allocator import block_size
from opwire_service.engine.memory.buffers import Buffer, View
from opwire_service.engine.memory.packing import prepacked
from opwire_service.engine.memory.registry import Registry
from opwire_service.engine.planning.instructions import step_of
from opwire_service.engine.planning.planner import improved
from opwire_service.engine.planning.plans import Pace, Planned, Plans, Run, Usage
from opwire_service.engine.scheduling.steps import Step

# A turn on the thread that serves all clients, and on a worker, which then has to wait for the GIL.
_ARRIVAL_SECONDS, _WORKER_SECONDS = 0.001, 0.005
# Smaller arenas are rounded up to a power of two, so that the allocator has one in its cache.
_LARGE_ARENA = 2**18
_UNCOUNTED = Usage()
_block_of, _is_small, _is_brief = attrgetter("block"), attrgetter("small"), attrgetter("brief")


class CallRange(NamedTuple):
    """Calls that have been linked, and checked against the buffers that they are given."""

    calls: Sequence[Any]
    planned: Sequence[Planned]
    linked: Linked
    given: list[Buffer]


class LinkedStep:
    """Takes all its memory, then runs some of its tape in each turn that its job gives it."""

    small: bool
    pace: Pace
    site = 0
    # Set by its job if an input has failed, or bears an error that its reader has to report.
    has_failed_input = False
    # Its job's steps, at whose head it stays until its last turn.
    queue: deque[Step]
    # The ops that have run, and all of them.
    _position, _length = 0, 1

    def __init__(
        self, work: CallRange, tape: Tape, arena_bytes: int, registry: Registry, plans: Plans
    ) -> None:
        self.calls, self._planned, self._linked, self._given = work
        self._tape, self._plans, self._tally = tape, plans, registry.tally
        self.inputs: Sequence[Buffer] = work.given
        self.targets = list(map(work.given.__getitem__, work.linked.written))
        self.outputs = list(map(registry.create, work.linked.results, work.linked.layouts))
        self._arena = Buffer(registry.account, dense(dtypes.uint8, (block_size(arena_bytes),)))

    @property
    def name(self) -> str:
        return self._planned[min(self._position, self._length - 1)].name

    @property
    def demand(self) -> int:
        return sum(block_size(x.layout.nbytes) for x in (self._arena, *self.outputs))

    def run(self, account: Account) -> None:
        if not self._position and (self.has_failed_input or not self._begin()):
            self._unfold(account)
            return
        seconds = _ARRIVAL_SECONDS if current_flag.get() is None else _WORKER_SECONDS
        try:
            self._position = self._tape.run(self._position, self._length, seconds)
        except OpError as error:
            check()
            self._position = error.position
            self._unfold(account)
            return
        if self._position < self._length:
            self.inputs = ()
            self.queue.appendleft(self)

    def _begin(self) -> bool:
        """Whether there is memory for all of it at once."""
        try:
            for target in self.targets:
                target.prepare_for_write()
            self._arena.allocate()
            holders = self._result_holders()
        except MemoryError:
            return False
        blocks = [self._arena.block, *map(_block_of, self._given), *self._linked.constants]
        blocks += map(_block_of, holders)
        # The tape does not hold these, and the allocator may let go of them.
        self._packed = self._packed_weights()
        self._tape.bind(blocks, [], list(self._packed), list(self._packed.values()))
        return True

    def _result_holders(self) -> Sequence[Buffer]:
        """The buffers in whose blocks the results will lie."""
        for output in self.outputs:
            output.allocate()
        return self.outputs

    def _packed_weights(self) -> dict[int, Array | None]:
        """By the position of their ops."""
        raise NotImplementedError

    def _unfold(self, account: Account) -> None:
        """Queue the ordinary steps of the calls that have not run."""
        linked, first = self._linked, self._position
        if not first:
            self._arena.release()
        names = _Names(account, dict(zip(linked.results, self.outputs, strict=True)))
        names.tally = self._tally
        names.buffers.update(zip(linked.given, self._given, strict=True))
        for position in range(first):
            call = self._planned[position].call
            arrays = self._tape.arrays(position)[len(call.inputs) :]
            for handle, layout, array in zip(
                self.calls[position].outputs, call.outputs, arrays, strict=False
            ):
                kept = names.results.get(handle)
                names.buffers[handle] = kept or _InArena(self._arena, layout, array)
        steps = [
            step_of(call, planned, names)
            for call, planned in zip(self.calls[first:], self._planned[first:], strict=True)
        ]
        dead = {x for step in steps for x in step.outputs}.difference(self.outputs)
        for offset, step in enumerate(improved(steps, dead, self._plans, eager=True), 1):
            self.queue.insert(offset, step)
        self.pace = Pace(_UNCOUNTED, 0)


class Stretch(LinkedStep):
    """Light calls, one op for each. Results that only they see lie in one arena."""

    def __init__(self, work: CallRange, tape: Tape, registry: Registry, plans: Plans) -> None:
        nbytes = work.linked.arena_bytes
        nbytes = nbytes if nbytes > _LARGE_ARENA else 1 << nbytes.bit_length()
        super().__init__(work, tape, nbytes, registry, plans)
        self._length = len(work.calls)
        self.small = all(map(_is_small, work.planned))
        # The tape counts each call under its own primitive.
        self.pace = Pace(_UNCOUNTED, 0)
        self.pace.quick = all(map(_is_brief, work.planned))

    def _result_holders(self) -> Sequence[Buffer]:
        """The context's peak is that of its tensors, and the rest counts as scratch does."""
        tally = self._tally
        with self._arena.account.pool.lock:
            peak = tally.peak
            try:
                holders = super()._result_holders()
                peak = max(peak, tally.allocated + self._linked.peak_excess)
            finally:
                tally.peak = peak
        return holders

    def _packed_weights(self) -> dict[int, Array | None]:
        packed = {}
        for position, weight, offset in self._linked.packable:
            planned = self._planned[position]
            packing = planned.plan.packing  # type: ignore[union-attr]
            assert packing is not None
            layout = planned.call.inputs[packing.position]
            packed[position] = prepacked(self._given[weight], layout, offset, packing)
        return packed


class RememberedRun(LinkedStep):
    """Calls that the planner has once made into one step, which is this tape's only op."""

    def __init__(
        self, work: CallRange, tape: Tape, run: Run, registry: Registry, plans: Plans
    ) -> None:
        super().__init__(work, tape, run.plan.scratch, registry, plans)
        self._run, self.small, self.pace = run, run.planned.small, run.planned.pace
        if run.donor is not None:  # so that the planner delays no reader of it past this step
            self.targets.append(work.given[run.donor])

    @property
    def name(self) -> str:
        return self._run.planned.name

    @property
    def demand(self) -> int:
        return super().demand if self._run.donor is None else 0

    def _begin(self) -> bool:
        has_begun = super()._begin()
        if has_begun and self._run.donor is not None:  # from here on, nothing can fail
            donor, (result,) = self._given[self._run.donor], self.outputs
            result.array = View(donor, result.layout, 0).array
            result.block, donor.block = donor.block, None
        return has_begun

    def _result_holders(self) -> Sequence[Buffer]:
        donor = self._run.donor
        return super()._result_holders() if donor is None else [self._given[donor]]

    def _packed_weights(self) -> dict[int, Array | None]:
        if self._run.weight is None or (packing := self._run.plan.packing) is None:
            return {}
        weight, layout, offset = self._run.weight
        return {0: prepacked(self._given[weight], layout, offset, packing)}


class _Names(Registry):
    """The handles of a range of calls. Those that outlast it have their buffers already."""

    def __init__(self, account: Account, results: dict[int, Buffer]) -> None:
        super().__init__(account)
        self.results = results

    def create(self, handle: int, layout: Layout) -> Buffer:
        if handle not in self.results:
            return super().create(handle, layout)
        buffer = self.buffers[handle] = self.results[handle]
        buffer.release()
        return buffer


class _InArena(Buffer):
    """A result that a stretch made before it stopped. It keeps the arena alive."""

    __slots__ = ("_arena",)

    def __init__(self, arena: Buffer, layout: Layout, array: Array) -> None:
        super().__init__(arena.account, layout)
        start = array.ctypes.data - arena.array.ctypes.data
        self._arena, self.array = arena, array
        self.block = arena.array[start : start + layout.nbytes]

    def __del__(self) -> None:
        """Its block is not the allocator's."""
