import msgspec
import numpy as np
import pytest


def tensor(data, dtype="float32", shape=None):
    return {"dtype": dtype, "shape": [len(data)] if shape is None else shape, "data": data}


def outputs(http, name, *args, **fields):
    response = http.post(f"/v1/ops/{name}", json={"args": args, **fields})
    assert response.status_code == 200, response.text
    return response.json()["outputs"]


@pytest.fixture
def context_id(http):
    opened = http.post("/v1/contexts").json()["id"]
    yield opened
    http.delete(f"/v1/contexts/{opened}")


@pytest.mark.parametrize(
    "given",
    [
        tensor([1.5, "nan", "inf", "-inf"]),
        tensor([1.5, "nan"], "bfloat16"),
        tensor([2**63 - 1, -(2**63)], "int64"),
        tensor([True, False], "bool"),
        tensor([[1.0, -2.0], ["inf", 0.0]], "complex64"),
        tensor([7], "uint8", []),
        tensor([], shape=[0, 3]),
    ],
)
def test_values_come_back_as_they_were_spelled(http, given):
    assert outputs(http, "asarray", given) == [given]


def test_msgpack_carries_raw_bytes(http):
    x = tensor(np.float32([1, 2]).tobytes(), shape=[2])
    body = msgspec.msgpack.encode({"args": [x, 1]})
    response = http.post(
        "/v1/ops/add", content=body, headers={"content-type": "application/msgpack"}
    )
    (output,) = msgspec.msgpack.decode(response.content)["outputs"]
    assert output["data"] == np.float32([2, 3]).tobytes()


def test_results_can_stay_as_handles(http, context_id):
    (kept,) = outputs(http, "arange", 6, context=context_id, keep=True)
    (view,) = outputs(http, "reshape", kept, [2, 3], context=context_id, keep=True)
    assert view["handle"] != kept["handle"]
    column = {"handle": kept["handle"], "shape": [2], "strides": [3], "offset": 1}
    assert outputs(http, "negative", column, context=context_id) == [tensor([-1, -4], "int64")]
    assert outputs(http, "sum", view, context=context_id) == [tensor([15], "int64", [])]
    path = f"/v1/contexts/{context_id}"
    assert http.get(path).json()["buffers"] == 2
    http.post(f"{path}/batches", json={"number": 0, "free": [kept["handle"], view["handle"]]})
    assert http.get(path).json()["allocated_bytes"] == 0


X = tensor([1, 2])
REFUSALS = [
    ("matmull", {}, 404, "did you mean matmul"),
    ("os.system", {}, 404, "no function"),
    ("connect", {}, 404, "no function"),
    ("add", {"args": [X]}, 400, "missing 1 required"),
    ("add", {"arguments": []}, 400, "arguments"),
    ("add", {"args": [X, tensor([1, 2, 3])]}, 400, "do not broadcast"),
    ("add", {"args": [X, "text"]}, 400, "expected numbers"),
    ("add", {"args": [X, None]}, 400, "expected numbers"),
    ("sum", {"args": [X], "kwargs": {"axis": "0"}}, 400, "axis"),
    ("abs", {"args": [tensor([1], shape=[2])]}, 400, "expected 2"),
    ("abs", {"args": [tensor([None])]}, 400, "null among"),
    ("abs", {"args": [tensor([1.5], "int32")]}, 400, "1.5 among"),
    ("abs", {"args": [tensor([300], "uint8")]}, 400, "300"),
    ("abs", {"args": [tensor([1], "object")]}, 400, "not known"),
    ("abs", {"args": [tensor([], shape=[2**32, 2**32])]}, 400, "too large"),
    ("abs", {"args": [{"dtype": "int8", "shape": [2], "base64": "AA=="}]}, 400, "got 1 bytes"),
    ("abs", {"args": [{"handle": 5}]}, 404, "handle 5"),
    ("abs", {"args": [X], "context": "none"}, 410, "context is gone"),
    ("abs", {"args": [X], "keep": True}, 400, "needs a `context`"),
    ("take", {"args": [X, tensor([2], "int32")]}, 422, "index 2 is out of range"),
    ("zeros", {"args": [[2**40]]}, 413, ""),
    ("broadcast_to", {"args": [X, [2**30, 2]]}, 413, "use `keep`"),
]


@pytest.mark.parametrize(("name", "body", "status", "text"), REFUSALS)
def test_bad_calls_get_a_typed_error(http, name, body, status, text):
    response = http.post(f"/v1/ops/{name}", json=body)
    assert response.status_code == status, response.text
    message = response.json()["error"]["message"]
    assert text in message
    assert ".py" not in message


def test_the_overflow_status_passes_between_calls_in_one_context(http, context_id):
    big, held = tensor([60000], "float16"), {"context": context_id}

    def overflowed(**fields):
        return outputs(http, "torch_npu.npu_get_float_status", big, **fields)[0]["data"][0]

    outputs(http, "torch_npu.npu_alloc_float_status", big, **held)
    outputs(http, "multiply", big, 2)
    assert overflowed(**held) == 0
    outputs(http, "multiply", big, 2, **held)
    assert (overflowed(**held), overflowed(**held), overflowed()) == (1, 1, 0)
    outputs(http, "torch_npu.npu_clear_float_status", big, **held)
    assert overflowed(**held) == 0
    assert http.get(f"/v1/contexts/{context_id}").json()["buffers"] == 1


def test_a_handle_keeps_its_format(http, context_id):
    def call(name, *args, keep=False):
        return outputs(http, f"torch_npu.{name}", *args, context=context_id, keep=keep)[0]

    x = call("npu_format_cast", tensor([1, 2], shape=[1, 2]), 29, keep=True)
    assert call("get_npu_format", x) == 29
    assert call("to_storage", x)["shape"] == [1, 1, 16, 16]
    returned = call("npu_format_cast_", x, 3, keep=True)
    assert call("get_npu_format", x) == call("get_npu_format", returned) == 3


def test_a_failed_call_leaves_nothing_in_the_context(http, context_id):
    body = {"args": [X, tensor([2], "int32")], "context": context_id, "keep": True}
    assert http.post("/v1/ops/take", json=body).status_code == 422
    assert http.get(f"/v1/contexts/{context_id}").json()["buffers"] == 0
    waited = http.post(f"/v1/contexts/{context_id}/batches", json={"number": 0, "wait": "context"})
    assert "error" not in waited.json()["replies"][0]


def test_the_list_has_signatures(http):
    listed = {op["name"]: op for op in http.get("/v1/ops").json()["ops"]}
    assert listed["nn.softmax"]["signature"] == "(x, axis=-1, *, dim=None, dtype=None)"
