"""Runs streams on a device that carries work out after it has been launched.

A stream has a lane of the device's while it has work. A job is finished once the lane has reached
its mark, and meanwhile the stream's next jobs are launched, so the device never waits for Python.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import perf_counter

import numpy as np

from opwire_kernels.device import Device
from opwire_kernels.lanes import Lane, Mark, Postponed
from opwire_service.engine.account import Account
from opwire_service.engine.jobs import Flight, Job, Progress, Scope, Stream
from opwire_service.engine.scheduler import SLICE_SECONDS, Scheduler, Traffic

_MOST_WATCHERS = 64


class LaneScheduler(Scheduler):
    def __init__(self, account: Account, traffic: Traffic, device: Device) -> None:
        super().__init__(account, traffic, device)
        self._watchers = ThreadPoolExecutor(_MOST_WATCHERS, "opwire-watcher")

    def join(self) -> None:
        super().join()
        self._watchers.shutdown()

    def _can_abandon(self, job: Job) -> bool:
        """Only a step on the host. Any other is waiting for work that later jobs must follow."""
        flight = job.stream.flight
        return super()._can_abandon(job) and flight is not None and flight.lane.is_unattended

    def _take_turn(self, stream: Stream) -> bool:
        """Tenants need not take turns, since the device shares itself among lanes."""
        return self._run_slice(stream, Scope.ALL)

    @np.errstate(all="ignore")
    def _run_slice(self, stream: Stream, scope: Scope) -> bool:
        deadline, on_arrival = perf_counter() + SLICE_SECONDS, scope is not Scope.ALL
        while True:
            self._land(stream)
            with self._lock:
                launched = len(stream.flight.marks) if stream.flight else 0
                job = stream.jobs[launched]
            # A launch waits when its lane is full. The rest wait, or cannot be put off partway.
            if on_arrival and (
                launched
                or job.batch.profile
                or job.batch.overflow_flag is not None
                or job.was_starved
            ):
                return True
            progress, mark = self._launch(job, deadline, on_arrival=on_arrival)
            if progress is Progress.PAUSED:
                return True
            if stream.flight is None:  # the device gave no lane
                job.on_finish(job)
            with self._lock:
                if progress is Progress.STARVED:
                    self._block(job, self._earlier_than(job))
                elif stream.flight is None:
                    self._retire(job)
                else:
                    stream.flight.marks.append(mark)
            self._land(stream)
            with self._lock:
                stream.active = False
                more = self._activate(stream)
                self._tend(stream)
            if not more:
                return False

    def _launch(
        self, job: Job, deadline: float, *, on_arrival: bool
    ) -> tuple[Progress, Mark | None]:
        try:
            flight = job.stream.flight = job.stream.flight or Flight(self._device.lane())
            with flight.lane.running(deadline if on_arrival else None):
                return self._advance(job, flight.lane, deadline)
        except Postponed:
            return Progress.PAUSED, None
        except Exception as error:
            job.abort(error)
            if job.stream.flight is not None:  # what was launched must end before the job does
                with suppress(Exception), job.stream.flight.lane.running(None):
                    job.stream.flight.lane.drain()
            return Progress.FINISHED, None

    def _advance(self, job: Job, lane: Lane, deadline: float) -> tuple[Progress, Mark | None]:
        batch = job.batch
        lane.tf32, lane.used_host = batch.tf32, False
        if job.launched_at is None:
            job.launched_at = perf_counter()
            job.last_large = next((x.name for x in reversed(job.steps) if not x.small), None)
        if batch.profile or job.was_starved:
            lane.drain()
        progress = job.advance(self._account, deadline, Scope.ALL)
        if progress is not Progress.FINISHED:
            return progress, None
        if not batch.reads and batch.wait == "none":
            return progress, lane.mark()
        # Its reply takes the stream's error, so it must finish before later work adds one.
        lane.drain()
        return progress, None

    def _activate(self, stream: Stream) -> bool:
        launched = len(stream.flight.marks) if stream.flight else 0
        if stream.active or len(stream.jobs) == launched or stream.jobs[launched].blockers:
            return False
        stream.active = True
        return True

    def _land(self, stream: Stream) -> None:
        """Finish the jobs whose marks have been reached."""
        if (flight := stream.flight) is None or not flight.marks:
            return
        with flight.landing:
            while flight.marks:
                job, mark = stream.jobs[0], flight.marks[0]
                try:
                    if mark is not None and not mark.reached:
                        return
                    job.finished_at = mark.time if mark else None
                except Exception as error:
                    job.abort(error)
                self._note_end(job, flight)
                job.on_finish(job)
                with self._lock:
                    flight.marks.popleft()
                    self._retire(job)

    @staticmethod
    def _note_end(job: Job, flight: Flight) -> None:
        """A job takes as long as the device works on it, however quickly it was launched."""
        ended = job.finished_at or perf_counter()
        began = max(job.launched_at or ended, flight.landed_at)
        job.seconds, flight.landed_at = max(job.seconds, ended - began), ended

    def _tend(self, stream: Stream) -> None:
        """Have the marks of a stream watched, or give its lane back. The caller has the lock."""
        if (flight := stream.flight) is None or flight.watched:
            return
        if flight.marks:
            flight.watched = True
            with suppress(RuntimeError):  # the process is exiting
                self._watchers.submit(self._watch, stream, flight)
        elif not stream.jobs:
            stream.flight = None
            flight.lane.release()

    def _watch(self, stream: Stream, flight: Flight) -> None:
        while True:
            with self._lock:
                if not flight.marks:
                    flight.watched = False
                    self._tend(stream)
                    return
                mark = flight.marks[0]
            if mark is not None:
                with suppress(Exception):  # landing reports it
                    mark.wait()
            self._land(stream)
