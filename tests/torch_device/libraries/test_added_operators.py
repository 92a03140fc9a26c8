"""Operators that OpInfo does not cover, against the CPU or their definitions."""

import copy

import mpmath
import pytest
import torch
from torch import distributions, nn
from torch.ao import quantization
from torch.testing import assert_close

import opwire.torch  # noqa: F401

pytestmark = pytest.mark.usefixtures("remote")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def doubles(*values):
    return [torch.tensor([x], dtype=torch.float64).npu() for x in values]


@pytest.mark.parametrize(
    ("alpha", "x"),
    [(0.001, 1e-300), (0.05, 3), (0.5, 0.1), (2, 2), (3, 60), (9, 1e-40), (5000, 5100)],
)
def test_a_gamma_samples_gradient(alpha, x):
    with mpmath.workdps(60):
        change = mpmath.diff(lambda a: mpmath.gammainc(a, 0, x, regularized=True), alpha)
        density = mpmath.mpf(x) ** (mpmath.mpf(alpha) - 1) * mpmath.exp(-x) / mpmath.gamma(alpha)
    got = torch._standard_gamma_grad(*doubles(alpha, x)).item()
    assert got == pytest.approx(float(-change / density), rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("alpha", "beta", "x"),
    [(0.01, 0.5, 1e-20), (0.5, 0.5, 0.3), (2, 5, 0.9), (9, 2, 1e-40), (300, 200, 0.62)],
)
def test_a_beta_samples_gradient(alpha, beta, x):
    with mpmath.workdps(60):
        change = mpmath.diff(lambda a: mpmath.betainc(a, beta, 0, x, regularized=True), alpha)
        at = mpmath.mpf(x)
        density = at ** (alpha - 1) * (1 - at) ** (beta - 1) / mpmath.beta(alpha, beta)
    got = torch._dirichlet_grad(*doubles(x, alpha, alpha + beta)).item()
    assert got == pytest.approx(float(-change / density / (1 - x)), rel=1e-6, abs=0)


def test_the_gradients_of_samples_are_those_of_their_means():
    alpha = torch.tensor([0.02, 0.7, 40], device="npu", requires_grad=True)
    distributions.Gamma(alpha, 1).rsample((20000,)).mean(0).sum().backward()
    assert_close(alpha.grad.cpu(), torch.ones(3), rtol=0.1, atol=0)
    shares = distributions.Dirichlet(alpha).rsample((20000,)).mean(0)
    got, wanted = (torch.autograd.grad(y[1], alpha) for y in (shares, alpha / alpha.sum()))
    assert_close(got, wanted, rtol=0.1, atol=0)


def test_binomial():
    count, p = torch.tensor([0.0, 7, 7, 1000]).npu(), torch.tensor([0.5, 0, 1, 0.3]).npu()
    draws = distributions.Binomial(count, p).sample((4000,)).cpu()
    assert draws[:, :3].unique(dim=0).tolist() == [[0, 0, 7]]
    assert draws[:, 3].mean() == pytest.approx(300, abs=1)
    assert draws[:, 3].var() == pytest.approx(210, rel=0.1)


def outcome(module, batches, device):
    """Outputs, gradients and state after each batch."""
    module, seen = copy.deepcopy(module).to(device), []
    for batch in batches:
        x = batch.to(device, copy=True).requires_grad_()
        y = module(x)
        inputs = [x, *module.parameters()]
        gradients = torch.autograd.grad(y, inputs, batch.cos().to(device), materialize_grads=True)
        seen += [t.to("cpu", copy=True) for t in (y, *gradients, *module.state_dict().values())]
    return seen


SYMMETRIC = {"quant_min": -128, "quant_max": 127, "dtype": torch.qint8}
CHANNELS = {
    "observer": quantization.MovingAveragePerChannelMinMaxObserver,
    "qscheme": torch.per_channel_symmetric,
    **SYMMETRIC,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["FakeQuantize", "FusedMovingAvgObsFakeQuantize"])
@pytest.mark.parametrize(
    "options", [{}, {**SYMMETRIC, "qscheme": torch.per_tensor_symmetric}, CHANNELS]
)
def test_fake_quantisation(kind, options):
    module, x = getattr(quantization, kind)(**options), torch.randn(3, 4, 5)
    for batches in ([x, 3 * x + 1], [x.abs()], [-x.abs()], [x * 0], [x * 1e-4]):
        assert_close(outcome(module, batches, "npu"), outcome(module, batches, "cpu"))
    module(2 * x)
    module.disable_fake_quant()
    assert_close(outcome(module, [x], "npu"), outcome(module, [x], "cpu"))


@pytest.mark.parametrize("channels", [1, 3])
def test_learned_quantisation(channels):
    class Learned(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.rand(channels) / 4 + 0.1)
            self.zero = nn.Parameter(torch.rand(channels) * 7)

        def forward(self, x):
            operands = x, self.scale, self.zero
            if channels == 1:
                return torch._fake_quantize_learnable_per_tensor_affine(*operands, 0, 7, 0.5)
            return torch._fake_quantize_learnable_per_channel_affine(*operands, 1, 0, 7, 0.5)

    module, batches = Learned(), [torch.randn(6, 3, 5)]
    assert_close(outcome(module, batches, "npu"), outcome(module, batches, "cpu"))


