"""Calls that run from C as a stretch give the bits, errors and memory use of separate steps."""

from collections import Counter
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest

import opwire
from opwire import nn
from opwire.runtime.batcher import Batcher
from opwire_kernels.cpu.device import Cpu
from opwire_kernels.cpu.tapes import Routine
from opwire_service.engine.scheduling.stretches import Stretch
from tests.client import test_fusion
from tests.client.test_fusion import Program, bits, unfused
from tests.helpers import eventually

MIB = 2**20
SMALL_SHAPES = [(2, 64, 7, 7), (3, 5, 13), (9, 64), (2, 3, 4, 80)]

pytestmark = pytest.mark.skipif("config.option.device != 'cpu'", reason="only the CPU links calls")


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    """Counts the calls in stretches, those among them that Python ran, and the stretches undone."""
    counts = Counter()

    def count(owner, name, key, amount=lambda self: 1):
        method = getattr(owner, name)

        def counted(self, *arguments):
            counts[key] += amount(self)
            return method(self, *arguments)

        monkeypatch.setattr(owner, name, counted)

    count(Stretch, "_begin", "linked", lambda self: len(self.calls))
    count(Stretch, "_unfold", "unfolded")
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
    ("shapes", "seeds"), [(SMALL_SHAPES, range(60)), (test_fusion.SHAPES, range(60, 80))]
)
def test_random_programs_give_the_bits_and_errors_of_unfused_steps(
    embedded, monkeypatch, seen, shapes, seeds
):
    monkeypatch.setattr(test_fusion, "SHAPES", shapes)
    failures = 0
    for seed in seeds:
        program = Eventful(seed)
        with monkeypatch.context() as patch:
            unfused(patch)
            expected = outcome(program)
        failures += expected[0]
        # A call is run by Python, recorded and replayed, and then again with a packed weight.
        for repetition in range(4):
            assert outcome(program) == expected, f"seed {seed}, repetition {repetition}"
    assert failures
    assert seen["unfolded"]
    assert seen["linked"] > 2 * seen["python"]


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
                parts[position] = chain(parts[position], 3)
            opwire.synchronize()
            stats = opwire.memory_stats()
            return stats["allocated_bytes"], stats["peak_bytes"]

    with without_stretches(monkeypatch):
        allocated, most = peak()
    assert peak()[0] == allocated
    assert peak()[1] <= most + 4 * MIB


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
