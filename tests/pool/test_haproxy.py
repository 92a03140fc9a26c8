"""The shipped HAProxy configuration, over real nodes."""

import base64
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import msgspec
import numpy as np
import pytest
import trustme
from click.testing import CliRunner

import opwire
from benchmarks import local_pool
from examples import batch
from opwire.cli import main
from opwire.wire.messages import MSGPACK
from opwire_service.tenants import TenantsFile
from tests.helpers import environment, eventually, http_client
from tests.service.busy import endless_call, socket_to

pytestmark = pytest.mark.skipif(not local_pool.AVAILABLE, reason="needs Linux and haproxy")

WEIGHTS = np.arange(64).reshape(8, 8) % 7


@contextmanager
def started(state_dir, nodes, **variables):
    with local_pool.local_pool(state_dir, **variables) as pool:
        # All at once on an empty folder, as `--scale` does, so they race to make the token.
        with ThreadPoolExecutor() as threads:
            list(threads.map(pool.add_node, range(nodes)))
        pool.start_proxy()
        yield pool


@pytest.fixture(scope="module")
def pool(private_environment, tmp_path_factory):
    """Two nodes, which the tests that share them leave as they were."""
    with started(tmp_path_factory.mktemp("state"), 2) as running:
        running.await_ready()
        yield running


@pytest.fixture
def pair(pool):
    """A context on each node."""
    with ExitStack() as opened:
        contexts = (opened.enter_context(opwire.connect(pool.url, pool.token)) for _ in range(10))
        one = next(contexts)
        # Sockets of the test before may not have closed yet, and count as load.
        yield one, next(x for x in contexts if node_of(x) != node_of(one))


def node_of(context):
    """The number of its node, from the last byte of the IP address in its id."""
    return base64.urlsafe_b64decode(context.transport.info.id.split(".")[1] + "=")[3] - 2


def placements(pool, count):
    """The nodes that this many new contexts go to."""
    with ExitStack() as opened:
        contexts = (opwire.connect(pool.url, pool.token) for _ in range(count))
        return {node_of(opened.enter_context(context)) for context in contexts}


def contexts_on(node):
    with http_client(node) as http:
        return http.get("/v1/status").json()["contexts"]


def drain(node, *flags):
    arguments = ["drain", f"--url={node.url}", *flags]
    return CliRunner().invoke(main, arguments, env={"OPWIRE_TOKEN": node.token})


class Client:
    """Keeps a sum of its own on the pool, and checks every value of it against NumPy."""

    def __init__(self, pool, number):
        self.pool, self.number, self.steps, self.losses = pool, number, 0, 0
        self.connect()

    def connect(self):
        self.context = opwire.connect(self.pool.url, self.pool.token)
        self.weights = opwire.lookup("weights", device=self.context)["w"]
        self.expected = np.full((8, 8), self.number)
        self.total = opwire.asarray(self.expected, device=self.context)

    def work_until(self, stop):
        while not stop.wait(0.05):
            x = np.full((8, 8), 1000 * self.number + self.steps)
            try:
                self.total += opwire.asarray(x, device=self.context) @ self.weights
                self.expected += x @ WEIGHTS
                np.testing.assert_array_equal(self.total.numpy(), self.expected)
                self.steps += 1
            except opwire.ContextLostError:
                self.context.close()
                self.connect()
                self.losses += 1


