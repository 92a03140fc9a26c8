"""The GPU's engine and kernels on a simulated card, which lets a test choose what runs late."""

import gc
import os
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest

import opwire
from opwire import bfloat16, float16, float32, int32, int64, prims
from opwire.array_api.dispatch import bind, bind_all
from opwire_kernels.table import Plan
from opwire_service.embedded import EmbeddedTransport
from opwire_service.engine.engine import Engine
from opwire_service.engine.settings import EngineSettings
from opwire_service.process import local_server
from tests.gpu import test_server
from tests.helpers import eventually

# Elements enough that a step is not small, so that it is fused and writes directly.
LARGE = 20_000


@contextmanager
def running_engine(device):
    engine = Engine(EngineSettings(device=device, memory_limit=2**28))
    try:
        yield engine
    finally:
        engine.shut_down()


@pytest.fixture
def engine(stand_in):
    with running_engine("cuda:0") as engine:
        yield engine


def connect(engine, tenant="alice"):
    transport = EmbeddedTransport(engine, engine.tenancy(tenant))
    with mock.patch("opwire_service.embedded.open_transport", return_value=transport):
        return opwire.connect("embedded")


@pytest.fixture
def card(engine):
    with connect(engine) as context:
        yield context


@pytest.fixture
def launch(engine):
    """Sends what a context has queued, and waits until the card has been given all of it."""

    def launch(context):
        context.batcher.flush()
        jobs = list(engine.tenancy("alice").scheduler.unfinished)
        eventually(lambda: not any(job.steps or job.stream.active for job in jobs))

    return launch


@contextmanager
def exhausted(stand_in):
    stand_in.functions.exhausted.set()
    try:
        yield
    finally:
        stand_in.functions.exhausted.clear()


def on_card(values, dtype=None):
    x = opwire.asarray(values, dtype).copy()
    opwire.synchronize()
    return x


test_a_bad_index_is_an_ordinary_error = test_server.test_a_bad_index_is_an_ordinary_error


def test_graphs(card, stand_in):
    before = stand_in.streams.Graph.launches
    test_server.test_a_graph_sees_new_arguments_and_stops_at_a_bad_index(card)
    assert stand_in.streams.Graph.launches > before


