"""Replays a program's schedule as CUDA graphs.

A graph holds addresses. So the few moves that touch a slot which has been seen to move, such as an
argument or a result, are launched one by one, between the graphs of all the others.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, count, groupby
from operator import add, ne

import cupy

from opwire_kernels.arrays import Array
from opwire_kernels.cuda.blocks import addresses, array_over
from opwire_kernels.cuda.lanes import CudaLane, current_lane, raising_memory_error
from opwire_kernels.cuda.recipes import Launches
from opwire_kernels.schedule import ARENA, Move, MoveError, Place, Schedule

# Graphs are kept for this many pairs of a lane and an arena.
_KEPT = 4

# For each stretch, by its first move, what to call in turn.
_Stretches = dict[int, list[Callable[["GraphRunner"], object]]]


def _places(move: Move) -> tuple[Place, ...]:
    return (*move.inputs, *move.outputs, *([move.scratch] if move.scratch else []))


class GraphRunner:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        runs = [move.plan.run for move in schedule.moves]
        # None for a move that runs on CuPy or on the host.
        self._launches = [run if isinstance(run, Launches) else None for run in runs]
        self._waits = any(x is None or x.waits or x.checks for x in self._launches)
        self._places = list(map(_places, schedule.moves))
        self._addresses: list[int] = []
        self._moving: set[int] = set()
        # None for a key that has been seen once.
        self._captured: dict[object, _Stretches | None] = {}
        self._stretches: _Stretches | None = None
        self._unchecked = False

    def bind(
        self, blocks: Sequence[Array], starts: Sequence[int], packed: Sequence[Array | None]
    ) -> None:
        lane = self._lane = current_lane()
        found = list(map(add, addresses(blocks, lane), starts))
        moved = set(compress(count(), map(ne, found, self._addresses))) - {ARENA}
        key = (lane, found[ARENA], lane.tf32)
        is_ready = moved <= self._moving and self._captured.get(key)
        if self._waits or not is_ready or len(self._schedule.stops) > 1:
            lane.require_time()
        if not moved <= self._moving:
            self._moving |= moved
            self._captured = dict.fromkeys(self._captured)
        self._addresses, self._starts = found, starts
        self._blocks, self._serial = list(map(weakref.ref, blocks)), lane.serial
        # The first replay compiles the kernels, which cannot be done during a capture.
        self._stretches = self._captured.pop(key) or {} if key in self._captured else None
        self._captured[key] = self._stretches
        if len(self._captured) > _KEPT:
            del self._captured[next(iter(self._captured))]

    def run(self, first: int, stop: int) -> None:
        if self._stretches is None or stop - first < 2:
            calls = self._one_by_one(range(first, stop))
        elif not (calls := self._stretches.get(first, [])):
            calls = self._stretches[first] = self._capture(first, stop)
        try:
            for call in calls:
                call(self)
        finally:
            self._note_uses()
        self._raise_any_fault()

    def _note_uses(self) -> None:
        """Once the lane has been waited for, the blocks seem idle to whoever wants them next."""
        lane = self._lane
        if lane.serial != self._serial:
            self._serial = lane.serial
            addresses([block() for block in self._blocks], lane)

    @staticmethod
    def _one_by_one(positions: Sequence[int]) -> list[Callable[["GraphRunner"], object]]:
        # Unbound, since a cycle would keep the graphs until the collector came.
        return [partial(GraphRunner._run_move, position=position) for position in positions]

    def _is_fixed(self, position: int) -> bool:
        launches = self._launches[position]
        if launches is None or launches.waits or not launches.has_run:
            return False
        return self._moving.isdisjoint(place.slot for place in self._places[position])

    def _capture(self, first: int, stop: int) -> list[Callable[["GraphRunner"], object]]:
        calls: list[Callable[[GraphRunner], object]] = []
        for is_fixed, group in groupby(range(first, stop), self._is_fixed):
            positions = list(group)
            if not is_fixed or len(positions) == 1:
                calls += self._one_by_one(positions)
                continue
            try:
                graph = self._record(positions)
            except Exception as error:
                raise MoveError(first) from error
            checks = any(x and x.checks for x in self._launches[positions[0] : positions[-1] + 1])
            calls.append(
                partial(GraphRunner._run_graph, position=positions[0], graph=graph, checks=checks)
            )
        return calls

    @raising_memory_error()
    def _record(self, positions: Sequence[int]) -> cupy.cuda.Graph:
        # Other threads free blocks on the lane's own stream, which would join the graph.
        recorder = copy.copy(self._lane)
        recorder.stream = cupy.cuda.Stream(non_blocking=True)
        recorder.stream.begin_capture()
        try:
            for position in positions:
                self._launch(position, recorder)
        finally:
            graph = recorder.stream.end_capture()
        return graph

    def _run_graph(self, position: int, graph: cupy.cuda.Graph, checks: bool) -> None:
        self._unchecked |= checks
        try:
            graph.launch(self._lane.stream)
        except Exception as error:
            self._raise_any_fault()
            raise MoveError(position) from error

    def _run_move(self, position: int) -> None:
        if (launches := self._launches[position]) is None:
            self._raise_any_fault()  # only our own kernels hold back after one
        try:
            if launches is None:
                self._run_plan(self._schedule.moves[position])
            else:
                self._unchecked |= launches.checks
                self._launch(position, self._lane)
        except Exception as error:
            self._raise_any_fault()
            raise MoveError(position) from error

    def _launch(self, position: int, lane: CudaLane) -> None:
        launches, lane.move = self._launches[position], position
        assert launches is not None
        launches.launch(lane, [self._addresses[x.slot] + x.offset for x in self._places[position]])

    def _run_plan(self, move: Move) -> None:
        def array(place: Place) -> Array:
            start = (self._starts[place.slot] + place.offset) // place.layout.dtype.itemsize
            return array_over(self._blocks[place.slot](), place.layout, start)

        out = tuple(map(array, move.outputs))
        move.plan.run(*map(array, move.inputs), out=out if len(out) > 1 else out[0])

    def _raise_any_fault(self) -> None:
        if self._unchecked:
            self._unchecked = False
            self._lane.wait()
            if report := self._lane.fault.take(self._lane.stream):
                raise MoveError(report.move) from report.error()
