"""A program cannot queue much more than a second of work."""

import pytest

import opwire
from opwire.runtime.backlog import MOST_SECONDS, Backlog, cost_of
from opwire.runtime.transport import Ticket
from opwire.wire.messages import Reply

COST = cost_of(2**28, "matmul")


def send(backlog, *costs, stream=1):
    for cost in costs:
        backlog.add(cost)
    backlog.note_sent(ticket := Ticket(0, stream, b"", urgent=False))
    return ticket


def room_for(backlog, cost, stream=1):
    count = 0
    while backlog.has_room(stream, cost):
        send(backlog, cost, stream=stream)
        count += 1
    return count


@pytest.mark.parametrize(("seconds", "expected"), [(0.003, 334), (0.3, 4), (7, 1)])
def test_a_stream_takes_a_second_of_work_besides_its_longest_operator(seconds, expected):
    backlog = Backlog()
    send(backlog, COST, COST).reply = Reply(0, seconds=2 * seconds)
    assert room_for(backlog, COST) == expected
    assert room_for(backlog, COST, stream=2) == expected


def test_short_work_queues_behind_a_long_operator():
    backlog = Backlog()
    send(backlog, COST).reply = Reply(0, seconds=0.3)
    send(backlog, cost_of(2**45, "conv"))
    assert room_for(backlog, COST) == 3


def test_a_batch_that_failed_early_says_nothing_of_its_pace():
    backlog = Backlog()
    send(backlog, COST).reply = Reply(0, seconds=0.3)
    send(backlog, COST).reply = Reply(1, seconds=1e-6, failed=True)
    assert room_for(backlog, COST) == 4


def test_only_an_idle_server_is_sent_a_batch_early():
    backlog, long = Backlog(), cost_of(2**45, "conv")
    assert not backlog.keeps_server_waiting(100)
    backlog.add(long)
    assert backlog.keeps_server_waiting(100)
    assert not backlog.keeps_server_waiting(2)
    send(backlog)
    backlog.add(long)
    assert not backlog.keeps_server_waiting(100)
    backlog.note_sent(Ticket(1, 1, b"", urgent=True))
    backlog.add(long)
    assert backlog.keeps_server_waiting(100)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_loop_stays_close_to_the_server(remote, compiled):
    x = opwire.ones((1200, 1200), "float64")
    step = opwire.compile(lambda x: (x @ x).sum()) if compiled else lambda x: (x @ x).sum()
    remote.batcher.recorded = tickets = []
    ledger = remote.transport.ledger
    # Without the bound, the first reply is read only once 64 batches are in flight.
    while sum(ticket.reply.seconds for ticket in tickets if ticket.reply) < 0.5:
        step(x)
    waiting = list(ledger.unanswered.values())
    remote.synchronize()
    done = [ticket.reply.seconds for ticket in tickets if ticket not in waiting]
    assert len(waiting) < 32
    assert len(waiting) * min(filter(None, done)) < 5 * MOST_SECONDS
