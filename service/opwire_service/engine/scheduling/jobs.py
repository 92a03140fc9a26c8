"""A job is one admitted batch; a stream is a queue of jobs."""

import logging
import threading
import traceback
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from functools import cached_property
from time import perf_counter
from typing import NamedTuple

import numpy as np

from opwire.wire import errors
from opwire.wire.messages import NULL_SIGNATURES, Batch, Failure, Operand, Timing
from opwire_kernels.cancellation import Flag, current_flag
from opwire_kernels.streams import DeviceStream, Event, Postponed
from opwire_service.engine.memory.account import Account
from opwire_service.engine.memory.buffers import PendingError
from opwire_service.engine.scheduling.linked import LinkedStep, Stretch
from opwire_service.engine.scheduling.replays import Replay
from opwire_service.engine.scheduling.steps import Step, mark_failed

log = logging.getLogger("opwire")

_ERROR_OF_KERNEL: dict[type[Exception], type[errors.OpwireError]] = {
    errors.LimitError: errors.LimitError,
    MemoryError: errors.OutOfMemoryError,
    IndexError: errors.IndexOutOfRangeError,
    np.linalg.LinAlgError: errors.LinAlgError,
    ValueError: errors.InvalidValueError,
}
_CANCELLED = Failure(errors.OpwireError.code, "the call that makes this tensor was cancelled")
_OF_REPLAYS = (None, *NULL_SIGNATURES)
# Decides whether a step ended first, or was abandoned first.
_parting = threading.Lock()


class Abandoned(BaseException):
    """Ends a worker whose job has gone on without it."""


class Running(NamedTuple):
    """An operator that is running. Its seconds are not yet in the tenant's usage."""

    name: str
    seconds: float


class Progress(Enum):
    FINISHED = auto()
    PAUSED = auto()
    # Out of memory, which earlier work on other streams may yet give back.
    STARVED = auto()


class Scope(Enum):
    """Which steps a thread may run."""

    SMALL = auto()
    QUICK = auto()
    ALL = auto()


class InFlight:
    """A stream's jobs that the device has been given, and has not been seen to finish."""

    def __init__(self, device_stream: DeviceStream) -> None:
        self.device_stream = device_stream
        # One for each such job, from the head of the stream. None if it was waited for.
        self.events: deque[Event | None] = deque()
        self.watched = False
        self.landing = threading.Lock()
        # When the device finished the latest job.
        self.landed_at = 0.0


class Stream:
    def __init__(self) -> None:
        self.jobs: deque[Job] = deque()
        # Whether a thread is running it, or it is in the workers' queue.
        self.active = False
        self._pending_error: PendingError | None = None
        # On a device with streams, while it has work.
        self.in_flight: InFlight | None = None

    @property
    def pending_error(self) -> PendingError | None:
        """The first failure that the client has not heard of."""
        pending_error = self._pending_error
        return None if pending_error is None or pending_error.delivered else pending_error

    def report(self, pending_error: PendingError) -> None:
        if self.pending_error is None:
            self._pending_error = pending_error


