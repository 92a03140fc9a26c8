import signal
import socket
import threading
import time
from functools import reduce

import numpy as np
import pytest

import opwire
from opwire.runtime.batcher import Batcher
from opwire.runtime.network import retry
from opwire_service.process import local_server
from tests.helpers import environment, eventually, run_python, slowly
from tests.relay import Relay


def test_with_no_server_the_error_says_how_to_start_one():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(opwire.ServerUnreachableError, match=f"{address}.*`opwire serve`"):
            opwire.connect(address)


@pytest.mark.parametrize("token", [None, "wrong", "naïve"])
def test_a_wrong_token_is_refused(server, token):
    with pytest.raises(opwire.AuthenticationError):
        opwire.connect(server.url, token)


def test_addresses_and_tokens_as_people_type_them(server):
    port = server.url.rpartition(":")[2]
    for url in (f"127.0.0.1:{port}", f" {server.url}/ ", f"HTTP://127.0.0.1:{port}"):
        with opwire.connect(url, f"{server.token}\r\n"):
            assert opwire.ones(1).tolist() == [1]
    with pytest.raises(ValueError, match="expected http://HOST"):
        opwire.connect("ftp://127.0.0.1")


def test_the_default_is_the_environments_server_or_else_embedded(server):
    program = "import opwire; x = opwire.ones(2); print(float(x.sum()), x.device.transport.address)"
    assert run_python(program) == "2.0 embedded\n"
    assert run_python(program, env=environment(server)) == f"2.0 {server.url}\n"


def test_a_proxy_variable_does_not_divert_loopback(server, monkeypatch):
    with Relay(server.url) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        with opwire.connect(server.url, server.token):
            assert opwire.ones(1).tolist() == [1]
        assert proxy.bytes_to_client == 0


def test_rest_takes_over_where_websockets_are_blocked(server):
    with Relay(server.url, block_websockets=True) as relay:
        with opwire.connect(relay.url, server.token) as context:
            assert (opwire.ones(2) + 1).tolist() == [2, 2]
            assert not context.transport.uses_websocket
        with pytest.raises(opwire.ServerUnreachableError, match="WebSocket"):
            opwire.connect(relay.url, server.token, transport="websocket")


@pytest.mark.parametrize("transport", ["websocket", "rest"])
def test_cut_connections_lose_nothing_and_repeat_nothing(server, transport):
    rng = np.random.default_rng(len(transport))  # new content, or it would not travel
    with Relay(server.url) as relay, opwire.connect(relay.url, server.token, transport=transport):
        total = opwire.zeros(())
        for _ in range(20):
            relay.cut_after = rng.integers(3000)
            for _ in range(10):
                total += 1
            opwire.synchronize()
        assert float(total) == 200
        array = rng.random(3_000_000)
        relay.cut_after = 9_000_000
        x = opwire.asarray(array)
        relay.cut_after = 9_000_000
        np.testing.assert_array_equal(x.numpy(), array)


@pytest.mark.parametrize("transport", ["websocket", "rest"])
def test_a_wait_ends_when_the_server_dies(transport, monkeypatch):
    monkeypatch.setattr(retry, "_RETRY_SECONDS", 0.2)
    with local_server() as server, opwire.connect(server.url, server.token, transport=transport):
        x = opwire.ones((2000, 2000), opwire.int64)
        threading.Timer(0.2, server.process.kill).start()
        with pytest.raises(opwire.ServerUnreachableError):
            reduce(opwire.matmul, [x] * 200)[0, 0].item()


def test_a_lease_ends_for_a_dead_client_and_not_for_an_idle_one():
    with local_server("--lease=1.5") as server, opwire.connect(server.url, server.token) as context:
        x = opwire.ones(16, opwire.float32)
        dies = "import os, opwire; x = opwire.ones(10**6); opwire.synchronize(); os._exit(0)"
        run_python(dies, env=environment(server))
        eventually(lambda: context.status()["allocated_bytes"] == 64)
        time.sleep(2)
        assert x.tolist() == [1] * 16


