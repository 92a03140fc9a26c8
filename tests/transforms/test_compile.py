"""A compiled function does what the function does."""

import copy
import gc
import math
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwire
from opwire import nn
from opwire.runtime.batcher import Batcher
from opwire.transforms.compiling import record
from tests.helpers import slowly


def counted(function):
    """The compiled function, with a count of the times that its Python code has run."""

    def counting(*args, **kwargs):
        compiled.traces += 1
        return function(*args, **kwargs)

    compiled = opwire.compile(counting)
    compiled.traces = 0
    return compiled


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def random_view(rng, x):
    """A 4×4 view of an 8×8 array or tensor."""
    cuts = [slice(0, 4), slice(3, 7), slice(None, None, 2), slice(7, None, -2)]
    view = x[rng.choice(cuts), rng.choice(cuts)] if x.shape == (8, 8) else x
    return rng.choice([view, view, view.T, view[::-1]])


def random_program(seed, xp, held):
    def program(*arguments):
        rng, values = random.Random(seed), [*arguments, *held]
        for _ in range(14):
            a, b, c = (random_view(rng, rng.choice(values)) for _ in range(3))
            match rng.randrange(9):
                case 0:
                    a[...] = b.copy() if xp is np else b
                case 1:
                    a += b
                case 2:
                    a[xp.asarray([2, 0])] = c[:2] * 2
                case 3:
                    values += [a.copy(), a.copy()]
                case 4:
                    values += [a - b, a - b]
                case 5:
                    values.append(xp.maximum(a * 2, b) - c)
                case 6:
                    values.append(xp.clip(a @ b, -3, 3))
                case 7:
                    values.append(xp.zeros((4, 4), dtype=xp.float32) + a.sum(0))
                case 8:
                    values.append(a)
        return rng.choices(values, k=4)

    return program


@pytest.mark.parametrize("seeds", [range(start, start + 20) for start in (0, 20)], ids=str)
def test_random_programs_with_views_and_writes(context, seeds):
    for seed in seeds:
        outcomes = []
        for xp in (np, opwire):
            rng = random.Random(seed)
            # Small integers, so that every order of summing is exact.
            pool = [xp.asarray(numbers(8, 8, seed=n).round()) for n in range(4)]
            program = random_program(seed, xp, pool[:1])
            run = program if xp is np else opwire.compile(program)
            seen = []
            for _ in range(3):
                results = run(*(random_view(rng, rng.choice(pool)) for _ in range(2)))
                results[0][0, 0] += 1  # shows what shares its memory
                seen += [np.array(x) for x in (*results, *pool)]
                for x in pool:
                    x[...] %= 5
            outcomes.append(seen)
        for expected, got in zip(*outcomes, strict=True):
            assert_array_equal(got, expected, f"seed {seed}", strict=True)


def test_a_replay_is_one_small_message(remote, monkeypatch):
    weights = [opwire.full(3, float(n)) for n in range(300)]
    total = counted(lambda x: sum((x * weight for weight in weights), x))
    x = opwire.ones(3)
    total(x).numpy()
    opwire.synchronize()
    sizes, send = [], remote.transport.send
    monkeypatch.setattr(remote.transport, "send", lambda x: (sizes.append(len(x.encoded)), send(x)))
    with remote.batcher._lock:  # so that no idle flush comes between the call and the read
        assert total(x).tolist() == [1 + 299 * 150] * 3
    assert total.traces == 1
    assert len(sizes) == 1
    assert sizes[0] < 250


def test_the_signature_covers_layouts_trees_and_static_values(remote):
    def function(tree, mode="add"):
        return {"y": tree["a"] + tree["b"][0] if mode == "add" else -tree["a"], "mode": mode}

    compiled, data = counted(function), opwire.arange(12.0)
    for start in range(4):  # where a view starts is no part of it
        found = compiled({"a": data[start : start + 3], "b": [np.ones(3), None]})
        assert (found["y"].tolist(), found["mode"]) == ([start + 1, start + 2, start + 3], "add")
    assert compiled.traces == 1
    assert compiled({"a": data[::4], "b": [data[:3], None]})["y"].tolist() == [0, 5, 10]
    assert compiled({"a": data[::4], "b": [data[:3], None]}, mode="")["y"].tolist() == [0, -4, -8]
    assert compiled.traces == 3


