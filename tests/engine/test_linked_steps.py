"""Calls that run from C as a stretch give the bits, errors and memory use of separate steps."""

from collections import Counter
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest

import opwire
from opwire import nn
from opwire.runtime.backlog import Backlog
from opwire.runtime.batcher import Batcher
from opwire_kernels.cpu.device import Cpu
from opwire_kernels.cpu.tapes import Routine
from opwire_service.engine.planning import plans
from opwire_service.engine.planning.dataflow import Dataflow
from opwire_service.engine.scheduling.linked import LinkedStep, RememberedRun, Stretch
from tests.client import test_fusion
from tests.client.test_fusion import Program, bits, unfused
from tests.helpers import eventually

MIB = 2**20
SMALL_SHAPES = [(2, 64, 7, 7), (3, 5, 13), (9, 64), (2, 3, 4, 80)]

pytestmark = pytest.mark.skipif("config.option.device != 'cpu'", reason="only the CPU links calls")


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    """Counts linked calls, remembered runs, and each time that work falls back on Python."""
    counts = Counter()

    def count(owner, name, key, amount=lambda self: 1):
        method = getattr(owner, name)

        def counted(self, *arguments):
            counts[key] += amount(self)
            return method(self, *arguments)

        monkeypatch.setattr(owner, name, counted)

    count(Stretch, "_packed_weights", "linked", lambda self: len(self.calls))
    count(RememberedRun, "_packed_weights", "runs")
    count(LinkedStep, "_unfold", "unfolded")
    count(Dataflow, "__init__", "planner")
    count(Routine, "run_from_python", "python")
    monkeypatch.setattr(Batcher, "flush", lambda self: None)
    return counts


@contextmanager
def without_stretches(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Cpu, "linker", None)
        yield patch


class Eventful(Program):
    """Among its calls are bad indices, work on another stream, and ends of batches."""

    def __init__(self, seed):
        super().__init__(seed)
        self.indices = opwire.asarray(self.rng.integers(self.shape[0], size=self.shape[0]))
        self.fails = seed % 3 == 0
        self.cuts = np.random.default_rng(seed)

    def binary(self, x):
        if self.cuts.random() < 0.1:  # in other places each time
            opwire.Event().record()
        moves = [super().binary] * 6 + [self.gather, self.scatter, self.join, self.aside]
        return self.pick(moves)(x)

    def picks(self):
        return self.indices + (10**6 if self.fails and self.pick([True, False]) else 0)

    def gather(self, x):
        return x[self.picks()]

    def scatter(self, x):
        x[self.picks()] = x * 0.5
        return x

    def join(self, x):
        return opwire.concat([x[..., 2:], -x[..., :2]], axis=-1)

    def aside(self, x):
        with opwire.Stream():
            x *= 0.5
            return self.unary(x)


def outcome_of(tensor):
    try:
        return bits(tensor)
    except opwire.IndexOutOfRangeError as error:
        return str(error)


def outcome(program):
    inputs = [x.copy() for x in program.inputs[:3]] + program.inputs[3:]
    results = program(*inputs)
    failed = False
    for _ in range(20):  # each stream has its own first error
        try:
            opwire.synchronize()
            break
        except opwire.IndexOutOfRangeError:
            failed = True
    return failed, [(x.strides, outcome_of(x)) for x in (*results, *inputs[:3])]


@pytest.mark.parametrize(
    ("shapes", "seeds", "light_bytes"),
    [
        (SMALL_SHAPES, range(60), 2**19),
        (test_fusion.SHAPES, range(60, 80), 2**19),
        (test_fusion.SHAPES, range(80, 130), 2**14),
    ],
    ids=["small", "light", "fused"],
)
def test_random_programs_give_the_bits_and_errors_of_unfused_steps(
    monkeypatch, seen, shapes, seeds, light_bytes
):
    monkeypatch.setattr(plans, "_LIGHT_BYTES", light_bytes)
    monkeypatch.setattr(test_fusion, "SHAPES", shapes)
    failures = 0
    # An engine of its own, since plans outlast the patches.
    with opwire.connect("embedded", memory_limit=2**30 + light_bytes):
        for seed in seeds:
            program = Eventful(seed)
            with monkeypatch.context() as patch:
                unfused(patch)
                expected = outcome(program)
            failures += expected[0]
            # A call is run by Python, recorded and replayed, and then again with a packed weight.
            for repetition in range(5):
                assert outcome(program) == expected, f"seed {seed}, repetition {repetition}"
    assert failures
    assert seen["unfolded"]
    assert seen["runs"] > 200 if light_bytes < 2**19 else seen["linked"] > 2 * seen["python"]