def test_thirty_clients_through_a_kill_a_drain_a_new_node_and_a_restart(tmp_path):
    stop = threading.Event()
    with started(tmp_path, 3) as pool, ThreadPoolExecutor(30) as threads, ExitStack() as cleanup:
        pool.await_ready()
        with opwire.connect(pool.url, pool.token):
            opwire.publish("weights", {"w": WEIGHTS})
        clients = [Client(pool, number) for number in range(30)]
        cleanup.callback(lambda: [client.context.close() for client in clients])
        cleanup.callback(stop.set)
        running = [threads.submit(client.work_until, stop) for client in clients]

        def all_make_progress():
            marks = [client.steps + 3 for client in clients]
            eventually(
                lambda: (
                    all(x.steps >= mark for x, mark in zip(clients, marks, strict=True))
                    or [task.result() for task in running if task.done()]
                ),
                seconds=60,
            )

        assert all(9 <= contexts_on(node) <= 11 for node in pool.nodes.values())
        all_make_progress()

        losses = [int(node_of(client.context) == 0) for client in clients]
        pool.nodes[0].process.kill()
        all_make_progress()
        assert [client.losses for client in clients] == losses
        assert Counter(node_of(client.context) for client in clients).keys() == {1, 2}

        held = contexts_on(pool.nodes[1])
        assert f"has {held} open" in drain(pool.nodes[1]).output
        assert placements(pool, 6) == {2}
        all_make_progress()

        pool.add_node(3)
        eventually(lambda: placements(pool, 1) == {3})
        assert placements(pool, 6) == {3}  # it has the least to do

        pool.kill_proxy()
        pool.start_proxy()
        all_make_progress()
        assert 1 not in placements(pool, 6)
        assert contexts_on(pool.nodes[1]) == held
        assert [client.losses for client in clients] == losses
        stop.set()
        for task in running:
            task.result()


def test_connecting_just_after_two_of_three_nodes_are_drained(tmp_path):
    with started(tmp_path, 3) as pool:
        pool.await_ready()
        with ExitStack() as opened:
            contexts = [
                opened.enter_context(opwire.connect(pool.url, pool.token)) for _ in range(9)
            ]
            for context in contexts:  # so that the proxy prefers the other two
                if node_of(context) != 2:
                    context.close()
            drain(pool.nodes[0]), drain(pool.nodes[1])
            assert placements(pool, 3) == {2}


def test_a_node_that_hangs_or_is_replaced_loses_its_contexts_and_the_job_goes_on(tmp_path):
    with started(tmp_path, 2) as pool:
        pool.await_ready()
        contexts = [opwire.connect(pool.url, pool.token) for _ in range(4)]
        frozen = [opwire.arange(3, device=x) for x in contexts if node_of(x) == 0]
        frozen[1].numpy()
        command = [sys.executable, Path(batch.__file__), "--workers=4", "--chunks=200"]
        with subprocess.Popen(
            command, env=environment(pool), stdout=subprocess.PIPE, text=True
        ) as job:
            job.stdout.readline()
            # It closes no connection, as when a machine loses its power.
            pool.nodes[0].process.send_signal(signal.SIGSTOP)
            try:
                with pytest.raises(opwire.ContextLostError):
                    frozen[0].numpy()
            finally:
                pool.nodes[0].process.kill()
                pool.nodes[0].process.wait()
            output = job.stdout.read()
        assert job.returncode == 0
        assert "moving to another node" in output
        hidden, last = (x.astype(np.float64) for x in batch.make_weights().values())
        means = [(np.maximum(batch.read_chunk(n) @ hidden, 0) @ last).mean() for n in range(200)]
        assert float(output.split()[-1]) == pytest.approx(np.mean(means), abs=2e-6)

        pool.add_node(0)  # a new container gets the old one's address
        eventually(lambda: 0 in placements(pool, 2))
        with pytest.raises(opwire.ContextLostError):
            frozen[1].numpy()
        for context in contexts:
            context.close()


def test_a_call_whose_node_dies_goes_to_no_other(tmp_path):
    def call():
        with http_client(pool) as http:
            return http.post("/v1/ops/ones", json={"args": [2]})

    with started(tmp_path, 2) as pool, ThreadPoolExecutor() as threads:
        pool.await_ready()
        eventually(lambda: placements(pool, 4) == {0, 1})
        pool.nodes[0].process.send_signal(signal.SIGSTOP)
        try:
            calls = (threads.submit(call) for _ in range(20))
            held = next(x for x in calls if wait([x], timeout=2).not_done)
        finally:
            pool.nodes[0].process.kill()
        assert held.result().status_code == 502
        assert call().json()["outputs"][0]["data"] == [1, 1]


