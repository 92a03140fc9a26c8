"""The seam between a context and whatever carries its batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from opwire.wire.messages import (
    ContextInfo,
    Failure,
    Found,
    Lookup,
    MemoryStats,
    Publish,
    Published,
    Reply,
    Status,
)


class Ticket:
    """A batch that has been numbered, and in time its reply."""

    __slots__ = ("encoded", "number", "reply", "stream", "urgent")

    def __init__(self, number: int, stream: int, encoded: bytes, *, urgent: bool) -> None:
        self.number = number
        self.stream = stream
        self.encoded = encoded
        # Whether the sender is about to wait for the reply.
        self.urgent = urgent
        self.reply: Reply | None = None


class Ledger:
    """The batches that await a reply, kept so that they can be sent again."""

    def __init__(self) -> None:
        self.unanswered: dict[int, Ticket] = {}
        # The number of the first batch that the server may not have.
        self.sent = 0
        self.to_acknowledge: deque[int] = deque()
        # Set if the server refused a batch, which a correct client never gives it cause to do.
        self.refusal: Failure | None = None

    def unsent(self) -> list[Ticket]:
        return [x for x in list(self.unanswered.values()) if x.number >= self.sent]

    def deliver(self, reply: Reply) -> None:
        ticket = self.unanswered.get(reply.number)
        if ticket is not None:
            if reply.refused:
                self.refusal = self.refusal or reply.error
            ticket.reply, ticket.encoded = reply, b""
            self.to_acknowledge.append(reply.number)
            self.unanswered.pop(reply.number, None)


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

    def download(self, handle: int) -> Iterator[bytes | memoryview]: ...
    def memory_stats(self) -> MemoryStats: ...

    def reset_peak(self) -> None: ...
    def status(self) -> Status: ...
    def publish(self, request: Publish) -> None: ...
    def lookup(self, request: Lookup) -> Found: ...
    def list_published(self) -> list[Published]: ...
    def unpublish(self, name: str) -> None: ...
    def close(self) -> None: ...
