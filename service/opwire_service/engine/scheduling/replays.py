"""The step that runs a program."""

from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from opwire.prims import dtypes
from opwire.prims.layout import dense
from opwire.wire.errors import InvalidRequestError, LimitError
from opwire.wire.messages import Instruction, NumberedCall, Operand
from opwire_kernels.arrays import Array
from opwire_kernels.schedule import CONSTANTS, BufferSlice, OpError, Runner
from opwire_kernels.streams import Postponed
from opwire_service.engine.memory.account import Account
from opwire_service.engine.memory.allocator import block_size
from opwire_service.engine.memory.buffers import Buffer, Source
from opwire_service.engine.memory.packing import prepacked_weight
from opwire_service.engine.memory.registry import Registry
from opwire_service.engine.planning.instructions import READ_ONLY
from opwire_service.engine.planning.plans import Pace
from opwire_service.engine.planning.programs import Program, require_holds, view_at
from opwire_service.engine.scheduling.overflow import note_overflow
from opwire_service.engine.scheduling.steps import Step

_block_of = attrgetter("block")


class Replay:
    """Takes all its memory, then runs a segment of ops in each turn that its job gives it."""

    # Its job's steps, at whose head it stays until its last turn.
    queue: deque[Step]

    def __init__(
        self,
        instruction: Instruction | NumberedCall,
        registry: Registry,
        flag: Source | None,
        *,
        profiled: bool,
    ) -> None:
        self._arena: Array | None = None
        self._account = registry.account
        handle, *self._operands = instruction.inputs or [b""]
        program = registry.buffer(handle) if isinstance(handle, int) else None
        if not isinstance(program, Program):
            raise InvalidRequestError("a replay's first operand must be the handle of a program")
        self.program = program
        self.name, self.site = "replay", instruction.site
        self._take_arguments(instruction, registry)
        self.outputs = list(map(registry.create, instruction.outputs, program.results))
        self._flag = flag
        self._stepwise = profiled or flag is not None
        self.small = program.small
        in_one_turn = not self._stepwise and len(program.schedule.stops) == 1
        self.pace = program.pace if in_one_turn else Pace(program.pace.usage, 0)
        self._position = self._turn = 0

    def __del__(self) -> None:
        self._give_back()

    def _take_arguments(self, instruction: Instruction | NumberedCall, registry: Registry) -> None:
        program, operands = self.program, self._operands
        slots, results = program.arguments, program.results
        if len(operands) != len(slots) or len(instruction.outputs) != len(results):
            raise InvalidRequestError(
                f"the replay has {len(operands)} operands and {len(instruction.outputs)} output "
                f"handles; expected {len(slots)} and {len(results)}"
            )
        # A buffer or a constant's bytes for each argument, and where in it the slot starts.
        self._arguments: list[Any] = []
        self._starts = [0] * program.schedule.slots
        buffers = []
        for slot, operand in enumerate(operands, program.first_argument):
            held, start = operand if isinstance(operand, tuple) else (operand, 0)
            if isinstance(held, bytes):
                self._arguments.append(held)
                nbytes = len(held)
            else:
                self._arguments.append(buffer := registry.buffer(held))
                buffers.append(buffer)
                nbytes = buffer.layout.nbytes
            size = slots[slot - program.first_argument].size
            if start or size > nbytes:
                require_holds("an argument", nbytes, start, size)
                if start % program.alignments[slot]:
                    raise InvalidRequestError(
                        f"an argument starts at byte {start}; "
                        f"expected a multiple of {program.alignments[slot]}"
                    )
                self._starts[slot] = start
        written = [self._arguments[position] for position in program.written_arguments]
        _require_separate(program, buffers, written)
        self.inputs: Sequence[Source] = [program, *program.captured, *buffers]
        self.targets: Sequence[Buffer] = [*program.captured_targets, *written]

    @property
    def written_operands(self) -> list[Operand]:
        program = self.program
        return [*program.written_handles, *(self._operands[x] for x in program.written_arguments)]

    @property
    def demand(self) -> int:
        results = sum(block_size(layout.nbytes) for layout in self.program.results)
        return results + self.program.arena_bytes + self.program.temporaries

    def run(self, account: Account) -> None:
        program, first = self.program, self._position
        schedule = program.schedule
        if not self._turn:
            self._begin()
        stop = min(first + 1, len(schedule.ops)) if self._stepwise else schedule.stops[self._turn]
        if self._stepwise and first < stop:
            self.name, self.site = schedule.ops[first].name, schedule.ops[first].site
        try:
            self._runner.run(first, stop)
            if self._flag is not None and first < stop:
                self._watch(self._flag, first)
        except OpError as error:
            self._blame(error.position)
            raise _cause_of(error) from None
        self._position, self._turn, self.inputs = stop, self._turn + 1, ()
        if stop < len(schedule.ops):
            self.queue.appendleft(self)
        else:
            program.runners.append(self._runner)
            self._give_back()

    def _watch(self, flag: Source, position: int) -> None:
        op = self.program.schedule.ops[position]
        try:
            note_overflow(flag, map(self._array, op.inputs), map(self._array, op.outputs))
        except MemoryError as error:
            raise OpError(position) from error

    def _begin(self) -> None:
        self._give_back()  # an earlier try may have run out of memory
        program, account = self.program, self._account
        for target in self.targets:
            target.prepare_for_write()
        for output in self.outputs:
            output.allocate()
        arena = account.allocate(program.arena_bytes)
        try:
            account.reserve(program.temporaries)
        except MemoryError:
            account.release(arena)
            raise
        self._arena = arena
        # The runner holds none of these, so they are kept here until the last turn.
        self._blocks: list[Any] = [
            arena,
            program.block,
            *map(_block_of, program.captured),
            *[self._block(x) for x in self._arguments],
            *map(_block_of, self.outputs),
        ]
        self._packed = [
            None
            if (source := known or self._operand(buffer_slice)) is None
            else prepacked_weight(source, packing)
            for packing, buffer_slice, known in program.packings
        ]
        try:
            self._runner: Runner = program.runners.pop()
        except IndexError:
            self._runner = program.device.runner(program.schedule)
        try:
            self._runner.bind(self._blocks, self._starts, self._packed)
        except Postponed:
            program.runners.append(self._runner)
            raise

    def _block(self, argument: Buffer | bytes) -> Array | None:
        if isinstance(argument, Buffer):
            return argument.block
        return self._account.memory.constant(argument, dense(dtypes.uint8, (len(argument),)), 0)

    def _operand(self, buffer_slice: BufferSlice) -> Source | None:
        position = buffer_slice.slot - self.program.first_argument
        held = self.program if buffer_slice.slot == CONSTANTS else self._arguments[position]
        return (
            view_at(held, self._starts[buffer_slice.slot], buffer_slice)
            if isinstance(held, Buffer)
            else None
        )

    def _array(self, buffer_slice: BufferSlice) -> Array:
        start = buffer_slice.first_element(self._starts[buffer_slice.slot])
        return self._account.memory.array_over(
            self._blocks[buffer_slice.slot], buffer_slice.layout, start
        )

    def _blame(self, position: int) -> None:
        """Stand for the op that failed, with only the writes that it kept from happening."""
        program = self.program
        op = program.schedule.ops[position]
        self.name, self.site = op.name, op.site
        pairs = zip(program.written, self.targets, strict=True)
        self.targets = [target for slot, target in pairs if program.last_writes[slot] >= position]
        program.runners.append(self._runner)
        self._give_back()

    def _give_back(self) -> None:
        arena, self._arena = self._arena, None
        if arena is not None:
            self._account.release(arena)
            self._account.unreserve(self.program.temporaries)


def _cause_of(error: OpError) -> BaseException:
    """Taken out of `error`, since a cycle of the two would keep the replay's buffers alive."""
    cause, error.__cause__, error.__context__ = error.__cause__, None, None
    if isinstance(cause, MemoryError):  # the job would try again, and write twice
        return LimitError("the server ran out of memory partway through the program")
    return cause or error


def _require_separate(program: Program, buffers: list[Buffer], written: list[Any]) -> None:
    """The program was planned on the understanding that a write shows in no other slot."""
    if not all(isinstance(x, Buffer) and x.writable for x in written):
        raise InvalidRequestError(READ_ONLY)
    targets = set(written)
    if (
        (targets and sum(map(targets.__contains__, buffers)) > len(targets))
        or not program.captured_set.isdisjoint(targets)
        or not program.captured_targets.keys().isdisjoint(buffers)
    ):
        raise InvalidRequestError(
            "a buffer that the program writes to stands for two of its slots; "
            "define a program that has one slot for it"
        )
