"""16-bit operators are as close to float64 as the CPU's are. `rounding.py` runs all of OpInfo."""

import pytest
import torch
import torch.nn.functional as F

import opwire.torch  # noqa: F401
from tests.torch_device.accuracy import error, is_as_accurate

pytestmark = [pytest.mark.usefixtures("remote"), pytest.mark.filterwarnings("ignore")]

HALVES = [torch.float16, torch.bfloat16]

# Of x, y and z, which are 24 by 24, and of `ids`, which repeat.
EXPRESSIONS = [
    "torch.addmm(z, x, y, alpha=0.3, beta=-1.7)",
    "torch.addmm(z[0], x, y)",
    "torch.baddbmm(z, x[None], y[None], alpha=0.125)",
    "torch.addbmm(z, x.view(24, 24, 1), y.view(24, 1, 24), beta=0.3)",
    "torch.addmv(z[0], x, y[0], alpha=0.3)",
    "torch.addr(z, x[0], y[0], alpha=0.3)",
    "F.linear(x, y, z[0])",
    "F.linear(x.view(2, 12, 24), y, z[:12])",
    "x * 0.1",
    "x * 0.5",
    "x / 257",
    "x // 0.1",
    "x // torch.tensor(-5.4)",
    "x.div(0.1, rounding_mode='floor')",
    "x.div(0.1, rounding_mode='trunc')",
    "x.div(y, rounding_mode='trunc')",
    "x.add(y, alpha=0.3)",
    "x.addcmul(y, z, value=0.3)",
    "x.addcdiv(y, z, value=0.3)",
    "x.lerp(y, 0.3)",
    "x.index_add(0, ids, y, alpha=0.3)",
    "x.scatter_reduce(0, ids[:, None].expand(24, 24), y, 'mean')",
    "F.embedding_bag(ids.view(3, 8), x, mode='mean')",
    "F.embedding_bag(ids.view(3, 8), x, mode='sum', per_sample_weights=y[:3, :8])",
    "F.softshrink(x, 0.1)",
    "F.threshold(x, 0.1, 0.3)",
    "F.silu(x)",
    "F.gelu(x)",
    "F.mish(x)",
    "F.avg_pool2d(x[None], 3, divisor_override=7)",
    "F.pad(x[None], (9, 9, 9, 9), 'replicate')",
    "F.pad(x[None], (20, 20, 20, 20), 'reflect')",
    "F.binary_cross_entropy((x / 16).abs(), (y > 0).to(x), reduction='none')",
    "F.linear_cross_entropy(x, y, ids, options=torch.nn.LinearCrossEntropyOptions())",
    "F.nll_loss(x, ids, y[0].abs().detach(), ignore_index=2)",
    "F.nll_loss(x.view(1, 24, 4, 6), ids.view(1, 4, 6), y[0].abs().detach(), ignore_index=2)",
    "F.nll_loss(x[0], ids[1], reduction='sum')",
    "F.layer_norm(x, (24,), y[0], z[0])",
    "torch.ops.aten.native_dropout_backward(x, y > 0, 1 / 0.9)",
]


def values_and_gradients(expression, operands, device, dtype):
    x, y, z, weights = (t.to(device, dtype).requires_grad_() for t in operands)
    names = {"x": x, "y": y, "z": z, "ids": torch.arange(24, device=device) % 5}
    result = eval(expression, {"torch": torch, "F": F, **names})
    gradients = ()
    if "//" not in expression:  # which has no derivative
        weights = weights.flatten().repeat(8)[: result.numel()].view(result.shape)
        gradients = torch.autograd.grad(result, (x, y, z), weights, materialize_grads=True)
    return [t.detach().cpu() for t in (result, *gradients)]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_no_less_accurate_than_the_cpu(expression):
    for dtype in HALVES:
        operands = (2 * torch.randn(4, 24, 24, generator=torch.manual_seed(0))).to(dtype)
        exact, ours, theirs = (
            values_and_gradients(expression, operands, *where)
            for where in (("cpu", torch.float64), ("npu", dtype), ("cpu", dtype))
        )
        for right, on_device, on_cpu in zip(exact, ours, theirs, strict=True):
            assert on_device.dtype is dtype
            assert is_as_accurate(error(on_device, right, dtype), error(on_cpu, right, dtype))