def test_sync_batch_norms_steps_on_uneven_parts_make_batch_norm():
    x, grad, layer = torch.randn(7, 3, 4) * 2 + 5, torch.randn(7, 3, 4), nn.BatchNorm1d(3)
    nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
    weight, bias, *running, _ = (t.npu() for t in layer.state_dict().values())
    (y := layer(x.requires_grad_())).backward(grad)

    parts, grads = x.detach().npu().split([2, 5]), grad.npu().split([2, 5])
    each = [torch.batch_norm_stats(part, layer.eps) for part in parts]
    rows, counts = map(torch.stack, zip(*each, strict=True)), torch.tensor([8.0, 20]).npu()
    joined = torch.batch_norm_gather_stats_with_counts(
        parts[0], *rows, *running, layer.momentum, layer.eps, counts
    )
    got = torch.cat([torch.batch_norm_elemt(t, weight, bias, *joined, layer.eps) for t in parts])
    pairs = list(zip(grads, parts, strict=True))
    each = [torch.batch_norm_backward_reduce(*t, *joined, weight, True, True, True) for t in pairs]
    sums = list(map(sum, zip(*each, strict=True)))
    rest = *joined, weight, *sums[:2], counts.int()
    of_x = torch.cat([torch.batch_norm_backward_elemt(*pair, *rest) for pair in pairs])
    assert_close(
        [got, *running, of_x, *sums[2:]],
        [y, layer.running_mean, layer.running_var, x.grad, layer.weight.grad, layer.bias.grad],
        check_device=False,
    )


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_sampling_a_volume(padding):
    def results(*inputs):
        y = nn.functional.grid_sample(*inputs, padding_mode=padding, align_corners=False)
        return y, *torch.autograd.grad(y.square().sum(), inputs)

    x, grid = (torch.randn(2, 3, 4, 5, 3, dtype=torch.float64, requires_grad=True) for _ in "xg")
    assert_close(results(x.npu(), grid.npu()), results(x, grid), check_device=False)


def test_the_cpus_attention_operator_gives_its_log_sums():
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    operands, mask = torch.randn(3, 2, 2, 4, 8), torch.randn(4, 4)
    mask[1] = -torch.inf
    got = attend(*operands.npu(), attn_mask=mask.npu()), attend(*operands.npu(), is_causal=True)
    wanted = attend(*operands, attn_mask=mask), attend(*operands, is_causal=True)
    assert_close(got, wanted, check_device=False)


def test_lu_of_a_matrix_wider_than_a_panel_and_of_a_singular_one():
    for shape in ((300, 280), (270, 300)):
        a = torch.randn(shape, dtype=torch.float64)
        assert_close(torch.linalg.lu_factor(a.npu()), torch.linalg.lu_factor(a), check_device=False)
    assert torch.linalg.lu_factor_ex(torch.ones(3, 3).npu()).info.item() == 2
    with pytest.raises(RuntimeError, match=r"U\[2,2\] is zero"):
        torch.linalg.lu_factor(torch.ones(3, 3).npu())
    with pytest.raises(ValueError, match="pivot"):
        torch.lu_unpack(torch.ones(2, 2).npu(), torch.tensor([3, 1]).int().npu())[0].cpu()


def test_max_pooling_trains_through_pytorchs_own_node():
    for _ in range(5):  # the later calls are remembered
        x = torch.randn(1, 2, 4, 4, requires_grad=True)
        got, wanted = nn.MaxPool2d(2)(x.npu()), nn.MaxPool2d(2)(x)
        assert got.grad_fn.name() == "MaxPool2DBackward0"
        assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, wanted)))


@pytest.mark.parametrize("name", ["empty_like", "zeros_like", "rand_like"])
def test_pinning_a_tensor_like_another(name):
    like = getattr(torch, name)

    class Overriding(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, *_, **__):
            return "its own" if func is like else NotImplemented

    class ImportedEarlier(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, *_, **__):
            return (
                "its own" if func is getattr(torch._C._VariableFunctions, name) else NotImplemented
            )

    x = torch.ones(2)
    assert like(x, pin_memory=True).is_pinned() and not like(x).is_pinned()
    assert like(x.npu(), device="cpu", pin_memory=True).is_pinned()
    assert like(x.as_subclass(Overriding)) == like(x.as_subclass(ImportedEarlier)) == "its own"


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_max_pooling_in_forward_mode():
    x, change = torch.randn(2, 1, 2, 4, 4)
    got = torch.func.jvp(nn.MaxPool2d(2), (x.npu(),), (change.npu(),))
    assert_close(got, torch.func.jvp(nn.MaxPool2d(2), (x,), (change,)), check_device=False)
