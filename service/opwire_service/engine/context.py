"""One client's handles and streams."""

import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from opwire.wire.messages import MAX_STREAMS, Batch, Failure, MemoryStats
from opwire_service.engine.memory.account import BOOKKEEPING_BYTES, Account
from opwire_service.engine.memory.registry import Registry
from opwire_service.engine.owners import Owner
from opwire_service.engine.planning.admission import admit
from opwire_service.engine.planning.instructions import refuse_if_malformed
from opwire_service.engine.planning.plans import Planned, Plans
from opwire_service.engine.planning.programs import Program
from opwire_service.engine.scheduling.jobs import Job, Running, Stream
from opwire_service.engine.scheduling.scheduler import Scheduler

LOST = "the context is gone: it was closed, its lease ran out, or the server restarted"


class Context:
    def __init__(self, account: Account, scheduler: Scheduler, plans: Plans, lease: float) -> None:
        self.id = secrets.token_urlsafe(18)
        # Enough of the id to tell contexts apart in logs, and too little to use one.
        self.label = self.id[:6]
        self.account = account
        self.plans = plans
        self.registry = Registry(account)
        self.lease = lease
        # Bytes of replies that await their acknowledgement.
        self.kept_bytes = 0
        # Bytes of the signatures that its client has numbered.
        self.table_bytes = 0
        self._charged = 0
        # Handles and stream numbers for work that the server submits on the client's behalf.
        self.own_numbers = count(-1, -1)
        # The handle that such work reports overflow to, once some of it has asked for that.
        self.overflow_flag: int | None = None
        self.last_seen = time.monotonic()
        # When bytes of a batch last arrived, which tells a slow link from a dead one.
        self.batch_bytes_at = self.last_seen
        # The client's process, if that is on this host.
        self.owner: Owner | None = None
        self.closed = False
        # What its client is told once it is closed.
        self.farewell = LOST
        # Held while a batch is admitted, so that its checks and its place in the order agree.
        self.lock = threading.RLock()
        self._scheduler = scheduler
        self._streams: dict[int, Stream] = {}
        self._unfinished: dict[Job, None] = {}

    @property
    def expired(self) -> bool:
        return time.monotonic() - self.last_seen > self.lease

    @property
    def queued_batches(self) -> int:
        return len(self._unfinished)

    def running(self) -> list[Running]:
        return [running for job in list(self._unfinished) if (running := job.running)]

    def renew(self) -> None:
        self.last_seen = time.monotonic()

    def note_batch_bytes(self) -> None:
        self.last_seen = self.batch_bytes_at = time.monotonic()

    def programs_of(self, batch: Batch) -> list[Program]:
        """Check and plan a batch's definitions. This changes no context, and needs no lock."""
        watched = batch.overflow_flag is not None
        try:
            return [Program(x, self.plans, self.account, watched=watched) for x in batch.programs]
        except Exception as error:
            refuse_if_malformed(error)
            raise

    def enqueue(
        self,
        batch: Batch,
        signatures: list[bytes],
        planned: dict[bytes, Planned] | None,
        programs: Sequence[Program],
        after: Iterable[Job],
        data: list[bytes],
        on_finish: Callable[[Job], None],
    ) -> tuple[Job, bool]:
        """Admit a batch. Returns its job, and whether the caller must start its stream."""
        steps, long_steps = admit(
            batch, signatures, self.registry, self.plans, data, planned, programs
        )
        stream = self._streams.get(batch.stream) or self._streams.setdefault(batch.stream, Stream())
        job = Job(batch, stream, steps, on_finish)
        for step in long_steps:
            job.adopt(step)
        # Work on other streams is ordered wherever either side changes what the other touches.
        last = batch.wait == "context" or bool(batch.uploads and self._could_starve_queue(job))
        earlier = [
            other
            for other in self._unfinished
            if other.stream is not stream and (last or job.conflicts_with(other))
        ]
        earlier += after
        self._unfinished[job] = None
        # Queued steps hold their buffers, so each free takes effect at the buffer's last use.
        self.free(batch.free)
        return job, self._scheduler.enqueue(job, earlier)

    def free(self, handles: list[int]) -> None:
        """Forget handles, and bring the account up to date with what the context still holds."""
        with self.lock:
            self.registry.free(handles)
            held = BOOKKEEPING_BYTES * len(self.registry) + self.kept_bytes + self.table_bytes
            held *= not self.closed
            if held != self._charged:
                self.account.charge(held - self._charged)
                self._charged = held

    def _could_starve_queue(self, job: Job) -> bool:
        """Whether a job that ran ahead might take memory that earlier work has yet to ask for."""
        wanted = sum(
            step.demand for queued in (*self._unfinished, job) for step in list(queued.steps)
        )
        return wanted > self.account.room

    def retire(self, job: Job) -> Failure | None:
        """Forget a finished job, and return the error that it waited for, if there is one."""
        del self._unfinished[job]
        batch = job.batch
        failure = None
        if job.stream.pending_error is not None and self.account.room < 0:
            self.registry.forget_starved(x for call in batch.work for x in call.outputs)
            self.free([])
        if batch.reads or batch.wait != "none":
            streams = list(self._streams.items()) if batch.wait == "context" else []
            for number, stream in [(batch.stream, job.stream), *streams]:
                if (pending_error := stream.pending_error) is not None:
                    pending_error.delivered, failure = True, pending_error.failure
                    if not stream.jobs:
                        del self._streams[number]
                    break
        # An idle stream is kept only for its error. Past the limit, failed tensors still raise.
        if len(job.stream.jobs) == 1 and (
            job.stream.pending_error is None or len(self._streams) > MAX_STREAMS
        ):
            self._streams.pop(batch.stream, None)
        return failure

    def memory_stats(self) -> MemoryStats:
        return MemoryStats(
            allocated_bytes=self.registry.tally.allocated,
            peak_bytes=max(self.registry.tally.peak, self.registry.tally.allocated),
            buffers=len(self.registry.buffers),
            tenant_allocated_bytes=self.account.allocated,
            tenant_peak_bytes=self.account.peak,
            free_bytes=max(self.account.room, 0),
            limit_bytes=self.account.limit,
        )

    def reset_peak(self) -> MemoryStats:
        with self.account.pool.lock:
            self.registry.tally.peak = self.registry.tally.allocated
        return self.memory_stats()

    def close(self, farewell: str = LOST) -> None:
        with self.lock:
            if not self.closed:
                self.closed, self.farewell = True, farewell
            for job in self._unfinished:
                job.cancel()
            self.registry.clear()
            self.free([])
