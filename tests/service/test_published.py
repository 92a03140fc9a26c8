"""Tensors that the server keeps on disk."""

import hashlib
import signal
import threading
import time

import numpy as np
import pytest

import opwire
from opwire.prims import dtypes
from opwire_service.process import local_server
from tests.helpers import eventually

MIB = 2**20


@pytest.fixture
def tenant(shared):
    name, token = shared.add(disk_quota=16 * MIB)
    with opwire.connect(shared.url, token):
        yield name, token


def test_every_dtype_and_view_comes_back(tenant):
    base = np.arange(24).reshape(4, 6) % 5
    kinds = {name: x for name, x in dtypes.BY_NAME.items() if name != "complex128"}
    tensors = {name: opwire.asarray(base.astype(dtype)) for name, dtype in kinds.items()}
    x = tensors["float32"]
    tensors |= {"turned": x.T[::-1], "0-d": x[1, 1], "empty": x[:0], "part": x[2:], "": x}
    opwire.publish("all", tensors)
    expected = {key: value.numpy() for key, value in tensors.items()}
    x += 1
    found = opwire.lookup("all")
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_array_equal(found[key].numpy(), value, strict=True)


def test_they_are_read_only_and_one_copy_serves_all_contexts(shared, tenant):
    opwire.publish("w", {"w": opwire.ones(4 * MIB, opwire.uint8)})
    first = opwire.lookup("w")["w"]
    with opwire.connect(shared.url, tenant[1]):
        second = opwire.lookup("w")["w"]
        assert opwire.memory_stats()["tenant_allocated_bytes"] == 4 * MIB
        with pytest.raises(ValueError, match="read-only"):
            second[:2] += 1
    opwire.publish("w", {"w": opwire.zeros(1)})
    opwire.unpublish("w")
    assert first.numpy().min() == 1
    del first
    eventually(lambda: opwire.memory_stats()["tenant_allocated_bytes"] == 0)
    with pytest.raises(opwire.NotFoundError):
        opwire.lookup("w")


def test_a_name_is_data(shared, tenant):
    names = ["../../x", "/", ".", "a\0b", "A", "a", "é &?#%2F+", "x" * 1024]
    before = set(shared.state.rglob("*"))
    for number, name in enumerate(names):
        opwire.publish(name, {name: number})
    folder = shared.state / "published" / tenant[0]
    assert all(
        x.is_relative_to(folder) for x in set(shared.state.rglob("*")) - before if x.is_file()
    )
    assert [x["name"] for x in opwire.list_published()] == sorted(names)
    for number, name in enumerate(names):
        assert opwire.lookup(name)[name].item() == number
        opwire.unpublish(name)
    assert opwire.list_published() == []


def test_a_refused_publish_leaves_the_old_value(tenant):
    opwire.publish("w", {"w": opwire.ones(10 * MIB, opwire.uint8)})
    opwire.publish("w", {"w": opwire.full(10 * MIB, 2, opwire.uint8)})
    for name, size in (("w", 17 * MIB), ("another", 7 * MIB)):
        with pytest.raises(opwire.LimitError, match="quota"):
            opwire.publish(name, {"w": opwire.zeros(size, opwire.uint8)})
    with pytest.raises(opwire.IndexOutOfRangeError):
        opwire.publish("w", {"w": opwire.ones(2)[opwire.asarray([5])]})
    assert opwire.lookup("w")["w"].min().item() == 2


def test_a_later_format_and_a_short_file_are_named(shared, tenant):
    header = (
        b'{"__metadata__":{"opwire_format":"1","name":"old","version":"00"},'
        b'"w":{"dtype":"I16","shape":[2],"data_offsets":[0,4]}}'
    )
    stored = len(header).to_bytes(8, "little") + header + b"\x01\x00\xfe\xff"
    folder = shared.state / "published" / tenant[0]
    folder.mkdir(parents=True)
    path = folder / f"{hashlib.sha256(b'old').hexdigest()}.safetensors"
    path.write_bytes(stored)
    assert opwire.lookup("old")["w"].tolist() == [1, -2]
    for changed, message in ((stored.replace(b'"1"', b'"2"'), "newer"), (stored[:-1], "damaged")):
        path.write_bytes(changed)
        with pytest.raises(opwire.OpwireError, match=message):
            opwire.lookup("old")


def test_a_kill_during_a_publish_leaves_a_whole_value(tmp_path, monkeypatch):
    monkeypatch.setattr("opwire.runtime.network.retry._RETRY_SECONDS", 0)
    drafts, returned = tmp_path / "published" / "operator" / "drafts", 0

    def kill_while_writing():
        while returned < 2 or not drafts.exists():
            time.sleep(0.001)
        server.process.kill()

    with (
        local_server(f"--state-dir={tmp_path}") as server,
        opwire.connect(server.url, server.token),
    ):
        threading.Thread(target=kill_while_writing, daemon=True).start()
        with pytest.raises(opwire.ServerUnreachableError):
            for number in range(1, 100):
                opwire.publish(
                    "w", dict.fromkeys("ab", opwire.full(16 * MIB, number, opwire.uint8))
                )
                returned = number
    with (
        local_server(f"--state-dir={tmp_path}") as server,
        opwire.connect(server.url, server.token),
    ):
        values = {int(f(x)) for x in opwire.lookup("w").values() for f in (opwire.min, opwire.max)}
        assert values in ({returned}, {returned + 1})
        opwire.publish("other", {})
        assert not drafts.exists()


def test_ctrl_c_during_a_lookup_leaves_no_handles(tenant, monkeypatch):
    opwire.publish("w", {"w": opwire.ones(MIB, opwire.uint8)})
    transport = opwire.current_context().transport
    lookup, answered = transport.lookup, threading.Event()

    def interrupted(request):
        found = lookup(request)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        answered.wait(10)
        return found

    monkeypatch.setattr(transport, "lookup", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            opwire.lookup("w")
    finally:
        signal.signal(signal.SIGINT, handler)
        answered.set()
    eventually(lambda: opwire.memory_stats()["buffers"] == 0)