def test_tensors_move_between_nodes(pool, pair):
    one, two = pair
    assert one.transport.uses_websocket
    for values in (np.arange(6.0).reshape(2, 3), np.random.default_rng(0).random((700, 700))):
        moved = opwire.asarray(values, device=one).T.to_device(two)
        assert moved.device is two
        np.testing.assert_array_equal((moved * 2).to_device(one).numpy(), values.T * 2)
    with pytest.raises(ValueError, match="to_device"):
        opwire.ones(2, device=one) + opwire.ones(2, device=two)


def test_status_is_that_of_the_context_s_node(pair):
    one, two = pair
    large = opwire.ones(2**24, opwire.uint8, device=one).copy()
    one.synchronize()
    for _ in range(3):
        assert one.status()["allocated_bytes"] >= large.size > two.status()["allocated_bytes"]


@pytest.mark.parametrize("encode", [json.dumps, msgspec.msgpack.encode])
def test_calls_by_name_reach_their_context(pool, encode):
    headers = {"accept": "application/json", "authorization": f"Bearer {pool.token}"}
    if encode is not json.dumps:
        headers["content-type"] = MSGPACK

    def post(path, **body):
        """On a new connection and with no cookies, as curl does."""
        return httpx.post(pool.url + path, content=encode(body), headers=headers, trust_env=False)

    def zeros(size):
        return {"dtype": "uint8", "shape": [size], "data": [0] * size}

    assert post("/v1/ops/sum", args=[zeros(3)]).json()["outputs"][0]["data"] == [0]
    for value in range(3):
        context = post("/v1/contexts").json()["id"]
        kept = post("/v1/ops/add", args=[zeros(19_000), value], context=context, keep=True)
        (held,) = kept.json()["outputs"]
        for _ in range(2):
            total = post("/v1/ops/sum", context=context, args=[held]).json()
            assert total["outputs"][0]["data"] == [19_000 * value]
        large = [zeros(200_000)]
        assert post("/v1/ops/max", context=context, args=large).is_success
        assert post(f"/v1/ops/max?context={context}", args=large, context=context).is_success
        for _ in range(2):
            missed = post("/v1/ops/max", args=large, context=context)
            assert "?context=ID" in missed.json()["error"]["message"]
        httpx.delete(f"{pool.url}/v1/contexts/{context}", headers=headers, trust_env=False)


def test_a_session_with_cookies_is_not_tied_to_one_node(pool):
    with http_client(pool) as http:
        opened = []
        while len({x.split(".")[1] for x in opened}) < 2:
            assert len(opened) < 200
            opened.append(http.post("/v1/contexts").json()["id"])
        for context in opened:
            assert http.get(f"/v1/contexts/{context}").status_code == 200
            http.delete(f"/v1/contexts/{context}")


def test_an_id_reaches_only_the_pool_s_nodes(pool):
    with socket.create_server(("127.0.0.1", 0)) as bystander, http_client(pool) as http:
        address = socket.inet_aton("127.0.0.1") + bystander.getsockname()[1].to_bytes(4, "big")
        named = base64.urlsafe_b64encode(address).decode().rstrip("=")
        eventually(lambda: http.get("/v1/contexts/none").status_code == 410)  # once it has settled
        for ending in (f".{named}", ".", ".%00", "." + "A" * 13, "." + "A" * 500):
            answer = http.get(f"/v1/contexts/{'a' * 24}{ending}")
            assert answer.json()["error"]["code"] == "context_lost"
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()


def test_routes_for_one_node_are_not_served(pool):
    with http_client(pool) as http:
        assert http.put("/v1/drain").json()["error"]["code"] == "not_found"
        assert http.get("/metrics").json()["error"]["code"] == "not_found"
    assert "ask at its own address" in drain(pool).output