def test_exiting_or_connecting_again_leaves_no_context_behind():
    with local_server() as server, opwire.connect(server.url, server.token) as watcher:
        run_python("import opwire; x = opwire.ones(9); x.numpy()", env=environment(server))
        assert watcher.status()["contexts"] == 1
        for _ in range(6):
            opwire.connect(server.url, server.token)
        eventually(lambda: watcher.status()["contexts"] == 3)
        opwire.current_context().previous.close()
        opwire.current_context().close()


def test_contexts_do_not_mix_but_tensors_can_move(server, embedded):
    here = opwire.ones(2)
    with opwire.connect(server.url, server.token) as there:
        with pytest.raises(ValueError, match="different contexts"):
            here + opwire.ones(2)
        assert (here + np.ones(2) + 1).device is embedded
        assert (here.to_device(there) + opwire.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("where", ["embedded", "server"])
def test_a_forked_child_leaves_its_parents_tensors_alone(server, where):
    program = """
        import os, sys, warnings, opwire
        warnings.simplefilter("ignore", DeprecationWarning)
        x = opwire.ones((300, 300)); (x @ x).numpy()
        if not os.fork():
            try:
                x.device.status()
                print("reached the parent's connection")
            except opwire.ContextLostError:
                pass
            try:
                x.numpy()
            except opwire.ContextLostError:
                del x
                y = opwire.ones((300, 300))
                print(float((y @ y)[0, 0]))
            sys.exit()
        os.wait()
        print(float(x.sum()))
    """
    env = environment(server) if where == "server" else None
    assert run_python(program, env=env) == "300.0\n90000.0\n"


@pytest.mark.parametrize("where", ["embedded", "server"])
def test_ctrl_c_leaves_the_context_usable(server, where):
    program = """
        import os, random, signal, threading, opwire
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = opwire.ones(4)
        for seed in range(40):
            delay = 0.005 + random.Random(seed).random() / 100
            timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
            try:
                timer.start()
                # An interrupt that lands in a finalizer is lost, so this cannot wait for one.
                while timer.is_alive():
                    assert (x + 1).tolist() == [2] * 4
                timer.join()
            except KeyboardInterrupt:
                pass
        print((x * 3).tolist())
    """
    env = environment(server) if where == "server" else None
    assert run_python(program, env=env, quiet=False) == "[3.0, 3.0, 3.0, 3.0]\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGALRM, signal.SIGUSR1])
def test_a_handler_that_raises_waits_for_the_embedded_engine(embedded, monkeypatch, number):
    def expire(*_):
        raise TimeoutError

    def interrupted(*batch):
        monkeypatch.setattr(session, "submit", submit)
        signal.raise_signal(number)
        submit(*batch)

    monkeypatch.setattr(Batcher, "flush", lambda self: None)  # only this thread sends
    x, session = opwire.ones(2), embedded.transport._session
    submit, before = session.submit, signal.signal(number, expire)
    try:
        x += 1
        monkeypatch.setattr(session, "submit", interrupted)
        with pytest.raises(TimeoutError):
            x.tolist()
        assert not embedded.transport.ledger.unsent()
        assert x.tolist() == [2, 2]
        assert signal.getsignal(number) is expire
    finally:
        signal.signal(number, before)


def test_a_program_may_exit_while_its_embedded_engine_is_busy():
    program = """
        import time, opwire
        x = opwire.ones((1500, 1500))
        results = [x @ x for _ in range(8)]
        time.sleep(0.05)
        print("done")
    """
    assert run_python(program) == "done\n"


def test_closing_from_another_thread_ends_a_wait(remote):
    x = opwire.ones(1)
    for _ in range(40):
        x = slowly(x)
    threading.Timer(0.05, remote.close).start()
    with pytest.raises(opwire.ContextLostError):
        x.numpy()
