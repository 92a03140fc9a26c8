"""Numbers that do not fit, outputs that are views, and other corners of the operators."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opwire.torch  # noqa: F401
from tests.torch_device.test_operators import same_on_both

pytestmark = [pytest.mark.usefixtures("remote"), pytest.mark.filterwarnings("ignore")]


def evaluated(expression, **names):
    return eval(expression, {"torch": torch, "F": F, **names})


@pytest.mark.parametrize(
    "fill",
    [
        "torch.arange(4, out=out)",
        "torch.arange(1, 5, out=out)",
        "torch.range(1, 4, out=out)",
        "torch.linspace(1, 4, 4, out=out)",
        "torch.linspace(torch.tensor(1), torch.tensor(4), 4, out=out)",
        "torch.logspace(0, 3, 4, base=-2, out=out)",
        "torch.eye(2, out=out)",
        "torch.full((2, 2), 3.0, out=out)",
    ],
)
def test_a_factory_writes_only_its_output_view(fill):
    def run(device):
        whole = torch.zeros(2, 3, device=device)
        return evaluated(fill, out=whole[:, 1:]), whole

    same_on_both(run)


@pytest.mark.parametrize(
    ("dtype", "expression", "expected"),
    [
        (torch.int8, "x.clamp(0, 255)", [0, 5, 100]),
        (torch.int8, "x.clamp_(-200, 50)", [0, 5, 50]),
        (torch.int8, "x.clamp_max(2**40)", [0, 5, 100]),
        (torch.int8, "x.clamp(max=torch.tensor(255).npu())", [0, 5, 100]),
        (torch.int8, "F.hardtanh(x, -300, 300)", [0, 5, 100]),
        (torch.uint8, "x.clamp_min(-1)", [0, 5, 100]),
    ],
)
def test_a_bound_beyond_the_dtype_binds_nothing(dtype, expression, expected):
    assert (
        evaluated(expression, x=torch.tensor([0, 5, 100], dtype=dtype).npu()).tolist() == expected
    )


@pytest.mark.parametrize(
    "expression",
    [
        "x.clamp(min=200)",
        "x.clamp_max_(-200)",
        "x ** 257",
        "x.add_(x, alpha=300)",
        "x.addcmul_(x, x, value=300)",
        "F.threshold(x, 257, 0)",
        "x.masked_fill(x > 0, 257)",
        "x.masked_fill_(x > 0, torch.tensor(257))",
        "x.index_fill_(0, x[:1].long(), torch.tensor(257).npu())",
        "torch.linspace(0, 257, 3, out=x)",
        "torch.randperm(200, dtype=x.dtype, device='npu')",
        "torch.searchsorted(x, x, sorter=torch.arange(2).npu())",
    ],
)
def test_what_does_not_fit_is_refused(expression):
    x = torch.tensor([0, 5, 100], dtype=torch.int8).npu()
    with pytest.raises(RuntimeError, match=r"cannot be converted|out of bounds|sorter has shape"):
        evaluated(expression, x=x)
    assert x.tolist() == [0, 5, 100]


@pytest.mark.parametrize(
    "expression",
    [
        "x[0].topk(0)",
        "torch.all(x.byte(), 0, out=x[0].bool())",
        "torch.any(x.byte(), out=x[0].bool())",
        "(x[1:].as_strided((2, 2), (2, 2)).fill_(-1), x)",
        "torch.range(0, 1, 0.25, device=x.device)",
        "torch.logspace(0.5, 3, 4, dtype=torch.int32, device=x.device)",
        "torch.searchsorted(-x, -x, sorter=x.long().flip(0))",
        *(
            f"torch.autograd.grad(F.{loss}_loss(x[:0], x.requires_grad_()[:0]), x)"
            for loss in ("mse", "huber", "smooth_l1")
        ),
        "torch.func.grad(lambda w: F.embedding(x[:2].long(), w[:, None] * 2, None, 1).sum())(x)",
        "torch.autograd.grad((x.requires_grad_() / 4).logit(-1.0).sum(), x)",
    ],
)
def test_corners_match_the_cpu(expression):
    same_on_both(lambda device: evaluated(expression, x=torch.arange(8.0, device=device)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_ldexp_is_exact_where_the_power_alone_is_out_of_range(dtype):
    limits = torch.finfo(dtype)
    x = torch.tensor([0, -3, 1e-3, limits.max, limits.tiny, math.inf], dtype=dtype)[:, None]
    powers = torch.tensor([0, 1, -1, 21, -26, 130, -160, 250, 1100, -1100, 2**20, -(2**20)])
    expected = torch.ldexp(*torch.broadcast_tensors(x, powers))
    torch.testing.assert_close(torch.ldexp(x.npu(), powers.npu()).cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("p", [0, math.inf])
def test_distances_slope_as_on_the_cpu_among_equal_gaps(p):
    def run(device):
        x = torch.tensor([[0.0, 0], [1, 1], [3, -1]], device=device, requires_grad=True)
        distances = torch.cdist(x, x.detach() + 1, p), F.pdist(x, p)
        return distances, [torch.autograd.grad(d.sum(), x) for d in distances]

    same_on_both(run)


def test_an_infinite_point_samples_the_border_or_zero():
    image = torch.tensor([[[[1.0, 2], [3, 4]]]]).npu()
    grid = torch.tensor([[[[math.inf, -math.inf], [-math.inf, math.inf]]]]).npu()
    for padding, expected in (("border", [2, 3]), ("zeros", [0, 0])):
        assert F.grid_sample(image, grid, padding_mode=padding).flatten().tolist() == expected


@pytest.mark.parametrize(("x", "target"), [(2.0, 1.0), (math.nan, 0.0), (0.5, -1.0)])
def test_binary_cross_entropy_refuses_what_is_no_probability(x, target):
    with pytest.raises(ValueError, match=r"0 (to|and) 1"):
        F.binary_cross_entropy(torch.tensor([x]).npu(), torch.tensor([target]).npu()).item()


def test_recurrent_cells_return_their_activated_gates():
    gates, state = torch.zeros(1, 4).npu(), torch.full((1, 1), 7.0).npu()
    lstm = torch.ops.aten._thnn_fused_lstm_cell(gates, gates, state)
    gru = torch.ops.aten._thnn_fused_gru_cell(gates[:, 1:], gates[:, 1:], state)
    assert lstm[2].tolist() == [[0.5, 0.5, 0, 0.5]]
    assert gru[1].tolist() == [[0.5, 0.5, 0, 7, 0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
def test_a_source_on_the_cpu_stays_resizable(dtype):
    for shape in ((), (0,), (3, 2), (70000,)):
        x = torch.ones(shape, dtype=dtype)
        copies = x.npu(), x.conj().t().npu(), torch.empty(shape, device="npu").copy_(x)
        assert x.resize_(70001).zero_().shape == (70001,)
        assert all((copy == 1).all() for copy in copies)
        assert copies[0].cpu().resize_(70001).shape == (70001,)


def test_generic_streams_and_events_are_the_devices():
    stream, start, end = torch.Stream(), torch.Event(enable_timing=True), torch.Event("npu")
    assert isinstance(stream, torch.Stream)
    assert isinstance(torch.Stream("cpu"), torch.Stream)
    start.record(stream)
    with stream:
        assert torch.accelerator.current_stream() == stream
        torch.zeros(2).npu()[torch.tensor([5]).npu() + 0]
    end.record(stream)
    with pytest.raises(IndexError):  # which only waiting can show
        stream.synchronize()
    assert stream.query()
    assert start.elapsed_time(end) > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [3, 70000])
def test_a_read_fills_just_its_target_in_any_layout(dtype, length):
    x = torch.randn(2, 5, length).to(dtype)
    moved = x.npu().permute(2, 0, 1).cpu()
    assert moved.stride() == (1, 5 * length, length)
    assert torch.equal(moved, x.permute(2, 0, 1))
    for view in (lambda t: t[1:3], lambda t: t[::2], lambda t: t.view(4, length, 5)[2:].mT):
        got, expected = torch.zeros(2, 4, 5, length, dtype=dtype)
        view(got).copy_(x.npu())
        view(expected).copy_(x)
        assert torch.equal(got, expected)


def test_a_read_needs_no_writable_array_from_dlpack(monkeypatch):
    """NumPy 2.2.0 gives none."""
    from_dlpack = np.from_dlpack

    def read_only(x):
        array = from_dlpack(x)
        array.flags.writeable = False
        return array

    monkeypatch.setattr(np, "from_dlpack", read_only)
    assert torch.arange(3, device="npu").cpu().tolist() == [0, 1, 2]