class Job:
    def __init__(
        self, batch: Batch, stream: Stream, steps: list[Step], on_finish: Callable[["Job"], None]
    ) -> None:
        self.batch = batch
        self.stream = stream
        self.steps = deque(steps)
        self.on_finish = on_finish
        self.cancelled_at: float | None = None
        # The thread that is running its first step, and since when.
        self.thread = 0
        self._began: float | None = None
        self._flag = Flag()
        # How long its steps have run.
        self.seconds = 0.0
        self.timings: list[Timing] = []
        # By the device's own clock, if it has one.
        self.finished_at: float | None = None
        # On a device with streams: when it got one, and the name of its last large step.
        self.launched_at: float | None = None
        self.last_large: str | None = None
        # How many jobs on other streams must finish first, and the jobs that wait for this one.
        self.blockers = 0
        self.dependents: list[Job] = []
        self._starved: Step | None = None
        # What each replay captures and writes. It leaves `steps` before a GPU has finished it.
        self._replayed: list[tuple[list[int], list[Operand]]] = []

    def adopt(self, step: Replay | LinkedStep) -> None:
        """Take charge of a step that runs in several turns."""
        step.queue = self.steps
        if isinstance(step, Replay):
            self._replayed.append((step.program.captured_handles, step.written_operands))

    @cached_property
    def footprint(self) -> tuple[set[int], set[int]]:
        """The handles that the job touches, and those among them that it fills or writes to."""
        batch = self.batch
        used = [read.source for read in batch.reads]
        written = [upload.handle for upload in batch.uploads]
        targets: list[Operand] = [] if batch.overflow_flag is None else [batch.overflow_flag]
        for instruction in batch.work:
            used += instruction.inputs
            written += instruction.outputs
            if not instruction.outputs and instruction.signature not in _OF_REPLAYS:
                targets += instruction.inputs[: len(instruction.inputs) // 2]
        written += [definition.handle for definition in batch.programs]
        for captured, overwritten in self._replayed:
            used += captured
            targets += overwritten
        changed = _handles(targets).union(written)
        return _handles(used) | changed, changed

    @property
    def was_starved(self) -> bool:
        return self._starved is not None

    def conflicts_with(self, other: "Job") -> bool:
        (touched, changed), (other_touched, other_changed) = self.footprint, other.footprint
        return not (touched.isdisjoint(other_changed) and changed.isdisjoint(other_touched))

    @property
    def running(self) -> Running | None:
        began, step = self._began, self._first_step()
        if self.last_large and (began is None or step is None or step.small):
            return self._running_on_device(self.last_large)
        if began is None or step is None:
            return None
        # A stretch adds each call's seconds to the usage as it goes.
        return Running(step.name, 0.0 if isinstance(step, Stretch) else perf_counter() - began)

    def _running_on_device(self, name: str) -> Running | None:
        """A device tells only when a whole job has ended, so one step stands for them all."""
        in_flight, jobs = self.stream.in_flight, self.stream.jobs.copy()
        if in_flight is None or not jobs or jobs[0] is not self or self.blockers:
            return None
        return Running(name, perf_counter() - max(self.launched_at or 0, in_flight.landed_at))

    def cancel(self, *, finish_write: bool = False) -> None:
        """Drop the steps that have not begun, and stop the one that is running."""
        self.cancelled_at = self.cancelled_at or perf_counter()
        # No step starts after the line above, so this is the only one that can be running.
        step = self._first_step()
        if not (finish_write and step is not None and step.targets):
            self._flag.set()

    def abandon(self, timeout: float, dismiss: Callable[[int, Flag], None]) -> bool:
        """Go on without a step that has ignored its cancellation for `timeout` seconds.

        `dismiss` is given its thread, which raises Abandoned once the step ends.
        """
        with _parting:
            began, now = self._began, perf_counter()
            if began is None or not self._flag.is_set():
                return False
            if now - (self.cancelled_at or now) < timeout:
                return False
            # The thread keeps the step, and so the memory that the kernel is still using.
            stuck, self.steps = self.steps, deque()
            self._began = None
            for step in stuck:
                _mark_cancelled(step)
            if stuck:
                stuck[0].pace.usage.seconds += now - began
            dismiss(self.thread, self._flag)
            return True

    def advance(self, account: Account, deadline: float, scope: Scope) -> Progress:
        start = perf_counter()
        if scope is not Scope.ALL:  # so its steps are over before anyone could stop them
            progress = self._advance(account, deadline, scope)
            self.seconds += perf_counter() - start
            return progress
        steps, self.thread = self.steps, threading.get_ident()
        watching = current_flag.set(self._flag)
        try:
            return self._advance(account, deadline, scope)
        finally:
            self.seconds += perf_counter() - start
            current_flag.reset(watching)
            with _parting:
                self._began = None
                if self.steps is not steps:
                    raise Abandoned

    def _advance(self, account: Account, deadline: float, scope: Scope) -> Progress:
        steps, profiled, now = self.steps, self.batch.profile, perf_counter()
        takes_all, takes_quick = scope is Scope.ALL, scope is Scope.QUICK
        while steps and self.cancelled_at is None:
            step, completed = steps[0], False
            allowed = step.small or takes_all or (takes_quick and step.pace.quick)
            if not allowed or now > deadline:
                return Progress.PAUSED
            if takes_all:
                self._began = now
            try:
                for source in step.inputs:
                    if source.error_state is not None and self._inherits_failure(step):
                        break
                else:
                    step.run(account)
                    completed = True
            except Postponed:
                return _put_off(step, Progress.PAUSED)
            except Exception as error:
                if self.cancelled_at is None:
                    if isinstance(error, MemoryError) and self._starved is not step:
                        self._starved = step
                        return _put_off(step, Progress.STARVED)
                    self._fail(step, _failure(step.name, step.site, error))
            if self.cancelled_at is not None:
                return self._drop(steps, step, now)
            began, now, pace = now, perf_counter(), step.pace
            # A step that fails early says nothing of how long it would take.
            if not step.small and (completed or pace.quick):
                pace.note(now - began, on_arrival=takes_quick)
            self._began = None
            pace.usage.calls += 1
            pace.usage.seconds += now - began
            if profiled:
                now = self._note_timing(step, began, now)
            # Dropping the step is what frees the buffers it was the last to use.
            steps.popleft()
            self._starved = None
        return self._drop(steps) if steps else Progress.FINISHED

    def _drop(self, steps: deque[Step], begun: Step | None = None, began: float = 0.0) -> Progress:
        with _parting:
            self._began = None
            if steps is self.steps:
                if begun is not None:
                    begun.pace.usage.seconds += perf_counter() - began
                for step in steps:
                    _mark_cancelled(step)
        steps.clear()
        return Progress.FINISHED

    def _first_step(self) -> Step | None:
        try:
            return self.steps[0]
        except IndexError:  # a worker may take the last at any moment
            return None

    def abort(self, error: Exception) -> None:
        """The device itself has failed."""
        failure = _failure("the device", 0, error)
        self.stream.report(PendingError(failure))
        while self.steps:
            self._fail(self.steps.popleft(), failure)

    def _note_timing(self, step: Step, began: float, now: float) -> float:
        name = step.name
        if in_flight := self.stream.in_flight:
            in_flight.device_stream.drain()
            name += " (on the CPU)" * in_flight.device_stream.used_host
            in_flight.device_stream.used_host, now = False, perf_counter()
        self.timings.append(Timing(name, began, now - began, step.site))
        return now

    def _inherits_failure(self, step: Step) -> bool:
        if isinstance(step, LinkedStep):
            step.has_failed_input = True
            return False
        for source in step.inputs:
            if isinstance(source.error_state, Failure):
                if in_flight := self.stream.in_flight:
                    in_flight.device_stream.require_time()  # a fused step's other parts cannot wait
                self._fail(step, source.error_state)
                return True
        for source in step.inputs:
            if isinstance(source.error_state, PendingError) and source.buffer is not None:
                self.stream.report(source.error_state)
                if source.error_state.delivered:
                    source.buffer.error_state = None
        return False

    def _fail(self, step: Step, failure: Failure) -> None:
        self.stream.report(PendingError(failure))
        # The stream raises only its first failure, and that stands for every write skipped since.
        mark_failed(step, failure, self.stream.pending_error or PendingError(failure))


def _mark_cancelled(step: Step) -> None:
    for output in step.outputs:
        output.error_state = _CANCELLED


def _put_off(step: Step, progress: Progress) -> Progress:
    for output in step.outputs:
        output.release()
    return progress


def _handles(operands: list[Operand]) -> set[int]:
    held = (operand[0] if isinstance(operand, tuple) else operand for operand in operands)
    return {handle for handle in held if isinstance(handle, int)}


def _failure(name: str, site: int, error: Exception) -> Failure:
    for raised, reported in _ERROR_OF_KERNEL.items():
        if isinstance(error, raised):
            return Failure(reported.code, f"{name}: {error}", site)
    # As text, since a log handler may keep a record, and the error's frames hold buffers.
    log.error("kernel failed: %s", "".join(traceback.format_exception(error)))
    return Failure(errors.OpwireError.code, f"{name}: the kernel failed: {error!r}", site)
