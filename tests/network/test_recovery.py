"""Bad networks, short leases, and servers that stop."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trustme

import opwire
from opwire_service.process import local_server
from tests.helpers import environment, eventually, http_client, run_python, slowly
from tests.relay import Relay

ROUTES = pytest.mark.parametrize("transport", ["websocket", "rest"])


@ROUTES
def test_random_faults_lose_nothing_and_repeat_nothing(server, transport, monkeypatch):
    monkeypatch.setattr(
        "opwire.runtime.network.remote._REOPEN_SECONDS", 0
    )  # so that sockets get many
    rng = np.random.default_rng(len(transport))  # new content, or it would not travel
    with Relay(server.url) as relay, opwire.connect(relay.url, server.token, transport=transport):
        total = opwire.zeros((), opwire.int64)
        relay.fault_rate = 0.1
        for done in range(1, 1001):
            total += 1
            if rng.random() < 0.1:
                assert int(total) == done
            elif rng.random() < 0.1:
                opwire.Event().record()
        assert int(total) == 1000
        assert relay.faults > 10
        relay.fault_rate, relay.faults = 0.02, 0
        array = rng.integers(2**63, size=4_000_000)
        np.testing.assert_array_equal(opwire.asarray(array).numpy(), array)
        assert relay.faults > 5
        relay.fault_rate = 0


def test_a_socket_that_goes_silent_is_replaced(server):
    with Relay(server.url) as relay, opwire.connect(relay.url, server.token, lease=4):
        x = opwire.ones(2)
        opwire.synchronize()
        relay.silence_websockets()
        x += 1
        assert x.tolist() == [2, 2]


@ROUTES
def test_a_client_held_up_by_long_work_keeps_its_lease(server, transport):
    with opwire.connect(server.url, server.token, transport=transport, lease=1.5):
        x = opwire.ones(1)
        large, start = opwire.ones((700, 700), opwire.int64), time.monotonic()
        (large @ large)[0, 0].item()
        for _ in range(min(int(2.5 / (time.monotonic() - start)) + 1, 60)):
            large @ large
        for _ in range(100):  # more batches than may be in flight
            opwire.Event().record()
        assert x.tolist() == [1]


def test_a_killed_clients_queued_work_is_dropped(server, remote):
    program = """
        import os, opwire
        opwire.connect(lease=1)
        x = opwire.ones((1, 1, 2**19, 16), opwire.float32)
        y = opwire.nn.scaled_dot_product_attention(x, x, x)
        for _ in range(1000):
            x = y[0, 0, 0] + 1
        opwire.Event().record()
        os._exit(0)
    """
    before = remote.status()
    run_python(program, env=environment(server))
    eventually(lambda: not remote.status()["queued_batches"])
    assert remote.status()["contexts"] <= before["contexts"]


def test_an_exit_frees_contexts_that_were_only_just_dropped(server, remote):
    before = remote.status()["contexts"]
    run_python("import opwire\nfor _ in range(8): opwire.connect()", env=environment(server))
    assert remote.status()["contexts"] <= before


def test_a_lease_may_be_hours_but_not_past_the_limit(server):
    with opwire.connect(server.url, server.token, lease=8 * 3600) as context:
        assert context.transport.info.lease == 8 * 3600
    with opwire.connect(server.url, server.token) as context:
        assert context.transport.info.lease == 600
    with pytest.raises(opwire.LimitError, match="at most 86400"):
        opwire.connect(server.url, server.token, lease=10**6)
    with pytest.raises(ValueError, match="lease is 0; expected 1 second"):
        opwire.connect(server.url, server.token, lease=0)


def test_after_a_restart_the_context_is_lost_and_a_new_one_works():
    with local_server() as first:
        contexts = [opwire.connect(first.url, first.token, transport=x) for x in ("auto", "rest")]
        tensors = [opwire.ones(2, device=context) for context in contexts]
        for context in contexts:
            context.synchronize()
        first.process.kill()
    port = first.url.rpartition(":")[2]
    with local_server(f"--port={port}", env={"OPWIRE_TOKEN": first.token}):
        for x in tensors:
            with x.device, pytest.raises(opwire.ContextLostError):
                x.numpy()
        with opwire.connect(first.url, first.token):
            assert opwire.ones(1).tolist() == [1]


def test_sigterm_lets_work_finish_and_opens_no_contexts():
    with local_server("--drain=60") as server, http_client(server) as http:
        with opwire.connect(server.url, server.token):
            x = slowly(slowly(opwire.ones(2)))
            opwire.Event().record()
            server.process.send_signal(signal.SIGTERM)
            eventually(lambda: http.get("/health/ready").status_code == 503)
            with pytest.raises(opwire.ServerUnreachableError, match="stopping"):
                opwire.connect(server.url, server.token)
            assert (x + 1).tolist() == [2, 2]
        assert server.process.wait(20) == 0


def test_tls_with_a_private_authority(tmp_path, capfd):
    authority, ca, chain = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(chain)
    with local_server(f"--tls-cert={chain}") as server:
        with pytest.raises(opwire.AuthenticationError, match="not trusted"):
            opwire.connect(server.url, server.token)
        with opwire.connect(server.url, server.token, ca=ca) as context:

            def round_trips(seed):
                rng = np.random.default_rng(seed)
                for size in 10 ** rng.integers(7, size=12):
                    array = rng.random(size, "float32")
                    np.testing.assert_array_equal(opwire.asarray(array, device=context), array)

            with ThreadPoolExecutor(4) as pool:
                list(pool.map(round_trips, range(4)))
            assert context.transport.uses_websocket
            server.process.terminate()
            assert server.process.wait() == 0
    assert '"error"' not in capfd.readouterr().err  # although the idle client said no farewell
