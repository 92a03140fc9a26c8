"""Run by test_devices.py, with three devices on two nodes."""

import copy
import io
import os
import threading

import pytest
import torch

import opwire.torch
from opwire.runtime.current import open_contexts


def a_device_opens_at_first_use_on_its_node():
    assert torch.npu.device_count() == 3
    nodes = os.environ["OPWIRE_URL"].split(",")
    for index in (1, 2):
        x = torch.ones(2).to(f"npu:{index}")
        assert opwire.torch.to_opwire(x).device.transport.address == nodes[index % 2]
    assert [context.index for context in open_contexts()] == [1, 2]
    with pytest.raises(RuntimeError, match="npu:3 does not exist; the last one is npu:2"):
        torch.ones(1, device="npu:3")


def results_stay_on_their_operands_device():
    host = torch.arange(6.0).reshape(2, 3)
    x = host.to("npu:1")
    for function in (
        lambda x: x * 2 + torch.tensor(1.0),
        lambda x: x.T @ x,
        lambda x: x.clone().fill_(3),
        lambda x: torch.empty_like(x).zero_().add_(x).sort(descending=True)[1],
        lambda x: x.tril(),
        lambda x: x[x > 2].half(),
        lambda x: x[torch.tensor([1])].clone().resize_(1, 2),
        lambda x: x.new_tensor([1, 2]),
        lambda x: torch.nn.functional.dropout(x, 1.0),
        lambda x: x.new(2).zero_(),
        lambda x: x[[1, 0]].type(torch.int32),
        copy.deepcopy,
    ):
        result = function(x)
        assert result.device == x.device == torch.device("npu:1")
        assert opwire.torch.to_opwire(result).device.index == 1
        assert result.cpu().equal(function(host))
    y = x + 1
    y.add_(1)
    assert (y._version, (x + 1)._version) == (1, 0)
    with torch.inference_mode():
        assert (x + 1).is_inference()
    assert not (x + 1).is_inference()
    torch.save(x, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).device == x.device


def the_vendor_s_functions_follow_their_device():
    x = torch.ones(2, 4, device="npu:1", requires_grad=True)
    opwire.torch_npu.npu_rms_norm(x, x[0].detach())[0].sum().backward()
    made = [x.grad, opwire.torch_npu.empty_with_format((2,), torch.float32, device="npu:1")]
    with torch.npu.device(1):
        made.append(torch.npu.FloatTensor([1]))
    assert all(y.device == x.device and isinstance(y, torch.npu.FloatTensor) for y in made)


def devices_do_not_mix():
    first, second = torch.ones(2, device="npu:0"), torch.ones(2, device="npu:1")
    for mix in (
        lambda: first + second,
        lambda: torch.cat([first, second]),
        lambda: torch.neg(first, out=torch.empty_like(second)),
    ):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            mix()


def copies_are_independent_and_differentiable():
    for size in (3, 100_000):
        for target in ("npu:1", "npu:2"):
            x = torch.arange(2.0 * size, device="npu:0").reshape(2, size).T.requires_grad_()
            y = x.to(target)
            assert y.device == torch.device(target) and y.stride() == x.stride()
            (y * y + y).sum().backward()
            expected = x.detach().cpu()
            with torch.no_grad():
                x.zero_()
            assert y.cpu().equal(expected) and x.grad.cpu().equal(2 * expected + 1)
            assert x.detach().copy_(y.detach().double()).cpu().equal(expected)


def a_module_moves_between_devices():
    layer = torch.nn.Linear(2, 2)
    weight, expected = layer.weight, layer(torch.ones(2))
    for device in ("npu:0", "npu:1", "npu:2", "npu:0"):
        assert layer.to(device).weight is weight and weight.device == torch.device(device)
        torch.testing.assert_close(layer(torch.ones(2, device=device)).cpu(), expected)


def the_current_device_is_each_thread_s_own():
    on_first = torch.ones(1, device="npu")
    with torch.npu.device(1):
        made = [
            torch.ones(1, device="npu"),
            torch.empty(1, device="npu"),
            torch.tensor([1], device="npu"),
            torch.ones(1).to("npu"),
            torch.ones(1).npu(),
            on_first.to("npu"),
            torch.nn.Linear(1, 1).to("npu").weight,
        ]
        assert {x.device.index for x in made} == {1} and made[0].to("npu") is made[0]
        assert on_first.to(torch.int64).device.index == 0
        seen = []
        thread = threading.Thread(target=lambda: seen.append(torch.npu.current_device()))
        thread.start()
        thread.join()
        assert seen == [0]
    assert torch.npu.current_device() == 0
    with torch.npu.stream(stream := torch.npu.Stream(2)):
        assert torch.npu.current_device() == 2 and torch.npu.current_stream() == stream
    torch.npu.current_stream().wait_stream(stream)


def memory_is_counted_for_each_device():
    before = [torch.npu.memory_allocated(index) for index in range(3)]
    held = torch.ones(2**20, dtype=torch.uint8, device="npu:1")
    grown = [torch.npu.memory_allocated(index) - before[index] for index in range(3)]
    assert grown == [0, held.nbytes, 0]
    assert torch.npu.mem_get_info(1)[1] == 256 * 2**20


def a_model_trains_across_devices():
    def losses(first, second):
        torch.manual_seed(0)
        a, b = torch.nn.Linear(4, 8).to(first), torch.nn.Linear(8, 1).to(second)
        x, found = torch.randn(5, 4).to(first), []
        optimizer = torch.optim.Adam([*a.parameters(), *b.parameters()], 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (loss := b(a(x).relu().to(second)).square().mean()).backward()
            optimizer.step()
            found.append(loss.item())
        return found

    for devices in (("npu:1", "npu:2"), ("npu:1", "npu:1")):
        assert losses(*devices) == pytest.approx(losses("cpu", "cpu"), rel=1e-5)


a_device_opens_at_first_use_on_its_node()
results_stay_on_their_operands_device()
the_vendor_s_functions_follow_their_device()
devices_do_not_mix()
copies_are_independent_and_differentiable()
a_module_moves_between_devices()
the_current_device_is_each_thread_s_own()
memory_is_counted_for_each_device()
a_model_trains_across_devices()
