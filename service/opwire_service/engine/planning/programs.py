"""Checks and plans a program once, so that each replay only has to give it memory."""

from collections.abc import Sequence

import numpy as np

from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense
from opwire.wire.errors import InvalidRequestError, LimitError, OutOfMemoryError
from opwire.wire.messages import (
    MAX_PROGRAM_OPERANDS,
    MAX_TENSORS,
    Definition,
    NumberedCall,
    Operand,
    Slot,
)
from opwire_kernels.schedule import CONSTANTS, BufferSlice, Runner
from opwire_service.engine.memory.account import BOOKKEEPING_BYTES, Account
from opwire_service.engine.memory.allocator import block_size
from opwire_service.engine.memory.buffers import Buffer, Constant, Source, View
from opwire_service.engine.memory.registry import Registry
from opwire_service.engine.planning.instructions import READ_ONLY, step_of
from opwire_service.engine.planning.lowering import Lowering
from opwire_service.engine.planning.planner import improved
from opwire_service.engine.planning.plans import PLAN_BYTES, Pace, Planned, Plans, Usage
from opwire_service.engine.planning.signatures import REPLAY
from opwire_service.engine.scheduling.steps import Step

_FIRST_CAPTURED = CONSTANTS + 1
_WIDEST_ITEM = 16
# About what the objects of an op take.
_OP_BYTES = 1024
_LEAST_ALLOWANCE = 64 * 2**20
# From this size on, no tensor's block is an odd multiple of a device's alignment.
_LEAST_ARENA = 16384
# A replay of a few small steps is small too.
_FEW_STEPS = 8
# One of up to this much work may run on arrival, once it has been seen to be quick.
_QUICK_WORK = 2**31


class _Constants(Buffer):
    __slots__ = ()

    writable = False


class _Names(Registry):
    """The handles inside a program. Its buffers never get memory."""

    def __init__(self, account: Account) -> None:
        super().__init__(account)
        self.constants = _Constants(account, _bytes(2**47))
        self.data = bytearray()
        self._starts: dict[bytes, int] = {}

    def declare(self, slots: Sequence[Slot]) -> list[Buffer]:
        return [self.create(slot.handle, _bytes(slot.size)) for slot in slots]

    def resolve(self, operand: Operand, layout: Layout) -> Source:
        source = super().resolve(operand, layout)
        if not isinstance(source, Constant):
            return source
        if source.data not in self._starts:
            self._starts[source.data] = len(self.data)
            self.data += source.data + bytes(-len(source.data) % _WIDEST_ITEM)
        offset = operand[1] if isinstance(operand, tuple) else 0
        start = self._starts[source.data] // layout.dtype.itemsize
        return View(self.constants, layout, start + offset)


