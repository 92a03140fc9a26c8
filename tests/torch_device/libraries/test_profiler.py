"""`torch_npu.profiler`, and `FlopCounterMode`."""

import json

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import opwire.torch  # noqa: F401
from opwire.torch_npu import profiler

pytestmark = pytest.mark.usefixtures("remote")


def spans(path):
    return {x["name"]: x for x in json.loads(path.read_text())["traceEvents"] if x["ph"] == "X"}


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_trace_has_the_clients_calls_and_the_servers_steps(tmp_path):
    x = torch.ones(64, 64).npu()
    activities = [profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU]
    with profiler.profile(activities=activities) as profile, torch.npu.mstx("block"):
        (x @ x).sum().item()
    profile.export_chrome_trace(tmp_path / "trace.json")
    found = spans(tmp_path / "trace.json")
    assert {"block", "aten::mm", "matmul"} <= found.keys()
    assert abs(found["matmul"]["ts"] - found["aten::mm"]["ts"]) < 60e6  # on one clock
    (row,) = [row for row in profile.key_averages() if row.key == "matmul"]
    assert row.count == 1 and row.device_time_total == pytest.approx(found["matmul"]["dur"])


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_schedule_records_only_its_active_steps(tmp_path):
    x = torch.ones(2).npu()
    with profiler.profile(
        schedule=profiler.schedule(wait=1, warmup=1, active=1, repeat=1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path)),
        experimental_config=profiler._ExperimentalConfig(profiler.ProfilerLevel.Level1),
    ) as profile:
        for function in (torch.sin, torch.cos, torch.tan, torch.exp):
            function(x).cpu()
            profile.step()
    (path,) = tmp_path.iterdir()
    assert spans(path).keys() & {"sin", "cos", "tan", "exp"} == {"tan"}


@pytest.mark.parametrize(
    ("model", "shape"),
    [(nn.TransformerEncoderLayer(8, 2, 16, 0.0), (3, 2, 8)), (nn.Conv2d(2, 3, 3), (1, 2, 5, 5))],
)
def test_flops_are_counted_as_pytorch_counts_them_without_data(model, shape):
    def step(device):
        model.to_empty(device=device)
        with FlopCounterMode(display=False) as counter:
            model(torch.ones(shape, device=device)).sum().backward()
        return counter.get_total_flops()

    assert step("npu") == step("meta") > 0


def test_counting_leaves_gradients_as_they_are():
    model, x = nn.Linear(3, 2).npu(), torch.randn(2, 4, 3).npu().requires_grad_()
    inputs = [x, *model.parameters()]
    with FlopCounterMode(display=False):
        counted = torch.autograd.grad(nn.functional.linear(*inputs).square().sum(), inputs)
    torch.testing.assert_close(counted, torch.autograd.grad(model(x).square().sum(), inputs))
