"""Runs one tenant's ready streams on a pool of workers, in short slices.

Each tenant has workers of its own, so none waits for another's long operator. While others are
running too, a tenant runs one stream at a time, and the system shares the cores evenly among them.
"""

import math
import threading
from collections.abc import Iterable
from contextlib import suppress
from queue import SimpleQueue
from time import perf_counter

import numpy as np

from opwire_kernels.cancellation import Flag
from opwire_kernels.device import Device
from opwire_kernels.host import usable_cpus
from opwire_kernels.priority import lower_priority
from opwire_service.engine.memory.account import Account
from opwire_service.engine.scheduling.jobs import Abandoned, Job, Progress, Scope, Stream
from opwire_service.engine.scheduling.stuck_threads import exit_without_waiting

SLICE_SECONDS = 0.001
_MOST_WORKERS = 16
_ALONE_SECONDS = 0.1
_SHARED_SECONDS = 2.0
# A cancelled step that is still running after this long is abandoned.
_ABANDON_SECONDS = 0.4
# While a tenant has this many abandoned workers still running, it gets no more in their place.
_MOST_ABANDONED = 16


class Traffic:
    """What the schedulers of all tenants know of each other."""

    def __init__(self) -> None:
        # The scheduler of each worker that is at work.
        self.running: dict[int, Scheduler] = {}
        self._latest: object = None
        self._latest_tenant: Scheduler | None = None
        self._latest_at = self._other_at = self._other_tenant_at = -math.inf

    @property
    def is_shared(self) -> bool:
        """Whether more than one tenant has sent work of late."""
        return perf_counter() - self._other_tenant_at < _SHARED_SECONDS

    def arrives_alone(self, tenant: "Scheduler", sender: object, now: float) -> bool:
        """Note work from `sender`, and say whether nobody else has sent any of late."""
        if sender != self._latest:
            if tenant is not self._latest_tenant:
                self._latest_tenant, self._other_tenant_at = tenant, self._latest_at
            self._latest, self._other_at = sender, self._latest_at
        self._latest_at = now
        return now - self._other_at > _ALONE_SECONDS


class Scheduler:
    def __init__(self, account: Account, traffic: Traffic, device: Device) -> None:
        self._device = device
        self.traffic = traffic
        self._running = traffic.running
        self._turn = threading.Lock()
        self._turn_holder = 0
        # One to spare, so that small calls get through while large ones fill the cores.
        self._wanted_workers = min(usable_cpus(), _MOST_WORKERS) + 1
        self._account = account
        self._lock = threading.Lock()
        self._ready: SimpleQueue[Stream | None] = SimpleQueue()
        # In order of arrival. A job only ever waits for earlier ones, so none can deadlock.
        self.unfinished: dict[Job, None] = {}
        self._workers: dict[int | None, threading.Thread] = {}
        self._abandoned: list[threading.Thread] = []
        self._start_workers()

    def enqueue(self, job: Job, after: Iterable[Job]) -> bool:
        """Queue a job behind `after`. If this returns True, the caller must call `start`."""
        with self._lock:
            self._block(job, after)
            self.unfinished[job] = None
            job.stream.jobs.append(job)
            return self._activate(job.stream)

    def start(self, job: Job, context_id: str) -> None:
        """Run small steps on this thread for one slice, and leave the rest to the workers.

        Quick steps too, unless others could be waiting for this thread meanwhile.
        """
        stream, more = job.stream, True
        try:
            sender = (context_id, job.batch.stream)
            alone = bool(job.steps) and self.traffic.arrives_alone(self, sender, perf_counter())
            more = self._run_slice(stream, Scope.QUICK if alone else Scope.SMALL)
        finally:
            if more:
                self._ready.put(stream)

    def replace_stuck_workers(self) -> None:
        """Abandon the steps that have not stopped when cancelled. One thread calls this, often."""
        for job in list(self.unfinished):
            if self._can_abandon(job) and job.abandon(_ABANDON_SECONDS, self._dismiss):
                self._ready.put(job.stream)  # for another worker
        self._abandoned = [thread for thread in self._abandoned if thread.is_alive()]
        if len(self._abandoned) < _MOST_ABANDONED:
            self._start_workers()

    def stop(self) -> None:
        """Cancel all work, and have the workers end."""
        for job in list(self.unfinished):
            job.cancel()
        for _ in list(self._workers):
            self._ready.put(None)

    def join(self) -> None:
        """Wait for the workers after `stop`, but not for a kernel that cannot be stopped."""
        deadline, workers = perf_counter() + _ABANDON_SECONDS, list(self._workers.values())
        for worker in workers:
            worker.join(max(deadline - perf_counter(), 0))
        if any(thread.is_alive() for thread in (*workers, *self._abandoned)):
            exit_without_waiting()

    def _start_workers(self) -> None:
        while len(self._workers) < self._wanted_workers:
            worker = threading.Thread(target=self._work, name="opwire-worker", daemon=True)
            worker.start()
            self._workers[worker.ident] = worker

    def _dismiss(self, thread: int, flag: Flag) -> None:
        self._abandoned.append(worker := self._workers.pop(thread))
        self._running.pop(thread, None)
        self._end_turn(thread)
        lower_priority(worker)
        self._device.abandon(flag)

    def _can_abandon(self, job: Job) -> bool:
        return job.thread in self._workers

    def _work(self) -> None:
        with suppress(Abandoned):
            while (stream := self._ready.get()) is not None:
                self._running[threading.get_ident()] = self
                while self._take_turn(stream):
                    if not self._ready.empty():
                        self._ready.put(stream)
                        break
                del self._running[threading.get_ident()]

    def _take_turn(self, stream: Stream) -> bool:
        crowded = any(other is not self for other in list(self._running.values()))
        if not crowded or stream.jobs[0].cancelled_at is not None:
            return self._run_slice(stream, Scope.ALL)
        self._turn.acquire()
        thread = self._turn_holder = threading.get_ident()
        try:
            return self._run_slice(stream, Scope.ALL)
        finally:
            self._end_turn(thread)

    def _end_turn(self, thread: int) -> None:
        if self._turn_holder == thread:
            self._turn_holder = 0
            self._turn.release()

    @np.errstate(all="ignore")
    def _run_slice(self, stream: Stream, scope: Scope) -> bool:
        """Whether the stream has more that it could run now."""
        deadline = perf_counter() + SLICE_SECONDS
        while True:
            job = stream.jobs[0]
            progress = job.advance(self._account, deadline, scope)
            if progress is Progress.PAUSED:
                return True
            if progress is Progress.FINISHED:
                # First, so that the reply takes the stream's error before later work adds one.
                job.on_finish(job)
            with self._lock:
                if progress is Progress.FINISHED:
                    self._retire(job)
                else:
                    self._block(job, self._earlier_than(job))
                stream.active = False
                if not self._activate(stream):
                    return False

    def _block(self, job: Job, after: Iterable[Job]) -> None:
        for earlier in after:
            if earlier in self.unfinished:
                earlier.dependents.append(job)
                job.blockers += 1

    def _activate(self, stream: Stream) -> bool:
        if stream.active or not stream.jobs or stream.jobs[0].blockers:
            return False
        stream.active = True
        return True

    def _retire(self, job: Job) -> None:
        del self.unfinished[job]
        job.stream.jobs.popleft()
        for dependent in job.dependents:
            dependent.blockers -= 1
            if self._activate(dependent.stream):
                self._ready.put(dependent.stream)

    def _earlier_than(self, job: Job) -> list[Job]:
        jobs = list(self.unfinished)
        return jobs[: jobs.index(job)]
