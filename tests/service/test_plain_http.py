"""What a caller with only HTTP and JSON can do: the public page, slices, handles and nesting."""

import html
import json
import re
import shutil
import subprocess

import httpx
import jsonschema
import numpy as np
import pytest

from opwire_service.api import examples
from tests.helpers import environment
from tests.test_docs import PAGES

X = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
INLINE = {"dtype": "int32", "data": X.tolist()}


def post(http, name, *args, **fields):
    return http.post(f"/v1/ops/{name}", json={"args": args, **fields})


def output(http, name, *args, **fields):
    response = post(http, name, *args, **fields)
    assert response.status_code == 200, response.text
    return response.json()["outputs"][0]


@pytest.fixture
def context_id(http):
    opened = http.post("/v1/contexts").json()["id"]
    yield opened
    http.delete(f"/v1/contexts/{opened}")


@pytest.fixture
def kept(http, context_id):
    return output(http, "asarray", INLINE, context=context_id, keep=True)


@pytest.mark.parametrize(
    ("index", "key"),
    [
        ("1", np.s_[1]),
        (0, np.s_[0]),
        (" -1 , 1: ,::-2,", np.s_[-1, 1:, ::-2]),
        ("..., None, 9:", np.s_[..., None, 9:]),
        ([1, None, "...", "1:3"], np.s_[1, None, ..., 1:3]),
        ([":", [2, 0]], np.s_[:, [2, 0]]),
        ([{"dtype": "bool", "data": [False, True]}, 2], np.s_[[False, True], 2]),
    ],
)
def test_slices_are_numpys(http, context_id, kept, index, key):
    for tensor in (INLINE, kept):
        got = output(
            http, "asarray", {**tensor, "index": index}, context=context_id, encoding="nested"
        )
        assert (tuple(got["shape"]), got["data"]) == (X[key].shape, X[key].tolist())


@pytest.mark.parametrize(
    ("tensor", "shape", "flat"),
    [
        ({"dtype": "float32", "data": 2}, [], [2]),
        ({"dtype": "float16", "data": [[1, "inf"]], "shape": [1, 2]}, [1, 2], [1, "inf"]),
        ({"dtype": "int8", "data": [[], []], "shape": [2, 0, 3]}, [2, 0, 3], []),
        ({"dtype": "complex64", "data": [1, 2]}, [], [[1, 2]]),
        ({"dtype": "complex64", "data": [[[1, 2]], [["nan", 4]]]}, [2, 1], [[1, 2], ["nan", 4]]),
        ({"dtype": "complex64", "data": [[], []]}, [2, 0], []),
    ],
)
def test_nested_data(http, tensor, shape, flat):
    assert output(http, "asarray", tensor) == {**tensor, "shape": shape, "data": flat}
    assert output(http, "asarray", tensor, encoding="nested")["data"] == tensor["data"]


@pytest.mark.parametrize(
    ("tensor", "text"),
    [
        ({"dtype": "int8", "data": [[1, 2], [3]]}, "ragged"),
        ({"dtype": "int8", "data": [[1], 2]}, "ragged"),
        ({"dtype": "int8", "data": [1, [2]]}, "[2] among"),
        ({"dtype": "int8", "data": [[1, 2, 3], [4, 5, 6]], "shape": [3, 2]}, "nests as (2, 3)"),
        ({"dtype": "complex64", "data": [1, 2, 3]}, "not a pair"),
        ({"dtype": "float32", "data": {"0": 1}}, "Array.from"),
        ({"dtype": "int8", "base64": "AA=="}, "needs a `shape`"),
        ({"data": [1, 2]}, '"dtype": "float32"'),
        ({**INLINE, "index": "[0, 1]"}, "no brackets"),
        ({**INLINE, "index": "::0"}, "zero"),
        ({**INLINE, "index": "2"}, "out of range"),
        ({**INLINE, "index": 0.5}, "expected integers"),
    ],
)
def test_a_bad_tensor_is_refused_with_its_cause(http, tensor, text):
    response = post(http, "asarray", tensor)
    assert response.status_code == 400
    assert text in response.json()["error"]["message"]


def test_a_handle_is_read_and_freed(http, context_id, kept):
    context = f"/v1/contexts/{context_id}"
    path = f"{context}/handles/{kept['handle']}"
    assert http.get(path, params={"index": "1,2"}).json()["outputs"][0]["data"] == [20, 21, 22, 23]
    assert http.delete(path).status_code == 204
    assert http.get(context).json()["allocated_bytes"] == 0
    assert http.delete(path).status_code == http.get(path).status_code == 404


