"""The seam between a context and whatever carries its batches."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from opwire.runtime.known_copies import KnownCopies
from opwire.wire.messages import (
    Batch,
    ContextInfo,
    Failure,
    Found,
    Lookup,
    MemoryStats,
    Publish,
    Published,
    Reply,
    Share,
    Status,
    encode,
)


class Ticket:
    """A batch that has been numbered, and in time its reply."""

    __slots__ = ("encoded", "number", "recalled_bytes", "reply", "stream", "urgent", "whole")

    def __init__(self, number: int, stream: int, encoded: bytes, *, urgent: bool) -> None:
        self.number = number
        self.stream = stream
        self.encoded = encoded
        # Whether the sender is about to wait for the reply.
        self.urgent = urgent
        self.reply: Reply | None = None
        # If `encoded` recalls copies: the batch with their bytes, in case they have gone.
        self.whole: Batch | None = None
        self.recalled_bytes = 0

    @property
    def size(self) -> int:
        """The bytes that are held for sending it again."""
        return len(self.encoded) + self.recalled_bytes


class Ledger:
    """The batches that await a reply, kept so that they can be sent again."""

    def __init__(self) -> None:
        self.unanswered: dict[int, Ticket] = {}
        # The number of the first batch that the server may not have.
        self.sent = 0
        self.to_acknowledge: deque[int] = deque()
        # Set if the server refused a batch, which a correct client never gives it cause to do.
        self.refusal: Failure | None = None
        # Set if bytes cross a network to a server that keeps uploads.
        self.copies: KnownCopies | None = None

    def ticket_for(self, batch: Batch, urgent: bool) -> Ticket:
        if self.copies is None or not (abridged := self.copies.abridge(batch)):
            return Ticket(batch.number, batch.stream, encode(batch), urgent=urgent)
        ticket = Ticket(batch.number, batch.stream, encode(abridged.brief), urgent=urgent)
        if abridged.recalled_bytes:
            ticket.whole, ticket.recalled_bytes = abridged.whole, abridged.recalled_bytes
        return ticket

    def put_bytes_back(self) -> None:
        """Make the unanswered batches carry all that they recalled."""
        for ticket in list(self.unanswered.values()):
            if (whole := ticket.whole) is not None:
                ticket.encoded, ticket.whole, ticket.recalled_bytes = encode(whole), None, 0

    def unsent(self) -> list[Ticket]:
        return [x for x in list(self.unanswered.values()) if x.number >= self.sent]

    def unanswered_bytes(self) -> int:
        return sum(x.size for x in list(self.unanswered.values()))

    def deliver(self, reply: Reply) -> None:
        # No call comes before the last line, so neither Ctrl-C nor another thread can come between.
        if reply.number in self.unanswered:
            ticket = self.unanswered[reply.number]
            del self.unanswered[reply.number]
            if reply.refused:
                self.refusal = self.refusal or reply.error
            ticket.reply, ticket.encoded, ticket.whole = reply, b"", None
            self.to_acknowledge.append(reply.number)


class Landing:
    """The memory that a download fills, from front to back."""

    def __init__(self, memory: memoryview, report: Callable[[int], object]) -> None:
        self.room = memory
        self.filled = 0
        self._report = report

    def advance(self, nbytes: int) -> None:
        """Note bytes that were put straight into `room`."""
        self.room = self.room[nbytes:]
        self.filled += nbytes
        self._report(nbytes)

    def write(self, piece: bytes | memoryview) -> None:
        # NumPy lets other threads run while it copies.
        np.frombuffer(self.room, np.uint8)[: len(piece)] = np.frombuffer(piece, np.uint8)
        self.advance(len(piece))


class Transport(Protocol):
    """Any thread may call any method, but only one at a time calls `send`."""

    address: str
    info: ContextInfo
    ledger: Ledger

    def send(self, ticket: Ticket) -> None:
        """Send the ledger's newest ticket, after any earlier ones that did not get through."""

    def receive(self, ticket: Ticket, timeout: float) -> None:
        """Deliver replies to the ledger until `ticket` has one, or for about `timeout` seconds."""

    def upload(self, handle: int, size: int, pieces: Callable[[int], Iterable[memoryview]]) -> None:
        """Fill a reserved buffer. `pieces(start)` gives its bytes from `start` on."""

    def download(self, handle: int, size: int) -> AbstractContextManager[Callable[[Landing], None]]:
        """Prepare for a read that is about to be sent. Call the result once it is answered."""

    def is_near(self) -> bool:
        """Whether bulk bytes would now go through memory, and not over a network."""

    def memory_stats(self) -> MemoryStats: ...

    def reset_peak(self) -> None: ...
    def status(self) -> Status: ...
    def publish(self, request: Publish) -> None: ...
    def lookup(self, request: Lookup) -> Found: ...
    def share(self, request: Share) -> None: ...
    def list_published(self) -> list[Published]: ...
    def unpublish(self, name: str) -> None: ...
    def close(self) -> None: ...
