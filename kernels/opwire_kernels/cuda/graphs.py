"""Replays a program's schedule as CUDA graphs.

A graph holds addresses. So the few ops that touch a slot which has been seen to shift, such as an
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
from opwire_kernels.cuda.recipes import Launches
from opwire_kernels.cuda.streams import CudaStream, current_stream, raising_memory_error
from opwire_kernels.schedule import ARENA, BufferSlice, OpError, Schedule, ScheduledOp

# Graphs are kept for this many pairs of a stream and an arena.
_KEPT = 4

# For each segment, by its first op, what to call in turn.
_Segments = dict[int, list[Callable[["GraphRunner"], object]]]


def _slices(op: ScheduledOp) -> tuple[BufferSlice, ...]:
    return (*op.inputs, *op.outputs, *([op.scratch] if op.scratch else []))


class GraphRunner:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        runs = [op.plan.run for op in schedule.ops]
        # None for an op that runs on CuPy or on the host.
        self._launches = [run if isinstance(run, Launches) else None for run in runs]
        self._waits = any(x is None or x.waits or x.checks for x in self._launches)
        self._slices = list(map(_slices, schedule.ops))
        self._addresses: list[int] = []
        self._moving: set[int] = set()
        # None for a key that has been seen once.
        self._captured: dict[object, _Segments | None] = {}
        self._segments: _Segments | None = None
        self._unchecked = False

    def bind(
        self, blocks: Sequence[Array], starts: Sequence[int], packed: Sequence[Array | None]
    ) -> None:
        stream = self._stream = current_stream()
        found = list(map(add, addresses(blocks, stream), starts))
        moved = set(compress(count(), map(ne, found, self._addresses))) - {ARENA}
        key = (stream, found[ARENA], stream.tf32)
        is_ready = moved <= self._moving and self._captured.get(key)
        if self._waits or not is_ready or len(self._schedule.stops) > 1:
            stream.require_time()
        if not moved <= self._moving:
            self._moving |= moved
            self._captured = dict.fromkeys(self._captured)
        self._addresses, self._starts = found, starts
        self._blocks, self._serial = list(map(weakref.ref, blocks)), stream.serial
        # The first replay compiles the kernels, which cannot be done during a capture.
        self._segments = self._captured.pop(key) or {} if key in self._captured else None
        self._captured[key] = self._segments
        if len(self._captured) > _KEPT:
            del self._captured[next(iter(self._captured))]

    def run(self, first: int, stop: int) -> None:
        if self._segments is None or stop - first < 2:
            calls = self._one_by_one(range(first, stop))
        elif not (calls := self._segments.get(first, [])):
            calls = self._segments[first] = self._capture(first, stop)
        try:
            for call in calls:
                call(self)
        finally:
            self._note_uses()
        self._raise_any_fault()

    def _note_uses(self) -> None:
        """Once the stream has been waited for, the blocks seem idle to whoever wants them next."""
        stream = self._stream
        if stream.serial != self._serial:
            self._serial = stream.serial
            addresses([block() for block in self._blocks], stream)

    @staticmethod
    def _one_by_one(positions: Sequence[int]) -> list[Callable[["GraphRunner"], object]]:
        # Unbound, since a cycle would keep the graphs until the collector came.
        return [partial(GraphRunner._run_op, position=position) for position in positions]

    def _is_fixed(self, position: int) -> bool:
        launches = self._launches[position]
        if launches is None or launches.waits or not launches.has_run:
            return False
        return self._moving.isdisjoint(buffer_slice.slot for buffer_slice in self._slices[position])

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
                raise OpError(first) from error
            checks = any(x and x.checks for x in self._launches[positions[0] : positions[-1] + 1])
            calls.append(
                partial(GraphRunner._run_graph, position=positions[0], graph=graph, checks=checks)
            )
        return calls

    @raising_memory_error()
    def _record(self, positions: Sequence[int]) -> cupy.cuda.Graph:
        # Other threads free blocks on the stream itself, which would join the graph.
        recorder = copy.copy(self._stream)
        recorder.raw = cupy.cuda.Stream(non_blocking=True)
        recorder.raw.begin_capture()
        try:
            for position in positions:
                self._launch(position, recorder)
        finally:
            graph = recorder.raw.end_capture()
        return graph

    def _run_graph(self, position: int, graph: cupy.cuda.Graph, checks: bool) -> None:
        self._unchecked |= checks
        try:
            graph.launch(self._stream.raw)
        except Exception as error:
            self._raise_any_fault()
            raise OpError(position) from error

    def _run_op(self, position: int) -> None:
        if (launches := self._launches[position]) is None:
            self._raise_any_fault()  # only our own kernels hold back after one
        try:
            if launches is None:
                self._schedule.ops[position].call(self._blocks, self._starts, array_over)
            else:
                self._unchecked |= launches.checks
                self._launch(position, self._stream)
        except Exception as error:
            self._raise_any_fault()
            raise OpError(position) from error

    def _launch(self, position: int, stream: CudaStream) -> None:
        launches, stream.op = self._launches[position], position
        assert launches is not None
        launches.launch(
            stream, [self._addresses[x.slot] + x.offset for x in self._slices[position]]
        )

    def _raise_any_fault(self) -> None:
        if self._unchecked:
            self._unchecked = False
            self._stream.wait()
            if report := self._stream.fault.take(self._stream.raw):
                raise OpError(report.op) from report.error()
