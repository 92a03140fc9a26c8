"""A numbered sequence of batches on a context, and their replies."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import filterfalse

from opwire.wire.errors import ContextLostError, InvalidRequestError, LimitError, NotFoundError
from opwire.wire.messages import MAX_INLINE_BYTES, MAX_UNFINISHED_BATCHES, Batch, Failure, Reply
from opwire_service.engine.context import Context
from opwire_service.engine.memory.account import BOOKKEEPING_BYTES
from opwire_service.engine.memory.kept import KeptUploads
from opwire_service.engine.planning.plans import Planned
from opwire_service.engine.planning.programs import Program
from opwire_service.engine.planning.signatures import REPLAY, SignatureTable
from opwire_service.engine.scheduling.jobs import Job
from opwire_service.engine.scheduling.scheduler import Scheduler

Watcher = Callable[[Reply], None]

_MAX_KEPT_REPLIES = 4 * MAX_UNFINISHED_BATCHES
_TIMING_BYTES = 128
_MAX_KEPT_BYTES = MAX_UNFINISHED_BATCHES * MAX_INLINE_BYTES
_CANCELLED = "the call was cancelled"


class Session:
    """Applies each batch once, however often it is sent, and keeps its reply until acknowledged."""

    def __init__(self, context: Context, scheduler: Scheduler, kept: KeptUploads) -> None:
        self._kept = kept
        self.context = context
        self._scheduler = scheduler
        self._lock = context.lock
        self._next_number = 0
        self._table = SignatureTable()
        self._cancelled = False
        # How many sockets have been opened on it.
        self.sockets = 0
        self._unfinished: dict[int, Job] = {}
        self._watchers: dict[int, list[Watcher]] = {}
        self._replies: dict[int, Reply] = {}

    def submit(
        self,
        batch: Batch,
        encoded_bytes: int,
        planned: dict[bytes, Planned] | None = None,
        programs: Sequence[Program] = (),
    ) -> None:
        """The caller may have planned the batch's `programs` and some of its calls beforehand.

        The cache could be too small to keep those calls, so they come in `planned`.
        """
        if batch.programs and not programs:
            programs = self.context.programs_of(batch)
        with self._lock:
            self.context.renew()
            if self.context.closed:
                raise ContextLostError(self.context.farewell)
            if self._cancelled:
                raise ContextLostError(_CANCELLED)
            if batch.number < self._next_number:
                return
            for number in batch.acknowledge:
                if reply := self._replies.pop(number, None):
                    self.context.kept_bytes -= _size(reply)
            self._require_room_for(batch)
            signatures = self._table.signatures_of(batch)
            recalled = self._kept.serve(batch, self.context.id) if batch.keep or batch.recall else 0
            after = [self._unfinished[n] for n in batch.after if n in self._unfinished]
            data: list[bytes] = []
            queued = queued_bytes(batch, encoded_bytes)
            finish = partial(self._finish, data, queued, recalled)
            job, must_start = self.context.enqueue(
                batch, signatures, planned, programs, after, data, finish
            )
            if batch.signatures:
                self._number_signatures(batch)
            # Recalled bytes fill the queue but not the quota, where they could cause a refusal.
            self.context.account.charge(-recalled, queued + recalled)
            self._unfinished[batch.number] = job
            self._next_number += 1
        if must_start:
            self._scheduler.start(job, self.context.id)

    def unplanned(self, batch: Batch) -> set[bytes]:
        """The signatures that the batch would have to plan, if it is the next one."""
        with self._lock:
            if batch.number != self._next_number:
                return set()
            signatures = set(self._table.signatures_of(batch)) - {REPLAY}
        return set(filterfalse(self.context.plans.__contains__, signatures))

    def watch(self, number: int, watcher: Watcher) -> Reply | bool:
        """The batch's reply if it has one. Else whether `watcher` will be called with it."""
        with self._lock:
            if not 0 <= number < self._next_number:
                raise NotFoundError(f"batch {number} has not arrived")
            if number not in self._unfinished:
                return self._replies.get(number, False)
            if watcher not in (watchers := self._watchers.setdefault(number, [])):
                watchers.append(watcher)
            return True

    def unwatch(self, number: int, watcher: Watcher) -> None:
        with self._lock:
            if watcher in (watchers := self._watchers.get(number, [])):
                watchers.remove(watcher)

    def cancel(self) -> None:
        """Stop this session's work, and refuse more. A write that has begun is finished."""
        with self._lock:
            self._cancelled = True
            for job in self._unfinished.values():
                job.cancel(finish_write=True)

    def close(self) -> None:
        """Let go of the replies of a session that leaves its context open."""
        with self._lock:
            self.context.kept_bytes -= sum(map(_size, self._replies.values()))
            self._replies.clear()
            self.context.table_bytes -= self._table.nbytes
            self._table = SignatureTable()

    def replies(self) -> list[Reply]:
        with self._lock:
            return list(self._replies.values())

    def reply_to(self, number: int) -> Reply | None:
        return self._replies.get(number)

    def _number_signatures(self, batch: Batch) -> None:
        self.context.table_bytes -= self._table.nbytes
        self._table.update(batch)
        self.context.table_bytes += self._table.nbytes
        self.context.free([])

    def _require_room_for(self, batch: Batch) -> None:
        if batch.number > self._next_number:
            raise InvalidRequestError(
                f"batch {batch.number} is out of order; expected {self._next_number}"
            )
        if batch.after and max(batch.after) >= batch.number:
            raise InvalidRequestError(f"`after` is {batch.after}; expected earlier batches")
        if len(self._unfinished) >= MAX_UNFINISHED_BATCHES:
            raise LimitError(f"{MAX_UNFINISHED_BATCHES} batches are unfinished; wait for one")
        if len(self._replies) >= _MAX_KEPT_REPLIES or self.context.kept_bytes >= _MAX_KEPT_BYTES:
            raise LimitError("too many replies are being kept; list some in `acknowledge`")
        if batch.work or batch.uploads or batch.reads or batch.programs or batch.signatures:
            self.context.account.require_not_overrun()

    def _finish(self, data: list[bytes], queued: int, recalled: int, job: Job) -> None:
        number = job.batch.number
        with self._lock:
            self.context.account.charge(recalled, -queued - recalled)
            error = self.context.retire(job)
            if job.cancelled_at is not None:
                reason = self.context.farewell if self.context.closed else _CANCELLED
                error = Failure(ContextLostError.code, reason)
            failed = job.stream.pending_error is not None
            data = [] if error else data
            finished_at = job.finished_at or time.perf_counter()
            reply = Reply(
                number, finished_at, data, error, failed, timings=job.timings, seconds=job.seconds
            )
            self._replies[number] = reply
            self.context.kept_bytes += _size(reply)
            del self._unfinished[number]
            # Under the lock, so that watchers hear of batches in the order that they finish.
            for watcher in self._watchers.pop(number, ()):
                watcher(reply)


def queued_bytes(batch: Batch, encoded_bytes: int) -> int:
    """About what a batch takes in memory until it has run."""
    parts = len(batch.work) + len(batch.reads) + len(batch.uploads)
    for definition in batch.programs:
        parts += 1 + len(definition.instructions)
    return encoded_bytes + BOOKKEEPING_BYTES * parts


def _size(reply: Reply) -> int:
    return sum(map(len, reply.data)) + len(reply.timings) * _TIMING_BYTES
