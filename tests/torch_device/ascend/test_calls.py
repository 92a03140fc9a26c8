"""Calls that programs for Ascend make, against the CPU in a form that it accepts."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import opwire.torch  # noqa: F401
from opwire import torch_npu

pytestmark = pytest.mark.usefixtures("remote")

aten = torch.ops.aten


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def with_gradients(function, inputs, device, dtype):
    leaves = [x.detach().to(device, dtype).requires_grad_() for x in inputs]
    result = function(*leaves)
    return [x.cpu() for x in (result.detach(), *torch.autograd.grad(result.sum(), leaves))]


@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 4), (2, 3, 2, 2)])
@pytest.mark.parametrize("loss", [F.nll_loss, F.cross_entropy])
def test_targets_may_be_int32(loss, shape):
    x, weight = normal(*shape), normal(3).abs()
    target = x.argmin(1)
    assert_close(
        with_gradients(lambda x: loss(x, target.int().npu(), weight.npu()), [x], "npu", x.dtype),
        with_gradients(lambda x: loss(x, target, weight), [x], "cpu", x.dtype),
    )


def test_one_hot_keeps_the_dtype_of_its_integers():
    ids = torch.tensor([2, 0], dtype=torch.int32, device="npu")
    assert_close(F.one_hot(ids).cpu(), torch.tensor([[0, 0, 1], [1, 0, 0]]).int())
    assert F.one_hot(ids.long(), 4).dtype is torch.int64
    with pytest.raises(RuntimeError, match="expected integers"):
        F.one_hot(ids.float())


def test_the_older_aminmax():
    x = normal(3, 4)
    assert_close([y.cpu() for y in torch._aminmax(x.npu())], [x.min(), x.max()])
    assert_close(
        [y.cpu() for y in torch._aminmax(x.npu(), 1, True)], x.aminmax(dim=1, keepdim=True)
    )


def test_a_triangular_solve_widens_a_16_bit_right_side():
    a, b = normal(3, 3) + 3 * torch.eye(3), normal(3, 2).half()
    found = torch.linalg.solve_triangular(a.npu(), b.npu(), upper=True)
    assert_close(found.cpu(), torch.linalg.solve(a.triu(), b.float()))


def test_add_relu():
    x, y = normal(3, 4), normal(4)
    expected = (x + 3 * y).relu()
    assert_close(torch._add_relu(x.npu(), y.npu(), alpha=3).cpu(), expected)
    assert_close(torch._add_relu_(x.npu(), y.npu(), alpha=3).cpu(), expected)
    assert_close(torch._add_relu(x.npu(), y.npu(), alpha=3, out=x.npu()).cpu(), expected)
    assert_close(torch._add_relu(x.npu(), 0.5).cpu(), (x + 0.5).relu())


@pytest.mark.parametrize(
    ("name", "rank", "geometry"),
    [
        ("_slow_conv2d_forward", 2, ([2, 1], [1, 0])),
        ("slow_conv3d_forward", 3, ([1, 2, 1], [1, 0, 1])),
        ("slow_conv_dilated2d", 2, ([1, 2], [1, 0], [2, 1])),
        ("slow_conv_dilated3d", 3, ()),
        ("slow_conv_transpose2d", 2, ([2, 3], [1, 0], [1, 2], [1, 2])),
        ("slow_conv_transpose3d", 3, ([2, 1, 1],)),
    ],
)
def test_a_convolution_that_names_its_algorithm(name, rank, geometry):
    def convolve(x, weight, bias):
        return getattr(aten, name)(x, weight, [2] * rank, bias, *geometry)

    inputs = normal(2, 3, *[4] * rank), normal(3, 3, *[2] * rank), normal(3)
    assert_close(*(with_gradients(convolve, inputs, x, torch.float64) for x in ("npu", "cpu")))


def test_the_convolutions_of_other_libraries():
    x, weight = normal(2, 3, 4, 4), normal(3, 3, 2, 2)
    found = torch._nnpack_spatial_convolution(x.npu(), weight.npu(), None, [1, 0])
    assert_close(found.cpu(), F.conv2d(x, weight, padding=(1, 0)))
    found = aten._conv_depthwise2d(
        x.npu(), weight[:, :1].npu(), [2, 2], None, [1, 2], [0, 0], [1, 1]
    )
    assert_close(found.cpu(), F.conv2d(x, weight[:, :1], stride=(1, 2), groups=3))


def test_a_16_bit_loss_with_logits_is_rounded_once():
    def loss(x):
        target = (x.flip(0) > 0).to(x.dtype)
        return F.binary_cross_entropy_with_logits(x, target, pos_weight=x.abs(), reduction="none")

    x = (4 * normal(8, 16)).half()
    assert_close(loss(x.npu()).cpu(), loss(x.double()).half(), rtol=2**-10, atol=1e-5)


def test_16_bit_distances_and_their_gradients_are_rounded_once():
    inputs, distances = (normal(8, 16).half(), normal(5, 16).half()), partial(torch.cdist, p=1.5)
    exact = with_gradients(distances, inputs, "cpu", torch.float64)
    found = with_gradients(distances, inputs, "npu", torch.float16)
    assert_close(found, [x.half() for x in exact], rtol=2**-10, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("window", [torch.hann_window, torch.hamming_window, torch.blackman_window])
def test_a_window_is_rounded_once(window, dtype):
    for arguments in [(0,), (1,), (1, False), (40,), (41, False)]:
        exact = window(*arguments, dtype=torch.float64).to(dtype)
        found = window(*arguments, dtype=dtype, device="npu").cpu()
        assert_close(found, exact, rtol=torch.finfo(dtype).eps, atol=1e-15)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + x.T,
        lambda x: x.int().add_(x),
        lambda x: x.sum(2),
    ],
)
def test_common_mistakes_are_told_in_pytorchs_words(mistake):
    with pytest.raises((RuntimeError, IndexError)) as theirs:
        mistake(torch.ones(2, 3))
    with pytest.raises(RuntimeError) as ours:
        mistake(torch.ones(2, 3, device="npu"))
    assert isinstance(ours.value, theirs.type)
    assert str(theirs.value) in str(ours.value)


def test_the_sums_of_two_ranks_update_a_batch_norm():
    x = normal(6, 3, 4)
    rows = [torch_npu.batch_norm_reduce(part.npu(), 1e-5) for part in x.split([2, 4])]
    running = torch.zeros(3, device="npu"), torch.ones(3, device="npu")
    sums, counts = map(torch.stack, zip(*rows, strict=True)), torch.tensor([8, 16]).npu()
    torch_npu.batch_norm_gather_stats_update(x.npu(), *sums, *running, 0.25, 1e-5, counts)
    variance, mean = torch.var_mean(x, (0, 2), correction=0)
    assert_close([x.cpu() for x in running], [mean / 4, 0.75 + variance / 4])


@pytest.mark.parametrize("keeps_logits", [False, True])
def test_the_fused_steps_of_a_loss_make_up_cross_entropy(keeps_logits):
    x, weight, target = normal(11, 4), normal(6, 4), torch.arange(11) % 6
    layer = x.npu(), weight.npu()
    peaks, totals, picked, *targets, logits = torch_npu.npu_fused_linear_online_max_sum(
        *layer, target.npu(), 0, 5, keeps_logits
    )
    losses, softmax = torch.ops.npu.npu_fused_cross_entropy_loss_with_max_sum(
        peaks, totals, picked, vocab_parallel_logits=logits
    )
    assert (softmax is not None) == keeps_logits
    grads = torch_npu.npu_fused_linear_cross_entropy_loss_with_max_sum_backward(
        torch.ones_like(losses), *layer, *targets, 0.0, peaks, totals, softmax
    )
    expected = with_gradients(
        lambda x, w: F.cross_entropy(x @ w.T, target, reduction="none"), (x, weight), "cpu", x.dtype
    )
    assert_close([x.cpu() for x in (losses, *grads)], expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_float32_lstm_cell_takes_a_16_bit_input(dtype):
    torch.manual_seed(0)
    cell, x = torch.nn.LSTMCell(4, 3), normal(2, 4).to(dtype)
    expected = [y.to(dtype) for y in cell(x.float())]
    assert_close([y.cpu() for y in cell.npu()(x.npu())], expected)


def test_addmv_of_booleans_is_logical_until_it_is_scaled():
    rows = [[True, True], [False, True], [False, False], [False, False]]
    operands = [torch.tensor(x).npu() for x in ([True, False, True, False], rows, [True, True])]
    assert torch.addmv(*operands).tolist() == [True, True, True, False]
    assert torch.addmv(*operands, beta=3, alpha=2).tolist() == [5, 2, 3, 0]


def test_renorm_with_p_zero_counts_elements():
    x = torch.tensor([[4.0, 0, -8], [0, 3, 0]])
    assert_close(x.npu().renorm(0, 0, 1).cpu(), x / torch.tensor([[2], [1]]))
    with pytest.raises(RuntimeError, match="expected floating-point"):
        x.long().npu().renorm(0, 0, 1)


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_float32_lstm_takes_a_half_input_through_the_function(is_packed):
    lstm, x, state = torch.nn.LSTM(2, 3), normal(3, 2, 2).half(), normal(1, 2, 3).half()

    def run(x, state, weights):
        tokens = (x.flatten(0, 1)[:5], torch.tensor([2, 2, 1])) if is_packed else (x,)
        return torch.lstm(
            *tokens, (state, state), weights, True, 1, 0.0, False, False, *[False][is_packed:]
        )

    expected = run(x.float(), state.float(), list(lstm.parameters()))
    found = run(x.npu(), state.npu(), [w.npu() for w in lstm.parameters()])
    assert_close([y.cpu() for y in found], [y.half() for y in expected])


def test_the_gradient_of_a_half_logistic_loss_is_rounded_once():
    x, target = (normal(64) * 4).half(), (normal(64) > 0).half()

    def loss(x):
        return F.binary_cross_entropy_with_logits(x, target.to(x))

    found, exact = (
        with_gradients(loss, [x], "npu", x.dtype),
        with_gradients(loss, [x], "cpu", torch.float64),
    )
    assert_close(found[1], exact[1].half(), rtol=1e-3, atol=1e-7)


def test_a_grids_gradient_does_not_see_an_images_mean():
    image, grid = normal(1, 8, 4, 4) + 1000, normal(1, 3, 3, 2).tanh() / 2

    def sampled(grid):
        return F.grid_sample(image.to(grid), grid, align_corners=True)

    found, exact = (
        with_gradients(sampled, [grid], *x) for x in (("npu", grid.dtype), ("cpu", torch.float64))
    )
    assert_close(found[1], exact[1].float(), rtol=1e-5, atol=1e-5)


def test_a_half_matrix_may_meet_a_float32_one():
    x, y = normal(2, 3).bfloat16(), normal(3, 4)
    assert_close((x.npu() @ y.npu()).cpu(), (x.float() @ y).bfloat16())
    assert_close((y.T.npu() @ x.T.npu()).cpu(), y.T @ x.T.float())
    with pytest.raises(RuntimeError, match="dtype"):
        x.npu() @ y.half().npu()
