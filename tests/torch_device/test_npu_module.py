"""`torch.npu`, and the parts of PyTorch that lean on it."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opwire
import opwire.torch

pytestmark = pytest.mark.usefixtures("remote")

MIB = 2**20


@pytest.mark.parametrize(
    "use",
    [
        torch.npu.set_device,
        torch.npu.device,
        torch.npu.synchronize,
        torch.npu.Stream,
        torch.npu.current_stream,
        torch.npu.get_device_name,
        torch.npu.memory_allocated,
        torch.npu.get_rng_state,
        torch.ones(1).npu,
        torch.Generator,
    ],
)
def test_only_the_first_device_exists(use):
    use("npu:0")
    with pytest.raises(RuntimeError, match="npu:1 does not exist"):
        use("npu:1")


def test_the_device_is_described(monkeypatch, remote):
    assert "Ascend910" in torch.npu.get_device_name(0)
    monkeypatch.setenv("OPWIRE_NPU_NAME", "Ascend310P3")
    properties = torch.npu.get_device_properties(0)
    assert (properties.name, properties.total_memory) == ("Ascend310P3", 4096 * MIB)
    with pytest.raises(ValueError, match="device is cpu"):
        torch.npu.set_device("cpu")


def test_streams_and_events_are_opwires():
    side, other, default = torch.npu.Stream(), torch.npu.Stream(), torch.npu.current_stream()
    start = default.record_event()
    with torch.npu.stream(side):
        assert opwire.current_stream().number == side.stream_id
        assert torch.npu.default_stream() == default
        side.wait_event(start)
        x = torch.ones(3, device="npu") * 2
        x.record_stream(default)
        (end := torch.npu.Event(enable_timing=True)).record()
        torch.npu.set_stream(other)
        assert torch.npu.current_stream() == other
    assert torch.npu.current_stream() == default
    default.wait_stream(side)
    assert x.tolist() == [2, 2, 2]
    assert start.elapsed_time(end) > 0
    assert end.query()


def test_memory_figures_follow_tensors():
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    x = torch.ones(MIB, device="npu")
    assert torch.npu.memory_allocated() - before == 4 * MIB
    free, total = torch.npu.mem_get_info()
    assert 0 < free <= total - 4 * MIB
    del x
    torch.npu.empty_cache()
    assert torch.npu.memory_stats()["allocated_bytes.all.current"] == before
    assert torch.npu.max_memory_allocated() >= before + 4 * MIB
    torch.npu.reset_peak_memory_stats()
    assert torch.npu.max_memory_allocated() == before


def test_the_peak_counts_tensors_that_no_call_saw():
    before = torch.npu.memory_allocated()
    for size in (4 * MIB, MIB):
        torch.npu.reset_peak_memory_stats()
        torch.ones(size, device="npu").cumsum(0)  # which cannot take the block of its input
        assert torch.npu.max_memory_allocated() == before + 2 * 4 * size


def test_random_state_is_saved_and_restored():
    def draw():
        return torch.rand(4, device="npu").tolist()

    torch.manual_seed(5)
    first, state, second = draw(), torch.npu.get_rng_state(), draw()
    torch.npu.set_rng_state(state)
    with torch.random.fork_rng(device_type="npu"):
        assert draw() == second
    assert draw() == second != first
    torch.npu.manual_seed(5)
    assert (draw(), torch.npu.initial_seed()) == (first, 5)
    with pytest.raises(RuntimeError, match="the 16 bytes"):
        torch.npu.set_rng_state(torch.get_rng_state())


def test_a_generator_is_independent():
    generator = torch.Generator("npu").manual_seed(1)
    twin, state = copy.deepcopy(generator), torch.npu.get_rng_state()
    a, b, c = (torch.randn(4, device="npu", generator=g) for g in (generator, twin, twin))
    assert a.equal(b)
    assert not a.equal(c)
    assert state.equal(torch.npu.get_rng_state())
    assert twin.device == a.device
    assert all(isinstance(g, torch.Generator) for g in (twin, torch.default_generator))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    x = torch.ones(64, device="npu", requires_grad=True)
    y = checkpoint(torch.nn.Dropout(0.5), x, use_reentrant=reentrant)
    y.sum().backward()
    assert x.grad.equal(y)


@pytest.mark.parametrize("dynamic", [True, False])
def test_the_scaler_skips_a_step_that_overflows(dynamic):
    weight = torch.ones(1, 1, device="npu", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.5)
    scaler = torch.npu.amp.GradScaler(2.0**15, dynamic=dynamic)
    for value, expected in ((4.0, 1.0), (1.0, 0.5)):  # 4 times the scale is beyond float16
        optimizer.zero_grad()
        with torch.npu.amp.autocast():
            y = torch.full((1, 1), value, device="npu") @ weight
        assert y.dtype is torch.float16
        scaler.scale(y.float()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (weight.item(), scaler.get_scale()) == (expected, 2 ** (14 if dynamic else 15))


def test_typed_constructors():
    x = torch.npu.LongTensor([1, 2])
    assert (x.type(), x.tolist()) == ("torch.npu.LongTensor", [1, 2])
    assert torch.npu.FloatTensor(2, 3).shape == (2, 3)
    assert isinstance(torch.ones(1).type(torch.npu.HalfTensor), torch.npu.HalfTensor)
    assert not isinstance(x.cpu(), torch.npu.LongTensor)


def test_a_loader_pins_its_batches():
    (batch,) = torch.utils.data.DataLoader([1, 2], batch_size=2, pin_memory=True)
    assert batch.is_pinned()
    assert batch.npu(non_blocking=True).to("cpu", non_blocking=True).tolist() == [1, 2]


def test_a_lazy_module_takes_its_shapes_on_the_device():
    layer = torch.nn.LazyLinear(2).npu()
    assert layer(torch.ones(3).npu()).is_npu
    assert layer.weight.shape == (2, 3)


@pytest.mark.filterwarnings("ignore:Using -1 to represent CPU")  # PyTorch's own call
@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_data_parallel_uses_the_one_device(device):
    layer = torch.nn.Linear(2, 1).npu()
    x = torch.ones(3, 2, device=device, requires_grad=True)
    torch.nn.DataParallel(layer)(x).sum().backward()
    assert x.grad.device.type == device
    assert x.grad.tolist() == layer.weight.tolist() * 3


def test_moving_a_module_keeps_its_parameters_tied_and_in_their_optimizer():
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3, bias=False))
    weight = model[1].weight = torch.nn.init.ones_(model[0].weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    for device in ("cpu", "npu", "cpu"):  # the gradient moves too, and adds up
        model.to(device)(torch.tensor(0, device=device)).sum().backward()
    model.npu()
    optimizer.step()
    assert model[0].weight is model[1].weight is weight
    assert weight.is_npu
    assert weight.tolist() == [[-2, -2], [0.25, 0.25], [0.25, 0.25]]


def test_factories_pin_and_are_otherwise_as_they_were():
    assert torch.full((2,), 3.0, pin_memory=True).is_pinned()
    assert torch.tensor([1, 2], pin_memory=True).to("npu").tolist() == [1, 2]
    assert not torch.zeros(2).is_pinned()
    with torch.device("npu"):
        assert torch.ones(2).is_npu
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros


def test_there_are_no_running_totals_to_reset():
    before = torch.npu.memory_stats()
    torch.npu.reset_accumulated_memory_stats()
    torch.accelerator.reset_accumulated_memory_stats()
    assert torch.npu.memory_stats().keys() == before.keys()
