"""A compiled function follows the values of PyTorch's tensors on the CPU."""

import pytest

import opwire

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.usefixtures("remote")

WRITES = {
    "in place": lambda w: w.add_(1),
    "through data": lambda w: w.data.mul_(2),
    "through NumPy": lambda w: w.numpy().fill(2),
    "new data": lambda w: setattr(w, "data", w * 2),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_is_seen_and_nothing_else_traces_again(write):
    w, x, traces = torch.ones(3), opwire.ones(3), []
    named = opwire.compile(lambda x: traces.append(1) or x * opwire.asarray(w))
    given = opwire.compile(lambda x, w: x * opwire.asarray(w))
    assert named(x).tolist() == named(x).tolist() == given(x, w).tolist() == [1, 1, 1]
    assert len(traces) == 1
    write(w)
    assert named(x).tolist() == given(x, w).tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor(1.0, dtype=torch.bfloat16),
        lambda: torch.ones(2, 3)[:1, 1],
        lambda: torch.ones(1, dtype=torch.complex64).conj(),
        lambda: torch.ones(1).to_sparse(),
    ],
    ids=["bfloat16", "strided", "conjugate", "sparse"],
)
def test_tensors_that_numpy_cannot_view(make):
    w, x = make(), opwire.ones(())
    scaled = opwire.compile(lambda x: x * abs(w.to_dense().item()))
    assert scaled(x).item() == 1
    w.mul_(3)
    assert scaled(x).item() == 3


def test_a_modules_parameters_and_their_gradients():
    model, x = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False)), opwire.ones(())
    weight = torch.nn.init.ones_(model[0].weight)
    weight.grad = torch.zeros(1, 1)
    total = opwire.compile(lambda x: x * model[0].weight.item() + model[0].weight.grad.item())
    assert total(x).item() == 1
    weight.data.add_(1)
    assert total(x).item() == 2
    weight.grad.add_(5)
    assert total(x).item() == 7


def test_a_large_tensor_may_only_be_measured():
    large, x = torch.ones(600, 600), opwire.ones(())
    assert opwire.compile(lambda x: x * large.shape[0] + len(large))(x).item() == 1200
    with pytest.raises(TypeError, match=r"`large`.*over 1 MiB"):
        opwire.compile(lambda x: x * large.sum().item())(x)


def test_messages_tell_the_two_kinds_of_tensor_apart(tmp_path):
    with pytest.raises(TypeError, match=r"PyTorch's Tensor.*torch\.compile"):
        opwire.compile(lambda x: x * 2)(torch.ones(2))
    with pytest.raises(TypeError, match=r"'w' is PyTorch's Tensor.*torch\.save"):
        opwire.save(tmp_path / "w.safetensors", {"w": torch.ones(2)})
