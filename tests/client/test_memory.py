import gc

import numpy as np
import pytest

import opwire
from opwire_service.process import local_server
from tests.helpers import eventually, slowly

MIB = 2**20


def mebibytes(count, value=1):
    return opwire.full(count * MIB // 4, value, opwire.float32)


def allocated():
    return opwire.memory_stats()["allocated_bytes"]


@pytest.fixture(scope="module")
def small_server(private_environment):
    with local_server("--memory-limit=64MiB") as running:
        yield running


@pytest.fixture(params=["embedded", "websocket", "rest"])
def limited(request, small_server):
    if request.param == "embedded":
        opened = opwire.connect("embedded", memory_limit="64MiB")
    else:
        opened = opwire.connect(small_server.url, small_server.token, transport=request.param)
    with opened:
        yield opened


def test_memory_comes_back_when_the_last_view_goes(context):
    gc.disable()
    try:
        x = mebibytes(4)
        view = x[::2]
        del x
        assert allocated() == 4 * MIB
        assert float(view[-1]) == 1
        del view
        assert allocated() == 0
    finally:
        gc.enable()


def test_an_idle_client_sends_its_work_and_its_frees(small_server):
    with opwire.connect(small_server.url, small_server.token) as context:
        x = mebibytes(4)
        eventually(lambda: context.status()["allocated_bytes"] == 4 * MIB)
        del x
        eventually(lambda: context.status()["allocated_bytes"] == 0)


def test_a_long_chain_needs_the_memory_of_two_links(limited):
    x = mebibytes(30)
    for _ in range(20):
        x = x + 1
    assert float(x[-1]) == 21


def test_running_out_names_the_line_and_loses_nothing(limited):
    kept = mebibytes(40, 7)
    failed = kept + 1
    with pytest.raises(opwire.OutOfMemoryError, match=r"(?s)add: needs 40 MiB.*failed = kept \+ 1"):
        opwire.synchronize()
    assert float(kept.min()) == float(kept.max()) == 7
    for use in (lambda: failed, lambda: failed[:3] * 2, lambda: failed):
        with pytest.raises(MemoryError):
            use().numpy()
    assert allocated() == 40 * MIB


def test_an_upload_that_does_not_fit_raises_at_the_call(limited):
    kept = mebibytes(40)
    with pytest.raises(opwire.OutOfMemoryError):
        opwire.asarray(np.zeros(40 * MIB, np.uint8))
    del kept
    assert opwire.asarray(np.ones(60 * MIB, np.uint8)).numpy().all()


def test_temporaries_count_against_the_limit(limited):
    x = opwire.ones(3 * MIB, opwire.float64)
    with pytest.raises(opwire.OutOfMemoryError):
        opwire.sort(x).numpy()
    assert limited.status()["allocated_bytes"] == 24 * MIB


def test_frees_pending_on_another_stream_are_waited_for(limited):
    big = mebibytes(40)
    with opwire.Stream():
        total = slowly(big[:1]) + big[-1]
    del big
    assert float(mebibytes(40, 5)[0]) == 5
    assert float(total) == 2


def test_in_place_updates_need_no_second_copy(limited):
    x = mebibytes(60)
    x += 2
    x[opwire.asarray([0, -1])] = 9
    assert x[:2].tolist() == [9, 3]


def test_a_failed_write_leaves_its_target_and_raises_once(limited):
    x = mebibytes(40, 2)
    x += x[::-1]  # needs a result of its own
    with pytest.raises(opwire.OutOfMemoryError):
        x[:1].numpy()
    assert x[:1].tolist() == [2]


def test_new_tensors_never_show_old_values(limited):
    mebibytes(8, 5).numpy()
    assert not opwire.empty(2 * MIB, opwire.float32).numpy().any()


def test_closing_frees_everything(small_server):
    with opwire.connect(small_server.url, small_server.token) as watcher:
        with opwire.connect(small_server.url, small_server.token):
            x = mebibytes(8)
            opwire.synchronize()
        assert opwire.current_context() is watcher
        assert watcher.status()["allocated_bytes"] == 0
        for use in (x.numpy, lambda: x + 1, lambda: x.fill(0)):
            with pytest.raises(opwire.ContextLostError, match="closed"):
                use()


def test_more_frees_than_a_batch_holds_all_come_before_the_next_call(embedded, monkeypatch):
    monkeypatch.setattr("opwire.runtime.batcher.MAX_TENSORS", 10)
    x = opwire.ones(1)
    results = [x + 1 for _ in range(95)]
    opwire.synchronize()
    del results
    assert (x + 2).tolist() == [3]
    assert embedded.transport.memory_stats().buffers <= 3
