import json
import pickle
import sys

import numpy as np
import pytest

from opwire import mindspore as ms
from opwire.mindspore import Tensor, nn, ops, release
from opwire.mindspore.experimental import optim
from tests.mindspore_nn import update_programs


@pytest.mark.parametrize("compiled", [lambda function: function, ms.jit], ids=["eager", "jit"])
def test_updates_and_gradients_are_real_mindspores(compiled):
    found = update_programs.results(ms, optim, compiled)
    for name, expected in json.loads(update_programs.RECORDING.read_text()).items():
        np.testing.assert_allclose(found[name], expected, rtol=2e-5, atol=1e-7, err_msg=name)


def test_a_compiled_call_follows_an_operators_changed_setting():
    total = ops.ReduceSum()
    function, x = ms.jit(lambda x: total(x)), Tensor([[1.0, 2.0]])
    assert function(x).shape == function(x).shape == ()
    total.add_prim_attr("keep_dims", True)
    assert function(x).shape == (1, 1)


def test_set_seed_reaches_a_function_that_is_already_compiled():
    draw = ms.jit(lambda: ops.randn(3))
    first = [draw().tolist() for _ in range(2)]
    ms.set_seed(0)
    assert [draw().tolist() for _ in range(2)] == first


def test_a_compiled_call_follows_a_loss_scalers_changed_factor():
    scaler = ms.amp.DynamicLossScaler(1, 2, 1)
    adjust = ms.jit(lambda: scaler.adjust(Tensor(True)))
    adjust()
    scaler.scale_factor = 5
    adjust()
    assert scaler.scale_value.item() == 10


def test_has_bias_can_be_turned_off():
    layer = nn.Dense(1, 1, "ones", "ones")
    layer.has_bias = False
    assert layer(Tensor([[2.0]])).item() == 2


def test_a_gradient_taken_inside_no_grad_is_not_stopped():
    def outer(x):
        with ms.no_grad():
            slope = ms.grad(lambda y: y * y)(x)
        return slope * x

    assert ms.grad(outer)(Tensor(3.0)).item() == 6


def test_var_with_pytorchs_keywords_is_unbiased():
    x = Tensor([1.0, 3.0])
    assert [x.var(0).item(), x.var(dim=0).item(), x.var(dim=0, correction=0).item()] == [1, 2, 1]


def test_an_array_of_one_element_is_a_number_as_in_numpy_1():
    loss = Tensor([1.5]).asnumpy()
    assert ("%.1f" % loss, float(loss * 2), int(loss)) == ("1.5", 3, 1)  # noqa: UP031
    assert type(loss.mean()) is np.float32
    assert type(pickle.loads(pickle.dumps(loss))) is np.ndarray


def test_calls_that_the_releases_read_differently_need_the_flag(monkeypatch):
    x, y = Tensor(2.0), Tensor(3.0)
    data = ms.dataset.NumpySlicesDataset((np.ones((4, 1), "f"),), ["x"])

    def scaled(a, b=10):
        return a * b

    def steps():
        seen = []
        counting = ms.LambdaCallback(on_train_step_end=seen.append)
        ms.Model(nn.ReLU()).train(1, data, counting, sink_size=3)
        return len(seen)

    assert (ms.vjp(scaled, x, y)[0].item(), steps()) == (6, 4)
    monkeypatch.setattr(release._Following, "stated", False)
    for call in (
        lambda: ms.vjp(scaled, x, y),
        steps,
        lambda: not ms.load_param_into_net(nn.ReLU(), {}),
    ):
        with pytest.raises(release.AmbiguousCallError):
            call()
    monkeypatch.setattr(release._Following, "version", release.VERSIONS["1.8"])
    assert (ms.vjp(scaled, x, y)[1].item(), steps()) == (30, 3)


def test_missing_pillow_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ModuleNotFoundError, match="pip install pillow"):
        ms.dataset.vision.ToPIL()(np.zeros((2, 2, 3), np.uint8))
