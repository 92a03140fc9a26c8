"""Runs one tenant's ready streams on a pool of workers, in short slices.

Each tenant has workers of its own, so none waits for another's long operator. While others are
running too, a tenant runs one stream at a time, and the system shares the cores evenly among them.
"""

import math
import threading
from collections.abc import Iterable
from contextlib import nullcontext
from queue import SimpleQueue
from time import perf_counter

import numpy as np

from opwire_kernels.host import usable_cpus
from opwire_service.engine.account import Account
from opwire_service.engine.jobs import Job, Progress, Scope, Stream

SLICE_SECONDS = 0.001
_MOST_WORKERS = 16
_ALONE_SECONDS = 0.1


class Traffic:
    """What the schedulers of all tenants know of each other."""

    def __init__(self) -> None:
        # The scheduler of each worker that is at work.
        self.running: dict[int, Scheduler] = {}
        self._latest: object = None
        self._latest_at = self._other_at = -math.inf

    def arrives_alone(self, sender: object, now: float) -> bool:
        """Note work from `sender`, and say whether nobody else has sent any of late."""
        if sender != self._latest:
            self._latest, self._other_at = sender, self._latest_at
        self._latest_at = now
        return now - self._other_at > _ALONE_SECONDS


class Scheduler:
    def __init__(self, account: Account, traffic: Traffic) -> None:
        self._traffic = traffic
        self._running = traffic.running
        self._turn = threading.Lock()
        # One to spare, so that small calls get through while large ones fill the cores.
        workers = min(usable_cpus(), _MOST_WORKERS) + 1
        self._account = account
        self._lock = threading.Lock()
        self._ready: SimpleQueue[Stream | None] = SimpleQueue()
        # In order of arrival. A job only ever waits for earlier ones, so none can deadlock.
        self.unfinished: dict[Job, None] = {}
        self._workers = [
            threading.Thread(target=self._work, name=f"opwire-worker-{number}", daemon=True)
            for number in range(workers)
        ]
        for worker in self._workers:
            worker.start()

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
            alone = bool(job.steps) and self._traffic.arrives_alone(sender, perf_counter())
            more = self._run_slice(stream, Scope.QUICK if alone else Scope.SMALL)
        finally:
            if more:
                self._ready.put(stream)

    def close(self) -> None:
        """Drop the queued work, and wait for the kernels that are running."""
        with self._lock:
            for job in self.unfinished:
                job.cancelled = True
        for _ in self._workers:
            self._ready.put(None)
        # A kernel that ran on into the process's exit would find its BLAS buffers unmapped.
        for worker in self._workers:
            worker.join()

    def _work(self) -> None:
        while (stream := self._ready.get()) is not None:
            self._running[threading.get_ident()] = self
            while self._take_turn(stream):
                if not self._ready.empty():
                    self._ready.put(stream)
                    break
            del self._running[threading.get_ident()]

    def _take_turn(self, stream: Stream) -> bool:
        crowded = any(other is not self for other in list(self._running.values()))
        with self._turn if crowded else nullcontext():
            return self._run_slice(stream, Scope.ALL)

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
