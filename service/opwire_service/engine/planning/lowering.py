"""Turns a program's steps, whose buffers are only names, into a schedule for the device."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense
from opwire_kernels.device import Device
from opwire_kernels.schedule import ARENA, BufferSlice, Schedule, ScheduledOp
from opwire_kernels.table import Plan
from opwire_service.engine.memory.account import Account
from opwire_service.engine.memory.buffers import Buffer, Source
from opwire_service.engine.planning.arena import Arena
from opwire_service.engine.planning.dataflow import held, offset_of
from opwire_service.engine.scheduling.steps import Compute, Step, Write

# A segment ends at this much work, so that a replay can be cancelled and others get their turn.
_SEGMENT_WORK = 2**34
# What a byte that is touched, and the start of an op, cost in multiply-adds.
_BYTE_WORK, _OP_WORK = 4, 2**19
# A larger product keeps the threads busy by itself, and joining it would hold its scratch longer.
_JOINED_WORK = 2**30


class _Call(NamedTuple):
    name: str
    plan: Plan
    inputs: Sequence[Source]
    outputs: Sequence[Source]
    site: int
    work: int = 0


class Lowering:
    """`slots` has the buffer that each slot stands for. All other buffers go in the arena."""

    def __init__(self, slots: dict[Buffer, int], device: Device, account: Account) -> None:
        self._slots = slots
        self._device = device
        self._account = account
        self._arena = Arena(device.alignment)
        self._offsets: dict[Buffer, int] = {}
        # Offsets to give back, once no further op joins those that used them.
        self._done_with: list[int] = []
        self._copies: dict[tuple[Layout, Layout], Plan] = {}
        # Of all the ops, in multiply-adds.
        self.work = 0

    def schedule(self, steps: Sequence[Step]) -> Schedule:
        calls = [call for step in steps for call in self._calls(step)]
        last_use = {
            x.buffer: position
            for position, call in enumerate(calls)
            for x in (*call.inputs, *call.outputs)
        }
        written = {x.buffer for call in calls for x in call.outputs}
        joins = self._joins(calls)
        ops, stops, segment = [], [], 0
        for position, call in enumerate(calls):
            operands = [held(x) for x in (*call.inputs, *call.outputs)]
            packing = call.plan.packing
            packs = packing is not None and operands[packing.position].buffer not in written
            while self._done_with and not joins[position]:
                self._arena.give_back(self._done_with.pop(0))
            op = self._op(call, call.plan if packs else call.plan._replace(packing=None))
            ops.append(op._replace(joins=joins[position]))
            for x in operands:
                if last_use[x.buffer] == position and x.buffer in self._offsets:
                    self._done_with.append(self._offsets.pop(x.buffer))
            work = call.work + _BYTE_WORK * sum(x.layout.nbytes for x in operands)
            self.work += work
            if segment and segment + work > _SEGMENT_WORK:
                stops.append(position)
                segment = 0
            segment += work + _OP_WORK
        packable = [position for position, op in enumerate(ops) if op.plan.packing]
        slots = 1 + len(self._slots)
        return Schedule(ops, slots, self._arena.nbytes, packable, [*stops, len(ops)])

    def _joins(self, calls: Sequence[_Call]) -> list[bool]:
        """Products of one input with several weights share the threads, as one product would."""
        joins, shared, used, written = [], None, set[object](), set[object]()
        for call in calls:
            reads, writes = ({x.buffer for x in side} for side in (call.inputs, call.outputs))
            # Slots may turn out to overlap, so only results in the arena are known to be apart.
            can_join = (
                call.plan.packing and call.work <= _JOINED_WORK and writes.isdisjoint(self._slots)
            )
            left = call.inputs[0].buffer if can_join else None
            is_apart = reads.isdisjoint(written) and writes.isdisjoint(used)
            joins.append(left is not None and left is shared and is_apart)
            if not joins[-1]:
                shared, used, written = left, set(), set()
            used |= reads | writes
            written |= writes
        return joins

    def _calls(self, step: Step) -> Iterator[_Call]:
        if isinstance(step, Write):
            yield from self._copies_of(step)
            return
        assert isinstance(step, Compute)
        assert step.planned.plan is not None
        inputs = step.inputs[: len(step.inputs) - len(step.targets)]
        outputs = step.targets or step.outputs
        yield _Call(step.name, step.planned.plan, inputs, outputs, step.site, step.planned.work)

    def _copies_of(self, write: Write) -> Iterator[_Call]:
        written = {target.buffer for target in write.targets}
        sources = list(write.sources)
        for position, source in enumerate(sources):
            if source.buffer in written:  # every source is read before any target is written
                sources[position] = Buffer(self._account, dense(*held(source).layout.spec))
                yield self._copy(source, sources[position], write)
        for source, target in zip(sources, write.targets, strict=True):
            yield self._copy(source, target, write)

    def _copy(self, source: Source, target: Source, write: Write) -> _Call:
        layouts = (held(source).layout, held(target).layout)
        if layouts not in self._copies:
            self._copies[layouts] = self._device.plan(prims.copy, layouts[:1], layouts[1:], {})
        return _Call(write.name, self._copies[layouts], [source], [target], write.site)

    def _op(self, call: _Call, plan: Plan) -> ScheduledOp:
        inputs, outputs = (tuple(map(self._slice, side)) for side in (call.inputs, call.outputs))
        scratch = None
        if plan.scratch:
            layout = dense(dtypes.uint8, (plan.scratch,))
            scratch = BufferSlice(ARENA, self._arena.take(plan.scratch), layout)
            self._done_with.append(scratch.offset)
        return ScheduledOp(call.name, plan, inputs, outputs, scratch, call.site)

    def _slice(self, source: Source) -> BufferSlice:
        view = held(source)
        buffer, layout = view.buffer, view.layout
        offset = offset_of(view) * layout.dtype.itemsize
        if buffer in self._slots:
            return BufferSlice(self._slots[buffer], offset, layout)
        if buffer not in self._offsets:
            self._offsets[buffer] = self._arena.take(buffer.layout.nbytes)
        return BufferSlice(ARENA, self._offsets[buffer] + offset, layout)
