"""An operator that the device lacks runs on the client's CPU."""

import warnings

import pytest
import torch
from torch.special import airy_ai

import opwire.torch
from opwire.runtime.batcher import Batcher
from opwire.torch.aten import fallback


@pytest.fixture(autouse=True)
def allowed(remote, monkeypatch):
    monkeypatch.delenv(fallback.STRICT)
    monkeypatch.setattr(fallback, "_announced", set())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fall back to run on the CPU")
        yield


def test_one_warning_names_the_operator():
    x = torch.linspace(-2, 2, 6)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        results = [airy_ai(x.npu()), airy_ai(x.npu(), out=torch.empty(0).npu())]
    assert all(y.is_npu and y.cpu().equal(airy_ai(x)) for y in results)
    assert ["aten::special_airy_ai" in str(warning.message) for warning in seen] == [True]


def test_writes_reach_a_view_and_nothing_else():
    x = torch.tensor([[4, 6], [9, 12]]).npu()
    column = x[:, 1]
    assert column.gcd_(torch.tensor([4, 9]).npu()) is column
    assert x.tolist() == [[4, 2], [9, 3]]


def test_operands_that_overlap_see_each_others_writes():
    @torch.library.custom_op("fallback_test::bump", mutates_args=("a", "b"), device_types="cpu")
    def bump(a: torch.Tensor, b: torch.Tensor) -> None:
        a += 1
        b += 10

    x = torch.nn.Parameter(torch.zeros(4).npu())
    with torch.no_grad():
        bump(x[:2], x[1:3])
        assert x.tolist() == [1, 11, 10, 0]
        bump(x, x)
    assert x.tolist() == [12, 22, 21, 11]


def test_several_results_and_a_missing_derivative():
    x = torch.tensor([1.0, 2.0, 2.5, 4.0], requires_grad=True)
    counts, edges = torch.histogram(x.detach().npu(), 3)
    assert counts.is_npu and (counts.tolist(), edges.tolist()) == ([1, 2, 1], [1, 2, 3, 4])
    lengths = torch.tensor([3, 1]).npu()
    torch.segment_reduce(x.npu(), "max", lengths=lengths).sum().backward()
    assert x.grad.tolist() == [0, 0, 1, 1]


def test_a_librarys_operator_with_only_a_cpu_kernel():
    @torch.library.custom_op("fallback_test::twice", mutates_args=(), device_types="cpu")
    def twice(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 2)

    assert (y := twice(torch.ones(2).npu())).is_npu and y.tolist() == [2, 2]


def test_the_setting_makes_it_an_error(monkeypatch):
    monkeypatch.setenv(fallback.STRICT, "1")
    with pytest.raises(NotImplementedError, match=f"special_airy_ai.*{fallback.STRICT}=1"):
        airy_ai(torch.ones(1).npu())


def test_it_raises_under_capture():
    captured = opwire.compile(
        lambda x: opwire.torch.to_opwire(airy_ai(opwire.torch.from_opwire(x)))
    )
    with pytest.raises(NotImplementedError, match=r"special_airy_ai.*outside the capture"):
        captured(opwire.ones(2))
    x = torch.ones(2).npu()
    with (
        pytest.raises(NotImplementedError, match="outside the capture"),
        torch.npu.graph(torch.npu.NPUGraph()),
    ):
        airy_ai(x)


@pytest.mark.parametrize("missing", [airy_ai, lambda x: torch.histogram(x, 3, range=(0, 9))[0]])
def test_it_ends_a_compiled_graph(missing, monkeypatch):
    def code(x, weight):
        for _ in range(10):
            x = (x * weight).cos()
        y = missing(x.detach() * 9)
        for _ in range(10):
            y = (y + weight).sin()
        return y + x

    torch.compiler.reset()
    compiled = torch.compile(code, backend="opwire")
    weight = torch.nn.Parameter(torch.tensor([0.5, 1, 2]).npu())
    for start in range(3):
        x = torch.arange(start, start + 3.0).npu()
        got, wanted = compiled(x, weight), code(x, weight)
        assert got.equal(wanted)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weight) for y in (got, wanted)))
    sent, queue = [], Batcher.queue
    monkeypatch.setattr(Batcher, "queue", lambda *args: sent.append(1) or queue(*args))
    compiled(x, weight)
    assert len(sent) < 10  # of the 40 operators round it
