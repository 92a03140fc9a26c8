"""Which way large tensors go, and how many round trips they take."""

import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest

import opwire
from opwire.runtime import transport
from opwire.runtime.network.rest import Rest
from opwire.wire import ring
from opwire.wire.messages import encode
from opwire_service.api.rings import MAX_RINGS
from opwire_service.process import local_server
from tests.helpers import environment, eventually, run_python
from tests.relay import Relay

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="shared memory is for Linux")
LARGE = np.arange(2_500_001, dtype=np.int32)


def rings_in(process="self"):
    return Path(f"/proc/{process}/maps").read_text().count("opwire-ring")


def go_and_come_back(array=LARGE):
    np.testing.assert_array_equal((opwire.asarray(array) + 1).numpy(), array + 1)


@pytest.fixture
def rest_paths(monkeypatch):
    """The transfers that have gone through httpx."""
    paths, stream = [], Rest.stream

    def noting(self, method, path, **request):
        if "loads/" in path:
            paths.append(path)
        return stream(self, method, path, **request)

    monkeypatch.setattr(Rest, "stream", noting)
    return paths


@pytest.fixture(scope="module")
def own_server(private_environment):
    with local_server("--keep-uploads=0") as running:
        yield running


@on_linux
def test_one_host_uses_shared_memory_and_lets_go_of_it(own_server, rest_paths):
    before = rings_in()
    with opwire.connect(own_server.url, own_server.token):
        go_and_come_back()
        assert (rings_in(), rings_in(own_server.process.pid), rest_paths) == (before + 1, 1, [])
    eventually(lambda: rings_in() <= before and not rings_in(own_server.process.pid))


@on_linux
@pytest.mark.parametrize("how", ["argument", "variable", "proxy"])
def test_shared_memory_is_left_alone(own_server, monkeypatch, rest_paths, how):
    if how == "variable":
        monkeypatch.setenv("OPWIRE_SHARED_MEMORY", "0")
    with Relay(own_server.url) as relay:
        url = relay.url if how == "proxy" else own_server.url
        choice = False if how == "argument" else None
        with opwire.connect(url, own_server.token, shared_memory=choice):
            go_and_come_back()
            assert not rings_in(own_server.process.pid)
    assert [path.split("/")[-2] for path in rest_paths] == ["uploads"]


def test_a_misspelt_variable_is_refused(server, monkeypatch):
    monkeypatch.setenv("OPWIRE_SHARED_MEMORY", "never")
    with pytest.raises(ValueError, match="OPWIRE_SHARED_MEMORY is 'never'; expected 0 or 1"):
        opwire.connect(server.url, server.token)


@on_linux
def test_clients_past_the_last_ring_use_the_network(own_server):
    with ExitStack() as stack:
        for _ in range(MAX_RINGS + 1):
            context = stack.enter_context(opwire.connect(own_server.url, own_server.token))
            context.transport.is_near()
        go_and_come_back()
        assert rings_in(own_server.process.pid) <= MAX_RINGS
    eventually(lambda: not rings_in(own_server.process.pid))


@on_linux
@pytest.mark.parametrize("method", ["send", "receive"])
def test_the_network_finishes_what_a_broken_ring_began(own_server, monkeypatch, rest_paths, method):
    def break_part_way(opened, pieces):
        for number, piece in enumerate(pieces):
            if number == 6:
                opened.peer.shutdown(socket.SHUT_RDWR)
                raise BrokenPipeError
            yield piece

    send, receive = ring.Ring.send, ring.Ring.receive
    broken = {
        "send": lambda self, pieces: send(self, break_part_way(self, pieces)),
        "receive": lambda self: break_part_way(self, receive(self)),
    }
    monkeypatch.setattr(ring.Ring, method, broken[method])
    with opwire.connect(own_server.url, own_server.token):
        go_and_come_back()
    assert len(rest_paths) == 1


def ask_for_ring(server, name, token, context):
    peer = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    peer.settimeout(20)
    peer.connect(ring.address_of(name, urlsplit(server.url).port))
    peer.send(encode((token, context)))
    return peer, socket.recv_fds(peer, 1, 1)[1]


