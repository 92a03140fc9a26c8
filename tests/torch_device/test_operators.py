"""PyTorch's operators on the device, against the CPU."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import opwire
from opwire.torch import from_opwire, to_opwire

pytestmark = pytest.mark.usefixtures("remote")


def same_on_both(function, **tolerances):
    results = []
    for device in ("npu", "cpu"):
        torch.manual_seed(0)
        results.append(function(device))
    torch.testing.assert_close(*results, check_device=False, equal_nan=True, **tolerances)


def test_opwire_alone_does_not_load_pytorch():
    code = "import sys, opwire; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_conversions_share_memory():
    ours = opwire.zeros((2, 3), opwire.float32)
    theirs = from_opwire(ours[:, 1:])
    theirs += 1
    to_opwire(theirs.t())[0, 1] = 5
    np.testing.assert_array_equal(ours.numpy(), [[0, 1, 1], [0, 5, 1]])
    assert from_opwire(ours[::-1]).tolist() == [[0, 5, 1], [0, 1, 1]]


def test_writes_reach_every_view_and_no_copy():
    def run(device):
        x = torch.arange(24.0, device=device).view(2, 3, 4)
        column, bits, kept = x[:, :, 1], x.view(torch.int32), torch.empty_like(x).copy_(x)
        column.t().mul_(-2)
        x[0, [2, 0]] = 7.0
        x[x > 20] = 0.5
        bits[1, 0] += 1
        pairs = torch.view_as_complex(x.view(12, 2))
        pairs.conj()[3] = 1 + 2j
        return x, column, kept, pairs.conj().imag, x.unfold(2, 2, 2).sum(-1)

    same_on_both(run)


def test_out_is_resized_and_a_grown_storage_keeps_its_views():
    def run(device):
        x, out = torch.arange(4.0, device=device), torch.empty(0, device=device)
        torch.add(x, 1, out=out)
        head = x[:2]
        x.resize_(6)[1:] = 9
        return out, head, x

    same_on_both(run)


def test_promotion_and_strides_are_pytorchs():
    def run(device):
        whole = torch.arange(6, dtype=torch.int32).view(2, 3).to(device)
        image = torch.rand(2, 3, 4, 5).to(device, memory_format=torch.channels_last)
        results = [
            whole / 2,
            whole.t() * 0.5,
            whole + torch.tensor(1),
            whole.half() * torch.tensor(2.0, dtype=torch.float64),
            whole.half() / 64 * 65536.0,
            whole.byte() - 3,
            whole.sum(0),
            image.relu() + image,
            F.conv2d(image, image[:, :, :2, :2]),
        ]
        return results, [x.stride() for x in results]

    same_on_both(run)


def test_printing():
    assert repr(torch.tensor([1.5, -2]).npu()) == "tensor([ 1.5000, -2.0000], device='npu:0')"
    assert "1999], device='npu:0')" in repr(torch.arange(2000, device="npu"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + torch.ones(3), RuntimeError, "same device"),
        (lambda x: torch.ones(3).add_(x), RuntimeError, "same device"),
        (lambda x: x.to("npu:1"), RuntimeError, "npu:1 does not exist"),
        (lambda x: x.as_strided((4,), (1,)), RuntimeError, "out of bounds"),
        (lambda x: x.long().add_(0.5), RuntimeError, "can't be cast"),
        (lambda x: x.add_(x[:, None]), RuntimeError, "broadcast shape"),
        (lambda x: x.expand(2, 3).add_(1), RuntimeError, "more than once"),
        (lambda x: x[None] @ x[None], RuntimeError, "aten.mm"),
        (lambda x: x[x.long() + 2].cpu(), IndexError, "3"),
        (lambda x: F.embedding(x.long(), x[None]).cpu(), IndexError, "queued at.*test_operators"),
        (lambda x: torch.special.airy_ai(x), NotImplementedError, "aten.special_airy_ai"),
    ],
)
def test_bad_calls_raise_and_leave_the_device_usable(call, error, message):
    x = torch.ones(3, device="npu")
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tangent_is_refused_rather_than_dropped():
    x = torch.eye(2, device="npu")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        torch.linalg.det(forward_ad.make_dual(x, x))


LAYERS = {
    "convolutions": lambda: nn.Sequential(
        nn.Conv1d(4, 6, 3, groups=2),
        nn.BatchNorm1d(6),
        nn.GELU(),
        nn.MaxPool1d(2),
        nn.ConvTranspose1d(6, 4, 3, 2),
        nn.GroupNorm(2, 4),
        nn.Upsample(scale_factor=1.5, mode="linear"),
    ),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True),
    "lstm": lambda: nn.LSTM(8, 5, bidirectional=True),
    "gru": lambda: nn.GRU(8, 5, 2),
}


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_layers_train_and_infer(make):
    def run(device):
        layer, x = make().to(device), torch.randn(3, 4, 8).to(device).requires_grad_()
        y = layer(x)
        (y[0] if isinstance(y, tuple) else y).sin().sum().backward()
        with torch.inference_mode():
            inferred = layer.eval()(x)
        return y, inferred, x.grad, [p.grad for p in layer.parameters()], layer.state_dict()

    same_on_both(run, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("route", ["fused", "foreach"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {"weight_decay": 0.1}),
        (torch.optim.AdamW, {"amsgrad": True, "maximize": True}),
        (torch.optim.Adam, {"weight_decay": 0.1}),
        (torch.optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1, "maximize": True}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ],
)
def test_optimizers(kind, options, route):
    def run(device):
        layer, x = nn.Linear(4, 3).to(device), torch.randn(5, 4).to(device)
        optimizer = kind(layer.parameters(), lr=0.05, **options, **{route: True})
        for _ in range(4):
            optimizer.zero_grad()
            layer(x).square().mean().backward()
            nn.utils.clip_grad_norm_(layer.parameters(), 0.5)
            optimizer.step()
        return layer.state_dict()

    same_on_both(run)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaled_step_that_overflows_is_skipped(fused):
    def run(device):
        weight = nn.Parameter(torch.ones(3, device=device))
        optimizer = torch.optim.AdamW([weight], lr=0.1, fused=fused)
        scaler, seen = torch.amp.GradScaler(device, growth_interval=2), []
        for factor in (1, float("inf"), 2, 3):
            optimizer.zero_grad()
            scaler.scale(weight.square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            seen.append((weight.detach().clone(), scaler.get_scale()))
        return seen

    same_on_both(run)


def test_autocast():
    layer, x = nn.Linear(8, 4), torch.randn(3, 8)
    with torch.autocast("npu", torch.bfloat16):
        moved = copy.deepcopy(layer).npu()
        y = moved(x.npu())
        weights = y.softmax(-1)
    weights[:, 0].sum().backward()
    assert (y.dtype, weights.dtype) == (torch.bfloat16, torch.float32)
    assert moved.weight.grad.dtype is torch.float32
    torch.testing.assert_close(y.float().cpu(), layer(x), rtol=0, atol=0.03)


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (torch.rand_like, 0.5, 12**-0.5),
        (torch.randn_like, 0, 1),
        (lambda x: torch.randint_like(x, 2, 6), 3.5, 1.25**0.5),
        (lambda x: torch.normal(x * 3, 2.0), 3, 2),
        (lambda x: torch.bernoulli(x * 0.2), 0.2, 0.4),
        (lambda x: x.clone().exponential_(2), 0.5, 0.5),
        (lambda x: F.dropout(x, 0.2), 1, 0.5),
        (lambda x: torch.multinomial(x[:2], len(x), True), 0.5, 0.5),
        (lambda x: torch.randperm(len(x), device=x.device) / len(x), 0.5, 12**-0.5),
        (lambda x: nn.init.trunc_normal_(x.clone(), a=-9, b=9), 0, 1),
    ],
)
def test_random_operators_follow_the_seed_and_their_distributions(draw, mean, deviation):
    ones = torch.ones(40_000, device="npu")
    torch.manual_seed(1)
    first, second = draw(ones), draw(ones)
    torch.manual_seed(1)
    assert torch.equal(first, draw(ones))
    assert not torch.equal(first, second)
    values = first.cpu().double()
    assert [values.mean(), values.std()] == pytest.approx([mean, deviation], abs=0.03 * deviation)


@pytest.mark.parametrize("distances", [lambda x: torch.cdist(x, x, 1), torch.pdist])
def test_distances_hold_few_differences_at_once(distances):
    x = torch.randn(500, 400, generator=torch.Generator().manual_seed(0))
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    torch.testing.assert_close(distances(x.to("npu")).cpu(), distances(x), rtol=1e-5, atol=0)
    assert torch.npu.max_memory_allocated() - before < 100 * 2**20


def test_counting_many_booleans():
    x = torch.randn(300, 701, generator=torch.Generator().manual_seed(0)).relu()
    for count in (torch.count_nonzero, lambda x: (x > 1).sum(0), lambda x: x.bool().prod(1)):
        torch.testing.assert_close(count(x.to("npu")).cpu(), count(x))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_multilabel_margin_loss_holds_no_pairs_of_classes(reduction):
    def run(device):
        x = torch.randn(8, 3000, dtype=torch.float64).to(device).requires_grad_()
        labels = torch.randint(3000, (8, 3000))
        labels[range(7), [0, 1, 2, 30, 500, 2000, 2999]] = -1
        loss = F.multilabel_margin_loss(x, labels.to(device), reduction=reduction)
        return loss, torch.autograd.grad(loss.sum(), x)

    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    same_on_both(run)
    assert torch.npu.max_memory_allocated() - before < 8 * 2**20


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_frexp_at_the_ends_of_the_range(dtype):
    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny * limits.eps, limits.tiny * 0.75, limits.tiny, 1, 3, limits.max]
    x = torch.tensor([*sizes, torch.inf, torch.nan], dtype=dtype)
    same_on_both(lambda device: torch.cat([x, -x]).to(device).frexp(), rtol=0, atol=0)


@pytest.mark.parametrize("channels", [2, 20])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_in_either_layout(channels, padding):
    def run(device):
        x, grid = (
            torch.randn(shape, dtype=torch.float64).to(device).requires_grad_()
            for shape in ((2, channels, 5, 7), (2, 6, 4, 2))
        )
        y = F.grid_sample(x, grid, padding_mode=padding, align_corners=False)
        return y.view(-1), torch.autograd.grad(y.square().sum(), (x, grid))

    same_on_both(run)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", ["border", "reflection"])
def test_grid_sample_has_no_slope_on_an_edge(padding, corners):
    def run(device):
        x, steps = torch.randn(1, 2, 4, 8).to(device), torch.arange(-24, 25) / 8
        grid = torch.cartesian_prod(steps, steps)[None, None].to(device).requires_grad_()

        def total(grid):
            return F.grid_sample(x, grid, padding_mode=padding, align_corners=corners).sum()

        return torch.autograd.grad(total(grid), grid), torch.func.grad(total)(grid)

    same_on_both(run)


def test_cholesky_inverse_refuses_a_singular_factor():
    with pytest.raises(opwire.OpwireError, match="ingular"):
        torch.cholesky_inverse(torch.tensor([[1.0, 0], [2, 0]], device="npu")).cpu()


def test_ctc_loss_with_lengths_in_tensors_under_torch_func():
    def run(device):
        x, labels = torch.randn(5, 2, 3).to(device), torch.tensor([[1, 2], [2, 0]], device=device)
        lengths = torch.tensor([[5, 3], [2, 1]], device=device)
        return torch.func.grad(lambda x: F.ctc_loss(x.log_softmax(2), labels, *lengths))(x)

    same_on_both(run)
