"""Derivatives on the device, against the CPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opwire
import opwire.torch
from opwire import prims
from opwire.array_api.dispatch import bind
from tests.torch_device.test_operators import same_on_both

pytestmark = pytest.mark.usefixtures("remote")


def test_backward_in_any_thread_keeps_its_context_and_stream(server):
    def train():
        with opwire.connect(server.url, token=server.token), torch.npu.Stream() as stream:
            x, seen = torch.ones(3, device="npu", requires_grad=True), []
            x.register_hook(lambda _: seen.append(torch.npu.current_stream()))
            x[1:].square().sum().backward()
            torch.autograd.grad(x.sum(), x)
            assert seen == [stream, stream]
            return x.grad.tolist()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(train).result() == [0, 2, 2]


def test_a_gradient_penalty_passes_through_max_pooling():
    def run(device):
        layers = nn.Conv2d(1, 2, 2), nn.MaxPool2d(3, 2, 1), nn.Tanh()
        model = nn.Sequential(*layers).to(device)
        x = torch.randn(3, 1, 5, 5).to(device).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])

    same_on_both(run)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "layer", [lambda x: F.scaled_dot_product_attention(x, x, x), lambda x: F.max_pool2d(x, 2, 1)]
)
def test_gradients_for_each_sample(layer):
    per_sample = torch.vmap(torch.func.grad(lambda x: layer(x).sin().sum()))
    same_on_both(lambda device: per_sample(torch.randn(2, 2, 3, 4).to(device)))


@pytest.mark.parametrize("dim", [0, 1, 2, None])
def test_weight_norm(dim):
    def run(device):
        layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2), dim=dim).to(device)
        y = layer(torch.randn(2, 2, 4).to(device))
        return y, torch.autograd.grad(y.square().sum(), list(layer.parameters()))

    same_on_both(run)


@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_differentiates_with_the_slopes_that_it_drew(inplace):
    x = torch.tensor([2.0, -1, -1], device="npu", requires_grad=True)
    y = F.rrelu(x * 1, 0.1, 0.3, training=True, inplace=inplace)
    y.sum().backward()
    kept, first, second = x.grad.tolist()
    assert y.tolist() == [2 * kept, -first, -second]
    assert kept == 1
    assert 0.1 <= min(first, second) < max(first, second) <= 0.3
    assert F.rrelu(x, 0.1, 0.3).tolist() == pytest.approx([2, -0.2, -0.2])


@pytest.mark.parametrize(
    ("name", "leading", "points"),
    [
        ("gammaln", (), [-2.5, -0.3, 0.2, 7]),
        ("digamma", (), [-2.5, -0.3, 0.2, 7]),
        ("erfinv", (), [-0.9, 0, 0.4]),
        ("erfcx", (), [-2, 0, 0.5, 30]),
        ("ndtri", (), [0.01, 0.5, 0.8]),
        ("zeta", (2.5,), [0.3, 1, 9]),
    ],
)
def test_opwires_rules_for_special_functions_match_pytorchs(name, leading, points):
    primitive = getattr(prims, "lgamma" if name == "gammaln" else name)
    x = torch.tensor(points, dtype=torch.float64, requires_grad=True)
    getattr(torch.special, name)(*leading, x).sum().backward()
    slope = opwire.grad(lambda x: bind(primitive, *map(opwire.asarray, leading), x).sum())
    assert slope(opwire.asarray(x.tolist())).tolist() == pytest.approx(x.grad.tolist(), rel=1e-6)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    "options",
    [
        {"size": (3, 11)},
        {"size": (1, 4), "align_corners": True},
        {"size": (9, 13), "align_corners": True},
        {"scale_factor": (1.05, 0.4)},
    ],
)
def test_resizing_with_antialias(mode, options):
    def run(device):
        x = torch.randn(2, 2, 9, 8).to(device).requires_grad_()
        y = F.interpolate(x, mode=mode, antialias=True, **options)
        return y, torch.autograd.grad(y.square().sum(), x) if "size" in options else ()

    same_on_both(run, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "targets", [[[1, 1, 2], [3, 0, 0], [0, 0, 0], [2, 2, 2]], [1, 1, 2, 3, 2, 2, 2]]
)
def test_ctc_loss_with_repeated_empty_and_impossible_targets(targets):
    def run(device):
        x = torch.randn(6, 4, 4).log_softmax(2).to(device).requires_grad_()
        labels = torch.tensor(targets, device=device)
        loss = F.ctc_loss(x, labels, (6, 4, 2, 4), (3, 1, 0, 3), 0, "none", zero_infinity=True)
        return loss, torch.autograd.grad(loss.sum(), x)

    same_on_both(run, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("masking", ["none", "causal", "a query sees nothing"])
def test_attention_gradients_match_the_cpu(masking):
    def gradients(device):
        source = torch.Generator().manual_seed(0)
        operands = [torch.randn(2, 3, n, 4, generator=source) for n in (5, 6, 6)]
        operands = [x.to(device).requires_grad_() for x in operands]
        mask = torch.ones(5, 6, dtype=torch.bool, device=device).tril(-1)
        result = torch.nn.functional.scaled_dot_product_attention(
            *operands, mask if " " in masking else None, is_causal=masking == "causal"
        )
        return [x.cpu() for x in torch.autograd.grad(result.square().sum(), operands)]

    torch.testing.assert_close(gradients("npu"), gradients("cpu"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"maximize": True}, {"amsgrad": True}])
def test_the_default_adam_step_matches_the_cpu_and_keeps_its_state(optimizer, options):
    def trained(device):
        x = torch.linspace(-1, 2, 6).to(device).requires_grad_()
        stepper = optimizer([x], lr=0.1, weight_decay=0.2, **options)
        for _ in range(3):
            stepper.zero_grad()
            x.square().sum().backward()
            stale = x.square().sum()
            stepper.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
        assert stepper.state[x]["step"].is_cpu
        return x.detach().cpu(), {name: y.cpu() for name, y in stepper.state[x].items()}

    torch.testing.assert_close(trained("npu"), trained("cpu"))


def test_an_exception_in_a_hook_reaches_the_caller():
    def fail(_):
        raise KeyError("from the hook")

    x = torch.ones(2, device="npu", requires_grad=True)
    (hooked := x * 2).register_hook(fail)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, fail):
        saving = x.exp()
    for y in (hooked, saving):
        with pytest.raises(KeyError, match="from the hook"):
            y.sum().backward()
    x.sum().backward()
    assert x.grad.tolist() == [1, 1]