@on_linux
def test_a_ring_needs_its_contexts_token_and_cannot_be_resized_or_overrun(own_server):
    with opwire.connect(own_server.url, own_server.token) as context:
        info = context.transport.info
        for token, id_ in [("wrong", info.id), (own_server.token, "unknown")]:
            peer, descriptors = ask_for_ring(own_server, info.ring, token, id_)
            peer.close()
            assert not descriptors
        peer, (descriptor,) = ask_for_ring(own_server, info.ring, own_server.token, info.id)
        with closing(peer), os.fdopen(descriptor, "wb") as memory:
            for size in (0, 2 * ring.RING_BYTES):
                with pytest.raises(PermissionError):
                    memory.truncate(size)
            peer.send(ring.REQUEST.pack(True, 1))
            peer.send(b"\xff" * 4)
            assert peer.recv(4) == b""
        go_and_come_back()


@on_linux
def test_a_killed_client_leaves_no_ring(own_server):
    program = "import os, numpy, opwire; opwire.asarray(numpy.ones(10**6)); os._exit(0)"
    run_python(program, env=environment(own_server))
    eventually(lambda: not rings_in(own_server.process.pid))


@pytest.mark.parametrize("shared_memory", [True, False])
def test_threads_transfer_side_by_side(server, shared_memory):
    with (
        opwire.connect(server.url, server.token, shared_memory=shared_memory),
        ThreadPoolExecutor(6) as pool,
    ):
        list(pool.map(go_and_come_back, [LARGE[n :: 1 + n % 2] for n in range(12)]))


@pytest.mark.parametrize("length", [400_000, 2_000_000], ids=["in a batch", "streamed"])
def test_odd_arrays_cross_a_network(server, length):
    array = np.arange(2 * length, dtype=">f4").reshape(2, -1).T[::-1]
    with opwire.connect(server.url, server.token, shared_memory=False):
        x = opwire.asarray(array)
        expected, array[...] = array.copy(), 0
        np.testing.assert_array_equal(x.T.numpy(), expected.T)
        x += 1
        np.testing.assert_array_equal(x.numpy(), expected + 1)


@pytest.mark.parametrize("images", [1, 8])
def test_a_pass_takes_one_round_trip(server, rest_paths, images):
    """The server starts on the result while the client has yet to hear a word."""
    pixels = np.random.default_rng(0).random((images, 3, 224, 224), np.float32)

    def run_pass():
        x = opwire.asarray(pixels)
        for _ in range(200):
            x = -x
        return opwire.stack([x, x]).numpy()

    with (
        Relay(server.url) as relay,
        opwire.connect(relay.url, server.token),
        ThreadPoolExecutor(1) as pool,
    ):
        run_pass()  # the first waits to learn how long its work takes
        pixels += 1
        with relay.holding_answers() as held:
            result = pool.submit(run_pass)
            eventually(lambda: any(b"application/octet-stream" in data for data in held))
        np.testing.assert_array_equal(result.result(), [pixels, pixels])
    assert not rest_paths


def test_a_failed_large_read_raises_and_leaves_the_context_usable(server):
    with opwire.connect(server.url, server.token, shared_memory=False):
        with pytest.raises(opwire.IndexOutOfRangeError):
            opwire.take(opwire.ones(2), opwire.full(500_000, 9)).numpy()
        go_and_come_back()


def test_ctrl_c_while_a_batch_is_encoded_loses_no_frees(server, monkeypatch):
    def interrupt(batch):
        if threading.current_thread() is not threading.main_thread():
            return encode(batch)
        raise KeyboardInterrupt

    with opwire.connect(server.url, server.token, shared_memory=False) as context:
        x = opwire.asarray(LARGE)
        with monkeypatch.context() as patch:
            patch.setattr(transport, "encode", interrupt)
            del x
            with pytest.raises(KeyboardInterrupt):
                opwire.asarray(LARGE[:500_000])
        eventually(lambda: context.memory_stats()["allocated_bytes"] == 0)


def test_downloads_go_by_the_proxy_that_the_environment_names(server, monkeypatch):
    for name in [x for x in os.environ if x.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Relay(server.url) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        # Still loopback, in a spelling that the client does not exempt.
        url = server.url.replace("127.0.0.1", "127.1")
        with opwire.connect(url, server.token, shared_memory=False):
            go_and_come_back()
        assert proxy.bytes_to_client > LARGE.nbytes
