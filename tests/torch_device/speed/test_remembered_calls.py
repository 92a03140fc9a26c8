"""A remembered call does what it did the first time, and is used only where that is right."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import opwire
import opwire.torch
from opwire.torch.aten import remembering
from opwire.torch.aten.templates import Template

# Enough for a call to be recorded, and then replayed.
TIMES = 5


@pytest.fixture
def replays(monkeypatch):
    made, usual = [], Template.replay
    monkeypatch.setattr(Template, "replay", lambda *args: made.append(1) or usual(*args))
    return made


def values(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


def agree(got, expected):
    torch.testing.assert_close(got.cpu(), expected, equal_nan=True)
    assert got.stride() == expected.stride()


# Within each group, one call would give a wrong result if it were taken for another.
LOOKALIKES = {
    "numbers": [lambda x, n=n: x.long() * n for n in (1, 1.0, True, 2)],
    "zeros": [lambda x, n=n: 1 / (x.abs() * n) for n in (0.0, -0.0, 0)],
    "strides": [lambda x: x + 1, lambda x: x.T + 1, lambda x: x[:1].expand(4, 4) + 1],
    "shapes": [lambda x, s=s: x.view(s).sum(0) for s in ((4, 4), (2, 8), (16,))],
    "offsets": [lambda x, n=n: x[n] * 2 for n in range(3)],
    "dtypes": [lambda x: x + x, lambda x: x.view(torch.int32) + x.view(torch.int32)],
    "keywords": [lambda x, m=m: x.div(0.3, rounding_mode=m) for m in (None, "floor", "trunc")],
    "lists": [lambda x: x.sum([0]), lambda x: x.sum([1]), lambda x: x.sum([0, 1])],
    "indices": [lambda x: x[:, x[0].argsort()], lambda x: x[x[0].argsort()]],
    "conjugates": [
        lambda x: (z := torch.complex(x, x.T + 1)) @ z,
        lambda x: (z := torch.complex(x, x.T + 1)).conj() @ z,
    ],
    "aliases": [lambda x: x.clone().add_(x.T), lambda x: (y := x.clone()).add_(y)],
    "repeats": [lambda x: x * x, lambda x: x * (x + 1), lambda x: x.T * x.T, lambda x: x * x.T],
    "borders": [
        lambda x, a=a, v=v: F.pad(x, a, value=v)
        for a, v in [((1, 0), 0), ((0, 1), 0), ((0, 1), 2), ((-1, 1, 2, 0), 0), ((0, 0), 0)]
    ],
    "fresh targets": [
        lambda x: torch.empty_like(x).copy_(x),
        lambda x: torch.ones_like(x).copy_(x),
        lambda x: torch.empty_like(x)[1:].copy_(x[1:]),
    ],
}


@pytest.mark.parametrize("group", LOOKALIKES)
def test_calls_are_told_apart(remote, replays, group):
    x = values(4, 4)
    for call in [*LOOKALIKES[group] * TIMES, *sorted(LOOKALIKES[group] * TIMES, key=id)]:
        x = x.roll(1) + 0.25
        agree(call(x.to("npu")), call(x))
    assert replays


def test_the_default_dtype_counts(remote):
    x = torch.arange(4, device="npu")
    try:
        for dtype in [torch.float32] * TIMES + [torch.float64]:
            torch.set_default_dtype(dtype)
            assert (x / 2).dtype is dtype
    finally:
        torch.set_default_dtype(torch.float32)


def test_reads_and_draws_are_made_each_time(remote):
    x = torch.ones(64, device="npu")
    assert len({F.dropout(x).cpu().numpy().tobytes() for _ in range(TIMES)}) == TIMES
    for count in range(TIMES):
        x[count] = 0
        assert len(x.nonzero()) == 63 - count


def test_training_has_the_same_bits(remote, replays, monkeypatch):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(2, 4, 3),
        torch.nn.BatchNorm2d(4),
        torch.nn.MaxPool2d(2),
        torch.nn.Flatten(),
        torch.nn.LayerNorm(16),
        torch.nn.Linear(16, 3),
    )

    def trained():
        network = copy.deepcopy(model).to("npu")
        optimizer = torch.optim.AdamW(network.parameters())
        for step in range(TIMES):
            optimizer.zero_grad()
            logits = network((values(3, 2, 6, 6) + step).to("npu"))
            F.cross_entropy(logits, torch.arange(3, device="npu")).backward()
            optimizer.step()
        return network.cpu().state_dict()

    remembered, count = trained(), len(replays)
    remote.remembered.clear()
    monkeypatch.setattr(remembering, "_RUNS_BEFORE_RECORDING", 10**9)
    torch.testing.assert_close(trained(), remembered, rtol=0, atol=0)
    assert len(replays) == count > 50


def test_a_late_error_names_its_own_line(remote):
    table, ids = torch.ones(3, 2, device="npu"), torch.tensor([1], device="npu")
    for _ in range(TIMES):
        F.embedding(ids, table)
    F.embedding(ids + 5, table)
    with pytest.raises(IndexError, match=r"ids \+ 5"):
        torch.npu.synchronize()


def test_a_write_is_still_refused_or_counted(remote):
    x = torch.zeros(4, device="npu")
    buffer = opwire.torch.to_opwire(x).buffer
    for count in range(TIMES):
        assert buffer.version == count
        x.add_(1)
    constant = opwire.torch.from_opwire(opwire.asarray([1j] * 4, dtype=opwire.complex64).imag)
    with pytest.raises(RuntimeError, match="read-only"):
        constant.add_(1)


def test_nothing_is_kept_alive(private_environment):
    context = opwire.connect("embedded")
    x = values(8).to("npu")
    before = context.memory_stats()["buffers"]
    for _ in range(TIMES):
        torch.lerp(x, x + 1, x)
    assert context.memory_stats()["buffers"] == before
    with opwire.connect("embedded") as other:
        other.previous = None
        alive = weakref.ref(context)
        del context, x
        gc.collect()
        assert alive() is None


def test_the_caches_are_bounded(remote, monkeypatch):
    monkeypatch.setattr(remembering, "MOST_ENTRIES", 50)
    monkeypatch.setattr("opwire.runtime.batcher.MAX_SIGNATURES", 30)
    x = torch.ones(200, device="npu")
    totals = [x[:length].sum() for length in range(200) for _ in range(4)]
    assert torch.stack(totals).tolist() == [n for n in range(200) for _ in range(4)]
    assert len(remote.remembered) <= 51
