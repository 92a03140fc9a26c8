"""A program as a device sees it: plans, and the buffer slices that each one reads and writes."""

import weakref
from collections.abc import Callable, Sequence
from itertools import compress, count
from operator import is_not, itemgetter, length_hint, ne
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np

from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array, array_over
from opwire_kernels.table import Plan

# The slots that come before a program's captured tensors, its arguments and its results.
ARENA, CONSTANTS = 0, 1


class BufferSlice(NamedTuple):
    """A view of a slot. `offset` counts bytes from the slot's start."""

    slot: int
    offset: int
    layout: Layout

    def array(self, block: Array, start: int) -> Array:
        """Its elements, when the slot begins `start` bytes into `block`."""
        return array_over(block, self.layout, self.first_element(start))

    def first_element(self, start: int) -> int:
        """Its offset in elements, when the slot begins `start` bytes into its block."""
        return (start + self.offset) // self.layout.dtype.itemsize


class ScheduledOp(NamedTuple):
    """One run of a plan. It keeps `packing` only if the program never writes to that input."""

    name: str
    plan: Plan
    inputs: tuple[BufferSlice, ...]
    outputs: tuple[BufferSlice, ...]
    scratch: BufferSlice | None
    site: int
    # Whether it may run at the same time as the op before it, and those that that one joins.
    joins: bool = False


class Schedule(NamedTuple):
    ops: list[ScheduledOp]
    slots: int
    # The arena holds every intermediate result and all scratch. Nothing in it outlasts a replay.
    arena_bytes: int
    # The positions of the ops whose plans have a packing.
    packable: list[int]
    # Where each segment of ops ends. A replay runs a segment at a time, or else an op at a time.
    stops: list[int]


class OpError(Exception):
    """The op at `position` raised this error's cause. No later one has run."""

    def __init__(self, position: int) -> None:
        self.position = position


class Runner(Protocol):
    """Runs one replay of a schedule at a time. It keeps no block alive."""

    def bind(self, blocks: list[Array], starts: list[int], packed: list[Array | None]) -> None:
        """Give each slot a uint8 block and a start in it, and each packable op its form.

        The caller holds all of them until its last call of `run`.
        """

    def run(self, first: int, stop: int) -> None:
        """Run the ops from `first` up to `stop`. Raises `OpError`."""


class HostRunner:
    """Calls the plans on arrays that it makes again only for the slots that have moved."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._numbers: dict[BufferSlice, int] = {}
        self._calls = [self._call(op) for op in schedule.ops]
        self._slices: list[list[tuple[int, BufferSlice]]] = [[] for _ in range(schedule.slots)]
        for buffer_slice, number in self._numbers.items():
            self._slices[buffer_slice.slot].append((number, buffer_slice))
        # An array for each buffer slice, then one for each prepacked weight.
        self._arrays: list[Any] = [None] * (len(self._numbers) + len(schedule.packable))
        self._blocks: list[object] = [None] * schedule.slots
        self._starts = [0] * schedule.slots
        self._packed: list[object] = [None] * len(schedule.packable)

    def bind(
        self, blocks: Sequence[Array], starts: Sequence[int], packed: Sequence[Array | None]
    ) -> None:
        # While a block lives, it has one weak reference, so comparing those compares the blocks.
        references: list[object] = list(map(weakref.ref, blocks))
        moved = set(compress(count(), map(is_not, references, self._blocks)))
        if starts != self._starts:
            moved.update(compress(count(), map(ne, starts, self._starts)))
        for slot in moved:
            self._blocks[slot] = None
            block = _borrowed(blocks[slot])
            for number, buffer_slice in self._slices[slot]:
                self._arrays[number] = buffer_slice.array(block, starts[slot])
        self._blocks, self._starts = references, list(starts)
        for number, form in enumerate(packed):
            reference = None if form is None else weakref.ref(form)
            if reference is not self._packed[number]:
                self._use_form(number, form)
                self._packed[number] = reference

    def run(self, first: int, stop: int) -> None:
        arrays, calls = self._arrays, iter(self._calls[first:stop])
        try:
            for run, inputs, out, scratch in calls:
                if scratch is None:
                    run(*inputs(arrays), out=out(arrays))
                else:
                    run(*inputs(arrays), out=out(arrays), scratch=arrays[scratch])
        except Exception as error:
            raise OpError(stop - 1 - length_hint(calls)) from error

    def _use_form(self, number: int, form: Array | None) -> None:
        position, entry = self._schedule.packable[number], len(self._numbers) + number
        self._arrays[entry] = None if form is None else _borrowed(form)
        self._calls[position] = self._call(
            self._schedule.ops[position], None if form is None else entry
        )

    def _call(self, op: ScheduledOp, form: int | None = None) -> tuple[Any, Any, Any, int | None]:
        """What to run, what picks its inputs and its `out` among the arrays, and its scratch."""
        run, inputs = op.plan.run, list(map(self._number, op.inputs))
        if form is not None and (packing := op.plan.packing):
            run, inputs[packing.position] = packing.run, form
        outputs = list(map(self._number, op.outputs))
        out = itemgetter(*outputs) if outputs else _picker(outputs)
        return run, _picker(inputs), out, op.scratch and self._number(op.scratch)

    def _number(self, buffer_slice: BufferSlice) -> int:
        return self._numbers.setdefault(buffer_slice, len(self._numbers))


def _picker(numbers: list[int]) -> Callable[[list[Any]], Any]:
    """An `itemgetter` that gives a sequence however few the numbers are."""
    if len(numbers) > 1:
        return itemgetter(*numbers)
    return itemgetter(slice(numbers[0], numbers[0] + 1) if numbers else slice(0))


def _borrowed(block: Array) -> Array:
    """The same memory, but not kept alive: a block that is freed must go back to the host."""
    return np.asarray(SimpleNamespace(__array_interface__=block.__array_interface__))
