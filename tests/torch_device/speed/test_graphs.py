"""`torch.npu.graph` and `make_graphed_callables`, against the same code run as it is on the CPU."""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from opwire.torch.optim import NpuFusedAdamP, NpuFusedBertAdam


def network():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.GELU()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(8, 2))


def captured(function):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        assert torch.npu.is_current_stream_capturing()
        result = function()
    assert not torch.npu.is_current_stream_capturing()
    return graph, result


def test_only_a_replay_runs_and_it_reads_and_fills_the_same_tensors(remote):
    x, calls = torch.empty(2, 3, device="npu"), torch.zeros((), device="npu")
    graph, (y, row) = captured(lambda: (y := (x * 2 + calls.add_(1)).T, y[1]))
    assert calls.item() == 0
    for count in (1, 2):
        x.copy_(data := torch.randn(2, 3))
        graph.replay()
        assert_close(y.cpu(), (data * 2 + count).T)
        assert_close(row.cpu(), y.cpu()[1])


def test_a_replay_does_not_clear_an_empty_tensor_that_the_capture_made(remote):
    def work():
        given, scratch = torch.empty(2, 2, device="npu"), torch.empty(2, 2, device="npu")
        scratch[0], scratch[1] = given[0] * 2, given[1] + 1
        given[1].add_(10)
        return given, scratch.sum(1)

    graph, (given, sums) = captured(work)
    given.copy_(torch.tensor([[1.0, 2], [3, 4]]))
    for wanted in ([6, 9], [6, 29]):
        graph.replay()
        assert sums.tolist() == wanted
    assert given.tolist() == [[1, 2], [23, 24]]


def test_one_graph_feeds_another(remote):
    x = torch.zeros(3, device="npu")
    first, y = captured(lambda: x + 1)
    second, z = captured(lambda: y.mul_(2) + 1)
    x.fill_(4)
    first.replay()
    second.replay()
    assert (y.tolist(), z.tolist()) == ([10] * 3, [11] * 3)


def test_a_whole_training_step(remote):
    on_cpu, model = network(), network().to("npu")
    x = torch.zeros(6, 4, device="npu")

    def step(model, x):
        (loss := model(x).square().mean()).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return loss

    graph, loss = captured(lambda: step(model, x))
    for _ in range(3):
        x.copy_(data := torch.randn(6, 4))
        graph.replay()
        on_cpu.zero_grad()
        assert_close(loss.cpu(), step(on_cpu, data))
    assert_close(model[0].weight.grad.cpu(), on_cpu[0].weight.grad)
    assert_close(model.cpu().state_dict(), on_cpu.state_dict())


def test_each_replay_draws_anew_and_reads_pinned_memory(remote):
    host = torch.zeros(8).pin_memory()
    graph, y = captured(lambda: host.to("npu", non_blocking=True) + torch.rand(8, device="npu"))
    seen = []
    for level in (10, 20):
        host.fill_(level)
        graph.replay()
        seen.append(y.cpu() - level)
    assert all(((x >= 0) & (x <= 1)).all() for x in seen)
    assert not torch.allclose(*seen, atol=1e-3)


def test_misuse_raises_and_leaves_the_device_usable(remote):
    x, graph = torch.ones(2, device="npu"), torch.npu.NPUGraph()
    with pytest.raises(RuntimeError, match="graph is captured"), torch.npu.graph(graph):
        x.add_(1).sum().item()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()
    graph, _ = captured(lambda: x + 1)
    with pytest.raises(RuntimeError, match="already owns"):
        graph.capture_begin()
    assert x.tolist() == [1, 1]


def test_a_graph_gives_its_memory_back(remote):
    x = torch.ones(1000, device="npu")
    before = remote.memory_stats()["buffers"]
    graph, y = captured(lambda: (x + 1).cumsum(0) * 2)
    graph.replay()
    del graph, y
    assert remote.memory_stats()["buffers"] == before


