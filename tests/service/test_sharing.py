"""Tensors that pass between one tenant's contexts inside the server."""

import gc

import numpy as np
import pytest

import opwire
from opwire.array_api import reading, sharing
from opwire.array_api.dispatch import copy_into
from opwire_service.engine.sharing import SharedBuffer
from tests.helpers import eventually, http_client, slowly

MIB = 2**20


def id_of(context):
    return context.transport.info.id


def given(x, context):
    return sharing.shared(context, sharing.share(x, [id_of(context)]), x.layout)


@pytest.mark.parametrize("target", ["embedded", "server"])
def test_a_large_tensor_changes_contexts_without_a_download(server, target, monkeypatch):
    where = ("embedded",) if target == "embedded" else (server.url, server.token)
    values = np.arange(MIB, dtype=np.float32).reshape(-1, 4)
    with opwire.connect(*where) as second, opwire.connect(*where):
        x = opwire.asarray(values)
        with monkeypatch.context() as patch:
            patch.setattr(reading, "download", None)
            whole, part = x.to_device(second), opwire.asarray(x.T[::-2], "float64", device=second)
        whole += 1
        assert whole.device is second is part.device and part.dtype == np.float64
        assert np.array_equal(whole, values + 1) and np.array_equal(part, values.T[::-2])
        assert np.array_equal(x, values)


def test_it_has_the_writes_before_and_none_after(server):
    def step(x):
        x += 1

    with (
        opwire.connect(server.url, server.token) as second,
        opwire.connect(server.url, server.token),
    ):
        for write in (step, opwire.compile(step)):
            x, seen = slowly(opwire.zeros(100_000, "float32")).round(), []
            for _ in range(6):
                write(x)
                seen.append(given(x, second))
            del x
            opwire.synchronize()
            assert [(y + 0).mean().item() for y in seen] == [1, 2, 3, 4, 5, 6]
        with pytest.raises(ValueError, match="read-only"):
            copy_into([seen[0]], [seen[1]])


def test_it_counts_once_and_lasts_until_its_last_holder_goes(shared):
    _, token = shared.add(quota=8 * MIB)
    with opwire.connect(shared.url, token) as watcher:

        def held():
            return watcher.memory_stats()["tenant_allocated_bytes"]

        with opwire.connect(shared.url, token) as taker:
            with opwire.connect(shared.url, token):
                x = opwire.ones(5 * MIB, opwire.uint8)
                y = given(x, taker)
                with pytest.raises(opwire.OutOfMemoryError):  # it would have to move
                    x[0] = 7
                    opwire.synchronize()
            assert y[0].item() == 1 and 5 * MIB <= held() < 6 * MIB
        eventually(lambda: held() == 0)


def test_sharing_a_shared_tensor_keeps_no_chain_of_holders():
    def holders():
        return sum(type(x) is SharedBuffer for x in gc.get_objects())

    with opwire.connect("embedded") as context:
        x, before = opwire.ones(4), holders()
        for _ in range(20):
            x = given(x, context)
        assert x.sum().item() == 4 and holders() - before < 5


def test_another_tenant_s_context_looks_like_none_at_all(shared):
    (_, ours), (_, theirs) = shared.add(), shared.add()
    with (
        opwire.connect(shared.url, theirs) as other,
        opwire.connect(shared.url, ours) as own,
        http_client(shared, ours) as http,
    ):
        x = opwire.ones(MIB, "float32")
        opwire.synchronize()

        def ask(*contexts, handle=2**51):
            body = {"source": x.buffer.handle, "contexts": contexts, "handle": handle}
            answer = http.post(f"/v1/contexts/{id_of(own)}/share", json=body)
            return answer.status_code, answer.text

        assert ask(id_of(other)) == ask("made-up") == ask(id_of(own), id_of(other))
        assert ask("made-up")[0] == 404 and ask(id_of(own), handle=x.buffer.handle)[0] == 400
        assert (own.memory_stats()["buffers"], other.memory_stats()["buffers"]) == (1, 0)
        assert x.to_device(other).sum().item() == MIB
