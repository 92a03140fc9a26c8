"""The server's resident memory stays near its limit, and filling it loses nothing."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
from websockets.sync.client import connect

import opwire
from opwire_service.process import local_server
from tests.helpers import eventually, http_client

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MIB = 2**20


def resident(server, field="VmHWM"):
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def test_small_tensors_fill_memory_and_lose_nothing():
    with local_server("--memory-limit=4MiB") as server, opwire.connect(server.url, server.token):
        first = opwire.ones(1)
        assert (first + 1).tolist() == [2]
        before = resident(server, "VmRSS")
        # With no wait among them, most are made after memory has run out.
        results = [first + 1 for _ in range(70_000)]
        with pytest.raises(opwire.OutOfMemoryError):
            opwire.synchronize()
        assert resident(server) - before < 24 * MIB
        with pytest.raises(opwire.OutOfMemoryError):
            opwire.stack(results[-20_000::100]).tolist()
        assert results[0].tolist() == [2]
        del results
        assert (first + 2).tolist() == [3]


def test_memory_that_small_tensors_have_left_is_not_taken_twice():
    with local_server("--memory-limit=128MiB") as server, opwire.connect(server.url, server.token):
        before = resident(server, "VmRSS")
        small = [opwire.ones(MIB // 8, "uint8") for _ in range(900)]
        opwire.synchronize()
        del small[:-1]  # the last keeps the heap from shrinking
        assert opwire.full(120 * MIB, 3, dtype="uint8").min().item() == 3
        assert resident(server) - before < 176 * MIB


def sum_or_none(array, context):
    with suppress(opwire.OutOfMemoryError):
        return opwire.asarray(array, device=context).sum().item()


@pytest.mark.parametrize("route", ["websocket", "rest"])
def test_batches_that_wait_stay_with_their_senders(route):
    image = np.ones(5 * MIB, np.uint8)
    with local_server("--memory-limit=64MiB") as server, ExitStack() as stack:
        clients = [
            opwire.connect(server.url, server.token, transport=route, shared_memory=False)
            for _ in range(30)
        ]
        for client in clients:
            stack.callback(client.close)
        before = resident(server, "VmRSS")
        with ThreadPoolExecutor(len(clients)) as pool, http_client(server) as http:
            # Its own batches fill the queue, behind an operator that only a close will end.
            with opwire.connect(server.url, server.token, shared_memory=False):
                x = opwire.ones((1, 1, 2**19, 1), "float32")
                held = [opwire.nn.scaled_dot_product_attention(x, x, x)]
                held += [opwire.asarray(image), opwire.asarray(image)]
                eventually(lambda: http.get("/v1/status").json()["queued_batches"] >= 3)
                sums = pool.map(lambda x: sum_or_none(image, x), clients)
                eventually(lambda: all(x.transport.ledger.unanswered for x in clients))
            # The images do not all fit, so a client that is slow to free its own may starve others.
            first_tries = list(sums)
        for client in clients:
            client.synchronize()
        sums = [x or sum_or_none(image, y) for x, y in zip(first_tries, clients, strict=True)]
        assert sums == [image.size] * len(clients)
        assert resident(server) - before < 96 * MIB


def test_other_long_messages_stay_with_their_senders_too():
    with local_server("--memory-limit=64MiB") as server, ExitStack() as stack:
        head = f"POST /v1/contexts HTTP/1.1\r\nauthorization: Bearer {server.token}\r\n"
        request = f"{head}content-length: {8 * MIB}\r\n\r\n".encode() + b" " * (7 * MIB)
        address, before = ("127.0.0.1", int(server.url.split(":")[-1])), resident(server, "VmRSS")

        def send(connection):
            with suppress(OSError):
                connection.sendall(request)

        senders = [stack.enter_context(socket.create_connection(address, 1)) for _ in range(20)]
        with ThreadPoolExecutor(len(senders)) as pool:
            list(pool.map(send, senders))
        assert resident(server) - before < 48 * MIB


@pytest.mark.parametrize("code", ["not_found", "context_lost"])
def test_a_stalled_reader_keeps_no_replies_that_were_let_go(http, code):
    path, count = f"/v1/contexts/{http.post('/v1/contexts').json()['id']}", 40
    http.post(f"{path}/batches", json={"number": 0, "uploads": [{"handle": 1, "size": MIB}]})
    http.put(f"{path}/uploads/1", content=bytes(MIB))
    read = {"layout": {"dtype": "uint8", "shape": [MIB]}, "source": 1}
    for number in range(1, count):
        with http.stream("POST", f"{path}/batches", json={"number": number, "reads": [read]}):
            pass
    with http.stream("GET", f"{path}/batches/{count - 1}") as stalled:
        if code == "context_lost":
            http.delete(path)
        else:
            http.post(f"{path}/batches", json={"number": count, "acknowledge": [*range(count)]})
        replies = json.loads(stalled.read())["replies"]
    assert [reply["number"] for reply in replies] == list(range(count))
    assert replies[-1]["error"]["code"] == code
    http.delete(path)


def test_a_batch_may_come_in_fragments_of_any_size(server, http):
    context = http.post("/v1/contexts").json()["id"]
    url = f"{server.url.replace('http', 'ws', 1)}/v1/contexts/{context}/socket"
    headers = {"authorization": f"Bearer {server.token}"}
    with connect(url, additional_headers=headers, proxy=None) as channel:
        for number, padding in enumerate((0, 3, 70_000, 300_000)):
            channel.send(['{"number":', " " * padding, f"{number}}}"])
        for number in range(4, 200):
            channel.send(f'{{"number": {number}}}' + " " * (number % 7) ** 7)
        assert [json.loads(channel.recv(30))["number"] for _ in range(200)] == list(range(200))
    http.delete(f"/v1/contexts/{context}")
