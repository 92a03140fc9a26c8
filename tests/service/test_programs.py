"""Programs, spoken in plain JSON."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opwire
from tests.helpers import eventually, http_client
from tests.service.test_protocol import FOUR, Client, call, inline

ADD, WRITE = ({"op": op, "inputs": [FOUR, FOUR]} for op in ("add", "copy_into"))


def program(**changes):
    """Handle 7 adds its argument into the captured handle 1, and returns twice the sum."""
    return {
        "handle": 7,
        "signatures": [ADD, WRITE],
        "captured": [[1, 16]],
        "arguments": [[2, 16]],
        "instructions": [[0, [1, 2], [3], 0], [1, [1, 3], [], 0], [0, [1, 1], [4], 0]],
        "results": [4],
        **changes,
    }


def replay(*operands, outputs=(9,)):
    return [None, [7, *operands], outputs]


@pytest.fixture
def client(http):
    """A context in which handles 1 and 5 hold [1, 2, 3, 4]."""
    opened = Client(http)
    opened.run(instructions=[call("copy", [FOUR], [1], [5])])
    yield opened
    assert http.delete(opened.path).status_code == 204


def test_a_program_is_defined_replayed_and_freed(client):
    def held():
        return client.http.get(client.path).json()["buffers"]

    client.run(programs=[program()], instructions=[replay(5)])
    assert (client.read(1), client.read(9)) == ([2, 4, 6, 8], [4, 8, 12, 16])
    client.run(instructions=[replay([inline(0, 1, 1, 1, 1), 4], outputs=[10])], free=[1])
    client.run(instructions=[replay(5, outputs=[11])], free=[7])
    assert client.read(11) == [8, 14, 20, 26]
    assert held() == 4
    assert client.post(instructions=[replay(5, outputs=[12])]).status_code == 404


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"handle": 1}, "handle 1 is in use"),
        ({"captured": [[1, 32]]}, "has 16 bytes; the program expects 32"),
        ({"captured": [[1, 16], [6, 16]]}, "handle 6 is not known"),
        ({"arguments": [[2, 12]]}, "reaches outside its buffer of 12 bytes"),
        ({"arguments": [[1, 16]]}, "handle 1 is in use"),
        ({"arguments": [[2, 2**52]]}, "too large"),
        ({"results": [2]}, "must name outputs"),
        ({"results": [4, 4]}, "each once"),
        ({"results": [8]}, "handle 8 is not known"),
        ({"signatures": [ADD]}, "no signature 1"),
        ({"signatures": [ADD, None]}, "malformed signature"),
        ({"instructions": [[0, [1, 5], [4], 0]]}, "handle 5 is not known"),
        ({"instructions": [[0, [1, [2, -1]], [4], 0]]}, "reaches outside"),
        ({"instructions": [[0, [1, inline(1)], [4], 0]]}, "reaches outside"),
        ({"instructions": [[0, [1], [4], 0]]}, "got 1 operands"),
        ({"instructions": [[1, [inline(1, 2, 3, 4), 1], [], 0]]}, "read-only"),
        ({"results": [4] * 32768}, "the most are 32768"),
    ],
)
def test_a_malformed_program_is_refused(client, changes, message):
    response = client.post(programs=[program(**changes)])
    assert message in response.json()["error"]["message"]
    client.run(programs=[program()])


WRITES_ITS_ARGUMENT = program(
    arguments=[[2, 16], [3, 16]], instructions=[[0, [1, 3], [4], 0], [1, [2, 4], [], 0]]
)


@pytest.mark.parametrize(
    ("definition", "instruction", "message"),
    [
        (program(), replay(), "expected 1 and 1"),
        (program(), replay(5, outputs=[]), "expected 1 and 1"),
        (program(), replay(5, outputs=[1]), "handle 1 is in use"),
        (program(), replay([5, 4]), "expects 16 of them from byte 4"),
        (program(), replay([5, -4]), "from byte -4"),
        (program(), replay(inline(1)), "has 4 bytes"),
        (program(), replay([inline(1, 2, 3, 4, 5), 2]), "a multiple of 4"),
        (program(), replay(1), "two of its slots"),
        (program(), [None, [5, 5], [9]], "the handle of a program"),
        (program(), [None, [], []], "the handle of a program"),
        (WRITES_ITS_ARGUMENT, replay(5, 5), "two of its slots"),
        (WRITES_ITS_ARGUMENT, replay(1, 5), "two of its slots"),
        (WRITES_ITS_ARGUMENT, replay(inline(1, 2, 3, 4), 5), "read-only"),
    ],
)
def test_a_bad_replay_is_refused_with_its_whole_batch(client, definition, instruction, message):
    response = client.post(programs=[definition], instructions=[instruction])
    assert message in response.json()["error"]["message"]
    client.run(programs=[definition])
    assert client.read(1) == client.read(5) == [1, 2, 3, 4]


def test_a_program_cannot_write_to_a_published_tensor(client):
    tensors = {"x": {"layout": FOUR, "source": 1}}
    client.http.post(f"{client.path}/publish", json={"name": "for programs", "tensors": tensors})
    client.run(free=[1])
    client.http.post(f"{client.path}/lookup", json={"name": "for programs", "first_handle": 1})
    client.http.delete("/v1/published", params={"name": "for programs"})
    assert "read-only" in client.post(programs=[program()]).text
    assert (
        "read-only"
        in client.post(
            programs=[
                {**WRITES_ITS_ARGUMENT, "captured": [], "arguments": [[2, 16], [3, 16], [1, 16]]}
            ],
            instructions=[replay(1, 5, 5)],
        ).text
    )


def test_a_download_does_not_see_a_later_replay(client):
    client.run(programs=[program()], reads=[{"layout": FOUR, "source": 1, "download": 20}])
    before = client.http.get(f"{client.path}/downloads/20").content
    client.run(instructions=[replay(5)], wait="stream")
    assert client.http.get(f"{client.path}/downloads/20").content == before
    assert client.read(1) == [2, 4, 6, 8]


def test_odd_programs_get_typed_errors(http):
    handles = st.integers(1, 5)
    operands = st.one_of(
        handles, handles, st.tuples(handles, st.integers(-1, 4)), st.just(inline(*range(4)))
    )
    layouts = st.sampled_from([FOUR, {**FOUR, "strides": [0]}, {**FOUR, "strides": [-1]}])
    signature = st.fixed_dictionaries(
        {"op": st.sampled_from(["add", "copy_into"]), "inputs": st.tuples(layouts, layouts)}
    )
    instruction = st.tuples(
        st.integers(0, 2), st.tuples(operands, operands), st.lists(handles, max_size=1), st.just(0)
    )

    @settings(max_examples=60)
    @given(signature, st.lists(instruction, max_size=2), st.lists(handles, max_size=1), operands)
    def check(signature, instructions, results, operand):
        client = Client(http)
        odd = program(
            signatures=[ADD, WRITE, signature], instructions=instructions, results=results
        )
        replayed = replay(operand, outputs=[9][: len(results)])
        response = client.post(programs=[odd], instructions=[replayed], wait="stream")
        http.delete(client.path)
        assert response.status_code in (200, 400, 404)
        assert '"internal"' not in response.text

    check()


def chain(x, links):
    for _ in range(links):
        x = opwire.sort(x) @ x
    return x


def test_programs_count_against_the_quota(shared):
    _, token = shared.add(quota=2**20)
    with opwire.connect(shared.url, token):
        x, compiled = opwire.eye(2), opwire.compile(chain)
        before = opwire.memory_stats()["tenant_allocated_bytes"]
        with pytest.raises(opwire.OutOfMemoryError, match="quota"):
            compiled(x, 1000)
        compiled(x, 100)
        assert opwire.memory_stats()["tenant_allocated_bytes"] > before + 100_000
        del compiled
        assert opwire.memory_stats()["tenant_allocated_bytes"] == before


def test_the_work_limit_holds_inside_a_program(shared):
    with opwire.connect(shared.url, shared.add()[1]):
        square = opwire.broadcast_to(opwire.ones((), "float32"), (6000, 6000))
        with pytest.raises(opwire.LimitError, match=r"matmul: .*split the work"):
            opwire.compile(lambda x: (x @ x).sum())(square).numpy()


def test_a_long_replay_holds_nobody_up_and_ends_with_its_context(shared):
    _, token = shared.add()
    with http_client(shared, token) as http:
        with opwire.connect(shared.url, token) as context:
            opwire.compile(chain)(opwire.zeros((1024, 1024), "float32"), 10_000)  # for minutes
            context.batcher.flush()
            time.sleep(0.1)
            assert http.get("/v1/status").json()["queued_batches"]
        eventually(lambda: not http.get("/v1/status").json()["allocated_bytes"])