def test_numbers_that_change_are_traced_and_stay_weak(remote):
    def function(x, rate, step):
        scale = rate / (1 - 0.9**step) if step < 50 else rate
        return x * scale + opwire.full(2, step, dtype=x.dtype), step + 1

    compiled, x = counted(function), opwire.asarray(numbers(2))
    for step in range(1, 100):
        (got, after), (expected, _) = (f(x, 1 / step, step) for f in (compiled, function))
        assert_array_equal(got.numpy(), expected.numpy(), strict=True)
        assert (type(after), after) == (int, step + 1)
    assert compiled.traces == 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * math.sqrt(n),
        lambda x, n: x[: int(n)],
        lambda x, n: x * {1: 2, 2: 3, 3: 5}[n],
        lambda x, n: x * np.float32(2) * n + n * np.ones(4, np.float32),
        lambda x, n: x * np.exp(n),
        lambda x, n: x + len(f"{n * 4}"),
        lambda x, n: x + opwire.asarray([n, 1, 2, 3]) + opwire.exp(n),
        lambda x, n: x * isinstance(n, float) + max(n, 2),
        lambda x, n: x.astype("int8") < n * 100,
        lambda x, n: opwire.copysign(x, (n - 2) * -0.0),
    ],
)
@pytest.mark.parametrize("kind", [int, float])
def test_a_number_is_never_stale(embedded, function, kind):
    compiled, x = opwire.compile(function), opwire.asarray(numbers(4))
    for n in map(kind, (1, 2, 3, 1, 2)):
        assert_array_equal(compiled(x, n).numpy(), function(x, n).numpy(), strict=True)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x, n: x * (1 / (n - 2)),
        lambda x, n: x + ((n - 1) % 2 * 300 + 1),
        lambda x, n: x * {1: 2, 2: 3, 3: 5}[n],
        lambda x, n: x * (n << 1) + ~n % 3 + divmod(n, 2)[0],
    ],
)
def test_an_error_that_the_function_catches_freezes_nothing(embedded, attempt):
    def function(x, n):
        try:
            return attempt(x, n)
        except Exception:
            return x

    compiled, x = opwire.compile(function), opwire.ones(2, "uint8")
    for n in (1, 2, 3, 4, 2):
        assert_array_equal(compiled(x, n).numpy(), function(x, n).numpy(), strict=True)


def test_equal_settings_of_other_types_have_programs_of_their_own(embedded):
    @dataclass(frozen=True)
    class Settings:
        scales: tuple

    compiled = opwire.compile(lambda x, settings: x * settings.scales[0])
    for scale in (1, 1.0, 0.0, -0.0):
        got = compiled(opwire.ones(1, "int8"), Settings((scale,))).numpy()
        assert repr(got.item()) == repr(scale)


def test_a_returned_array_is_the_caller_s_own(embedded):
    compiled = opwire.compile(lambda: np.zeros(1))
    compiled()[0] = 1
    assert compiled()[0] == 0


class Counter:
    def __init__(self):
        self.count, self.step = opwire.zeros(()), opwire.compile(self.increase)

    def increase(self):
        self.count[...] += 1


@opwire.compile
def doubled(x):
    return 2 * x


def test_a_copy_of_an_object_works_on_its_own_tensors(embedded):
    original = Counter()
    original.step()
    twin = copy.deepcopy(original)
    twin.step()
    assert (original.count.item(), twin.count.item()) == (1, 2)
    assert pickle.loads(pickle.dumps(doubled)) is doubled


def test_a_position_may_be_a_python_integer(remote):
    table, cache = opwire.arange(10.0), opwire.zeros((2, 10))

    @counted
    def remember(x, position):
        cache[:, position] = x + table[position]

    for position in range(-2, 8):
        remember(opwire.ones(2), position)
    assert cache.tolist() == [list(range(1, 11))] * 2
    assert remember.traces == 2
    with pytest.raises(IndexError, match="index 10 is out of range"):
        remember(opwire.ones(2), 10)
    row = opwire.compile(lambda position: cache[position])
    for position in (0, 1, 0):
        row(position)[0] += 10
    assert cache[:, 0].tolist() == [21, 11]


