"""`torch.compile` on the device, against the same code uncompiled."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opwire.torch
from opwire import torch_npu
from opwire.runtime.batcher import Batcher

pytestmark = pytest.mark.usefixtures("remote")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def instructions(monkeypatch):
    """Counts what a function sends."""
    sent, queue = [], Batcher.queue
    monkeypatch.setattr(Batcher, "queue", lambda *args: sent.append(1) or queue(*args))

    def of(run):
        sent.clear()
        run()
        return len(sent)

    return of


def compiled(code, **options):
    return torch.compile(code, backend="opwire", **options)


def normal(*shape):
    return torch.randn(shape).to("npu")


def assert_close(actual, expected):
    def on_the_cpu(tree):
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, tree)

    torch.testing.assert_close(on_the_cpu(actual), on_the_cpu(expected), rtol=1e-4, atol=1e-5)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)
        self.project, self.last, self.unused = nn.Linear(4, 12), nn.LayerNorm(4), nn.Linear(1, 1)

    def forward(self, x):
        x = F.max_pool2d(self.norm(self.conv(x)).relu_(), 2).flatten(2).mT
        query, key, value = self.project(x)[:, None].chunk(3, -1)
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
        return self.last(F.gelu(F.scaled_dot_product_attention(query, key, value, mask)))


@pytest.mark.parametrize("options", [{"backend": "opwire"}, {}], ids=["by name", "by default"])
@torch.inference_mode()
def test_inference_is_one_instruction(options, instructions):
    model = Block().eval()
    fast = torch.compile(copy.deepcopy(model).to("npu"), fullgraph=True, **options)
    for _ in range(2):
        x = normal(2, 2, 8, 8)
        assert_close(fast(x), model(x.cpu()))
    assert instructions(lambda: fast(x)) == 1


def test_training_follows_the_cpu_with_one_instruction_for_each_pass(instructions):
    local = Block()
    model = copy.deepcopy(local).to("npu")
    fast, weights = compiled(model, fullgraph=True), torch.randn(2, 1, 9, 4)
    for _ in range(2):
        batches = torch.randn(2, 2, 2, 8, 8)
        for run, owner, device in ((local, local, "cpu"), (fast, model, "npu")):
            # Two passes are under way at once, and gradients add up across the steps.
            sum((run(x.to(device)) * weights.to(device)).mean() for x in batches).backward()
            torch.optim.SGD(owner.parameters(), 0.1).step()
    assert_close(model.state_dict(), local.state_dict())
    assert model.unused.weight.grad is None
    model.zero_grad()
    x, weights = normal(2, 2, 8, 8), weights.to("npu")
    assert instructions(lambda: fast(x).backward(weights)) == 2


def test_dropout_draws_as_it_does_uncompiled():
    def results(run):
        torch.manual_seed(1)
        x = torch.ones(64, device="npu", requires_grad=True)
        drawn = [run(x) for _ in range(2)]
        return drawn, [torch.autograd.grad(y.sum(), x) for y in drawn]

    drawn, gradients = results(compiled(lambda x: F.dropout(x) * 3))
    assert not torch.equal(*drawn)
    assert_close((drawn, gradients), results(lambda x: F.dropout(x) * 3))


def test_writes_and_views_are_as_they_are_uncompiled(instructions):
    def code(x, y):
        x[0].add_(y[1])
        doubled = x * 2
        return x, x[1], doubled, doubled.t()

    def results(run, shared):
        x = torch.arange(6.0).view(2, 3).to("npu")
        same, row, doubled, turned = run(x, x.view(2, 3) if shared else torch.ones_like(x))
        assert same is x
        assert x._version
        row.zero_()
        doubled.add_(1)
        return x, turned

    fast = compiled(code)
    for shared in (False, True, False):
        assert_close(results(fast, shared), results(code, shared))
    x, y = normal(2, 3), normal(2, 3)
    assert instructions(lambda: fast(x, y)) == 1


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # which Dynamo asks for
@pytest.mark.parametrize("written", range(3))
def test_views_that_need_gradients_may_be_written_to(written, instructions):
    def code(x):
        y = x * 2
        return x[1], y[:2], y[1:].T, y[0] + 1

    def results(run):
        x = torch.arange(12.0).to("npu").requires_grad_()
        outputs = run((x * 1)[3:].view(3, 3))
        outputs[written].mul_(3)
        sum(y.sum() for y in outputs).backward()
        return outputs, x.grad

    fast = compiled(code)
    assert_close(results(fast), results(code))
    x = normal(3, 3).requires_grad_()
    fast(x)
    assert instructions(lambda: fast(x)) == 1


def test_the_backward_pass_sees_a_new_value_in_a_tensor_on_the_cpu():
    x, scale = normal(2).requires_grad_(), torch.tensor(2.0)
    y = compiled(lambda x, scale: x * scale)(x, scale)
    scale.data.mul_(2)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [4, 4]


def test_a_failed_recording_leaves_autocast_as_it_was():
    def code(x):
        with torch.autocast("cpu"), torch.autocast("npu"):
            return torch.nn.functional.one_hot(x, 3) + x.bincount(minlength=3)[:3]

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert compiled(code)(torch.tensor([2]).to("npu")).tolist() == [[0, 0, 2]]
    assert not torch.is_autocast_enabled("cpu")
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def test_gradients_share_no_memory_and_misuse_is_refused():
    x, y = (normal(3).requires_grad_() for _ in range(2))
    add = compiled(lambda x, y: x + y)
    for _ in range(2):
        (add(x, y) * 2).sum().backward()
    assert x.grad.tolist() == y.grad.tolist() == [4, 4, 4]
    exp = compiled(lambda x: x.exp())
    with pytest.raises(RuntimeError, match="inplace operation"):
        exp(x).add_(1).sum().backward()
    with pytest.raises(RuntimeError, match="inplace operation"):
        compiled(lambda x: x.exp().add_(1))(x).sum().backward()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(exp(x).sum(), x, create_graph=True)


def test_shapes_numbers_and_graph_breaks():
    def code(x, rate, scale):
        y = x.view(-1) * rate * scale
        y = y + 1 if y.sum().item() > 0 else y - 1
        return torch_npu.npu_mish(y[y > 0]).sum() + len(x)

    fast = compiled(code)
    for count in range(2, 14):
        arguments = normal(count, 2), count / 7, torch.tensor(count - 6.5)
        assert_close(fast(*arguments), code(*arguments))


def test_inputs_that_lie_as_the_last_ones_did_are_read_where_they_are():
    function = torch.compile(lambda x, y: x * 2 - y, backend="opwire")
    values = torch.arange(12.0).view(4, 3)
    rows, wanted = list(values.npu()), list(values)
    for a, b in [(0, 1), (2, 3), (3, 3), (3, 3), (1, 0), (0, 0)]:
        assert function(rows[a], rows[b]).tolist() == (wanted[a] * 2 - wanted[b]).tolist()
    apart = [x.clone() for x in rows]
    assert function(*apart[:2]).tolist() == (wanted[0] * 2 - wanted[1]).tolist()
    assert function(torch.empty(3, device="npu"), apart[1]).shape == (3,)


def test_work_on_the_cpu_is_never_frozen():
    def code(x, count):
        count += 1
        return x * count

    count, x = torch.tensor(0.0), torch.ones(2, device="npu")
    assert [compiled(code)(x, count)[0].item() for _ in range(2)] == [1, 2]
    noisy = compiled(lambda x: x + torch.rand(2).to("npu"))
    assert not torch.equal(noisy(x), noisy(x))


def test_weights_may_be_written_replaced_and_freed():
    x = normal(2, 256)
    before = torch.npu.memory_allocated()
    model = nn.Sequential(nn.Linear(256, 256)).to("npu")
    fast = compiled(model)
    for change in (
        lambda layer: None,
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: setattr(layer.weight, "data", normal(256, 256) / 16),
        lambda layer: setattr(layer, "bias", nn.Parameter(normal(256))),
    ):
        change(model[0])
        assert_close(fast(x), model(x))
    del model, fast
    gc.collect()
    assert torch.npu.memory_allocated() - before < 256 * 256


def test_the_default_device_and_solving_are_traced():
    with torch.device("npu"):
        doubled = compiled(lambda x: torch.linalg.solve(torch.eye(2) / 2, x + torch.ones(2)))
        assert doubled(torch.zeros(2)).tolist() == [2, 2]


def test_a_model_on_the_cpu_runs_there_and_says_so():
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    with pytest.warns(UserWarning, match='move it and its inputs with .to\\("npu"\\)'):
        assert torch.equal(compiled(model)(x), model(x))
    opwire.synchronize()
