"""Past a limit there is a quick and clear refusal, and nothing escapes the quota."""

import socket
import threading
from contextlib import suppress

import pytest
import uvicorn

import opwire
from opwire import nn
from opwire.wire.messages import MAX_INSTRUCTIONS, MSGPACK, encode
from opwire_service.api import codec, connections
from opwire_service.api.app import create_app
from opwire_service.directory import Directory
from opwire_service.engine.engine import Engine
from opwire_service.engine.settings import EngineSettings
from tests.helpers import eventually, http_client

MIB = 2**20
AS_MSGPACK = {"content-type": MSGPACK, "accept": "application/json"}


def spread(*shape, dtype=opwire.float32):
    return opwire.broadcast_to(opwire.ones((), dtype), shape)


ENDLESS = {
    "matmul": lambda: spread(1000, 10**6) @ spread(10**6, 1000),
    "sum": lambda: spread(2**40).sum(),
    "inv": lambda: opwire.linalg.inv(spread(6000, 6000)),
    "svdvals": lambda: opwire.linalg.svdvals(spread(3000, 3000)),
    "max_pool": lambda: nn.max_pool2d(spread(1, 1, 2000, 2000), (1000, 1000), stride=1),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_operator_is_refused(shared, name):
    with opwire.connect(shared.url, shared.token):
        with pytest.raises(opwire.LimitError, match="split the work"):
            ENDLESS[name]().numpy()
        assert opwire.ones(1).tolist() == [1]


@pytest.fixture
def small(shared):
    """A client of a tenant with 16 MiB, and a context's id. Its handle 1 holds a byte."""
    with http_client(shared, shared.add(quota=16 * MIB)[1]) as http:
        context = http.post("/v1/contexts").json()["id"]
        batch = {"number": 0, "uploads": [{"handle": 1, "size": 1}]}
        http.post(f"/v1/contexts/{context}/batches", json=batch)
        http.put(f"/v1/contexts/{context}/uploads/1", content=b"\1")
        yield http, context
        http.delete(f"/v1/contexts/{context}")
        eventually(lambda: http.get("/v1/status").json()["allocated_bytes"] == 0)


def long_view(length):
    return {"handle": 1, "shape": [length], "strides": [0]}


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("unstack", [long_view(2**40)]),
        ("mindspore.ops.split", [long_view(2**40), 0, 2**39]),
        ("concat", [{"handle": 1, "shape": [2**40, 1], "strides": [0, 0]}]),
        ("repeat", [long_view(2**33), long_view(2**33)]),
        ("asarray", [[long_view(2**33)]]),
        ("asarray", [long_view(2**23)]),
    ],
)
def test_a_short_call_cannot_take_time_or_memory_without_bound(small, name, args):
    http, context = small
    response = http.post(f"/v1/ops/{name}", json={"args": args, "context": context})
    assert response.status_code in (400, 413), response.text
    assert "more memory than the server has" not in response.text  # it was never asked for


def test_what_a_body_decodes_to_counts_against_the_quota(small):
    http, _ = small
    call = {"args": [[[]] * MIB]}
    for request in ({"json": call}, {"content": encode(call), "headers": AS_MSGPACK}):
        assert http.post("/v1/ops/sum", **request).json()["error"]["code"] == "out_of_memory"
    call = {"args": [{"dtype": "uint8", "shape": [2 * MIB], "data": b"\1" * 2 * MIB}]}
    response = http.post("/v1/ops/max", content=encode(call), headers=AS_MSGPACK)
    assert response.json()["outputs"][0]["data"] == [1]


def test_constants_held_for_download_count_against_the_quota(small):
    http, context = small
    for number in range(1, 6):
        read = {
            "layout": {"dtype": "uint8", "shape": []},
            "source": bytes(4 * MIB),
            "download": -number,
        }
        batch = encode({"number": number, "reads": [read]})
        response = http.post(f"/v1/contexts/{context}/batches", content=batch, headers=AS_MSGPACK)
    assert response.json()["replies"][-1]["error"]["code"] == "out_of_memory"


def test_looked_up_handles_count_against_the_quota(small):
    http, context = small
    view = {"layout": {"dtype": "uint8", "shape": [0]}, "source": 1}
    path = f"/v1/contexts/{context}"
    tensors = dict.fromkeys(map(str, range(100)), view)
    assert http.post(f"{path}/publish", json={"name": "w", "tensors": tensors}).is_success
    before = http.get(path).json()["free_bytes"]
    assert http.post(f"{path}/lookup", json={"name": "w", "first_handle": 2}).is_success
    assert http.get(path).json()["free_bytes"] < before - 100 * 64


def test_a_batch_with_too_many_instructions_is_refused(small):
    http, context = small
    batch = {"number": 1, "instructions": [[{}, [], []]] * (MAX_INSTRUCTIONS + 1)}
    response = http.post(f"/v1/contexts/{context}/batches", json=batch)
    assert str(MAX_INSTRUCTIONS) in response.json()["error"]["message"]


@pytest.fixture(scope="module")
def impatient_port(private_environment):
    """A server in this process, so that its waits can be shortened."""
    engine = Engine(EngineSettings())
    app = create_app(engine, Directory(engine, "token"), [])
    server = uvicorn.Server(
        uvicorn.Config(app, http=connections.BoundedHttp, log_config=None, timeout_keep_alive=75)
    )
    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as listener:
        patch.setattr(connections, "HEAD_SECONDS", 0.3)
        patch.setattr(codec, "STALL_SECONDS", 0.3)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield listener.getsockname()[1]
        server.should_exit = True
        thread.join()
    engine.shut_down()


POST = b"POST /v1/contexts HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n"


@pytest.mark.parametrize(
    ("request_", "answer", "then"),
    [
        (b"", b"", b""),
        (POST, b"", b""),
        (POST + b"\r\n", b"401", b"x"),
        (POST + b"authorization: Bearer token\r\n\r\nx", b"413", b"x"),
        (b"GET /health/live HTTP/1.1\r\nhost: a\r\n\r\n", b"200", b"\r\n"),
    ],
    ids=["silent", "half a head", "refused body", "stalled body", "blank line"],
)
def test_a_stalled_connection_is_dropped(impatient_port, request_, answer, then):
    with socket.create_connection(("127.0.0.1", impatient_port), timeout=20) as connection:
        connection.sendall(request_)
        if answer:
            assert answer in connection.recv(12)
            connection.sendall(then)
        with suppress(ConnectionResetError):
            while connection.recv(4096):  # raises TimeoutError if the server holds on
                pass