def decode(x, weights, cache, token):
    """A transformer's layer, with a cache that grows."""
    table, projection, gain = weights
    x = x + nn.embedding(token + 1, table)
    wide = x.astype(opwire.float32)
    x = (wide * opwire.rsqrt(opwire.mean(wide**2, axis=-1, keepdims=True) + 1e-6)).astype(x.dtype)
    q = ((gain * x) @ projection.T).reshape(1, 2, 1, 64)
    q = q + opwire.concat([-q[..., 32:], q[..., :32]], axis=-1)
    cache = opwire.concat([cache, q], axis=2)
    x = nn.scaled_dot_product_attention(q, cache, cache).reshape(1, 128)
    return nn.softmax(nn.silu(nn.layer_norm(x, (128,))) @ projection, axis=-1), cache


@pytest.mark.parametrize("dtype", [opwire.float32, opwire.bfloat16], ids=str)
def test_only_the_calls_with_new_shapes_need_python(embedded, seen, dtype):
    weights = [opwire.ones(shape, dtype) for shape in [(5, 128), (128, 128), (128,)]]
    x, token = opwire.ones((1, 128), dtype), opwire.asarray([2])
    caches = [opwire.ones((1, 2, 1, 64), dtype)] * 5
    for _ in range(3):
        opwire.synchronize()
        seen.clear()
        for layer, cache in enumerate(caches):
            x, caches[layer] = decode(x, weights, cache, token)
    opwire.synchronize()
    assert seen["linked"] >= 80
    assert seen["python"] <= 4  # a concatenation and an attention, twice each


def test_a_program_replays_without_python(embedded, seen):
    weights = [opwire.ones(shape, opwire.float32) for shape in [(5, 128), (128, 128), (128,)]]
    x, cache = opwire.ones((1, 128), opwire.float32), opwire.ones((1, 2, 3, 64), opwire.float32)
    step = opwire.compile(lambda x, token: decode(x, weights, cache, token)[0])
    for _ in range(5):
        seen.clear()
        assert step(x, opwire.asarray([2])).numpy().sum() == pytest.approx(1)
    assert not seen["python"]
    with pytest.raises(opwire.IndexOutOfRangeError, match=r"nn\.embedding"):
        step(x, opwire.asarray([4])).numpy()


def chain(x, length=20):
    for _ in range(length):
        x = x + 1
    return x


def test_an_error_spares_the_calls_and_writes_that_it_does_not_reach(embedded, seen):
    for index in (0, 0, 0, 7):
        before, after, skipped = (opwire.zeros(3, opwire.float32) for _ in range(3))
        opwire.synchronize()
        temporary = chain(before)
        before += 1
        picked = temporary[opwire.asarray([index])]
        skipped += picked
        after += chain(temporary)
        del temporary
        fails = pytest.raises(opwire.IndexOutOfRangeError, match="picked = temporary")
        with fails if index else nullcontext():
            opwire.synchronize()
    assert seen["unfolded"] == 1
    assert [x.tolist() for x in (before, after, skipped)] == [[1] * 3, [40] * 3, [0] * 3]


