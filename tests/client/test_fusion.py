"""Fused runs give the bits of unfused ones, in which each call is a batch of its own."""

from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest

import opwire
from opwire import nn, prims
from opwire.array_api import dispatch
from opwire.runtime import batcher
from opwire.runtime.backlog import Backlog
from opwire.runtime.batcher import Batcher
from tests.helpers import slowly

MIB = 2**20
# Each is too large to be a small step.
SHAPES = [(6, 64, 7, 7), (3, 5, 1300), (301, 64), (2, 3, 4, 800)]
FLOATS = [opwire.float32] * 3 + [opwire.float64] * 2 + [opwire.float16, opwire.bfloat16]


@pytest.fixture(autouse=True)
def whole_batches(monkeypatch):
    """The heartbeat thread sends what a slow program has queued, and would cut chains at random."""
    monkeypatch.setattr(Batcher, "flush", lambda self: None)


def unfused(monkeypatch):
    queue = Batcher.queue

    def alone(self, stream, *arguments):
        queue(self, stream, *arguments)
        self.send(stream)

    monkeypatch.setattr(Batcher, "queue", alone)


def names(function, *operands):
    opwire.synchronize()
    with opwire.profile() as profile:
        result = function(*operands)
    return result, list(profile.operators())


def bits(x):
    array = x.numpy()
    # Which of two NaNs an operation passes on is up to the compiler.
    return (array != array).tobytes() + array[array == array].tobytes()