def test_handles_are_published(http, context_id, kept):
    row = {"layout": {"dtype": "int32", "shape": [2]}, "source": [kept["handle"], 5]}
    tensors = {"all": kept, "part": {"handle": kept["handle"], "index": ":, 1, ::-3"}, "row": row}
    context = f"/v1/contexts/{context_id}"
    for wrong, status in (({"handle": 77}, 404), ({**row, "index": 0}, 400), ({}, 400)):
        body = {"name": "handles", "tensors": {"w": wrong}}
        assert http.post(f"{context}/publish", json=body).status_code == status
    assert http.post(f"{context}/publish", json={"name": "handles", "tensors": tensors}).is_success
    assert http.get(context).json()["buffers"] == 1
    for key, expected in {"all": X, "part": X[:, 1, ::-3], "row": np.array([5, 6])}.items():
        got = output(http, "asarray", {"published": "handles", "key": key}, encoding="nested")
        assert got["data"] == expected.tolist()
    http.delete("/v1/published", params={"name": "handles"})


@pytest.fixture(scope="module")
def page(server):
    assert 'href="docs"' in httpx.get(server.url, trust_env=False).text
    return httpx.get(f"{server.url}/docs", trust_env=False)


def blocks(page, tag):
    return list(map(html.unescape, re.findall(f"(?s)<{tag}>(.*?)</{tag}>", page.text)))


def test_the_documentation_is_public_and_loads_nothing(page):
    assert page.headers["content-security-policy"].startswith("default-src 'none'")
    assert not re.search(r'src=|href="(\w+:)?//', page.text)
    assert "nn.softmax(x, axis=-1" in page.text


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_calls_on_the_page_give_the_answers_shown(server, http, page, context_id):
    commands = [text for text in blocks(page, "pre") if text.startswith("curl")]
    assert len(commands) == len(examples.CALLS) + len(examples.PUBLISH)
    handle = "-2"
    for command, shown in zip(commands, blocks(page, "samp"), strict=True):
        done = subprocess.run(
            command.replace("CONTEXT", context_id).replace('"handle": -2', f'"handle": {handle}'),
            shell=True,
            env={**environment(server), "no_proxy": "127.0.0.1"},
            capture_output=True,
            text=True,
            check=True,
        )
        if made := re.search(r'"handle":(-\d+)', done.stdout):
            handle = made[1]
        # The server picks the handle, and a file's size depends on its format.
        varying = re.compile(r'(?<="handle":)-\d+|(?<="nbytes":)\d+')
        expected = json.dumps(json.loads(shown), separators=(",", ":"))
        assert varying.sub("0", done.stdout) == varying.sub("0", expected)
    http.delete("/v1/published", params={"name": "model"})


@pytest.mark.skipif(not shutil.which("node"), reason="node is not installed")
def test_the_node_example(server, page, tmp_path):
    (source,) = (text for text in blocks(page, "pre") if text.startswith("import"))
    assert f"```js\n{source}\n```" in PAGES["protocol.md"]
    (tmp_path / "example.mjs").write_text(source)
    subprocess.run(["node", tmp_path / "example.mjs"], env=environment(server), check=True)


def test_the_openapi_document_agrees_with_its_examples(http, context_id):
    document = http.get("/openapi.json").json()

    def is_valid(value, schema):
        whole = {**schema, "components": document["components"]}
        return jsonschema.Draft202012Validator(whole).is_valid(value)

    schemas = document["components"]["schemas"]
    assert set(re.findall(r"#/components/schemas/(\w+)", json.dumps(document))) <= schemas.keys()
    for name, example in examples.MESSAGES.items():
        assert schemas[name]["examples"] == [example] and is_valid(example, schemas[name])
    for path in ("/v1/ops/{name}", "/v1/contexts/{context}/publish"):
        operation = document["paths"][path]["post"]
        for side in (operation["requestBody"], operation["responses"]["200"]):
            content = side["content"]["application/json"]
            assert all(
                is_valid(x["value"], content["schema"]) for x in content["examples"].values()
            )
    assert not is_valid({"args": [{"dtype": "float", "data": [1]}]}, schemas["FunctionCall"])
    replies = http.post(f"/v1/contexts/{context_id}/batches", json=examples.MESSAGES["Batch"])
    assert (
        replies.json()["replies"][0]["data"] == examples.MESSAGES["Replies"]["replies"][0]["data"]
    )


def test_a_handle_without_its_context_asks_for_it(http, kept):
    response = post(http, "asarray", kept)
    assert response.status_code == 404
    assert "needs the `context`" in response.text