def test_captured_tensors_are_held_by_reference(remote):
    weight, count = opwire.ones((40, 40), "float32"), opwire.zeros((), "int64")

    @counted
    def function(x):
        count[...] += 1
        return x @ weight + weight.sum()

    for scale in (1, 1, 1, 2, 2, 2):  # often enough for the weight to be packed
        if scale != weight[0, 0].item():
            weight *= scale
        version = count.buffer.version
        assert function(opwire.ones((8, 40), "float32"))[0, 0].item() == 1640 * scale
        assert count.buffer.version > version
    assert (count.item(), function.traces) == (6, 1)


def test_a_write_touches_only_its_elements(remote):
    cache = opwire.zeros((2048, 1024), "float32")

    @opwire.compile
    def store(row, position):
        cache[position] = row
        cache[0] += row

    remote.reset_peak_memory()
    with opwire.profile() as profile:
        store(opwire.ones(1024, "float32"), opwire.asarray(7))
    assert "copy_into" not in profile.operators()
    assert float(cache.sum()) == 2048


def test_draws_are_those_of_uncompiled_calls(context):
    rng = opwire.random.default_rng(3)

    def function(x):
        fresh = opwire.random.default_rng(5)
        draws = rng.random(3), opwire.random.rand(3), fresh.random(3), opwire.random.rand(3, seed=1)
        opwire.random.rand(1)  # unused, but it counts
        return opwire.stack([*draws, nn.dropout(x, 0.5), rng.random(3)])

    runs = []
    for run in (function, opwire.compile(function)):
        opwire.random.seed(1)
        rng.seed(2)
        runs.append([run(opwire.ones(3)).tolist() for _ in range(3)])
    assert runs[0] == runs[1]
    assert runs[1][0][:2] != runs[1][1][:2]


def test_it_composes_with_the_other_transforms(remote):
    weight, x = opwire.asarray(numbers(3, 3)), opwire.asarray(numbers(2, 3, seed=1))

    def loss(x):
        return (opwire.tanh(x @ weight) ** 2).sum()

    grad, vmap, compiled = opwire.grad, opwire.vmap, opwire.compile(loss)
    expected = grad(loss)(x).numpy()
    compiled(x)
    for function in (
        opwire.compile(grad(loss)),
        grad(compiled),
        vmap(grad(compiled)),
        opwire.compile(vmap(opwire.compile(grad(compiled)))),
        grad(lambda x: opwire.compile(lambda: loss(x))()),
    ):
        for _ in range(2):
            assert_allclose(function(x).numpy(), expected, 1e-5)


def test_a_write_under_grad_reaches_a_captured_tensor(remote):
    seen = opwire.zeros(3)

    def loss(x):
        seen[1:] += x * 2
        return (x * x).sum()

    step, total = opwire.compile(opwire.grad(loss)), opwire.compile(lambda: seen.sum())
    for n in (1, 2):
        assert step(opwire.ones(2)).tolist() == [2, 2]
        assert total().item() == 4 * n
    opwire.grad(loss)(opwire.ones(2))  # which gives `seen` another buffer
    assert total().item() == 12
    step(opwire.ones(2))
    assert seen.tolist() == [0, 8, 8]


@pytest.mark.parametrize("size", [3, 100, 400_000])
def test_constants_start_afresh_in_each_replay(remote, size):
    @opwire.compile
    def function(x):
        changed, kept = (opwire.asarray(np.arange(size, dtype="float32")) for _ in range(2))
        changed += x
        return changed, kept, opwire.asarray(np.ones(size)).sum()

    for _ in range(2):
        changed, kept, total = function(opwire.ones((), "float32"))
        assert (changed[-1].item(), kept[-1].item(), total.item()) == (size, size - 1, size)
        kept += 5