class Program:
    """Random calls on a few live tensors of one shape. Its choices depend on the seed alone."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.shape = SHAPES[seed % len(SHAPES)]
        self.dtype = self.pick(FLOATS)
        width = self.shape[-1]
        self.inputs = [self.normal(self.shape) for _ in range(3)]
        self.inputs += [self.normal((width, width)) / width**0.5]
        self.inputs += [self.normal([self.pick([1, n]) for n in self.shape]) for _ in range(3)]
        self.inputs += [self.normal(self.shape[::-1]).transpose()]
        self.inputs += [self.normal((64, 64, 1, 1)) / 8, abs(self.normal(self.shape[1:2]))]
        self.seed = rng.integers(2**32)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def normal(self, shape):
        return opwire.asarray(self.rng.standard_normal(shape)).astype(self.dtype)

    def __call__(self, *inputs):
        self.rng = np.random.default_rng(self.seed)
        self.live = list(inputs[:3])
        self.matrix, *self.others, self.filters, self.statistic = inputs[3:]
        self.totals = []
        moves = [self.unary, self.binary] * 3 + [self.update, self.assign] * 2
        moves += [self.select, self.cast, self.reshape, self.product, self.reduce, self.normalize]
        for _ in range(14):
            slot = self.pick([0, 0, 0, 0, 1, 2])
            self.live[slot] = self.pick(moves)(self.live[slot])
        results = (*self.live[: self.pick([1, 3])], *self.totals)
        del self.live, self.totals
        return results

    def operand(self, like):
        x = self.pick([*self.live, *self.others, 0.75, self.live[0][::-1], self.live[1][:1]])
        return x if isinstance(x, float) else x.astype(like.dtype, copy=False)

    def unary(self, x):
        functions = [opwire.tanh, opwire.abs, nn.gelu, nn.relu, nn.elu, opwire.floor, opwire.sin]
        powers = [lambda x: x**3, lambda x: abs(x) ** 0.7]
        return self.pick([*functions, *powers, lambda x: x.copy(), opwire.expm1])(x)

    def binary(self, x):
        functions = [opwire.add, opwire.subtract, opwire.multiply, opwire.maximum]
        return self.pick(functions)(x, self.operand(x))

    def select(self, x):
        return opwire.where(x > self.operand(x), x * 2, self.operand(x))

    def cast(self, x):
        return self.pick([self.binary, lambda x: x])(x.astype(self.pick(FLOATS))).astype(self.dtype)

    def reshape(self, x):
        shape = self.pick([(-1,), (1, *self.shape), (-1, self.shape[-1])])
        return self.unary((x + self.operand(x)).reshape(shape)).reshape(self.shape)

    def update(self, x):
        if self.pick([True, False]):
            x += self.operand(x)
        else:
            x[1:] *= self.pick([x[:-1], 0.5, self.unary(x[1:])])
        return x

    def assign(self, x):
        key = self.pick([..., np.s_[::-1], np.s_[1:], np.s_[..., 1:]])
        x[key] = self.unary(self.pick([x, x, *self.live])[key])
        return x

    def product(self, x):
        if self.shape[1:] == (64, 7, 7):
            return nn.conv2d(x, self.filters)
        return (x.reshape(-1, self.shape[-1]) @ self.matrix).reshape(self.shape)

    def normalize(self, x):
        return nn.batch_norm(x, self.statistic, self.statistic)

    def reduce(self, x):
        axes = tuple(axis for axis in range(x.ndim) if self.pick([True, False]))
        counts = [
            lambda x, axis: (x > 0).astype(opwire.int64).sum(axis),
            lambda x, axis: (x > 0).astype(opwire.int64).max(axis),
        ]
        function = self.pick([opwire.sum, opwire.mean, opwire.max] * 2 + counts)
        self.totals.append(function(self.binary(x), axis=axes or None))
        return x


def outcome(seed, wrap=lambda function: function, profile=nullcontext):
    program = Program(seed)
    inputs = program.inputs
    opwire.synchronize()
    with profile() as taken:
        results = wrap(program)(*inputs)
    return [bits(x) for x in (*results, *inputs[:3])], taken


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_random_programs_give_the_same_bits(embedded, monkeypatch, first):
    seeds = range(first, first + 30)
    with monkeypatch.context() as patch:
        unfused(patch)
        expected = [outcome(seed, profile=opwire.profile) for seed in seeds]
    assert not any("+" in name for _, profile in expected for name in profile.operators())
    fused = Counter()
    for seed, (values, _) in zip(seeds, expected, strict=True):
        got, profile = outcome(seed, profile=opwire.profile)
        assert got == values, f"seed {seed}"
        assert outcome(seed, opwire.compile)[0] == values, f"seed {seed}, compiled"
        fused.update(name for name in profile.operators() if "+" in name)
    assert fused.total() > 2 * len(seeds)
    assert any("+reduce_" in name for name in fused)


def gelu_new(x):
    return 0.5 * x * (1.0 + opwire.tanh(0.7978845608 * (x + 0.044715 * x**3.0)))


def residual(x):
    out = x * 2
    out += x
    out[...] = nn.relu(out)
    return out


def updates(x):
    x *= 0.9
    x += opwire.square(x) * 0.1


def into_a_slice(x):
    x[:, 1:] = opwire.exp(x[:, 1:]) + 1


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (gelu_new, "multiply+pow+multiply+add+multiply+tanh+add+multiply"),
        (residual, "multiply+add+relu"),
        (updates, "multiply+square+multiply+add"),
        (into_a_slice, "exp+add"),
        (lambda x: opwire.square(x - 1).sum(), "subtract+square+reduce_sum"),
        (lambda x: (x > 0).astype(opwire.int64).sum(), "greater+cast+reduce_sum"),
        (lambda x: nn.relu((x + x[0]).reshape(1, *x.shape)), "add+relu"),
    ],
)
@pytest.mark.parametrize("dtype", [opwire.float32, opwire.float64], ids=str)
def test_a_chain_is_one_step_however_large(remote, function, expected, dtype):
    x = opwire.ones((16384 // dtype.itemsize, 4097), dtype)  # each result would fill a batch
    assert names(function, x)[1] == [expected]


def saturated(x, dtype=opwire.int8):
    return dispatch.bind(prims.saturate, x * 90, dtype=dtype)


def in_8_bits(x):
    return (x * 90).astype(prims.dtypes.float8_e4m3fn)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (saturated, ["multiply+saturate"]),
        (lambda x: saturated(x, opwire.int32), ["multiply+saturate"]),
        (lambda x: saturated(x).astype(x.dtype) / 90, ["multiply+saturate+cast+divide"]),
        (lambda x: saturated(x).max(0), ["multiply+saturate", "reduce_max"]),
        (in_8_bits, ["multiply+cast"]),
        (lambda x: in_8_bits(x).astype(x.dtype) / 90, ["multiply+cast+cast+divide"]),
    ],
)
@pytest.mark.parametrize("dtype", [opwire.float32, opwire.float16], ids=str)
def test_quantisers_fuse(embedded, monkeypatch, function, expected, dtype):
    x = opwire.asarray(np.random.default_rng(0).standard_normal((301, 131))).astype(dtype)
    fused, steps = names(function, x)
    assert sorted(steps) == expected
    unfused(monkeypatch)
    assert bits(fused) == bits(function(x))


@pytest.mark.parametrize("dtype", [opwire.float32, opwire.bfloat16])
@pytest.mark.parametrize(
    ("image", "weight"),
    [
        ((2, 8, 37, 41), (70, 8, 1, 1)),
        ((3, 200, 7, 7), (200, 1, 3, 3)),
        ((1, 9, 30, 99), (9, 1, 3, 3)),
    ],
)
def test_an_epilogue_that_is_put_off_reaches_each_result_once(
    embedded, monkeypatch, image, weight, dtype
):
    rng = np.random.default_rng(0)
    shapes = image, weight, (weight[0], 1, 1)
    operands = [opwire.asarray(rng.standard_normal(x)).astype(dtype) for x in shapes]

    def layer(x, filters, scale):
        groups, padding = x.shape[1] // filters.shape[1], filters.shape[2] // 2
        return opwire.clip(nn.conv2d(x, filters, padding=padding, groups=groups) * scale + 1, 0, 3)

    fused, steps = names(layer, *operands)
    assert steps == ["conv+multiply+add+maximum+minimum"]
    unfused(monkeypatch)
    assert bits(fused) == bits(layer(*operands))


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(opwire.float32, ["copy_into", "matmul+relu"]), (opwire.float64, ["matmul", "relu"])],
)
def test_ops_between_a_product_and_a_slice_join_one_of_them(embedded, dtype, expected):
    def write(target, x):
        target[1:-1, 1:-1] = nn.relu(x @ x)
        return target

    result, steps = names(write, opwire.zeros((258, 258), dtype), opwire.ones((256, 256), dtype))
    assert sorted(steps) == expected
    assert float(result.sum()) == 256**3


def test_a_value_that_is_kept_or_spread_is_worked_out_once(embedded):
    x = opwire.ones((2, 40000), opwire.float32)
    assert sorted(names(lambda: opwire.exp(x[0]) * x + 1)[1]) == ["exp", "multiply+add"]
    assert sorted(names(lambda: (y := x * 2, y + 1))[1]) == ["add", "multiply"]


def test_a_long_compiled_chain_of_small_calls_takes_few_steps(embedded):
    @opwire.compile
    def count(x):
        for step in range(1000):
            x = x + step % 50
        return x

    x = opwire.zeros(4, opwire.float32)
    count(x)
    with opwire.profile() as profile:
        result = count(x)
    assert result.tolist() == [24500] * 4
    assert sum(time.calls for time in profile.operators().values()) < 50


def test_a_failed_input_fails_the_result_but_spares_a_target(embedded):
    x = opwire.ones(40000, opwire.float32)
    failed = opwire.take(x, opwire.full(40000, 10**6))
    result = nn.relu(x * 2 + failed)
    kept = x * 3
    kept += failed
    kept *= 2
    for _ in range(2):
        with pytest.raises(opwire.IndexOutOfRangeError, match=r"failed = opwire\.take"):
            result.numpy()
    assert kept[:2].tolist() == [6, 6]


def test_running_out_names_the_call_that_would_have_failed():
    with opwire.connect("embedded", memory_limit="64MiB"):
        x = opwire.ones(10 * MIB, opwire.float32)
        opwire.synchronize()
        y = x * 2
        y = y + 1
        with pytest.raises(opwire.OutOfMemoryError, match=r"(?s)^multiply: needs.*y = x \* 2"):
            y.numpy()


def test_fusing_keeps_no_more_alive(monkeypatch):
    # One batch. Estimates of time would cut it anywhere, and memory is reused only within one.
    monkeypatch.setattr(batcher, "_FULL", 2**62)
    monkeypatch.setattr(Backlog, "has_room", lambda *_: True)
    with opwire.connect("embedded", memory_limit="64MiB"):
        x = opwire.ones((2048, 1024), opwire.float32)
        total = x * 0
        for _ in range(20):
            total = total + nn.softmax(x, axis=1)
        assert float(total[0, 0]) == 20 / 1024
        assert opwire.memory_stats()["peak_bytes"] <= 3 * x.nbytes


def test_a_result_takes_the_block_of_an_input_that_dies(embedded):
    x = opwire.ones((1024, 1024), opwire.float32)
    y = opwire.exp(nn.softmax(x, axis=1) * 0)
    assert float(y.min()) == 1
    assert opwire.memory_stats()["peak_bytes"] < 3 * x.nbytes


def test_a_buffer_that_another_stream_reads_keeps_its_block(embedded):
    x = opwire.ones(MIB, opwire.float32)
    with opwire.Stream():
        late = slowly(x[:1]) + x
    x = x + 5
    assert (float(x[-1]), float(late[-1])) == (6, 2)


@pytest.mark.parametrize("primitive", [prims.floor_divide, prims.pow])
def test_a_kernel_that_reads_after_it_writes_is_not_run_in_place(embedded, primitive):
    x, y = opwire.full(20000, np.inf), opwire.full(20000, 2.0)
    opwire.synchronize()
    x[...] = dispatch.bind(primitive, x, y)
    assert float(x[0]) == np.inf


def test_an_axis_of_one_element_does_not_stop_a_direct_write(embedded):
    x, rows = opwire.zeros((64, 1024)), opwire.asarray([3, 5])
    _, steps = names(x[:, None].__setitem__, rows, 1)
    assert steps == ["scatter"]
    assert np.flatnonzero(x.numpy().sum(1) == 1024).tolist() == [3, 5]