def test_every_node_follows_the_tenants(pool):
    tenants = TenantsFile(pool.state_dir)
    with ThreadPoolExecutor() as threads:
        tokens = list(threads.map(tenants.add, [f"tenant{number}" for number in range(6)]))
    tenants.change("tenant0", quota=2**22)
    tenants.revoke("tenant1")
    for node in pool.nodes.values():
        answers = []
        for token in tokens:
            with http_client(node, token) as http:
                answers.append(http.get("/v1/status"))
        assert [x.status_code for x in answers] == [200, 401, 200, 200, 200, 200]
        assert answers[0].json()["limit_bytes"] == 2**22  # on each node in full
    refused = drain(pool.nodes[0]._replace(token=tokens[0]))
    assert "needs the operator's token" in refused.output


def test_nodes_publish_one_name_at_once(pair):
    def publish_and_look_up(context, first):
        for value in range(first, first + 10):
            tensors = {key: np.full(5000 + value, value) for key in "ab"}
            opwire.publish("contested", tensors, device=context)
            a, b = (x.numpy() for x in opwire.lookup("contested", device=context).values())
            assert set(a) == set(b) == {len(a) - 5000}

    with ThreadPoolExecutor() as threads:
        list(threads.map(publish_and_look_up, pair, (0, 100)))
    one, two = (opwire.lookup("contested", device=x)["a"][0].item() for x in pair)
    assert one == two in (9, 109)


def test_a_drain_can_be_awaited_and_undone(pool):
    node = pool.nodes[0]
    with http_client(node) as http, ThreadPoolExecutor() as threads:
        with opwire.connect(node.url, node.token):
            command = [sys.executable, "-m", "opwire", "drain", "--wait"]
            waiting = threads.submit(subprocess.run, command, env=environment(node), check=True)
            eventually(lambda: http.get("/health/ready").status_code == 503)
            assert opwire.arange(2).tolist() == [0, 1]
            assert not waiting.done()
        waiting.result()
        assert "takes new contexts" in drain(node, "--undo").output
        assert http.get("/health/ready").status_code == 200
    eventually(lambda: 0 in placements(pool, 2))


def test_tls_and_a_pool_with_no_node(tmp_path):
    authority, pem, ca = trustme.CA(), tmp_path / "pool.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    with started(tmp_path, 0, OPWIRE_POOL_CERT=os.fspath(pem)) as pool:
        pool.url, tls = pool.url.replace("http", "https"), httpx.create_ssl_context()
        authority.configure_trust(tls)
        pool.await_ready("/health/live", verify=tls)
        with http_client(pool, verify=tls) as http:
            assert http.post("/v1/contexts").json()["error"]["code"] == "unreachable"
        with pytest.raises(opwire.ServerUnreachableError, match="no node of the pool is ready"):
            opwire.connect(pool.url, pool.token, ca=ca)
        pool.add_node(0)
        pool.await_ready(verify=tls)
        with opwire.connect(pool.url, pool.token, transport="websocket", ca=ca):
            assert opwire.arange(2).tolist() == [0, 1]


def test_a_listed_label_finds_its_node(pool, pair):
    with http_client(pool) as http:
        listed = [x["label"] for x in http.get("/v1/contexts").json()["contexts"]]
        ids = [x.transport.info.id for x in pair]
        labels = [whole[:6] + whole[whole.index(".") :] for whole in ids]
        assert sum(label in listed for label in labels) == 1  # the list is one node's
        for context, label in zip(pair, labels, strict=True):
            assert http.delete(f"/v1/contexts/{label}").status_code == 204
            with pytest.raises(opwire.ContextLostError, match="operator closed it"):
                opwire.ones(1, device=context).item()


def test_a_hang_up_reaches_the_node(pool):
    def queued():
        total = 0
        for node in pool.nodes.values():
            with http_client(node) as http:
                total += http.get("/v1/status").json()["queued_batches"]
        return total

    with socket_to(pool) as caller:
        caller.sendall(endless_call(pool.token))
        eventually(queued)
    eventually(lambda: not queued())