@pytest.mark.parametrize(
    "waiting",
    [lambda x, order: x[order], lambda x, _: x // 1],
    ids=["an index check", "a step on the CPU"],
)
def test_a_program_keeps_its_memory_after_it_waits(card, stand_in, launch, monkeypatch, waiting):
    monkeypatch.setattr(
        "opwire_service.engine.planning.lowering._SEGMENT_WORK", 1
    )  # checks end a segment
    order = on_card(np.arange(64))
    program = opwire.compile(lambda x: waiting(x, order)[::-1] * 2)
    arguments = [on_card(np.full(64, value, float32)) for value in (1, 2)]
    program(arguments[0]).numpy()
    results = []
    with stand_in.streams.lagging():
        for x in arguments:
            with opwire.Stream():
                results.append(program(x))
                launch(card)
    assert [set(x.tolist()) for x in results] == [{2}, {4}]


@pytest.mark.parametrize("wrap", [lambda f: f, opwire.compile], ids=["eager", "compiled"])
def test_a_bad_index_that_also_runs_out_of_memory_leaves_no_trace(card, stand_in, wrap):
    # So many indices are sorted by CuPy, after they have been checked.
    x, indices = on_card(np.zeros(8, float32)), on_card(np.full(5000, 8))
    updates = on_card(np.ones(5000, float32))
    scatter = wrap(lambda x, indices: opwire.scatter_along_axis(x, indices, updates))
    with exhausted(stand_in), pytest.raises(IndexError, match="index 8 is out of range"):
        scatter(x, indices).numpy()
    assert (updates + 1).tolist() == [2] * 5000


def test_a_bad_index_keeps_no_memory_until_the_collector_comes(card):
    gc.collect()
    gc.disable()
    try:
        with pytest.raises(IndexError):
            on_card(np.zeros(LARGE, float32))[on_card([LARGE])].numpy()
        opwire.synchronize()
        assert card.transport.memory_stats().allocated_bytes < LARGE
    finally:
        gc.enable()


def test_inline_arrays_in_flight_keep_their_values(card, stand_in, launch):
    zeros = on_card(np.zeros(LARGE, float32))
    with stand_in.streams.lagging():
        sums = [zeros + np.full(LARGE, value, float32) for value in range(40)]
        launch(card)
    assert [np.unique(x.numpy()).tolist() for x in sums] == [[value] for value in range(40)]


@pytest.mark.parametrize("error", [IndexError, opwire.OutOfMemoryError])
def test_a_scatter_that_fails_leaves_its_target(card, stand_in, error):
    x, target = on_card(np.ones(LARGE, float32)), on_card(np.zeros(LARGE, float32))
    indices = on_card(np.full(5000, LARGE if error is IndexError else 0))
    updates = on_card(np.ones(5000, float32))
    with ExitStack() as stack:
        if error is not IndexError:
            stack.enter_context(exhausted(stand_in))
        target[...] = opwire.scatter_along_axis(x, indices, updates)
        with pytest.raises(error):
            opwire.synchronize()
    assert not target.numpy().any()


def test_a_write_that_is_fused_with_a_failed_step_is_made(card, monkeypatch):
    # However slow this machine is, the fused step is to run on the thread that brings it.
    monkeypatch.setattr("opwire_service.engine.planning.plans._QUICK_SECONDS", 60)
    monkeypatch.setattr("opwire_service.engine.scheduling.device_scheduler.SLICE_SECONDS", 60)
    x, ones = on_card(np.zeros(LARGE, float32)), on_card(np.ones(LARGE, float32))
    failed = ones[on_card(np.full(LARGE, LARGE))]
    with pytest.raises(IndexError):
        opwire.synchronize()
    for factor in (ones, ones, failed):
        x += ones
        x *= factor
        if factor is ones:
            opwire.synchronize()
    with pytest.raises(IndexError):
        opwire.synchronize()
    assert set(x.tolist()) == {3}


@pytest.mark.parametrize("dtype", [int32, int64])
def test_integers_wrap_inside_a_chain(card, dtype):
    limits = np.iinfo(dtype)
    x = np.resize(np.array([limits.max, limits.min, 5, limits.max // 2 + 1], dtype), LARGE)
    y = np.resize(np.array([1, -1, 2], dtype), LARGE)
    for chain in (
        lambda x, y: x + y > x,
        lambda x, y: x - y < x,
        lambda x, y: (abs(x) < x - x) ^ (x * x < x - x) ^ (-x == x),
    ):
        np.testing.assert_array_equal(chain(on_card(x), on_card(y)).numpy(), chain(x, y))


def test_picks_along_an_axis(card):
    values, ids = np.float32([[3, 1, 2], [4, 6, 5]]), on_card(np.int64([[2, 0], [1, 1]]))
    x = on_card(values)
    assert [part.tolist() for part in opwire.top_k(x, 2)] == [[[3, 2], [6, 5]], [[0, 2], [1, 2]]]
    picked = bind(prims.gather_along, x, ids, axis=1)
    assert picked.tolist() == [[2, 3], [6, 6]]
    added = bind(prims.scatter_along, x, picked, ids, axis=1, mode="add")
    assert added.tolist() == [[6, 1, 4], [4, 18, 5]]
    with pytest.raises(IndexError, match="-2"):
        bind(prims.gather_along, x, -ids * (ids == 2), axis=1).numpy()


def test_rfft_of_a_slice_that_starts_at_an_odd_element(card):
    values = np.random.default_rng(0).standard_normal(17).astype(float32)
    result = opwire.fft.rfft(on_card(values)[1:]).numpy()
    np.testing.assert_allclose(result, np.fft.rfft(values[1:].astype(float)), atol=1e-5)


def test_region_pooling_stays_inside_a_row_too_wide_for_float32(card):
    width = 2**24 + 3
    row = opwire.ones((1, 1, 1, width + 1), float16)
    row[..., width] = np.nan
    regions = on_card([[0, 2**24, 0, 16, 1]], float32)
    options = {"bins": (1, 1), "method": "position_sensitive", "samples": 0}
    assert bind(prims.roi_pool, row[..., :width], regions, **options).item() == 1


@pytest.mark.parametrize("dtype", [float32, opwire.float64])
def test_nms_never_takes_a_nan_score_for_the_lowest(card, dtype):
    scores = [np.nan, -np.inf, -0.0, 0.0, 1, np.finfo(dtype).min, np.inf]
    boxes = [[10 * i, 0, 10 * i + 5, 5] for i in range(len(scores))]
    operands = [on_card([x], dtype) for x in (boxes, scores, 0.5, -np.inf)]
    kept, count = bind_all(prims.nms, operands, {"limit": 7, "inclusive": True})
    assert (kept.tolist(), count.tolist()) == ([[6, 4, 2, 3, 5, 1, 0]], [6])


def test_a_huge_unsigned_index_is_named_as_it_was_given(card):
    with pytest.raises(IndexError, match=f"index {2**64 - 1} is out of range"):
        on_card([1, 2])[on_card(np.array([2**64 - 1], np.uint64))].numpy()


def test_running_out_of_memory_inside_cupy_is_an_ordinary_error(card, stand_in):
    x = on_card(np.ones(4, float32))
    with exhausted(stand_in), pytest.raises(opwire.OutOfMemoryError, match="GPU is out of memory"):
        opwire.fft.rfft(x).numpy()
    assert opwire.fft.rfft(x).tolist() == [4, 0, 0]


@pytest.mark.parametrize(("dtype", "result"), [(float16, float16), (bfloat16, float32)])
@pytest.mark.parametrize("order", [None, (0, 2, 1)])
@pytest.mark.parametrize("bias_shape", [(), (5,)])
def test_a_biased_product_runs_on_the_card_and_rounds_once(card, dtype, result, order, bias_shape):
    rng = np.random.default_rng(0)
    # The sums are exact in float32, and overflow float16 until the bias is added.
    a, b = (rng.integers(128, 180, shape).astype(dtype) for shape in ((2, 3, 4), (4, 5)))
    bias = rng.integers(-65000, -64000, bias_shape).astype(result)
    operands = list(map(on_card, (a, b, bias)))
    with opwire.profile() as profile:
        sums = bind(prims.biased_matmul, *operands, order=order).numpy()
    assert "biased_matmul" in profile.operators()
    expected = a.astype(float) @ b.astype(float) + bias.astype(float)
    assert np.isfinite(sums).all()
    np.testing.assert_array_equal(sums, expected.astype(result))


@pytest.mark.parametrize("bad", [1.5, -0.25, np.nan])
def test_probabilities_are_checked_on_the_card(card, bad):
    with opwire.profile() as profile:
        assert bind(prims.checked_probabilities, on_card([0, 1], float16)).tolist() == [0, 1]
    assert "checked_probabilities" in profile.operators()
    with pytest.raises(ValueError, match=f"got {bad} for a probability"):
        bind(prims.checked_probabilities, on_card([0, bad], float16)).numpy()


@pytest.mark.parametrize("trimmed", [False, True], ids=["cached", "given back"])
@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_a_kernel_that_writes_nothing_shows_no_other_tenants_values(
    stand_in, monkeypatch, device, trimmed
):
    with running_engine(device) as engine:
        with connect(engine, "alice"):
            assert opwire.full(LARGE, 7, float32)[-1].item() == 7
        eventually(lambda: not engine.allocator.allocated)
        if trimmed:
            engine.allocator.trim()
            with connect(engine, "alice"):  # the card frees it in its stream's own time
                on_card([1])
        monkeypatch.setattr(engine.device, "plan", lambda *_: Plan(lambda *_, out: None))
        with connect(engine, "bob"):
            assert not opwire.full(LARGE, 1, float32).numpy().any()


def test_a_closed_contexts_memory_is_not_reused_under_its_kernels(engine, stand_in, launch):
    with connect(engine):
        ones = on_card(np.ones(LARGE, float32))
        with stand_in.streams.lagging():
            with connect(engine) as closing:
                _doomed = opwire.full(LARGE, 7, float32)
                launch(closing)
            doubled = ones + ones
            assert set(doubled.tolist()) == {2}
        eventually(lambda: not engine.is_busy)
        assert set(doubled.tolist()) == {2}


def test_a_stuck_step_on_the_cpu_gives_up_its_stream_and_writes_nothing(engine, monkeypatch):
    entered, may_end, threads = threading.Event(), threading.Event(), []

    def stuck(*_, out):
        threads.append(threading.current_thread())
        entered.set()
        may_end.wait(60)

    memory, writes = engine.device.memory, []
    with connect(engine) as closing:
        x = on_card(np.ones(LARGE, float32))
        monkeypatch.setattr(engine.device._cpu, "plan", lambda *_: Plan(stuck))
        _result = x // x
        closing.batcher.flush()
        assert entered.wait(60)
    try:
        eventually(lambda: not engine.is_busy)
        with connect(engine):
            assert (on_card([1.0], float32) + 1).item() == 2
        monkeypatch.setattr(memory, "write", lambda *arguments: writes.append(arguments))
    finally:
        may_end.set()
    threads[0].join(60)
    assert not writes
    eventually(lambda: not engine.allocator.allocated)


def test_work_on_the_card_is_reported_and_timed(engine, card, stand_in, launch):
    x, tenancy = on_card(np.ones((200, 200), float32)), engine.tenancy("alice")
    (context,) = tenancy.contexts()
    with stand_in.streams.lagging():
        product = x @ x
        launch(card)
        (job,) = tenancy.scheduler.unfinished
        (running,) = context.running()
    assert running.name == "matmul"
    assert product[0, 0].item() == 200
    assert job.seconds >= running.seconds
    assert not context.running()


def test_a_server(stand_in):
    path = os.pathsep.join(filter(None, [str(stand_in.path), os.environ.get("PYTHONPATH")]))
    with (
        local_server("--device=cuda:0", env={"PYTHONPATH": path}) as server,
        opwire.connect(server.url, server.token) as card,
    ):
        test_server.test_published_tensors_and_large_transfers(card)
