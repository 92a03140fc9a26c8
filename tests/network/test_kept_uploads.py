"""Content that a tenant has lately uploaded is not sent again."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgspec
import numpy as np
import pytest
from blake3 import blake3
from click.testing import CliRunner

import opwire
from opwire.cli import main
from opwire.runtime.network.rest import Rest
from opwire_service.process import local_server
from tests.helpers import eventually, http_client
from tests.relay import Relay

MIB = 2**20
ROUTES = pytest.mark.parametrize("transport", ["websocket", "rest"])
_rng = np.random.default_rng(0)


def fresh(nbytes):
    return np.frombuffer(_rng.bytes(nbytes), np.uint8).copy()


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def small_server(private_environment, state):
    with local_server("--memory-limit=128MiB", f"--state-dir={state}") as running:
        yield running


def token(state, *arguments):
    result = CliRunner().invoke(main, ["token", *arguments, f"--state-dir={state}"])
    assert result.exit_code == 0, result.output
    return result.stdout.split()[0] if arguments[0] == "add" else None


@contextmanager
def far_from(server, token=None, **options):
    with Relay(server.url) as relay, opwire.connect(relay.url, token or server.token, **options):
        yield relay


def share_sent(relay, arrays):
    """Upload the arrays and check their values. Returns the part of their bytes that travelled."""
    before = relay.bytes_to_server
    tensors = [opwire.asarray(array) for array in arrays]
    opwire.synchronize()
    sent = relay.bytes_to_server - before
    for x, array in zip(tensors, arrays, strict=True):
        assert np.array_equal(x.numpy(), array)
    return sent / sum(array.nbytes for array in arrays)


def run(server, arrays, token=None, **options):
    with far_from(server, token, **options) as relay:
        return share_sent(relay, arrays)


def copies_of(server, token=None):
    with opwire.connect(server.url, token or server.token) as context:
        return len(context.transport.info.kept) // 8


def crowd_out(server):
    """Take all but 2 MiB of the server's memory for a moment."""
    with opwire.connect(server.url, server.token) as context:
        assert opwire.ones(126 * MIB, opwire.uint8)[-1].item() == 1
        status = context.status()
        assert status["reserved_bytes"] <= status["limit_bytes"]


@ROUTES
@pytest.mark.parametrize(
    "sizes",
    [[40_000] * 100, [2 * MIB + 1] * 12, [13 * MIB + 5, 12 * MIB, 6 * MIB]],
    ids=["small", "middling", "large"],
)
def test_a_second_run_sends_under_a_hundredth(server, transport, sizes):
    arrays = [fresh(size) for size in sizes]
    assert run(server, arrays, transport=transport) > 1
    assert run(server, arrays, transport=transport) < 0.01


@pytest.mark.parametrize("form", [np.transpose, lambda a: a[::-1], lambda a: a.astype(">i4")])
def test_content_is_known_whatever_its_layout(server, form):
    array = form(fresh(4 * 1501 * 2203).view(np.int32).reshape(1501, 2203))
    with far_from(server) as relay:
        assert share_sent(relay, [array]) > 1
        assert share_sent(relay, [np.ascontiguousarray(array, np.int32), array]) < 0.01


def test_only_the_chunk_that_changed_is_sent(server):
    array = fresh(24 * MIB)
    run(server, [array])
    array[7 * MIB] += 1
    assert 1 / 12 < run(server, [array]) < 1 / 11


def test_an_upload_that_was_resumed_is_kept(server):
    array = fresh(20 * MIB)
    with far_from(server) as relay:
        relay.cut_after = 8 * MIB + 123
        share_sent(relay, [array])
    assert run(server, [array]) < 0.01