def test_graphed_callables_train_as_the_plain_ones(remote):
    def loss_of(y, target):
        return {"loss": (y - target).square().mean()}

    model = network().to("npu")
    samples = [torch.randn(6, n, device="npu") for n in (4, 2, 2)]
    model, graphed_loss = torch.npu.make_graphed_callables(
        (model, loss_of), ((samples[0],), (samples[1].requires_grad_(), samples[2]))
    )
    on_cpu = network()
    on_cpu.load_state_dict(copy.deepcopy(model.state_dict()))
    model[0].register_forward_hook(lambda *_: seen.append(1))
    seen = []
    for _ in range(2):
        x, target = torch.randn(6, 4), torch.randn(6, 2)
        graphed_loss(model(x.to("npu")), target.to("npu"))["loss"].backward()
        loss_of(on_cpu(x), target)["loss"].backward()
    assert not seen
    assert_close(model[0].weight.grad.cpu(), on_cpu[0].weight.grad)
    assert_close(model.eval()(x.to("npu")).cpu(), on_cpu.eval()(x))


def test_a_graphed_module_takes_keywords_and_can_be_copied(remote):
    x = torch.ones(2, 4, device="npu")
    model = torch.npu.make_graphed_callables(torch.nn.Linear(4, 2, bias=False).to("npu"), (x,))
    twin = copy.deepcopy(model)
    twin.weight.data.fill_(1)
    assert twin(x).tolist() == [[4, 4]] * 2
    assert_close(model(input=x), x @ model.weight.T)


def warmed_up(make_optimizer, device="npu"):
    weight = torch.nn.Parameter(torch.ones(3, device=device))
    weight.grad = torch.tensor([1.0, -2.0, 3.0], device=device)
    (optimizer := make_optimizer([weight])).step()
    return weight, optimizer


@pytest.mark.parametrize(
    "make_optimizer",
    [
        torch.optim.AdamW,
        torch.optim.Adafactor,
        partial(torch.optim.Adagrad, lr_decay=0.1),
        NpuFusedAdamP,
        partial(NpuFusedBertAdam, lr=0.1, t_total=10),
    ],
)
def test_a_count_of_steps_on_the_host_is_not_captured(remote, make_optimizer):
    weight, optimizer = warmed_up(make_optimizer)
    with pytest.raises(RuntimeError, match=r"capturable is False|counts its steps"):
        captured(optimizer.step)
    optimizer.step()
    assert optimizer.state[weight]["step"] == 2


@pytest.mark.parametrize("option", ["capturable", "fused"])
def test_a_captured_adam_follows_its_count_and_its_rate(remote, option):
    rate = torch.tensor(0.1, device="npu")
    weight, optimizer = warmed_up(
        partial(torch.optim.Adam, lr=rate, **{"capturable": True, option: True})
    )
    expected, on_cpu = warmed_up(partial(torch.optim.Adam, lr=0.1), "cpu")
    graph, _ = captured(optimizer.step)
    for value in (0.05, 0.2, 0.01):
        rate.fill_(value)
        on_cpu.param_groups[0]["lr"] = value
        graph.replay()
        on_cpu.step()
    assert_close(weight.cpu(), expected)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_replay_warns_of_a_rate_that_it_cannot_follow(remote, kind):
    _, optimizer = warmed_up(partial(torch.optim.Adam, lr=kind(0.5), capturable=True))
    graph, _ = captured(optimizer.step)
    graph.replay()
    optimizer.param_groups[0]["lr"] *= 0.5
    with pytest.warns(UserWarning, match=r"goes on using \[0.5\]"):
        graph.replay()


def test_a_cpu_tensor_that_is_not_pinned_is_a_constant(remote):
    host = torch.zeros(2)
    graph, y = captured(lambda: host.to("npu") + torch.tensor([1, 2], device="npu"))
    graph.replay()
    assert y.tolist() == [1, 2]
    host.fill_(4)
    with pytest.raises(RuntimeError, match="has changed since the capture"):
        graph.replay()


def test_replays_draw_from_a_generator_as_calls_do(remote):
    generator, weights = torch.Generator("npu").manual_seed(1), torch.ones(50, device="npu")

    def draws():
        noise = torch.randn(4, device="npu", generator=generator)
        order = torch.randperm(9, device="npu", generator=generator)
        return noise, order, weights.multinomial(4, generator=generator)

    expected = [draws() for _ in range(3)]
    generator.manual_seed(1)
    graph, results = captured(draws)
    graph.register_generator_state(generator)
    for each in expected:
        graph.replay()
        assert_close(results, each)


def test_a_failed_capture_leaves_an_unused_tensor_usable(remote):
    x, unused = torch.ones(2, device="npu"), torch.empty(2, device="npu")
    with pytest.raises(RuntimeError, match="graph is captured"):
        captured(lambda: unused.copy_(x * 2).tolist())
    assert unused.fill_(3).tolist() == [3, 3]
