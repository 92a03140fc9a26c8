"""Long requests and answers are converted in pieces, and come out as they would in one."""

import base64
import json
import tracemalloc

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opwire
from opwire.wire.messages import MSGPACK, Replies
from opwire_service.api.calls import bounds, long_json
from opwire_service.api.calls.bounds import Budget
from opwire_service.api.calls.inline_tensors import read_tensor
from opwire_service.api.calls.spellings import InlineTensor
from tests.helpers import eventually, http_client

TEXT = st.text('ab"\\,[]{}:/é\n😀', max_size=30)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers(-999, 999) | st.sampled_from([0.5, -1e30]) | TEXT,
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=25,
)


def plain(value):
    if isinstance(value, list | long_json.LongList):
        items = list(map(plain, value))
        assert len(items) == len(value)
        return items
    return {key: plain(x) for key, x in value.items()} if isinstance(value, dict) else value


def in_windows(text, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_json, "WINDOW_BYTES", window)
        return plain(long_json.decode_long(bytearray(text), Budget(lambda _: None)))


@settings(max_examples=150)
@given(DOCUMENTS, st.integers(8, 40), st.sampled_from([None, 0, 9]), st.booleans(), st.data())
def test_any_window_reads_and_refuses_what_one_decoder_does(document, window, indent, escape, data):
    text = json.dumps(document, indent=indent, ensure_ascii=escape).encode()
    assert in_windows(b"\xef\xbb\xbf" + text + b"\r\n", window) == document
    at = data.draw(st.integers(0, len(text) - 1))
    spoiled = text[:at] + data.draw(st.sampled_from([b"", *(bytes([x]) for x in b',"\\[]{}: ')]))
    spoiled += text[at + data.draw(st.integers(0, 1)) :]
    try:
        expected = msgspec.json.decode(spoiled)
    except ValueError:
        with pytest.raises(opwire.InvalidRequestError):
            in_windows(spoiled, window)
    else:
        assert in_windows(spoiled, window) == expected


@pytest.mark.parametrize("window", range(8, 16))
def test_long_base64_may_have_escapes(window):
    raw = bytes(range(256)) + b"\xfb\xff" * 30
    text = base64.b64encode(raw).replace(b"/", rb"\/").replace(b"+", rb"\u002B")
    assert in_windows(b'{"base64": "%s"}' % text, window) == {"base64": raw}
    with pytest.raises(ValueError, match="ase64"):
        in_windows(b'{"base64": "%s"}' % (b"AAAAAA==" * 8), window)


def test_a_long_tensor_is_never_held_as_python_numbers():
    body = bytearray(json.dumps({"dtype": "float16", "data": [0.5] * 200_000}).encode())
    budget = Budget(lambda _: None)
    tracemalloc.start()
    try:
        spelled = msgspec.convert(long_json.decode_long(body, budget), InlineTensor)
        assert read_tensor(spelled, budget).sum(dtype=float) == 100_000
        assert tracemalloc.get_traced_memory()[1] < 10 * 200_000  # a float and its slot take 32
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [(30000,), (3, 10000), (10000, 3), (2, 5000, 3), (9000, 0)])
def test_long_lists_come_back_as_they_went(http, shape):
    x = np.random.default_rng(0).normal(size=shape)
    x.reshape(-1)[::7001] = np.inf
    nested, flat = (
        json.loads(json.dumps(y.tolist()).replace("Infinity", '"inf"')) for y in (x, x.ravel())
    )
    for sent, encoding, expected in ((nested, "data", flat), (flat, "nested", nested)):
        tensor = {"dtype": "float64", "shape": list(shape), "data": sent}
        call = {"args": [tensor, tensor], "encoding": encoding}
        answer = http.post("/v1/ops/broadcast_arrays", json=call).json()
        assert answer == {"outputs": [{**tensor, "data": expected}] * 2}


@pytest.mark.parametrize("accept", ["application/json", MSGPACK])
def test_long_bytes_come_back_as_they_went(http, accept):
    raw = np.random.default_rng(0).bytes(500_000)
    tensor = {"dtype": "uint8", "shape": [len(raw)], "base64": base64.b64encode(raw).decode()}
    decode = msgspec.msgpack.decode if accept == MSGPACK else json.loads
    for encoding in ("base64", "data"):
        call = {"args": [tensor], "encoding": encoding}
        response = http.post("/v1/ops/asarray", json=call, headers={"accept": accept})
        (got,) = decode(response.content)["outputs"]
        assert got == tensor if encoding == "base64" else bytes(got["data"]) == raw


def test_a_fault_in_a_long_body_is_placed(http):
    body = '{"args": [{"dtype": "float32", "data": [' + "1.5, " * 20000 + "NaN]}]}"
    message = http.post("/v1/ops/sum", content=body).json()["error"]["message"]
    assert f"(byte {body.index('NaN')})" in message and '"nan"' in message


def test_a_bare_list_has_a_limit_and_a_tensor_has_none(http):
    ones = "[" + "1," * bounds.MAX_BARE_VALUES + "1]"
    refusal = http.post("/v1/ops/sum", content=f'{{"args": [{ones}]}}').json()["error"]
    assert refusal["code"] == "limit_exceeded" and "as a tensor" in refusal["message"]
    answer = http.post("/v1/ops/sum", content=f'{{"args": [{{"dtype": "int8", "data": {ones}}}]}}')
    assert answer.json()["outputs"][0]["data"] == [bounds.MAX_BARE_VALUES + 1]


def test_an_answer_counts_against_the_quota_until_it_is_read_or_dropped(shared):
    with http_client(shared, shared.add()[1]) as http:

        def held():
            return http.get("/v1/status").json()["allocated_bytes"]

        call = {"args": [[2**22]], "encoding": "base64"}
        with http.stream("POST", "/v1/ops/ones", json=call):
            assert held() > 2**25
        eventually(lambda: held() == 0)


@pytest.mark.parametrize("accept", ["application/json", MSGPACK])
def test_many_long_replies_all_arrive(http, accept):
    path = f"/v1/contexts/{http.post('/v1/contexts').json()['id']}"
    layout = {"dtype": "uint8", "shape": [2**20], "strides": [0]}
    for number in range(3):
        read = {"layout": layout, "source": base64.b64encode(bytes([number])).decode()}
        batch = {"number": number, "reads": [read]}
        response = http.post(f"{path}/batches", json=batch, headers={"accept": accept})
    decode = msgspec.msgpack.decode if accept == MSGPACK else msgspec.json.decode
    replies = decode(response.content, type=Replies).replies
    assert [x.data for x in replies] == [[bytes([number]) * 2**20] for number in range(3)]
    http.delete(path)