def test_files_and_modules_travel_once(server, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("opwire.torch")
    path, weights = tmp_path / "w.safetensors", {"a": fresh(7 * MIB), "b": fresh(MIB)}
    opwire.save(path, weights)
    layer = torch.nn.Linear(1500, 1500)
    expected, sent = layer.weight.detach().clone(), []
    for _ in range(2):
        with far_from(server) as relay:
            assert np.array_equal(opwire.load(path)["a"].numpy(), weights["a"])
            assert torch.equal(layer.to("npu").cpu().weight, expected)
            sent.append(relay.bytes_to_server)
    assert sent[1] < sent[0] / 100


def test_recalling_waits_for_no_answer(server):
    arrays = [fresh(size) for size in (5000, 3 * MIB, 14 * MIB)]
    run(server, arrays)
    with far_from(server) as relay:
        with relay.holding_answers():
            tensors = [opwire.asarray(array) for array in arrays]
        assert all(map(np.array_equal, tensors, arrays))


def test_new_content_makes_no_more_requests_than_where_nothing_is_kept(server, monkeypatch):
    requests, stream = [], Rest.stream

    def noting(self, method, path, **request):
        requests.append(method)
        return stream(self, method, path, **request)

    with far_from(server) as relay:
        monkeypatch.setattr(Rest, "stream", noting)
        with relay.holding_answers():
            small = [opwire.asarray(fresh(size)) for size in (5000, 3 * MIB)]
        opwire.asarray(fresh(7 * MIB))
        assert (requests, small[1].shape) == (["PUT"], (3 * MIB,))


@pytest.mark.parametrize("size", [5000, 7 * MIB])
def test_a_write_shows_in_no_other_copy(server, size):
    array = fresh(size)
    with far_from(server) as relay:
        first, second = opwire.asarray(array), opwire.asarray(array)
        first += 1
        second[:10] = 7
        opwire.synchronize()
        assert share_sent(relay, [array]) < 0.1
        assert np.array_equal(first.numpy(), array + 1)
        assert np.array_equal(second.numpy()[10:], array[10:])


def test_shared_memory_keeps_nothing(small_server, state):
    own = token(state, "add", "near")
    with opwire.connect(small_server.url, own) as context:
        if not context.transport.is_near():
            pytest.skip("there is no shared memory here")
        for size in (5000, 2 * MIB, 7 * MIB):
            opwire.asarray(fresh(size))
        opwire.synchronize()
    assert copies_of(small_server, own) == 0


@ROUTES
def test_copies_give_way_and_what_has_gone_is_sent_after_all(small_server, transport):
    arrays = [fresh(size) for size in (5000, 2 * MIB, 13 * MIB, 9000)]
    run(small_server, arrays)
    with far_from(small_server, transport=transport) as relay:
        crowd_out(small_server)
        total = opwire.zeros((), opwire.int64)
        for array in arrays * 2:
            total += opwire.asarray(changing := array.copy()).sum(dtype=opwire.int64)
            changing[:] = 0
        assert total.item() == 2 * sum(int(array.sum()) for array in arrays)
        assert relay.bytes_to_server > 13 * MIB
        assert total.device.transport.uses_websocket == (transport == "websocket")


def test_threads_get_their_values_while_copies_come_and_go(small_server):
    arrays = [fresh(size) for size in (5000, 70_000, 2 * MIB, 7 * MIB)]

    def upload_again_and_again(array):
        for _ in range(4):
            assert np.array_equal(opwire.asarray(array, device=context), array)

    run(small_server, arrays)
    with far_from(small_server), ThreadPoolExecutor(4) as pool:
        context = opwire.current_context()
        crowd_out(small_server)
        list(pool.map(upload_again_and_again, arrays))


def test_batches_do_not_push_out_their_own_weights_and_the_quota_stays_whole(small_server, state):
    own, weights = token(state, "add", "trainer", "--quota=16MiB"), fresh(15 * MIB)
    with far_from(small_server, own):
        opwire.asarray(weights)
        for _ in range(20):
            opwire.asarray(fresh(MIB))[0].item()
    assert run(small_server, [weights], own) < 0.01
    newer = fresh(15 * MIB)
    run(small_server, [newer], own)
    assert run(small_server, [newer], own) < 0.01


def post_batch(http, **fields):
    context = http.post("/v1/contexts").json()["id"]
    body = msgspec.msgpack.encode({"number": 0, **fields})
    headers = {"content-type": "application/msgpack"}
    answer = http.post(f"/v1/contexts/{context}/batches", content=body, headers=headers)
    http.delete(f"/v1/contexts/{context}")
    return answer.status_code, msgspec.msgpack.decode(answer.content)


def recalling(array, times=1):
    layout = {"dtype": "uint8", "shape": array.shape}
    call = [{"op": "copy", "inputs": [layout]}, [blake3(array.tobytes()).digest()]]
    return {
        "instructions": [[*call, [handle]] for handle in range(times)],
        "reads": [{"layout": layout, "source": 0}],
        "recall": list(range(times)),
    }


def offering(array, named_as):
    signature, (digest,), _ = recalling(named_as)["instructions"][0]
    return {"instructions": [[signature, [array.tobytes()], [0]]], "keep": [[0, digest]]}


def test_a_false_digest_gives_nobody_wrong_bytes(server, http):
    true, false = fresh(MIB), fresh(MIB)
    assert post_batch(http, **offering(false, named_as=true))[0] == 200
    assert post_batch(http, **offering(true, named_as=true))[0] == 200
    assert run(server, [true]) > 1
    assert run(server, [true]) < 0.01


def test_copies_are_their_tenants_alone_and_go_with_its_token(small_server, state):
    ann, bob, secret = token(state, "add", "ann"), token(state, "add", "bob"), fresh(MIB)
    run(small_server, [secret], ann)
    with http_client(small_server, ann) as http:
        assert post_batch(http, **recalling(secret))[1]["replies"][0]["data"] == [secret.tobytes()]
    for other in (bob, small_server.token):
        with http_client(small_server, other) as http:
            answer = post_batch(http, **recalling(secret))
            assert answer == post_batch(http, **recalling(fresh(MIB)))
            assert (answer[0], answer[1]["error"]["code"]) == (409, "not_kept")
    assert (copies_of(small_server, ann), copies_of(small_server, bob)) == (1, 0)
    token(state, "revoke", "ann")
    assert copies_of(small_server, token(state, "add", "ann")) == 0


def test_malformed_recalls_are_refused(server, http):
    run(server, [array := fresh(MIB)])
    for wrong in (
        {"recall": [1]},
        {"recall": [0, 0]},
        {"keep": [[0, bytes(32)]]},
        {"instructions": []},
    ):
        assert post_batch(http, **recalling(array) | wrong)[0] == 400
    assert post_batch(http, **recalling(array, times=9))[0] == 413


def test_a_fast_link_stops_keeping_large_uploads_until_it_slows(server):
    with far_from(server) as relay:
        copies, array = opwire.current_context().transport.ledger.copies, fresh(8 * MIB)
        before = copies_of(server)
        for _ in range(2):
            copies.note_streamed(2**30, seconds=1)
            assert share_sent(relay, [array]) >= 1
        assert copies_of(server) == before
        copies.note_streamed(2**30, seconds=10)
        share_sent(relay, [array])
        assert share_sent(relay, [array]) < 0.01


def test_copies_expire():
    with local_server("--keep-uploads=0.5") as server, far_from(server) as relay:
        share_sent(relay, arrays := [fresh(MIB)])
        eventually(lambda: not copies_of(server))
        assert share_sent(relay, arrays) > 1


def test_the_operator_can_turn_it_off():
    arrays = [fresh(MIB), fresh(7 * MIB)]
    with local_server("--keep-uploads=0") as server, http_client(server) as http:
        assert min(run(server, arrays), run(server, arrays)) > 1
        assert post_batch(http, **offering(arrays[0], arrays[0]))[0] == 200
        assert post_batch(http, **recalling(arrays[0]))[0] == 409
