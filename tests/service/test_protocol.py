"""The batch protocol, spoken in plain JSON as a client in another language would."""

import base64
import json

import httpx
import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from opwire.prims.core import PRIMITIVES

FOUR = {"dtype": "float32", "shape": [4]}


def inline(*numbers):
    return base64.b64encode(np.float32(numbers).tobytes()).decode()


def call(op, layouts, inputs, outputs, **attrs):
    return [{"op": op, "inputs": layouts, "attrs": attrs}, inputs, outputs]


def increment(handle, temporary):
    one = {**FOUR, "strides": [0]}
    return [
        call("add", [FOUR, one], [handle, inline(1)], [temporary]),
        call("copy_into", [FOUR, FOUR], [handle, temporary], []),
    ]


class Client:
    """A context in which handle 1 holds [1, 2, 3, 4]."""

    def __init__(self, http):
        self.http, self.number = http, 0
        self.path = "/v1/contexts/" + http.post("/v1/contexts").json()["id"]
        self.run(instructions=[call("copy", [FOUR], [inline(1, 2, 3, 4)], [1])])

    def post(self, **batch):
        batch = {"number": self.number, "acknowledge": [self.number - 1], **batch}
        response = self.http.post(f"{self.path}/batches", json=batch)
        self.number += response.is_success and batch["number"] == self.number
        return response

    def run(self, **batch):
        response = self.post(**batch)
        assert response.status_code == 200, response.text
        return response.json()["replies"][-1]

    def read(self, handle):
        (data,) = self.run(reads=[{"layout": FOUR, "source": handle}])["data"]
        return np.frombuffer(base64.b64decode(data), np.float32).tolist()


@pytest.fixture
def client(http):
    opened = Client(http)
    yield opened
    assert http.delete(opened.path).status_code == 204


def copy_of(layout, operand=1):
    return {"instructions": [call("copy", [layout], [operand], [2])]}


NEGATE, SQUARE = ({"op": op, "inputs": [FOUR]} for op in ("negative", "square"))


def test_numbered_signatures_last_until_they_are_replaced(client):
    client.run(signatures=[NEGATE], calls=[[0, [1], [2]]])
    client.run(signatures=[SQUARE], first_signature=1, calls=[[1, [2], [3]], [0, [3], [4]]])
    assert client.read(4) == [-1, -4, -9, -16]
    assert client.post(signatures=[SQUARE], calls=[[1, [1], [5]]]).status_code == 400
    client.run(calls=[[1, [1], [5]], [0, [5], [6]]])  # the refused batch replaced nothing
    assert client.read(6) == [-1, -4, -9, -16]
    client.run(signatures=[SQUARE])
    assert client.post(calls=[[1, [1], [7]]]).status_code == 400
    client.run(calls=[[0, [2], [7]]])
    assert client.read(7) == [1, 4, 9, 16]


def test_the_table_of_signatures_is_bounded(client):
    for first in range(0, 16384, 4096):
        client.run(signatures=[NEGATE] * 4096, first_signature=first)
    assert client.post(signatures=[NEGATE], first_signature=16384).status_code == 413
    client.run(signatures=[NEGATE])


REFUSALS = {
    "unknown signature": (400, {"calls": [[0, [1], [2]]]}),
    "gap in the signatures": (400, {"signatures": [NEGATE], "first_signature": 1}),
    "both forms": (400, {**copy_of(FOUR), "signatures": [NEGATE], "calls": [[0, [1], [3]]]}),
    "unknown handle": (404, copy_of(FOUR, 77)),
    "unknown primitive": (404, {"instructions": [call("eval", [FOUR], [1], [2])]}),
    "view past the end": (400, copy_of({**FOUR, "shape": [5]})),
    "offset past the end": (400, copy_of(FOUR, [1, 1])),
    "view before the start": (400, copy_of({**FOUR, "strides": [-1]})),
    "wider dtype": (400, copy_of({**FOUR, "dtype": "float64"})),
    "short constant": (400, copy_of(FOUR, inline(1))),
    "size that overflows": (400, copy_of({**FOUR, "shape": [2**32, 2**32], "strides": [0, 0]})),
    "stride that overflows": (400, copy_of({**FOUR, "shape": [1], "strides": [2**63]})),
    "negative extent": (400, copy_of({**FOUR, "shape": [-1]})),
    "too many axes": (400, copy_of({**FOUR, "shape": [1] * 100})),
    "object dtype": (400, copy_of({**FOUR, "dtype": "object"})),
    "handle in use": (400, {"instructions": [call("copy", [FOUR], [1], [1])]}),
    "missing output": (400, {"instructions": [call("copy", [FOUR], [1], [])]}),
    "missing attribute": (400, {"instructions": [call("softmax", [FOUR], [1], [2], axis=0)]}),
    "bad axis": (400, {"instructions": [call("reduce_sum", [FOUR], [1], [2], axes=[1])]}),
    "write to a constant": (400, {"instructions": increment(inline(1, 2, 3, 4), 2)}),
    "misspelt field": (400, {"instruction": []}),
    "number out of order": (400, {"number": 9}),
    "waiting for itself": (400, {"after": [1]}),
    "reply too large": (
        413,
        {"reads": [{"layout": {**FOUR, "shape": [2**20], "strides": [0]}, "source": 1}]},
    ),
    "upload that overflows": (400, {"uploads": [{"handle": 2, "size": 2**52}]}),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refused_batch_changes_nothing(client, name):
    status, batch = REFUSALS[name]
    if "instructions" in batch:
        batch = {**batch, "instructions": increment(1, 3) + batch["instructions"]}
    response = client.post(**batch, free=[1])
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"code", "message"}
    assert client.read(1) == [1, 2, 3, 4]
    assert client.http.get(client.path).json()["buffers"] == 1


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff\xfe",
        b"\xc1",
        b"\x91" * 100_000,
        b"[" * 100_000,
        b"\xdd\xff\xff\xff\xff",
    ],
    ids=range(8),
)
@pytest.mark.parametrize("kind", ["application/json", "application/msgpack"])
def test_malformed_bodies_get_a_typed_error(client, body, kind):
    for path in (f"{client.path}/batches", "/v1/ops/add"):
        headers = {"content-type": kind, "accept": "application/json"}
        response = client.http.post(path, content=body, headers=headers)
        assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_request")


