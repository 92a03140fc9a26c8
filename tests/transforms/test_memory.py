"""The transforms through a server, with the cycle collector off."""

import gc
from contextlib import suppress

import numpy as np
import pytest

import opwire
from opwire import grad, jet, jvp, value_and_grad, vjp, vmap


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def allocated():
    return opwire.memory_stats()["allocated_bytes"]


@opwire.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (cube(x), x), lambda x, g: (3 * x * x * g,))


def loss(x):
    y = opwire.zeros(x.shape)
    y[1:] = opwire.sin(x[:-1]) / opwire.exp(x[1:])
    return opwire.tanh(y).sum()


def interrupted(x):
    saved = opwire.ones(x.shape)
    saved[...] = x * saved
    raise KeyError(loss(saved).shape)


RUNS = {
    "grad": grad(loss),
    "second order": lambda x: jvp(grad(loss), (x,), (x,)),
    "vjp": lambda x: vjp(loss, x)[1](1.0),
    "unused vjp": lambda x: vjp(loss, x),
    "vmap": vmap(grad(loss)),
    "jet": lambda x: jet(loss, (x,), ([x, x, x],)),
    "custom_vjp": grad(lambda x: loss(vmap(cube)(x))),
    "interrupted grad": grad(interrupted),
    "interrupted jet": lambda x: jet(interrupted, (x,), ([x, x],)),
}


@pytest.mark.parametrize("name", RUNS)
def test_nothing_is_held_after_the_call(remote, name):
    x = opwire.ones((8, 64))
    before = allocated()
    with suppress(KeyError):
        RUNS[name](x)
    assert allocated() == before


def test_an_escaped_tensor_holds_only_itself(remote):
    x, kept = opwire.ones((8, 64)), []
    before = allocated()
    vjp(lambda x: kept.append(x * 2) or loss(x), x)
    assert allocated() == before + x.nbytes


def test_training_converges_in_flat_memory(context):
    rng = np.random.default_rng(0)
    inputs, truth = opwire.asarray(rng.standard_normal((32, 3))), np.array([1.0, -2.0, 0.5])
    targets, weights, average = inputs @ truth, opwire.zeros(3), opwire.zeros(())

    def error(weights):
        value = ((inputs @ weights - targets) ** 2).mean()
        average[...] = 0.5 * (average + value)
        return value

    usage = []
    for _ in range(30):
        weights -= 0.3 * value_and_grad(error)(weights)[1]
        usage.append(allocated())
    assert len(set(usage)) == 1
    np.testing.assert_allclose(weights, truth, 1e-3)
    assert 0 < average.item() < 1e-4