@pytest.mark.parametrize(
    "read",
    [
        lambda x, held: x if x.sum() > 0 else -x,
        lambda x, held: x * held.sum().item(),
        lambda x, held: np.asarray(held),
        lambda x, held: x[x > 0],
        lambda x, held: opwire.unique_values(x),
        lambda x, held: opwire.grad(lambda y: y.sum() if y.sum() > 0 else y[0])(x),
        lambda x, held: opwire.publish("never", {"x": x}),
        lambda x, held: opwire.random.get_state(),
    ],
)
def test_a_read_while_tracing_is_an_error(remote, read):
    held = opwire.ones(3)

    def function(x):
        held[0] = 5
        return read(x, held)

    with pytest.raises(TypeError, match=r"not known while opwire\.compile traces"):
        opwire.compile(function)(opwire.ones(3))
    assert held.tolist() == [1, 1, 1]


def test_a_tensor_that_escapes_cannot_be_used(remote):
    escaped = []
    opwire.compile(lambda x: escaped.extend([x, x + 1]))(opwire.ones(2))
    double = opwire.compile(lambda x: x * 2)
    for x in escaped:
        for use in (opwire.sin, np.asarray, double, opwire.compile(lambda _, x=x: x + 1)):
            with pytest.raises(TypeError, match="has no values outside"):
                use(x)
    assert double(opwire.ones(2)).tolist() == [2, 2]


def test_bad_arguments_and_results(embedded):
    with pytest.raises(TypeError, match="fun is a int"):
        opwire.compile(3)
    with pytest.raises(TypeError, match="holds a set, which cannot be hashed"):
        opwire.compile(len)({1})
    with pytest.raises(TypeError, match="returned a generator"):
        opwire.compile(iter)(opwire.ones(2))


def test_an_error_names_its_line_and_marks_only_the_skipped_writes(context):
    before, after = opwire.zeros(1), opwire.zeros(1)

    @opwire.compile
    def function(x, index):
        before[...] += 1
        picked = x[index]
        after[...] += picked
        return x * 2, picked

    x = opwire.arange(3.0)
    doubled, picked = function(x, opwire.asarray(9))
    with opwire.Stream():
        assert before.tolist() == [1]
        with pytest.raises(IndexError, match=r"(?s)gather: .*picked = x\[index\]"):
            after.numpy()
    for failed in (doubled, picked, function(doubled, opwire.asarray(0))[0]):
        with pytest.raises(IndexError, match="gather"):
            failed.numpy()
    assert function(x, opwire.asarray(2))[1].item() == 2
    assert (before.item(), after.item()) == (2, 2)


def test_a_failed_replay_keeps_no_memory(remote):
    before = opwire.memory_stats()["allocated_bytes"]
    pick = opwire.compile(lambda x, index: x[index])
    with pytest.raises(IndexError):
        pick(opwire.ones(1000), opwire.asarray([1000])).numpy()
    gc.collect()
    assert opwire.memory_stats()["allocated_bytes"] == before


def test_running_out_of_memory_writes_nothing():
    with opwire.connect("embedded", memory_limit="16MiB"):
        count = opwire.zeros(1)

        @opwire.compile
        def function(x):
            count[...] += 1
            return opwire.sort(opwire.broadcast_to(x, (2**23,)))[:1].copy()

        with pytest.raises(opwire.OutOfMemoryError):
            function(opwire.ones(1)).numpy()
        assert count.item() == 0


def test_streams_are_ordered_by_what_a_program_captures(remote):
    held = opwire.zeros(1)
    read, write = opwire.compile(lambda x: slowly(x) * held), opwire.compile(held.__iadd__)
    one = opwire.ones(1)
    read(one), write(one)
    with opwire.Stream():
        seen = read(one)
    with opwire.Stream():
        write(one)
    with opwire.Stream():
        assert held.item() == 2
    assert seen.item() == pytest.approx(1)


def test_threads_and_contexts_share_a_function(server):
    compiled = opwire.compile(lambda x: opwire.cumulative_sum(x * 2)[-1] + 1)

    def work(n):
        x = opwire.full(20000, float(n), device=contexts[n % 2])
        return {compiled(x).item() for _ in range(20)}

    with opwire.connect(server.url, server.token) as first, opwire.connect("embedded") as second:
        contexts = first, second
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(work, range(4))) == [{40000 * n + 1} for n in range(4)]


