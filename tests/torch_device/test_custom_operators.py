"""`opwire.torch_npu` on PyTorch's device tensors."""

import numpy as np
import pytest
import torch

import opwire
import opwire.torch
from opwire import torch_npu
from tests.operators.table import all_cases, convert, leaves

pytestmark = pytest.mark.usefixtures("embedded")

CASES = [
    case
    for case in all_cases()
    if (case.name or "").startswith("torch_npu.") and opwire.float32 in case.dtypes
]


def assert_on_device(got, expected, **tolerances):
    assert got.is_npu
    torch.testing.assert_close(got.cpu(), expected, **tolerances)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
@pytest.mark.parametrize("recorded", [False, True], ids=["plain", "recorded"])
def test_results_are_those_for_opwires_tensors(case, recorded):
    arrays, inputs = case.samples[0].arrays(opwire.float32), []
    recorded = recorded and "out" not in arrays[1] and "adam" not in case.name

    def on_device(array):
        inputs.append(x := opwire.torch.from_opwire(opwire.asarray(array)))
        return x.requires_grad_(recorded and x.is_floating_point()).clone()

    def call(make):
        args, kwargs = convert(arrays, np.ndarray, make)
        torch.manual_seed(0)
        return leaves(case.function(*args, **kwargs))

    results = call(on_device)
    for got, expected in zip(results, call(opwire.asarray), strict=True):
        if isinstance(expected, opwire.Tensor) and inputs:
            assert got.is_npu
            assert opwire.torch.to_opwire(got).dtype == expected.dtype
            np.testing.assert_allclose(opwire.torch.to_opwire(got), expected, 1e-5, 1e-6)
        elif inputs:
            assert got == expected
    inexact = [x for x in results if isinstance(x, torch.Tensor) and x.is_floating_point()]
    if recorded and inputs and inexact and not case.no_grad:
        sum(x.sum() for x in inexact).backward()
        assert all(x.grad.is_npu for x in inputs if x.requires_grad)


def test_gradients_match_pytorchs_own():
    torch.manual_seed(0)
    host = [torch.randn(shape, requires_grad=True) for shape in ((6, 4), (6, 6), (6,))]
    device = [x.detach().npu().requires_grad_() for x in host]

    x, weight, gamma = device
    hidden = torch.ops.npu.npu_linear(x.t()[1:], weight, bias=gamma).npu_mish()
    peak, places = torch_npu.npu_max(torch_npu.npu_rms_norm(hidden, gamma)[0], 1)
    (peak.sum() + torch_npu.npu_bmmV2(weight, weight, []).mean()).backward()

    x, weight, gamma = host
    hidden = torch.nn.functional.mish(x.t()[1:] @ weight.T + gamma)
    wanted = torch.rms_norm(hidden, (6,), gamma, 1e-6).max(1)
    (wanted.values.sum() + (weight @ weight).mean()).backward()

    assert_on_device(places, wanted.indices.int())
    for ours, theirs in zip(device, host, strict=True):
        assert_on_device(ours.grad, theirs.grad)


def test_a_missing_derivative_is_an_error_only_in_backward():
    boxes = torch.tensor([[0.0, 0, 10, 10]], device="npu", requires_grad=True)
    overlap = torch_npu.npu_iou(boxes, boxes)
    assert overlap.item() == pytest.approx(0.996, abs=1e-3)
    with pytest.raises(RuntimeError, match=r"npu_iou: .* has no derivative"):
        overlap.backward()


def test_writes_reach_views_and_return_the_tensor_itself():
    x = torch.zeros(2, 3, device="npu")
    row, version = x[1], x._version
    assert row.one_() is row
    assert x._version > version
    assert_on_device(x, torch.tensor([[0.0] * 3, [1.0] * 3]))


def test_a_write_has_a_derivative():
    leaf = torch.ones(64, device="npu", requires_grad=True)
    x = leaf * 1
    assert torch_npu._npu_dropout_inplace(x, 0.5)[0] is x
    target = torch.zeros(64, device="npu")
    torch_npu.copy_memory_(target, x).sum().backward()
    assert set(target.tolist()) == {0, 2}
    assert_on_device(leaf.grad, target.detach().cpu())
    with pytest.raises(RuntimeError, match="leaf Variable"):
        leaf.one_()
    with pytest.raises(RuntimeError, match="out= has no derivative"):
        torch_npu.npu_sort_v2(leaf, out=torch.empty(64, device="npu"))


def test_backward_refuses_changed_inputs_and_frees_what_it_kept():
    x = torch.ones(1 << 16, device="npu", requires_grad=True) * 2
    y = torch_npu.npu_silu(x).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()

    x = x.detach().requires_grad_()
    before = torch.npu.memory_allocated()
    y = torch_npu.npu_silu(x * 2).sum()
    torch.autograd.grad(y, x, retain_graph=True)
    torch.autograd.grad(y, x)
    assert torch.npu.memory_allocated() - before < x.nbytes
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_formats_stay_with_their_tensors(requires_grad):
    x = torch.rand(1, 2, 3, 4, device="npu", requires_grad=requires_grad)
    blocked = x.npu_format_cast(3)
    assert [torch_npu.get_npu_format(t) for t in (x, blocked)] == [0, 3]
    assert torch_npu.get_npu_format(x.npu_format_cast(blocked)) == 3
    assert torch_npu.get_npu_format(x.npu_format_cast_(29)) == 29
    made = torch_npu.empty_with_format((16, 16), torch.float16, device="npu:0", acl_format=29)
    assert (made.is_npu, made.dtype, torch_npu.get_npu_format(made)) == (True, torch.float16, 29)


def test_bad_arguments_are_named():
    x = torch.ones(2, 2, device="npu")
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        torch_npu.npu_linear(x, x.cpu())
    with pytest.raises(ValueError, match=r"torch_npu\.npu_iou: bboxes has shape"):
        torch_npu.npu_iou(x, x)
    with pytest.raises(RuntimeError, match="npu:1 does not exist"):
        torch_npu.empty_with_format((2,), torch.float32, device="npu:1")
