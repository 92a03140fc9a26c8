"""Estimates how long a stream's queued work will take, so that a program cannot run far ahead.

Queued work cannot be taken back, and after Ctrl-C the program would wait for all of it. The same
estimates tell when the server has nothing to do.
"""

from collections import deque
from collections.abc import Hashable
from time import perf_counter
from typing import NamedTuple

from opwire.runtime.transport import Ticket

# The most that a stream holds, besides its longest operator.
MOST_SECONDS = 1.0
# Less work than this is bounded well enough by the number of instructions in flight.
_LEAST_WORK = 2**17
# Seconds for a multiply-add, until a reply says otherwise. Few kernels are slower.
_FIRST_RATE = 2.5e-10
# A batch this brief that is waited for builds no backlog, and is not worth learning from.
_BRIEF_SECONDS = 0.005
# An idle server is sent this much work without waiting for the batch to fill. Fewer calls take the
# program too little time to be worth overlapping.
_WORTH_SENDING_SECONDS, _FEWEST_CALLS = 0.003, 16


class Cost(NamedTuple):
    # Calls of one kind take about the same time for each unit of work.
    kind: int
    work: int


def cost_of(work: int, *kind: Hashable) -> Cost | None:
    return Cost(hash((*kind, work.bit_length() // 2)), work) if work >= _LEAST_WORK else None


class Backlog:
    """Its caller holds the batcher's lock."""

    def __init__(self) -> None:
        self._rates: dict[int, float] = {}
        self._unsent: list[Cost] = []
        self._unsent_seconds = 0.0
        self._sent: deque[tuple[Ticket, list[Cost]]] = deque()
        # What `_stream` can still take without another count.
        self._stream = 0
        self._spare_seconds = 0.0
        # When the server should be through with what it has been sent.
        self._busy_until = 0.0

    def add(self, cost: Cost) -> float:
        """Note an instruction of the open batch, and return its seconds."""
        self._unsent.append(cost)
        seconds = self._seconds(cost)
        self._spare_seconds -= seconds
        self._unsent_seconds += seconds
        return seconds

    def has_room(self, stream: int, cost: Cost) -> bool:
        """The open batch must be on `stream`."""
        seconds = self._seconds(cost)
        if stream == self._stream and seconds <= self._spare_seconds:
            return True
        self._learn_from_replies()
        sent = (costs for ticket, costs in self._sent if ticket.stream == stream)
        queued = [self._seconds(x) for costs in (*sent, self._unsent) for x in costs]
        seconds, longest = self._seconds(cost), max(queued, default=0.0)
        self._stream, self._spare_seconds = stream, MOST_SECONDS - sum(queued) + longest
        return min(seconds, longest) <= self._spare_seconds

    def keeps_server_waiting(self, calls: int) -> bool:
        """Whether the server could be running these queued calls while the program goes on."""
        is_worth_sending = self._unsent_seconds > _WORTH_SENDING_SECONDS and calls >= _FEWEST_CALLS
        return is_worth_sending and perf_counter() > self._busy_until

    @property
    def is_guessing(self) -> bool:
        """Whether the open batch has a kind of call that has not been timed."""
        return any(cost.kind not in self._rates for cost in self._unsent)

    def oldest(self, stream: int) -> Ticket | None:
        return next((ticket for ticket, _ in self._sent if ticket.stream == stream), None)

    def note_sent(self, ticket: Ticket) -> None:
        """The open batch has become `ticket`."""
        costs, seconds = self._unsent, self._unsent_seconds
        # After a wait, nothing is left.
        self._busy_until = 0.0 if ticket.urgent else max(self._busy_until, perf_counter()) + seconds
        if costs:
            self._unsent, self._unsent_seconds = [], 0.0
            if seconds > _BRIEF_SECONDS or not ticket.urgent:
                self._learn_from_replies()
                self._sent.append((ticket, costs))

    def _seconds(self, cost: Cost) -> float:
        return cost.work * self._rates.get(cost.kind, _FIRST_RATE)

    def _learn_from_replies(self) -> None:
        for batch in [batch for batch in self._sent if batch[0].reply is not None]:
            self._sent.remove(batch)
            (ticket, costs), self._spare_seconds = batch, 0.0
            if (reply := ticket.reply) and reply.seconds and not (reply.error or reply.failed):
                self._learn(costs, reply.seconds)

    def _learn(self, costs: list[Cost], seconds: float) -> None:
        """Correct each kind's rate, by as much as that kind counted in the estimate."""
        shares: dict[int, float] = {}
        for cost in costs:
            shares[cost.kind] = shares.get(cost.kind, 0.0) + self._seconds(cost)
        error, largest = seconds / sum(shares.values()), max(shares.values())
        for kind, share in shares.items():
            self._rates[kind] = self._rates.get(kind, _FIRST_RATE) * error ** (share / largest)
