"""The step that runs a stretch of a batch's calls from C.

Results that only the stretch sees lie in one arena, and never become buffers. Whatever goes wrong,
it puts the ordinary steps of its remaining calls in its place, and those report the error.
"""

from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense
from opwire_kernels.arrays import Array
from opwire_kernels.cancellation import check, current_flag
from opwire_kernels.linking import Linked, Tape
from opwire_kernels.schedule import OpError
from opwire_service.engine.memory.account import Account
from opwire_service.engine.memory.allocator import block_size
from opwire_service.engine.memory.buffers import Buffer
from opwire_service.engine.memory.packing import prepacked
from opwire_service.engine.memory.registry import Registry
from opwire_service.engine.planning.instructions import step_of
from opwire_service.engine.planning.planner import improved
from opwire_service.engine.planning.plans import Pace, Planned, Plans, Usage
from opwire_service.engine.scheduling.steps import Step

# A turn on the thread that serves all clients, and on a worker, which then has to wait for the GIL.
_ARRIVAL_SECONDS, _WORKER_SECONDS = 0.001, 0.005
# Smaller arenas are rounded up to a power of two, so that the allocator has one in its cache.
_LARGE_ARENA = 2**18
# Each call is counted under its own primitive.
_UNCOUNTED = Usage()
_block_of, _is_small, _is_brief = attrgetter("block"), attrgetter("small"), attrgetter("brief")


class Stretch:
    """Takes all its memory, then runs some of its calls in each turn that its job gives it."""

    site = 0
    # Its job's steps, at whose head it stays until its last turn.
    queue: deque[Step]

    def __init__(
        self,
        calls: Sequence[Any],
        planned: Sequence[Planned],
        linked: Linked,
        tape: Tape,
        given: list[Buffer],
        registry: Registry,
        plans: Plans,
    ) -> None:
        self.calls, self._planned, self._linked, self._tape = calls, planned, linked, tape
        self._plans, self._tally = plans, registry.tally
        self._given = given
        self.inputs: Sequence[Buffer] = given
        self.targets = list(map(given.__getitem__, linked.written))
        self.outputs = list(map(registry.create, linked.results, linked.layouts))
        self.small = all(map(_is_small, planned))
        self.pace = Pace(_UNCOUNTED, 0)
        self.pace.quick = all(map(_is_brief, planned))
        # Set by its job if an input has failed, or bears an error that its reader has to report.
        self.has_troubled_input = False
        nbytes = linked.arena_bytes
        nbytes = nbytes if nbytes > _LARGE_ARENA else 1 << nbytes.bit_length()
        self._arena = Buffer(registry.account, dense(dtypes.uint8, (block_size(nbytes),)))
        self._position = 0

    @property
    def name(self) -> str:
        return self._planned[min(self._position, len(self._planned) - 1)].name

    @property
    def demand(self) -> int:
        return sum(block_size(x.layout.nbytes) for x in (self._arena, *self.outputs))

    def run(self, account: Account) -> None:
        if not self._position and (self.has_troubled_input or not self._begin()):
            self._arena.release()
            self._unfold(account)
            return
        seconds = _ARRIVAL_SECONDS if current_flag.get() is None else _WORKER_SECONDS
        try:
            self._position = self._tape.run(self._position, len(self.calls), seconds)
        except OpError as error:
            check()
            self._position = error.position
            self._unfold(account)
            return
        if self._position < len(self.calls):
            self.inputs = ()
            self.queue.appendleft(self)

    def _begin(self) -> bool:
        """Whether there is memory for all of it at once."""
        linked, given = self._linked, self._given
        try:
            for target in self.targets:
                target.prepare_for_write()
            for output in (self._arena, *self.outputs):
                output.allocate()
        except MemoryError:
            return False
        blocks = [self._arena.block, *map(_block_of, given), *linked.constants]
        blocks += map(_block_of, self.outputs)
        # The tape does not hold these, and the allocator may let go of them.
        self._packed: list[Array | None] = []
        positions = []
        for position, weight, offset in linked.packable:
            planned = self._planned[position]
            packing = planned.plan.packing  # type: ignore[union-attr]
            assert packing is not None
            layout = planned.call.inputs[packing.position]
            self._packed.append(prepacked(given[weight], layout, offset, packing))
            positions.append(position)
        self._tape.bind(blocks, [], positions, self._packed)
        return True

    def _unfold(self, account: Account) -> None:
        """Queue the ordinary steps of the calls that have not run."""
        linked, first = self._linked, self._position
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


class _Names(Registry):
    """The handles of a stretch. Those that outlast it have their buffers already."""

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
