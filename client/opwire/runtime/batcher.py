"""Collects a context's instructions and frees into batches, and waits for their replies."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from msgspec import Raw

from opwire.runtime.backlog import MOST_SECONDS, Backlog, Cost
from opwire.runtime.bell import Bell
from opwire.runtime.chains import is_link
from opwire.runtime.sites import describe_site
from opwire.runtime.transport import Ticket, Transport
from opwire.runtime.waits import SyncDebug, Traffic, report_wait
from opwire.wire.errors import ContextLostError, error_from
from opwire.wire.messages import (
    MAX_SIGNATURES,
    MAX_TABLE_BYTES,
    MAX_TENSORS,
    Batch,
    Definition,
    Operand,
    Read,
    Reply,
    Upload,
    Wait,
)

# A batch is full at this weight. An instruction weighs a fixed amount, plus the bytes that it
# allocates, plus more for each byte that it carries.
_FULL = 64 * 2**20
INSTRUCTION_WEIGHT = _FULL // 256
INLINE_BYTE_WEIGHT = 64
# Its estimated time weighs too, so that a full backlog is several batches and never runs dry.
_SECOND_WEIGHT = 4 * _FULL / MOST_SECONDS
# A batch whose instructions weigh this much more on average grows to `_LONGEST` to finish a chain.
_LARGE_WEIGHT, _LONGEST = 32 * 2**10, 320
# A chain up to this long is not cut for its time until that has been measured.
_SHORT_CHAIN = 16
# The most batches in flight, well within what a server takes.
_CREDIT = 64
_POLL_SECONDS = 5.0


class Awaiter:
    """A task for which another thread waits. If it gives up, the stream's error is not lost."""

    def __init__(self) -> None:
        self.gave_up = False
        self._lock = threading.Lock()
        self._wait: tuple[Ticket, list[Ticket]] | None = None

    def waits_for(self, ticket: Ticket, abandoned: list[Ticket]) -> None:
        with self._lock:
            self._wait = (ticket, abandoned)
            if self.gave_up:
                abandoned.append(ticket)

    def give_up(self) -> None:
        with self._lock:
            self.gave_up = True
            if self._wait is not None:
                ticket, abandoned = self._wait
                abandoned.append(ticket)


current_awaiter: ContextVar[Awaiter | None] = ContextVar("opwire awaiter", default=None)


