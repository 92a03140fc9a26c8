"""`jit` and graph mode replay programs, and never give a result that the plain code would not."""

import copy
import gc
import weakref

import numpy as np
import pytest

from opwire import mindspore as ms
from opwire.mindspore import Tensor, nn, ops

OFFSET = 0.0


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.body = nn.SequentialCell(nn.Dense(2, 2), nn.BatchNorm1d(2), nn.LeakyReLU())
        self.factor, self.runs = 1.0, []

    def construct(self, x):
        self.runs.append(None)
        return self.body(x) * self.factor + OFFSET


@pytest.fixture
def x():
    return Tensor(9 * np.random.default_rng(0).standard_normal((8, 2), np.float32))


@pytest.mark.parametrize("how", ["jit", "graph"])
def test_training_is_traced_once_for_each_mode(remote, how):
    network, x = Net(), Tensor([[1.0, 2.0], [3.0, -1.0]])
    step = nn.TrainOneStepCell(network, nn.Adam(network.trainable_params(), [0.1] * 9))
    ms.set_context(mode=ms.GRAPH_MODE if how == "graph" else ms.PYNATIVE_MODE)
    train, predict = (ms.jit(step), ms.jit(network)) if how == "jit" else (step, network)
    for _ in range(4):
        network.set_train()
        train(x)
        network.set_train(False)
        found = predict(x).asnumpy()
    assert len(network.runs) == 2
    assert int(step.optimizer.global_step) == 4
    ms.set_context(mode=ms.PYNATIVE_MODE)
    np.testing.assert_allclose(found, network(x).asnumpy(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        "net.set_train()",
        "net.body[1].set_train()",
        "net.factor = 2.0",
        "net.body[2].alpha = 0.9",
        "net.body[2] = nn.Tanh()",
        "net.body._cells['2'] = nn.Tanh()",
        "net.body.append(nn.Sigmoid())",
        "net.body[0].bias = ms.Parameter([5.0, 6.0])",
        "net.body[0].bias.set_data(Tensor([5.0, 6.0]))",
        "net.body[0].weight.set_dtype(ms.float16)",
        "net.body[0].activation = nn.ReLU()",
        "net.body.to_float(ms.float16)",
        "net.body[0].register_forward_hook(lambda cell, inputs, output: -output)",
        "monkeypatch.setitem(globals(), 'OFFSET', 1.0)",
    ],
)
def test_a_compiled_network_follows_a_change(x, change, monkeypatch):
    net = Net()
    compiled = ms.jit(net)
    before = compiled(x).asnumpy()
    exec(change, globals(), {"net": net, "monkeypatch": monkeypatch})
    after = compiled(x).asnumpy()
    assert not np.array_equal(before, after)
    np.testing.assert_allclose(after, net(x).asnumpy(), rtol=1e-5, atol=1e-6)


def test_code_that_reads_values_runs_as_written():
    calls = ms.Parameter(0)

    @ms.jit
    def halved(x):
        ops.assign_add(calls, 1)
        while x.max() > 1:
            x = x / 2
        return x[x > 0]

    assert halved(Tensor([4.0, -1.0])).tolist() == [1]
    assert halved(Tensor([1.0, 0.5])).tolist() == [1, 0.5]
    assert int(calls) == 2


def test_a_cell_may_keep_tensors_and_counts(x):
    class Keeping(nn.Cell):
        count = 0

        @ms.jit
        def construct(self, x):
            self.count += 1
            self.last = nn.ReLU()(x) + self.count
            return x

    cell = Keeping()
    for count in range(1, 20):
        cell(x)
        np.testing.assert_allclose(cell.last.asnumpy(), x.asnumpy().clip(0) + count)


def test_dropout_and_numpy_draw_anew(x):
    ms.set_context(mode=ms.GRAPH_MODE)
    dropout, noisy = nn.Dropout(p=0.5).set_train(), ms.jit(lambda x: x + np.random.rand())
    assert len({dropout(ops.ones(64)).asnumpy().tobytes() for _ in range(3)}) == 3
    assert len({noisy(x).asnumpy().tobytes() for _ in range(70)}) == 70


def test_an_error_does_not_stop_later_calls_from_compiling(x):
    compiled = ms.jit(net := Net())
    with pytest.raises(ValueError, match="shape"):
        compiled(ops.ones((3, 3)))
    net.runs.clear()
    for _ in range(3):
        compiled(x)
    assert len(net.runs) == 1


def test_a_copy_has_its_own_weights_and_a_dropped_cell_is_freed(x):
    ms.set_context(mode=ms.GRAPH_MODE)
    before = (net := Net())(x).asnumpy()
    twin = copy.deepcopy(net)
    twin.body[0].weight.set_data(ops.zeros((2, 2)))
    assert not np.array_equal(twin(x).asnumpy(), before)
    np.testing.assert_array_equal(net(x).asnumpy(), before)
    buffer = weakref.ref(net.body[0].weight)
    del net
    gc.collect()
    assert buffer() is None