@pytest.mark.parametrize(
    ("dtype", "expression", "expected"),
    [
        (torch.float16, "torch.baddbmm(t(0), t(300)[None], t(300)[None], alpha=0.125)", 11248),
        (torch.float16, "torch.addmm(t(-60000), t(300), t(300))", 30000),
        (torch.float16, "torch.addr(t(-60000), t(300)[0], t(300)[0], out=t(0))", 30000),
        (torch.float16, "F.linear(t(300), t(300), t(-60000)[0])", 30000),
        (torch.float16, "t(70.1875).div(-5.4, rounding_mode='floor')", -13),
        (torch.float16, "t(60000).histc(2, -60000, 60000)[1]", 1),
        (torch.bfloat16, "t(256) // 257", 0),
        (torch.bfloat16, "t(256).floor_divide_(257)", 0),
        (torch.bfloat16, "t(256).div(257, rounding_mode='trunc')", 0),
    ],
)
def test_no_step_rounds_or_overflows_before_the_last(dtype, expression, expected):
    def t(value):
        return torch.full((1, 1), value, dtype=dtype, device="npu")

    assert eval(expression, {"torch": torch, "F": F, "t": t}).item() == expected


@pytest.mark.parametrize("shape", [(2**16,), (1, 256, 256)])
def test_a_mean_loss_takes_more_targets_than_float16_can_count(shape):
    x = torch.full((shape[0], 1, *shape[1:]), -10.0, dtype=torch.float16).npu().requires_grad_()
    loss = F.nll_loss(x, torch.zeros(shape, dtype=torch.int64).npu())
    loss.backward()
    assert loss.item() == 10
    assert x.grad.unique().tolist() == [-(2**-16)]


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.int8, torch.uint8])
def test_comparisons_with_numbers_match_the_cpu(dtype):
    numbers = [257, 2049, 200, -1, 0.1, -5.4, 1e-9, 70000.5]
    x = torch.tensor([0, 1, 256, 2048, 60000, *numbers]).to(dtype)
    for number in numbers:
        for compare in (torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge, torch.isin):
            assert compare(x.npu(), number).tolist() == compare(x, number).tolist()
        for among in (x, x[-8:]):
            assert torch.isin(number, among.npu()).item() == torch.isin(number, among).item()


@pytest.mark.parametrize("dtype", HALVES)
def test_draws_keep_inside_their_bounds(dtype):
    x = torch.empty(50000, dtype=dtype, device="npu")
    torch.manual_seed(0)
    for low, high in ((0, 4104), (-4099, -4000), (4097, 4200)):
        drawn = x.random_(low, high).double()
        assert low <= drawn.min() < drawn.max() < high
    for low, high in ((0, 1), (0.1, 0.3), (-5.4, 257)):
        drawn = x.uniform_(low, high).double()
        assert low <= drawn.min() < drawn.max() < high
    assert x.geometric_(0.5).min() == 1
    shares = torch._sample_dirichlet(x.view(-1, 2).fill_(0.01))
    assert 0 < shares.min() < shares.max() < 1
    with pytest.raises(RuntimeError, match="no number between"):
        x.random_(4097, 4099)
    with pytest.raises(RuntimeError, match="holds the integers only up to"):
        torch.randperm(3000, dtype=dtype, device="npu")


def test_a_compiled_linear_rounds_once_too():
    layer = torch.nn.Linear(64, 128, dtype=torch.float16).npu().requires_grad_(False)
    layer.weight.fill_(30), layer.bias.fill_(-60000)
    compiled = torch.compile(lambda x: layer(x).relu(), backend="opwire")
    for _ in range(3):  # the last finds the weight packed
        assert compiled(torch.full((2, 64), 50.0).half().npu()).unique().tolist() == [36000]