class Batcher:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        # Finalizers append here and do nothing else, since they can run at any point.
        self.freed: deque[int] = deque()
        self.last_sent = time.monotonic()
        # Set while the heartbeat thread is in its long sleep.
        self.dozing = False
        self.wake = Bell()
        self.closed: str | None = None
        # Held to queue a write, together with the calls that read the target's old values.
        self.write_lock = threading.RLock()
        self._ledger = transport.ledger
        self._lock = threading.RLock()
        # Each is a `NumberedCall`, as a plain tuple.
        self._instructions: list[Any] = []
        # The server's table of signatures, as it will be once the open batch has arrived.
        self._signature_numbers: dict[bytes | None, int | None] = {None: None}
        self._new_signatures: list[Raw] = []
        self._first_new_signature = self._table_bytes = 0
        self._stream = 0
        self._weight = 0
        self._backlog = Backlog()
        self._next_number = 0
        self._options: dict[str, Any] = {}
        self._abandoned: list[Ticket] = []
        # While a profile is being taken, every batch's ticket goes here.
        self.recorded: list[Ticket] | None = None
        self.traffic: Traffic | None = None

    @property
    def has_unsent(self) -> bool:
        return bool(self._instructions or self.freed)

    @property
    def has_unsent_calls(self) -> bool:
        return bool(self._instructions)

    def queue(
        self,
        stream: int,
        signature: bytes | None,
        inputs: Sequence[Operand],
        outputs: Sequence[int],
        site: int,
        weight: int,
        cost: Cost | None = None,
    ) -> None:
        """Add a call, or with no signature a replay. Waits if the backlog has no room for it."""
        while True:
            with self._lock:
                if stream != self._stream or len(self.freed) > MAX_TENSORS:
                    self._start_batch(stream)
                if (
                    cost is None
                    or self._backlog.has_room(stream, cost)
                    or not (earlier := self._in_the_way(signature, inputs, outputs))
                ):
                    if self._weight + weight > _FULL:
                        if not self._can_wait_for(signature, inputs, outputs):
                            self._start_batch(stream)
                    elif (
                        cost
                        and self._backlog.keeps_server_waiting(len(self._instructions))
                        and outputs
                        and not is_link(signature, inputs)
                    ):
                        self._start_batch(stream)
                    try:
                        number = self._signature_numbers[signature]
                    except KeyError:
                        number = self._number(signature)  # type: ignore[arg-type]
                    self._instructions.append((number, inputs, outputs, site))
                    self._weight += weight
                    if cost is not None:
                        self._weight += int(self._backlog.add(cost) * _SECOND_WEIGHT)
                    break
            self.reply_to(earlier)
        if self.dozing:
            self.dozing = False
            self.wake.set()

    def send(
        self,
        stream: int,
        *,
        uploads: Sequence[Upload] = (),
        programs: Sequence[Definition] = (),
        reads: Sequence[Read] = (),
        after: Sequence[int] = (),
        wait: Wait = "none",
    ) -> Ticket:
        """Send what is queued, with these parts on `stream` after it."""
        # As on CUDA, this leaves out `synchronize()`, and the making of a program.
        if SyncDebug.mode and (reads or wait == "stream") and not programs:
            report_wait()
        with self._lock:
            comes_first = uploads or programs or after
            if comes_first or stream != self._stream or len(self.freed) > MAX_TENSORS:
                self._start_batch(stream)
            urgent = bool(reads) or wait != "none"
            return self._seal(
                urgent, uploads=uploads, programs=programs, reads=reads, after=after, wait=wait
            )

    def flush(self) -> None:
        """Send what is queued, unless another thread is sending anyway."""
        if self._lock.acquire(blocking=False):
            try:
                if self.has_unsent:
                    self._seal(urgent=False)
            finally:
                self._lock.release()

    def set_options(self, **options: Any) -> None:
        """Set fields of every batch from the next instruction on."""
        with self._lock:
            self._start_batch(self._stream)
            self._options.update(options)

    def reply_to(self, ticket: Ticket) -> Reply:
        traffic, start = self.traffic, time.perf_counter()
        is_wait = ticket.urgent or ticket.reply is None
        while ticket.reply is None:
            self.require_usable()
            self.transport.receive(ticket, _POLL_SECONDS)
        if traffic is not None and is_wait:
            traffic.note_wait(time.perf_counter() - start)
        if ticket.reply.refused or self.closed is not None:
            self.require_usable()
        return ticket.reply

    def wait(self, ticket: Ticket) -> Reply:
        """The reply to a batch that waits for its stream. Raises the stream's error."""
        if awaiter := current_awaiter.get():
            awaiter.waits_for(ticket, self._abandoned)
        try:
            reply = self.reply_to(ticket)
        except BaseException:
            # The server hands an error over once, and this reply may be the one that has it.
            self._abandoned.append(ticket)
            raise
        if awaiter and awaiter.gave_up:
            raise InterruptedError("nobody awaits this any more")
        failure = reply.error
        for earlier in [x for x in self._abandoned if x.reply and x.stream == ticket.stream]:
            self._abandoned.remove(earlier)
            failure = failure or earlier.reply.error  # type: ignore[union-attr]
        if failure:
            raise error_from(failure.code, failure.message + describe_site(failure.site))
        return reply

    def close(self, reason: str) -> None:
        self.closed = reason
        self._instructions, self._weight = [], _FULL  # so that the next `queue` raises
        self.wake.set()

    def abandon_after_fork(self) -> None:
        # Another thread may have held these when the process forked.
        self._lock, self.write_lock = threading.RLock(), threading.RLock()
        self.wake = Bell()
        self.close("the context belongs to the parent process; a forked child needs its own")

    def require_usable(self) -> None:
        if self.closed is not None:
            raise ContextLostError(self.closed)
        if (refusal := self._ledger.refusal) is not None:
            lost = refusal.code == ContextLostError.code
            raise ContextLostError(f"{'' if lost else 'a batch was refused: '}{refusal.message}")

    def _number(self, signature: bytes) -> int:
        """Put a signature in the server's table, which starts again when it is full."""
        number = self._first_new_signature + len(self._new_signatures)
        if number == MAX_SIGNATURES or self._table_bytes + len(signature) > MAX_TABLE_BYTES:
            self._seal(urgent=False)
            self._signature_numbers = {None: None}
            number = self._first_new_signature = self._table_bytes = 0
        self._table_bytes += len(signature)
        self._new_signatures.append(Raw(signature))
        self._signature_numbers[signature] = number
        return number

    def _in_the_way(
        self, signature: bytes | None, inputs: Sequence[Operand], outputs: Sequence[int]
    ) -> Ticket | None:
        """The batch to wait for, now that the backlog is full."""
        if self._may_write_directly(outputs):
            return None
        is_short = len(self._instructions) < _SHORT_CHAIN
        if is_short and self._backlog.is_guessing and is_link(signature, inputs):
            return None
        self._start_batch(self._stream)
        return self._backlog.oldest(self._stream)

    def _may_write_directly(self, outputs: Sequence[int]) -> bool:
        """Whether the engine may merge a call with the one before, as it can only in one batch."""
        if outputs or not self._instructions:
            return False
        _, _, earlier_outputs, _ = self._instructions[-1]
        return bool(earlier_outputs)

    def _can_wait_for(
        self, signature: bytes | None, inputs: Sequence[Operand], outputs: Sequence[int]
    ) -> bool:
        """Whether a full batch takes one more, since the engine fuses only within a batch."""
        queued = len(self._instructions)
        has_large_work = self._weight > queued * (INSTRUCTION_WEIGHT + _LARGE_WEIGHT)
        is_wanted = has_large_work and 0 < queued < _LONGEST
        return (is_wanted or self._may_write_directly(outputs)) and is_link(signature, inputs)

    def _start_batch(self, stream: int) -> None:
        self.require_usable()
        # Frees that one batch cannot hold go first, since the next call may need their memory.
        while self._instructions or len(self.freed) > MAX_TENSORS:
            self._seal(urgent=False)
        self._stream = stream

    def _seal(self, urgent: bool, **parts: Any) -> Ticket:
        ledger = self._ledger
        self.require_usable()
        while len(ledger.unanswered) >= _CREDIT:
            for oldest in list(ledger.unanswered.values())[:1]:
                self.transport.receive(oldest, 0.05)
            self.require_usable()
        # These stay queued until the batch is safe from Ctrl-C. Sending one twice does no harm.
        free, acknowledge = _first(self.freed), _first(ledger.to_acknowledge)
        batch = Batch(
            self._next_number,
            self._stream,
            calls=self._instructions,
            signatures=self._new_signatures,
            first_signature=self._first_new_signature if self._new_signatures else 0,
            free=free,
            acknowledge=acknowledge,
            **self._options,
            **{name: part for name, part in parts.items() if part},
        )
        ticket = ledger.ticket_for(batch, urgent)
        table_length = self._first_new_signature + len(self._new_signatures)
        # No call among these, so Ctrl-C cannot come between them.
        ledger.unanswered[batch.number] = ticket
        self._next_number += 1
        self._instructions, self._new_signatures = [], []
        self._first_new_signature = table_length
        self._weight = 0
        for _ in free:
            self.freed.popleft()
        for _ in acknowledge:
            ledger.to_acknowledge.popleft()
        self.last_sent = time.monotonic()
        self._backlog.note_sent(ticket)
        if self.recorded is not None:
            self.recorded.append(ticket)
        if self.traffic is not None:
            self.traffic.bytes_sent += len(ticket.encoded)
        self.transport.send(ticket)
        return ticket


def _first(queue: deque[int]) -> list[int]:
    return list(queue)[:MAX_TENSORS] if queue else []
