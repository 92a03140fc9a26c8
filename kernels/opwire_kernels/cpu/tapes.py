"""Runs programs and stretches of calls from C, with csrc/replay/.

A routine's plan is called from Python the first time, and recorded the second. One that cannot be
recorded is always called from Python, and the tape goes on in C after it.
"""

import math
import sys
from collections.abc import Sequence
from functools import partial
from time import perf_counter_ns
from typing import Any

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense
from opwire_kernels.arrays import Array
from opwire_kernels.cpu import native
from opwire_kernels.linking import Linked
from opwire_kernels.recording import record
from opwire_kernels.schedule import ARENA, BufferSlice, OpError, Schedule, ScheduledOp
from opwire_kernels.table import Plan, plan_call

# A plan that takes more than this from NumPy does its work there, so no recording is tried.
_MOST_TEMPORARIES = 64 * 1024
_NO_SCRATCH = BufferSlice(ARENA, 0, dense(dtypes.uint8, (0,)))


class Routine(native.Routine):  # type: ignore[misc]
    __slots__ = ("_constants", "_counts", "_inputs", "_operands", "_plan", "_runs", "packed_bytes")

    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[Layout],
        outputs: Sequence[Layout],
        counts: Array | None = None,
        targets: int = 0,
    ) -> None:
        self._plan, self._counts = plan, counts
        self._inputs, self._operands = len(inputs), (*inputs, *outputs)
        self.packed_bytes = plan.packing.nbytes if plan.packing else 0
        # How often Python has run it without a prepacked weight, and with one.
        self._runs = [0, 0]
        self._constants: list[object] = []
        forms = tuple(map(_form, self._operands))
        packed = plan.packing.position if plan.packing else -1
        super().__init__(forms, len(inputs), plan.scratch, packed, targets, counts)

    def run_from_python(self, arrays: list[Array], is_packed: bool) -> None:
        began = perf_counter_ns()
        self._call(is_packed, arrays)
        self._runs[is_packed] += 1
        if self._runs[is_packed] == 2 and self._plan.temporaries <= _MOST_TEMPORARIES:
            self.record(is_packed)
        if (counts := self._counts) is not None:
            counts[0] += 1
            counts[1] += perf_counter_ns() - began

    def _call(self, is_packed: bool, arrays: list[Any]) -> None:
        plan, count = self._plan, self._inputs
        run = plan.packing.run if is_packed and plan.packing else plan.run
        outputs = arrays[count : len(self._operands)]
        out = outputs[0] if len(outputs) == 1 else tuple(outputs)
        if plan.scratch:
            run(*arrays[:count], out=out, scratch=arrays[-1])
        else:
            run(*arrays[:count], out=out)

    def record(self, is_packed: bool) -> bool:
        """Returns whether the plan could be recorded."""
        operands = [*self._operands, dense(dtypes.uint8, (self._plan.scratch,))]
        if is_packed and (packing := self._plan.packing):
            operands[packing.position] = dense(dtypes.uint8, (packing.nbytes,))
        if recording := record(partial(self._call, is_packed), operands):
            self._constants += recording.constants
            places = np.array(recording.places, np.int64).tobytes()
            self.keep(is_packed, tuple(recording.launches), places)
        return recording is not None


def _form(x: Layout) -> tuple[object, ...]:
    """As csrc/replay/routine.c reads it."""
    size = x.dtype.itemsize
    return x, x.dtype, x.shape, x.strides, size, x.lowest * size, x.size and (x.highest + 1) * size


class Tape:
    def __init__(
        self, routines: Sequence[Any], places: bytes, slots: int, joins: bytes = b""
    ) -> None:
        self._routines: tuple[Routine, ...] = tuple(routines)
        self._tape = native.Tape(self._routines, places, slots, joins)
        self.bind = self._tape.bind

    def run(self, first: int, stop: int, seconds: float) -> int:
        deadline = perf_counter_ns() + 1e9 * seconds
        try:
            while True:
                ended: tuple[int, bool] = self._tape.run(first, stop, seconds)
                first, is_for_python = ended
                if not is_for_python:
                    return first
                routine = self._routines[first]
                routine.run_from_python(*self._tape.arrays(first, routine.packed_bytes))
                first += 1
                seconds = (deadline - perf_counter_ns()) / 1e9
        except Exception as error:
            raise OpError(first) from error

    def arrays(self, position: int) -> list[Array]:
        arrays: list[Array] = self._tape.arrays(position, 0)[0]
        return arrays


class TapeRunner:
    """Runs a program's schedule."""

    def __init__(self, schedule: Schedule) -> None:
        self._packable = schedule.packable
        known: dict[object, Routine] = {}
        routines = [_routine_of(op, known) for op in schedule.ops]
        places = [
            (x.slot, x.offset)
            for op in schedule.ops
            for x in (*op.inputs, *op.outputs, op.scratch or _NO_SCRATCH)
        ]
        joins = bytes(op.joins for op in schedule.ops)
        self._tape = Tape(routines, np.array(places, np.int64).tobytes(), schedule.slots, joins)

    def bind(self, blocks: list[Array], starts: list[int], packed: list[Array | None]) -> None:
        self._tape.bind(blocks, starts, self._packable, packed)

    def run(self, first: int, stop: int) -> None:
        self._tape.run(first, stop, math.inf)


def _routine_of(op: ScheduledOp, known: dict[object, Routine]) -> Routine:
    inputs, outputs = (tuple(x.layout for x in side) for side in (op.inputs, op.outputs))
    key = (id(op.plan.run), op.plan.packing is None, inputs, outputs)
    if key not in known:
        known[key] = Routine(op.plan, inputs, outputs)
    return known[key]


class CpuLinker:
    last_uses, tape = staticmethod(native.last_uses), staticmethod(Tape)

    def routine(
        self,
        plan: Plan | None,
        inputs: Sequence[Layout],
        outputs: Sequence[Layout],
        counts: Array | None,
    ) -> Routine:
        targets = len(inputs) // 2 if plan is None else 0
        return Routine(plan or _writes(inputs), inputs, outputs, counts, targets)

    def link(
        self,
        calls: Sequence[Any],
        routines: Sequence[object],
        first: int,
        stop: int,
        freed: set[int],
        last_uses: dict[int, int],
        most_bytes: int,
    ) -> Linked:
        found = native.link(calls, routines, first, stop, freed, last_uses, most_bytes)
        if isinstance(found, int):
            # More results outlast a shorter range, so it has to be linked afresh.
            found = native.link(calls, routines, first, found, freed, last_uses, sys.maxsize)
        return Linked(*found)


def _writes(layouts: Sequence[Layout]) -> Plan:
    half = len(layouts) // 2

    def run(*arrays: Array, out: object) -> None:
        for k in range(half):
            target, source = arrays[k], arrays[half + k]
            if type(target) is np.ndarray:
                target[...] = source
            else:  # a copy is worth planning only for a recording
                copy = plan_call(prims.copy, [layouts[half + k]], (layouts[k],), {})
                copy.run(source, out=target)

    return Plan(run)