def test_an_oversized_body_is_refused(client):
    pieces = (b" " * 2**20 for _ in range(9))
    assert client.http.post(f"{client.path}/batches", content=pieces).status_code == 413


SMALL = st.integers(-1, 4)
LAYOUTS = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["float32", "float32", "float16", "int8", "bool"]),
        "shape": st.lists(st.sampled_from([0, 1, 1, 2]), max_size=4),
    }
)


@settings(max_examples=400)
@given(st.data())
def test_any_instruction_runs_or_is_refused(http, data):
    op = data.draw(st.sampled_from(sorted(PRIMITIVES)))
    layouts = data.draw(st.lists(LAYOUTS, max_size=3))
    attrs = {
        name: data.draw(SMALL | st.booleans() | st.lists(SMALL, max_size=2) | st.just("float32"))
        for name in PRIMITIVES[op].attrs_type.__struct_fields__
    }
    client = Client(http)
    response = client.post(
        instructions=[call(op, layouts, [1] * len(layouts), [2], **attrs)], wait="stream"
    )
    http.delete(client.path)
    assert response.status_code in (200, 400)
    assert '"internal"' not in response.text


def test_a_batch_sent_twice_applies_once(client):
    batch = {"number": 1, "instructions": increment(1, 2), "free": [2]}
    assert client.run(**batch) == client.run(**batch)
    assert client.read(1) == [2, 3, 4, 5]


def test_a_context_sees_no_other_contexts_handles(client, http):
    client.run(instructions=[call("copy", [FOUR], [1], [2])])
    other = Client(http)
    assert other.post(reads=[{"layout": FOUR, "source": 2}]).status_code == 404
    http.delete(other.path)
    assert other.post().json()["error"]["code"] == "context_lost"


def test_an_upload_resumes_and_is_unreadable_until_whole(client):
    data, path = np.float32([5, 6, 7, 8]).tobytes(), f"{client.path}/uploads/2"
    client.run(uploads=[{"handle": 2, "size": 16}])
    assert client.http.put(path, content=data[:10]).json() == {"received": 10, "size": 16}
    assert "not finished" in client.run(reads=[{"layout": FOUR, "source": 2}])["error"]["message"]
    assert client.http.put(f"{path}?offset=12", content=data[12:]).status_code == 400
    assert client.http.put(f"{path}?offset=8", content=data[8:] + b"x").status_code == 400
    assert client.http.put(f"{path}?offset=8", content=data[8:]).json()["received"] == 16
    assert client.read(2) == [5, 6, 7, 8]


def test_a_download_sees_the_values_at_its_read(client):
    client.run(reads=[{"layout": FOUR, "source": 1, "download": 9}])
    client.run(instructions=increment(1, 2), free=[2])
    assert client.read(1) == [2, 3, 4, 5]
    client.run(free=[1])
    path = f"{client.path}/downloads/9"
    assert client.http.get(f"{path}?offset=4").content == np.float32([2, 3, 4]).tobytes()
    client.run(free=[9])
    assert client.http.get(path).status_code == 404


def test_a_websocket_shares_the_sequence_and_survives_refusals(client, server):
    url = f"{server.url.replace('http', 'ws')}{client.path}/socket"
    headers = {"authorization": f"Bearer {server.token}"}
    with connect(url, additional_headers=headers, proxy=None) as socket:
        socket.send(b"\xc1")
        assert msgspec.msgpack.decode(socket.recv())["refused"]
        socket.send(json.dumps({"number": 1, "instructions": increment(1, 2)}))
        assert json.loads(socket.recv())["number"] == 1
    client.number = 2
    assert client.read(1) == [2, 3, 4, 5]
    with pytest.raises(InvalidStatus, match="401"), connect(url, proxy=None):
        pass


def test_only_health_and_the_description_are_open(server, client):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        document = stranger.get("/openapi.json").json()
        for template, methods in document["paths"].items():
            path = template.format(
                context=client.path.rpartition("/")[2], number=0, handle=1, name="add"
            )
            for method in methods:
                expected = 200 if path.startswith("/health/") else 401
                assert stranger.request(method, path).status_code == expected, path
    references = json.dumps(document).split('"#/components/schemas/')[1:]
    assert {text.partition('"')[0] for text in references} <= document["components"][
        "schemas"
    ].keys()


def test_another_protocol_version_is_named(http):
    response = http.post("/v1/contexts", json={"protocol": 99})
    assert "protocol 99" in response.json()["error"]["message"]


def test_the_later_of_two_overlapping_targets_wins(client):
    three = {"dtype": "float32", "shape": [3]}
    operands = [[1, 1], 1, inline(5, 6, 7), inline(8, 9, 10)]
    client.run(instructions=[call("copy_into", [three] * 4, operands, [])])
    assert client.read(1) == [8, 9, 10, 7]
