"""Runs streams on a device that carries work out after it has been launched.

A stream has a device stream while it has work. A job is finished once the device stream has reached
its event, and meanwhile the stream's next jobs are launched, so the device never waits for Python.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import perf_counter

import numpy as np

from opwire_kernels.device import Device
from opwire_kernels.streams import DeviceStream, Event, Postponed
from opwire_service.engine.memory.account import Account
from opwire_service.engine.scheduling.jobs import InFlight, Job, Progress, Scope, Stream
from opwire_service.engine.scheduling.scheduler import SLICE_SECONDS, Scheduler, Traffic

_MOST_WATCHERS = 64


class DeviceScheduler(Scheduler):
    def __init__(self, account: Account, traffic: Traffic, device: Device) -> None:
        super().__init__(account, traffic, device)
        self._watchers = ThreadPoolExecutor(_MOST_WATCHERS, "opwire-watcher")

    def join(self) -> None:
        super().join()
        self._watchers.shutdown()

    def _can_abandon(self, job: Job) -> bool:
        """Only a step on the host. Any other is waiting for work that later jobs must follow."""
        in_flight = job.stream.in_flight
        return (
            super()._can_abandon(job)
            and in_flight is not None
            and in_flight.device_stream.is_unattended
        )

    def _take_turn(self, stream: Stream) -> bool:
        """Tenants need not take turns, since the device shares itself among device streams."""
        return self._run_slice(stream, Scope.ALL)

    @np.errstate(all="ignore")
    def _run_slice(self, stream: Stream, scope: Scope) -> bool:
        deadline, on_arrival = perf_counter() + SLICE_SECONDS, scope is not Scope.ALL
        while True:
            self._land(stream)
            with self._lock:
                launched = len(stream.in_flight.events) if stream.in_flight else 0
                job = stream.jobs[launched]
            # A launch waits if its device stream is full. The rest wait, or cannot stop partway.
            if on_arrival and (
                launched
                or job.batch.profile
                or job.batch.overflow_flag is not None
                or job.was_starved
            ):
                return True
            progress, event = self._launch(job, deadline, on_arrival=on_arrival)
            if progress is Progress.PAUSED:
                return True
            if stream.in_flight is None:  # the device gave no stream
                job.on_finish(job)
            with self._lock:
                if progress is Progress.STARVED:
                    self._block(job, self._earlier_than(job))
                elif stream.in_flight is None:
                    self._retire(job)
                else:
                    stream.in_flight.events.append(event)
            self._land(stream)
            with self._lock:
                stream.active = False
                more = self._activate(stream)
                self._tend(stream)
            if not more:
                return False

    def _launch(
        self, job: Job, deadline: float, *, on_arrival: bool
    ) -> tuple[Progress, Event | None]:
        try:
            in_flight = job.stream.in_flight = job.stream.in_flight or InFlight(
                self._device.acquire_stream()
            )
            with in_flight.device_stream.running(deadline if on_arrival else None):
                return self._advance(job, in_flight.device_stream, deadline)
        except Postponed:
            return Progress.PAUSED, None
        except Exception as error:
            job.abort(error)
            if job.stream.in_flight is not None:  # what was launched must end before the job does
                with suppress(Exception), job.stream.in_flight.device_stream.running(None):
                    job.stream.in_flight.device_stream.drain()
            return Progress.FINISHED, None

    def _advance(
        self, job: Job, device_stream: DeviceStream, deadline: float
    ) -> tuple[Progress, Event | None]:
        batch = job.batch
        device_stream.tf32, device_stream.used_host = batch.tf32, False
        if job.launched_at is None:
            job.launched_at = perf_counter()
            job.last_large = next((x.name for x in reversed(job.steps) if not x.small), None)
        if batch.profile or job.was_starved:
            device_stream.drain()
        progress = job.advance(self._account, deadline, Scope.ALL)
        if progress is not Progress.FINISHED:
            return progress, None
        if not batch.reads and batch.wait == "none":
            return progress, device_stream.record_event()
        # Its reply takes the stream's error, so it must finish before later work adds one.
        device_stream.drain()
        return progress, None

    def _activate(self, stream: Stream) -> bool:
        launched = len(stream.in_flight.events) if stream.in_flight else 0
        if stream.active or len(stream.jobs) == launched or stream.jobs[launched].blockers:
            return False
        stream.active = True
        return True

    def _land(self, stream: Stream) -> None:
        """Finish the jobs whose events have been reached."""
        if (in_flight := stream.in_flight) is None or not in_flight.events:
            return
        with in_flight.landing:
            while in_flight.events:
                job, event = stream.jobs[0], in_flight.events[0]
                try:
                    if event is not None and not event.reached:
                        return
                    job.finished_at = event.time if event else None
                except Exception as error:
                    job.abort(error)
                self._note_end(job, in_flight)
                job.on_finish(job)
                with self._lock:
                    in_flight.events.popleft()
                    self._retire(job)

    @staticmethod
    def _note_end(job: Job, in_flight: InFlight) -> None:
        """A job takes as long as the device works on it, however quickly it was launched."""
        ended = job.finished_at or perf_counter()
        began = max(job.launched_at or ended, in_flight.landed_at)
        job.seconds, in_flight.landed_at = max(job.seconds, ended - began), ended

    def _tend(self, stream: Stream) -> None:
        """Watch its events, or give its device stream back. The caller has the lock."""
        if (in_flight := stream.in_flight) is None or in_flight.watched:
            return
        if in_flight.events:
            in_flight.watched = True
            with suppress(RuntimeError):  # the process is exiting
                self._watchers.submit(self._watch, stream, in_flight)
        elif not stream.jobs:
            stream.in_flight = None
            in_flight.device_stream.release()

    def _watch(self, stream: Stream, in_flight: InFlight) -> None:
        while True:
            with self._lock:
                if not in_flight.events:
                    in_flight.watched = False
                    self._tend(stream)
                    return
                event = in_flight.events[0]
            if event is not None:
                with suppress(Exception):  # landing reports it
                    event.wait()
            self._land(stream)
