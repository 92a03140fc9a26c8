"""Which steps may hold up the thread that received them, in a server the event loop."""

import threading
import time

import pytest

import opwire
from opwire_service.engine.planning import plans
from opwire_service.engine.planning.plans import Pace, Usage
from opwire_service.engine.scheduling import scheduler, steps
from opwire_service.engine.scheduling.scheduler import Traffic


@pytest.fixture
def ran_here(monkeypatch):
    """For each gather, whether it ran on the caller's thread. Every call counts as fast."""
    places, run, caller = [], steps.Compute.run, threading.get_ident()

    def noting(step, account):
        if step.name == "gather":
            places.append(threading.get_ident() == caller)
        run(step, account)

    monkeypatch.setattr(steps.Compute, "run", noting)
    monkeypatch.setattr(plans, "_QUICK_SECONDS", 1000)
    # The idle flush would submit from its own thread.
    monkeypatch.setattr("opwire.runtime.batcher.Batcher.flush", lambda _: None)
    with opwire.connect("embedded", memory_limit="321MiB"):
        yield places


def gather(x, index):
    opwire.take(x, opwire.asarray([index]))
    opwire.synchronize()


def ready(size):
    x = opwire.ones(size)
    opwire.synchronize()
    return x


def test_a_run_that_failed_does_not_make_a_call_quick(ran_here, monkeypatch):
    monkeypatch.setattr(scheduler, "_ALONE_SECONDS", -1)
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", 1000)
    x = ready(50_000)
    with pytest.raises(IndexError):
        gather(x, 10**6)
    for _ in range(20):  # one that arrives before the last has left the queue follows it
        gather(x, 0)
    assert ran_here[:2] == [False, False]
    assert any(ran_here)


def test_quick_calls_go_to_workers_while_another_stream_sends(ran_here, monkeypatch):
    monkeypatch.setattr(scheduler, "_ALONE_SECONDS", 1000)
    with opwire.Stream():
        x = ready(50_001)
    for _ in range(3):
        gather(x, 0)
    assert ran_here == [False] * 3


def test_a_sender_is_alone_once_the_others_have_been_silent():
    arrivals = [("a", 0), ("a", 0.01), ("b", 0.02), ("a", 0.03), ("a", 1), ("b", 2)]
    traffic = Traffic()
    alone = [traffic.arrives_alone("tenant", *arrival) for arrival in arrivals]
    assert alone == [True, True, False, False, True, True]


def test_a_call_whose_time_depends_on_its_values_stays_with_the_workers():
    pace = Pace(Usage(), 0.002)
    pace.note(1, on_arrival=False)
    pace.note(0.001, on_arrival=False)
    assert pace.quick
    pace.note(1, on_arrival=True)
    pace.note(0.001, on_arrival=False)
    assert not pace.quick


def test_a_server_is_shared_while_two_tenants_have_sent_work_of_late():
    traffic, now = Traffic(), time.perf_counter() + 1000  # so that no stall makes it long ago
    traffic.arrives_alone("ada", "first stream", now - 2000)
    traffic.arrives_alone("bob", "second stream", now)
    traffic.arrives_alone("bob", "third stream", now)
    assert not traffic.is_shared
    traffic.arrives_alone("ada", "first stream", now)
    assert traffic.is_shared
