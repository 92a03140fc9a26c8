"""A slow link is waited for, a silent one is not, and Ctrl-C ends either wait."""

import sys
import time

import numpy as np
import pytest

import opwire
from opwire.runtime.network import rest
from tests.helpers import environment, run_python
from tests.relay import Relay

MIB = 2**20
_rng = np.random.default_rng(16)


def fresh(nbytes):
    return np.frombuffer(_rng.bytes(nbytes), np.uint8)


@pytest.mark.parametrize(
    ("transport", "size"), [("websocket", 6 * MIB), ("rest", 6 * MIB), ("rest", 7 * MIB)]
)
def test_an_upload_that_outlasts_every_limit_is_sent_once(server, monkeypatch, transport, size):
    array = fresh(size)
    with (
        Relay(server.url) as relay,
        opwire.connect(relay.url, server.token, transport=transport, lease=3) as context,
    ):
        monkeypatch.setattr(rest, "SILENCE_SECONDS", 3)
        relay.bytes_per_second = size / 4
        assert opwire.asarray(array).sum(dtype=opwire.int64).item() == array.sum()
        assert relay.bytes_to_server < 1.01 * size
        assert context.transport.uses_websocket == (transport == "websocket")


@pytest.mark.parametrize("transport", ["websocket", "rest"])
def test_a_reply_that_outlasts_the_lease_arrives(server, monkeypatch, transport):
    with (
        Relay(server.url) as relay,
        opwire.connect(relay.url, server.token, transport=transport, lease=3),
    ):
        monkeypatch.setattr(rest, "SILENCE_SECONDS", 3)
        x = opwire.arange(MIB // 8)
        relay.bytes_per_second = MIB / 4
        assert np.array_equal(x.numpy(), np.arange(MIB // 8))
        assert x[5].item() == 5


@pytest.mark.parametrize(("transport", "size"), [("rest", 2 * MIB), ("websocket", 7 * MIB)])
def test_a_request_that_goes_silent_is_made_again(server, monkeypatch, transport, size):
    array = fresh(size)
    with (
        Relay(server.url) as relay,
        opwire.connect(relay.url, server.token, transport=transport, lease=3),
    ):
        monkeypatch.setattr(rest, "SILENCE_SECONDS", 1)
        relay.silence_requests()
        start = time.monotonic()
        assert np.array_equal(opwire.asarray(array).numpy(), array)
        assert time.monotonic() - start < 60


def test_one_ctrl_c_at_any_point_ends_a_call_and_leaves_the_context_usable(server):
    program = """
        import faulthandler, itertools, sys, numpy as np, opwire

        def interrupt_at(step):
            steps = itertools.count()
            def profile(frame, event, _):
                if event in ("call", "c_return") and next(steps) == step:
                    raise KeyboardInterrupt
            return profile

        faulthandler.dump_traceback_later(100, exit=True)
        sys.unraisablehook = lambda _: None
        array, interrupts = np.arange(1_700_000, dtype=np.int32), 0
        for transport in ("websocket", "rest"):
            with opwire.connect(transport=transport, shared_memory=False):
                for step in range(0, 400, 17):
                    array += 1
                    try:
                        sys.setprofile(interrupt_at(step))
                        opwire.asarray(array)[:2].tolist()
                    except KeyboardInterrupt:
                        interrupts += 1
                    sys.setprofile(None)
                    assert opwire.asarray(array[:5000])[-1].item() == array[4999]
                for step in range(200):
                    try:
                        sys.setprofile(interrupt_at(step))
                        opwire.asarray(array[:5]).tolist()
                    except KeyboardInterrupt:
                        pass
                    sys.setprofile(None)
                    assert opwire.asarray(step).item() == step
        print(interrupts)
    """
    assert int(run_python(program, env=environment(server))) > 20


def test_dropping_a_tensor_runs_no_code_that_would_swallow_ctrl_c(embedded):
    x, calls = opwire.ones(3), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    del x
    sys.setprofile(None)
    assert not calls
    assert embedded.memory_stats()["buffers"] == 0
