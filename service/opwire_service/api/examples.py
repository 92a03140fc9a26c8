"""The examples of the OpenAPI document and of the API's page. Tests make each of these calls."""

from typing import Any, NamedTuple


class Example(NamedTuple):
    summary: str
    request: dict[str, Any]
    answer: dict[str, Any]
    function: str = ""


def _floats(shape: list[int], data: list[Any]) -> dict[str, Any]:
    return {"dtype": "float32", "shape": shape, "data": data}


_MATRIX = {"dtype": "float32", "data": [[1, 2, 3], [4, 5, 6]]}

# Stands for the id that POST /v1/contexts answers with.
CONTEXT = "CONTEXT"

CALLS = {
    "matmul": Example(
        "Multiply a matrix by a vector",
        {"args": [_MATRIX, {"dtype": "float32", "data": [1, 0, -1]}]},
        {"outputs": [_floats([2], [-2.0, -2.0])]},
        "matmul",
    ),
    "keywords": Example(
        "Pass keywords, and get nested lists back",
        {"args": [_MATRIX], "kwargs": {"axis": 1, "keepdims": True}, "encoding": "nested"},
        {"outputs": [_floats([2, 1], [[6.0], [15.0]])]},
        "sum",
    ),
    "slice": Example(
        "Slice a tensor",
        {"args": [{**_MATRIX, "index": "1, ::-1"}]},
        {"outputs": [_floats([3], [6.0, 5.0, 4.0])]},
        "asarray",
    ),
    "base64": Example(
        "Send and get bytes",
        {"args": [{"dtype": "int8", "shape": [3], "base64": "AQID"}], "encoding": "base64"},
        {"outputs": [{"dtype": "int8", "shape": [3], "base64": "//79"}]},
        "negative",
    ),
    "keep": Example(
        "Keep a result on the server",
        {"context": CONTEXT, "keep": True, "args": [_MATRIX]},
        {"outputs": [{"handle": -2, "dtype": "float32", "shape": [2, 3]}]},
        "asarray",
    ),
    "handle": Example(
        "Use a part of a kept tensor",
        {"context": CONTEXT, "args": [{"handle": -2, "index": ":, 0"}, 10]},
        {"outputs": [_floats([2], [10.0, 40.0])]},
        "multiply",
    ),
}

PUBLISH = {
    "handle": Example(
        "Publish a kept tensor",
        {"name": "model", "tensors": {"w": {"handle": -2}}},
        {"name": "model", "tensors": 1, "nbytes": 200},
    )
}

# For the messages whose routes have no examples of their own, by the name of the schema.
MESSAGES: dict[str, Any] = {
    "OpenContext": {"lease": 600},
    "Batch": {
        "number": 0,
        "instructions": [
            [{"op": "negative", "inputs": [{"dtype": "int8", "shape": [3]}]}, ["AQID"], [0]]
        ],
        "reads": [{"layout": {"dtype": "int8", "shape": [3]}, "source": 0}],
    },
    "Replies": {"replies": [{"number": 0, "finished_at": 12.5, "data": ["//79"]}]},
    "Lookup": {"name": "model", "first_handle": 10},
    "Found": {"tensors": {"w": {"dtype": "float32", "shape": [2, 3]}}},
    "ErrorBody": {"error": {"code": "not_found", "message": "nothing is published as 'model'"}},
    "InlineTensor": _MATRIX,
    "HeldTensor": {"handle": -2, "index": ":, 0"},
    "PublishedTensor": {"published": "model", "key": "w"},
}