def test_programs_go_with_their_function_or_object(remote):
    class Layer:
        def __init__(self, value):
            self.weight = opwire.full(1000, value)

        @opwire.compile
        def __call__(self, x):
            return x * self.weight

    x = opwire.ones(1000)
    before = opwire.memory_stats()["buffers"]
    gc.disable()
    try:
        assert [Layer(value)(x)[0].item() for value in (2.0, 3.0)] == [2, 3]
        opwire.compile(opwire.sin)(x)
        assert opwire.memory_stats()["buffers"] == before
    finally:
        gc.enable()


def test_the_cache_is_bounded(remote):
    compiled, x = opwire.compile(opwire.sum), opwire.ones(80)
    with pytest.warns(RuntimeWarning, match="has been traced over 64 times"):
        assert [compiled(x[:n]).item() for n in range(80)] == list(range(80))
    assert opwire.memory_stats()["buffers"] == 1 + 64


def test_replays_between_other_calls_never_overfill_a_batch(remote, monkeypatch):
    monkeypatch.setattr(Batcher, "flush", lambda self: None)
    counts, x = [opwire.zeros(1) for _ in range(1000)], opwire.ones(1)

    @opwire.compile
    def step():
        counts[0][...] += opwire.concat(counts[1:]).sum() + 1

    for _ in range(80):
        x = -x
        step()
    assert counts[0].item() == 80


def test_a_long_program(remote, monkeypatch):
    def chain(x, links):
        for _ in range(links):
            x = x + 1
        return x

    assert opwire.compile(chain)(opwire.zeros(2), 50_000).tolist() == [50_000] * 2
    monkeypatch.setattr("opwire.transforms.compiling.definition.MAX_PROGRAM_INSTRUCTIONS", 100)
    with pytest.raises(opwire.LimitError, match="has 101 calls"):
        opwire.compile(chain)(opwire.zeros(2), 101)


def test_a_profile_shows_each_step_that_is_needed(remote):
    @opwire.compile
    def function(x):
        opwire.argsort(x)
        return opwire.cumulative_sum(opwire.sort(x)), opwire.sort(x)

    x = opwire.ones(5)
    function(x)
    with opwire.profile() as profile:
        function(x)
    assert [step.op for _, step in profile.steps] == ["sort", "cumulative_sum"]


def test_overflow_inside_a_program_sets_the_flag(remote):
    compiled, x = opwire.compile(lambda x: 1 / opwire.exp(x)), opwire.full(2, 1e3)
    flag = opwire.zeros(1, "float32")
    compiled(x)
    remote.watch_overflow(flag.buffer.handle)
    compiled(opwire.ones(2))
    assert flag.item() == 0
    assert compiled(x).tolist() == [0, 0]
    assert flag.item() == 1


def test_a_network_gives_the_same_with_its_channels_last(context):
    weights = [opwire.asarray(numbers(8, depth, 3, 3) / 6) for depth in (3, 8, 8)]
    mean, variance = opwire.asarray(numbers(8)), opwire.ones(8, "float32")

    def network(x):
        x = nn.batch_norm(nn.conv2d(x, weights[0], padding=1), mean, variance)
        x = nn.max_pool2d(nn.relu(x), 2)
        y = nn.conv2d(x, weights[1], padding=1)
        y += x
        z = nn.conv2d(y, weights[2])
        return z.reshape(2, 8, -1).mean(2), z.transpose(0, 2, 3, 1).copy(), y.reshape(2, -1).sum(1)

    compiled = opwire.compile(network)
    for seed in range(3):
        x = opwire.asarray(numbers(2, 3, 12, 10, seed=seed))
        for got, expected in zip(compiled(x), network(x), strict=True):
            assert got.strides == expected.strides
            assert_allclose(got.numpy(), expected.numpy(), 1e-4, 1e-4)


def test_a_recorded_program_knows_an_argument_by_its_buffer(remote):
    data = opwire.arange(6.0)
    program = record(lambda _: [data[2:4] * 2], [data[2:4]])
    assert program.replay([data[4:]])[0].tolist() == [8, 10]
    assert not program.accepts([data[::3]])
    with pytest.raises(ValueError, match="record another"):
        program.replay([data])
    with pytest.raises(ValueError, match="reaches past an argument"):
        record(lambda _: [data * 2], [data[2:4]])