def test_a_stretch_that_does_not_fit_runs_as_steps_that_do(seen):
    with opwire.connect("embedded", memory_limit="64MiB"):
        parts = [opwire.ones(MIB // 16, opwire.float32) for _ in range(12)]
        opwire.synchronize()
        ballast = [opwire.ones(MIB, opwire.uint8) for _ in range(60)]
        opwire.synchronize()
        for position in range(12):  # each result takes the place of the part before
            parts[position] = parts[position] + 1
        assert [float(x[0]) for x in parts] == [2] * 12
        assert seen["unfolded"]
        del ballast


def test_a_stretch_takes_little_more_memory_than_its_steps(monkeypatch):
    def peak():
        with opwire.connect("embedded", memory_limit="300MiB"):
            parts = [opwire.ones(MIB // 8, opwire.float32) for _ in range(60)]
            opwire.synchronize()
            for position in range(60):
                parts[position] = nn.softmax(nn.softmax(parts[position], axis=0), axis=0)
            opwire.synchronize()
            stats = opwire.memory_stats()
            return stats["allocated_bytes"], stats["peak_bytes"], stats["tenant_peak_bytes"]

    with without_stretches(monkeypatch):
        allocated, most, with_scratch = peak()
    linked = peak()
    assert linked[:2] == (allocated, most)
    assert linked[2] <= with_scratch + 4 * MIB


def test_a_fused_group_is_planned_once_wherever_its_batch_ends(embedded, seen, monkeypatch):
    monkeypatch.setattr(Backlog, "keeps_server_waiting", lambda *_: False)  # only `cut` ends one
    x, weight = (opwire.ones(shape, opwire.float32) for shape in [(4096, 64), (64, 64)])

    def layers(cut):
        y = x
        for number in range(8):
            y = nn.relu((y @ weight) * 2**-6 + number)
            if number == cut:
                opwire.Event().record()
        assert float(y[0, 0]) == 29

    for cut in (3, 3, 3, 3, 2, 4):
        seen.clear()
        layers(cut)
    assert seen == {"runs": 8}


def test_a_remembered_run_takes_the_block_of_an_input_that_dies(embedded, seen):
    x = opwire.ones((1024, 1024), opwire.float32)
    for _ in range(3):
        y = opwire.exp(chain(nn.softmax(x, axis=1), 6) * 0)
        assert float(y.min()) == 1
        del y
    assert seen["runs"] == 2
    assert opwire.memory_stats()["peak_bytes"] < 3 * x.nbytes


def test_no_reader_of_a_taken_block_is_delayed_past_the_run(embedded, seen):
    x = opwire.ones((512, 1024), opwire.float32)
    for repetition in range(4):
        source = nn.softmax(x, axis=1) * 1024
        source = nn.softmax(source, axis=1)
        early = source * 1024
        source = chain(source, 8)
        early = early + repetition
        assert (float(early.max()), float(source.max())) == (1 + repetition, 8 + 1 / 1024)
    assert seen["runs"]


def test_a_remembered_write_goes_straight_into_its_target_or_fails_whole(embedded, seen):
    cache, row = opwire.zeros((1024, 1024), opwire.float32), opwire.ones(1024, opwire.float32)
    for index in (0, 1, 2, 3, 5000):
        cache[opwire.asarray([index])] = chain(row, 9 + index % 2)
        with pytest.raises(opwire.IndexOutOfRangeError) if index > 3 else nullcontext():
            opwire.synchronize()
    assert (seen["runs"], seen["unfolded"]) == (4, 1)
    assert cache[:5, 0].tolist() == [10, 11, 10, 11, 0]
    assert opwire.memory_stats()["peak_bytes"] < 2 * cache.nbytes


def test_a_written_weight_is_packed_again(embedded):
    x, weight = opwire.ones((1, 128), opwire.float32), opwire.ones((128, 128), opwire.float32)
    for scale in range(1, 5):
        first = [chain(x, 3) @ weight.T for _ in range(4)]
        weight += 1
        second = chain(x, 9) @ weight.T
        assert [float(y[0, 0]) for y in first] == [4 * 128 * scale] * 4
        assert float(second[0, 0]) == 10 * 128 * (scale + 1)


def test_the_metrics_count_each_call_of_a_stretch(remote, http):
    def calls():
        rows = http.get("/v1/overview").json()["operators"]
        return sum(row["calls"] for row in rows if row["name"] == "add")

    x, before = opwire.zeros(3, opwire.float32), calls()
    assert chain(x, 50).tolist() == [50] * 3
    eventually(lambda: calls() >= before + 50)
