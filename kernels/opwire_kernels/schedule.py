"""A program as a device sees it: plans, and the buffer slices that each one reads and writes."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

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

    def call(
        self, blocks: Sequence[Any], starts: Sequence[int], over: Callable[..., Array] = array_over
    ) -> None:
        """Run a plan that has no scratch, given a weak reference to each slot's block."""

        def array(x: BufferSlice) -> Array:
            return over(blocks[x.slot](), x.layout, x.first_element(starts[x.slot]))

        out = tuple(map(array, self.outputs))
        self.plan.run(*map(array, self.inputs), out=out if len(out) > 1 else out[0])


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


class ReferenceRunner:
    """Calls the plans one by one. Those of the reference kernels have no scratch or packing."""

    def __init__(self, schedule: Schedule) -> None:
        self._ops = schedule.ops

    def bind(self, blocks: list[Array], starts: list[int], packed: list[Array | None]) -> None:
        self._blocks, self._starts = list(map(weakref.ref, blocks)), starts

    def run(self, first: int, stop: int) -> None:
        for position in range(first, stop):
            try:
                self._ops[position].call(self._blocks, self._starts)
            except Exception as error:
                raise OpError(position) from error
