"""8-bit floats on the device, against the CPU."""

import io
import math

import pytest
import torch

import opwire.torch  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("remote"),
    pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2]),
]

VALUES = [0.0, -0.0, 0.3, -1.0625, 1e-3, 448, 465, -1e3, 61440, math.inf, -math.inf, math.nan]


def assert_same_on_both(function, x):
    actual, expected = function(x.npu()).cpu(), function(x.clone())
    assert actual.dtype == expected.dtype
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("wide", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_conversions(dtype, wide):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    assert_same_on_both(lambda x: x.to(wide), every)
    assert_same_on_both(lambda x: torch.empty_like(x, dtype=wide).copy_(x), every)
    values = torch.tensor(VALUES, dtype=wide)
    assert_same_on_both(lambda x: x.to(dtype), values)
    assert_same_on_both(lambda x: torch.empty_like(x, dtype=dtype).copy_(values), values)
    assert_same_on_both(lambda x: torch.neg(x).to(dtype).to(torch.float8_e4m3fn), values)


def test_moves(dtype):
    def assigned(x):
        x[0], x[1, 1] = x[2], 1.5
        x[torch.tensor([3])] = x[2].clone()
        return x

    for function in (
        assigned,
        lambda x: x.T.contiguous()[1:],
        lambda x: x.view(torch.uint8),
        lambda x: torch.cat([x, x], 1),
        lambda x: x[torch.tensor([3, 0])],
        lambda x: torch.full_like(x, 3.1),
        torch.zeros_like,
    ):
        assert_same_on_both(function, torch.tensor(VALUES).reshape(4, 3).to(dtype))


def test_a_layer_with_stored_weights_trains_prints_and_saves(dtype):
    weight = torch.tensor([[0.5, -2.0]]).to(dtype).npu()
    x = torch.ones(2, device="npu", requires_grad=True)
    (weight.to(x.dtype) @ x).backward()
    assert x.grad.tolist() == [0.5, -2]
    assert (weight[0, 0].item(), "-2.0000" in str(weight)) == (0.5, True)
    torch.save(weight, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert (loaded.dtype, loaded.device, loaded.tolist()) == (dtype, weight.device, [[0.5, -2]])


def test_arithmetic_is_refused(dtype):
    x = torch.ones(2, device="npu").to(dtype)
    for compute in (x.sum, x.exp, lambda: x * 2, lambda: x @ x, lambda: x + x.float()):
        with pytest.raises(RuntimeError, match=r"only for storage|Promotion for Float8"):
            compute()