class Program(Buffer):
    """A checked and planned definition. As a buffer, it holds its constants.

    So it is named, freed, ordered between streams and marked as failed as any buffer is.
    """

    writable = False

    def __init__(
        self,
        definition: Definition,
        plans: Plans,
        account: Account,
        *,
        watched: bool,
    ) -> None:
        """A `watched` program keeps every intermediate result, so that overflow can be seen."""
        super().__init__(account, _bytes(0))
        self._reserved = 0
        self.device, self._handle = plans.device, definition.handle
        self.captured_slots, self.arguments = definition.captured, definition.arguments
        self.first_argument = _FIRST_CAPTURED + len(definition.captured)
        names = _Names(account)
        given = [names.constants, *names.declare([*definition.captured, *definition.arguments])]
        steps = _checked_steps(definition, names, plans)
        results = [names.buffer(handle) for handle in definition.results]
        slots = {buffer: slot for slot, buffer in enumerate([*given, *results], CONSTANTS)}
        if len(slots) < len(given) + len(results):
            raise InvalidRequestError("`results` must name outputs of instructions, each once")
        # The given slots that the program writes to.
        self.written = sorted(
            {slots[x.buffer] for step in steps for x in step.targets if x.buffer in slots}
            & {slots[buffer] for buffer in given}
        )
        self.small = len(steps) <= _FEW_STEPS and all(step.small for step in steps)
        if not watched:
            steps = improved(steps, set(names.buffers.values()) - slots.keys(), plans, eager=False)
        lowering = Lowering(slots, self.device, account)
        self.schedule = lowering.schedule(steps)
        self.results = [buffer.layout for buffer in results]
        self.layout, self._data = _bytes(len(names.data)), names.data
        quick_seconds = min((step.pace.quick_seconds for step in steps), default=0)
        self.pace = Pace(plans.usage["replay"], quick_seconds * (lowering.work <= _QUICK_WORK))
        self._survey()
        # Those that no replay is using. Streams may replay one program side by side.
        self.runners: list[Runner] = [self.device.runner(self.schedule)]

    def __del__(self) -> None:
        super().__del__()
        self.account.unreserve(self._reserved)

    def _survey(self) -> None:
        schedule = self.schedule
        # For each slot, the widest element that is read in it, and the last op that writes it.
        self.alignments = [1] * schedule.slots
        self.last_writes = [-1] * schedule.slots
        for position, op in enumerate(schedule.ops):
            for slot, _, layout in (*op.inputs, *op.outputs):
                self.alignments[slot] = max(self.alignments[slot], layout.dtype.itemsize)
            for buffer_slice in op.outputs:
                self.last_writes[buffer_slice.slot] = position
        plans = {id(op.plan.run): op.plan for op in schedule.ops}.values()
        self.temporaries = max((plan.temporaries for plan in plans), default=0)
        self._bookkeeping = (
            BOOKKEEPING_BYTES * schedule.slots
            + sum(_OP_BYTES * (1 + len(op.inputs) // 8) for op in schedule.ops)
            + sum(PLAN_BYTES + plan.tables for plan in plans)
        )
        # No tensor takes a block of this size, so the allocator hands the same one back each time.
        self.arena_bytes = block_size(max(schedule.arena_bytes, _LEAST_ARENA))
        self.arena_bytes += self.device.alignment

    def enter(self, registry: Registry) -> None:
        """Take its handle, and the captured buffers, which then last as long as it does."""
        if self._handle in registry.buffers:
            raise InvalidRequestError(f"handle {self._handle} is in use; a program needs a new one")
        self.captured = [registry.buffer(slot.handle) for slot in self.captured_slots]
        for slot, buffer in zip(self.captured_slots, self.captured, strict=True):
            require_holds(f"captured handle {slot.handle}", buffer.layout.nbytes, 0, slot.size)
        self.captured_set = frozenset(self.captured)
        positions = [slot - _FIRST_CAPTURED for slot in self.written if slot < self.first_argument]
        self.captured_targets = dict.fromkeys(self.captured[position] for position in positions)
        if not all(buffer.writable for buffer in self.captured_targets):
            raise InvalidRequestError(READ_ONLY)
        self.captured_handles = [slot.handle for slot in self.captured_slots]
        self.written_handles = [self.captured_handles[position] for position in positions]
        self.written_arguments = [x - self.first_argument for x in self.written[len(positions) :]]
        # For each packable op: its packing, its operand's slice, and that operand if it is known.
        self.packings = []
        for position in self.schedule.packable:
            op = self.schedule.ops[position]
            packing = op.plan.packing
            assert packing is not None
            buffer_slice = op.inputs[packing.position]
            is_captured = _FIRST_CAPTURED <= buffer_slice.slot < self.first_argument
            source = (
                view_at(self.captured[buffer_slice.slot - _FIRST_CAPTURED], 0, buffer_slice)
                if is_captured
                else None
            )
            self.packings.append((packing, buffer_slice, source))
        registry.buffers[self._handle] = self
        registry.programs.add(self)

    def take_memory(self) -> None:
        self.account.memory.write(self.allocate(), np.frombuffer(self._data, np.uint8))
        self.account.reserve(self._bookkeeping)
        self._reserved, self._data = self._bookkeeping, bytearray()


class Define:
    """The step that takes the memory which a program holds for as long as it lives."""

    name = "define"
    small = False
    site = 0
    demand = 0
    pace = Pace(Usage(), 0)
    inputs = targets = ()

    def __init__(self, program: Program) -> None:
        self.outputs = (program,)

    def run(self, account: Account) -> None:
        self.outputs[0].take_memory()


def view_at(buffer: Buffer, start: int, buffer_slice: BufferSlice) -> View:
    return View(buffer, buffer_slice.layout, buffer_slice.first_element(start))


def require_holds(name: str, nbytes: int, start: int, size: int) -> None:
    if start < 0 or start + size > nbytes:
        raise InvalidRequestError(
            f"{name} has {nbytes} bytes; the program expects {size} of them from byte {start}"
        )


def _checked_steps(definition: Definition, names: _Names, plans: Plans) -> list[Step]:
    slots = len(definition.captured) + len(definition.arguments) + len(definition.results)
    operands = sum(len(inputs) for _, inputs, _, _ in definition.instructions)
    if slots > MAX_TENSORS or operands > MAX_PROGRAM_OPERANDS:
        raise LimitError(
            f"the program has {slots} tensors that go in or out, and {operands} operands; "
            f"the most are {MAX_TENSORS} and {MAX_PROGRAM_OPERANDS}"
        )
    # The cache may be too small to keep them all.
    planned: list[Planned] = []
    room = max(names.account.limit, _LEAST_ALLOWANCE)
    for signature in map(bytes, definition.signatures):
        if signature == REPLAY:
            raise InvalidRequestError("a program's signature is null; expected a primitive's")
        planned.append(plans[signature])
        room -= planned[-1].cached_bytes
        if room < 0:
            raise OutOfMemoryError("the program's plans alone would fill the quota")
    steps = []
    for number, inputs, outputs, site in definition.instructions:
        if number >= len(definition.signatures):
            raise InvalidRequestError(f"the program has no signature {number}")
        steps.append(step_of(NumberedCall(number, inputs, outputs, site), planned[number], names))
    return steps


def _bytes(size: int) -> Layout:
    return dense(dtypes.uint8, (size,))
