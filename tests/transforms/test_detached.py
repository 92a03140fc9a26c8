"""Python numbers read from a tensor under a derivative never give a wrong one silently."""

import json
import math
import pickle

import pytest

import opwire
from opwire import grad, jvp, nn, stop_gradient

pytestmark = pytest.mark.usefixtures("embedded")


def assigned(x):
    y = x.copy()
    y[...] = x.item()
    return y


LOSSES = {
    "operand": lambda x: x * x.item(),
    "reflected": lambda x: x.item() * x,
    "arithmetic": lambda x: x + abs(1 - 2 / x.item()) ** 2,
    "asarray": lambda x: x * opwire.asarray(x.item()),
    "list": lambda x: x * opwire.asarray([[x.item()]]).sum(),
    "where": lambda x: opwire.where(x > 0, x.item(), x),
    "full": lambda x: x * opwire.full((), x.item()),
    "linspace": lambda x: x * opwire.linspace(0, x.item(), 3).sum(),
    "assignment": assigned,
    "tensor-for-a-number": lambda x: nn.leaky_relu(-x, x),
    "item-for-a-number": lambda x: nn.leaky_relu(-x, x.item()),
}


@pytest.mark.parametrize("function", LOSSES.values(), ids=LOSSES)
def test_computing_a_tensor_from_a_number_that_was_read_is_refused(function):
    with pytest.raises(TypeError, match="has no derivative"):
        grad(function)(3.0)
    with pytest.raises(TypeError, match="has no derivative"):
        jvp(function, (3.0,), (1.0,))


@pytest.mark.parametrize("read", [float, math.fabs, lambda x: (x + 0j).item().real])
def test_conversions_that_python_strips_warn_at_the_users_line(read):
    with pytest.warns(UserWarning, match="has no derivative") as caught:
        assert grad(lambda x: x * x if read(x) > 0 else x)(3.0) == 6
    assert [warning.filename for warning in caught] == [__file__]


def test_an_item_may_be_looked_at_and_is_an_ordinary_number_afterwards():
    kept = []

    def function(x):
        kept.append(x.item() / 2)
        assert f"{x.item():.1f} {x:.1f} {x.item()}" == "3.0 3.0 3.0"
        assert math.isfinite(x.item())
        return opwire.where(x >= x.item(), x * stop_gradient(x).item(), 0)

    assert grad(function)(3.0) == 3
    assert grad(lambda x: x * stop_gradient(x.item()))(3.0) == 3
    assert json.dumps(kept) == "[1.5]"
    assert type(pickle.loads(pickle.dumps(kept[0]))) is float
    product = opwire.ones((), opwire.float32) * kept[0]
    assert (product.dtype, product.item()) == (opwire.float32, 1.5)
