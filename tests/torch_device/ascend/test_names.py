"""The vendor's names around the operators: its scaler, switches and layers, and those refused."""

import importlib

import pytest
import torch

import opwire.torch  # noqa: F401
from opwire import torch_npu

pytestmark = pytest.mark.usefixtures("remote")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("slopes", "unscale_first", "expected"),
    [
        ((1.0, 1.0), False, [0.5, 0.5]),
        ((torch.inf, 1.0), False, [1.0, 1.0]),
        ((1.0, torch.inf), False, [0.5, 1.0]),
        ((1.0, torch.inf), True, [1.0, 1.0]),
    ],
)
def test_an_overflow_stops_every_optimiser_until_the_update(slopes, unscale_first, expected, fused):
    weights = [torch.ones((), device="npu", requires_grad=True) for _ in slopes]
    optimizers = [torch.optim.Adam([weight], lr=0.5, fused=fused) for weight in weights]
    scaler = torch.npu.amp.GradScaler(8.0)

    def step(slopes):
        for weight, slope in zip(weights, slopes, strict=True):
            weight.grad = None
            scaler.scale(weight * slope).backward()
        for optimizer in optimizers * unscale_first:
            scaler.unscale_(optimizer)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        return [weight.item() for weight in weights]

    assert step(slopes) == pytest.approx(expected, abs=1e-4)
    assert step((1.0, 1.0)) == pytest.approx([x - 0.5 for x in expected], abs=1e-4)
    assert scaler.get_scale() == (4 if torch.inf in slopes else 8)


def test_a_scaler_saves_whether_it_is_dynamic():
    scaler = torch.npu.amp.GradScaler()
    scaler.load_state_dict(torch.npu.amp.GradScaler(4.0, dynamic=False).state_dict())
    assert (scaler.get_scale(), scaler.state_dict()["dynamic"]) == (4, False)
    scaler.load_state_dict(torch.amp.GradScaler("cpu", 2.0).state_dict())
    assert scaler.get_scale() == 2


def test_switches_read_back(monkeypatch):
    monkeypatch.setattr(torch.npu.config, "allow_internal_format", True)
    assert torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"enable"
    torch.npu.set_option({"ALLOW_INTERNAL_FORMAT": "disable"})
    assert not torch.npu.config.allow_internal_format
    assert torch_npu._C._npu_getOption("NEVER_SET") is None
    for setting in (True, False):
        torch.npu.use_compatible_impl(setting)
        torch.npu.set_mm_bmm_format_nd(not setting)
        assert torch.npu.are_compatible_impl_enabled() is setting
        assert torch.npu.get_mm_bmm_format_nd() is not setting


@pytest.mark.parametrize(("name", "number"), [("", 220), ("Ascend910_9391", 250), ("Other", -1)])
def test_the_chip_follows_the_name(monkeypatch, name, number):
    monkeypatch.setenv("OPWIRE_NPU_NAME", name)
    assert torch.npu.get_soc_version() == number


@pytest.mark.parametrize(
    "name",
    ["npu.set_op_timeout_ms", "npu.memory.MemPool", "utils.save_async"],
)
def test_a_name_that_could_only_pretend_resolves_and_raises_when_called(name):
    parent, _, last = name.rpartition(".")
    module = importlib.import_module(f"opwire.torch_npu.{parent}")
    found = getattr(module, last)
    assert isinstance(None, found | None)
    with pytest.raises(NotImplementedError, match=f"{name} is not offered"):
        found()
    assert not hasattr(module, "never_heard_of")


def test_drop_path_drops_whole_samples():
    module = importlib.import_module("opwire.torch_npu.contrib.module.npu_modules")
    torch.manual_seed(0)
    layer, x = module.NpuDropPath(0.75), torch.ones(400, 2, 3, device="npu")
    y = layer(x).cpu().flatten(1)
    assert y.unique(dim=0).tolist() == [[0] * 6, [4] * 6]
    assert 70 < y[:, 0].count_nonzero() < 130
    assert layer.eval()(x) is x
