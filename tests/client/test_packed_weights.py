"""A weight is packed from its second use on, which must never show in the results."""

import numpy as np
import pytest

import opwire
from opwire import nn
from opwire_service.engine.memory.allocator import Allocator

MIB = 2**20


@pytest.fixture
def packers(monkeypatch):
    """The allocator that lent room, for each prepacked weight that is made."""
    derive, seen = Allocator.derive, []

    def noting(allocator, *args):
        block = derive(allocator, *args)
        if block is not None:
            seen.append(allocator)
        return block

    monkeypatch.setattr(Allocator, "derive", noting)
    return seen


def whole_numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def assign(w, key, value):
    w[key] = value


WRITES = {
    "in place": lambda w, xp: w.__iadd__(w),
    "whole": lambda w, xp: assign(w, ..., xp.asarray(whole_numbers(*w.shape, seed=2))),
    "one element": lambda w, xp: assign(w, (3, 5), 100),
    "through a view": lambda w, xp: w.T[::2].__imul__(3),
    "by indices": lambda w, xp: assign(w, xp.asarray([1, 7]), 9),
    "by a mask": lambda w, xp: assign(w, w > 2, -1),
    "a chain": lambda w, xp: w.__isub__(2 * w + 1),
    "compiled": lambda w, xp: (opwire.compile if xp is opwire else lambda f: f)(
        WRITES["one element"]
    )(w, None),
}


@pytest.mark.usefixtures("embedded")
@pytest.mark.parametrize("name", WRITES)
def test_a_write_drops_the_prepacked_weight(name, packers):
    x, weight = whole_numbers(9, 200), whole_numbers(200, 100, seed=1)
    left, right = opwire.asarray(x), opwire.asarray(weight.copy())
    for made in (1, 2):
        for _ in range(3):
            np.testing.assert_array_equal((left @ right).numpy(), x @ weight)
        assert len(packers) == made
        WRITES[name](right, opwire)
        WRITES[name](weight, np)


def test_prepacked_weights_give_way_to_tensors(packers):
    with opwire.connect("embedded", memory_limit="32MiB"):
        x, weight = whole_numbers(2, 1024), whole_numbers(1024, 1024, seed=1)
        left, right = opwire.asarray(x), opwire.asarray(weight)
        for _ in range(2):
            (left @ right).numpy()
        (allocator,) = packers
        assert allocator.derived == 4 * MIB
        filler = opwire.ones(25 * MIB, opwire.uint8)
        assert filler[-1].item() == 1
        assert allocator.derived == 0
        for _ in range(3):
            np.testing.assert_array_equal((left @ right).numpy(), x @ weight)


@pytest.mark.usefixtures("embedded")
@pytest.mark.parametrize("convolve", [nn.conv2d, nn.conv_transpose2d])
def test_convolution_keeps_the_channels_last(convolve):
    pixels, weight = whole_numbers(2, 5, 6, 24), opwire.asarray(whole_numbers(24, 24, 3, 3))
    x = opwire.asarray(pixels).transpose(0, 3, 1, 2)
    expected = convolve(opwire.asarray(pixels.transpose(0, 3, 1, 2).copy()), weight)
    assert expected.layout.contiguous
    for _ in range(3):
        y = convolve(x, weight)
        assert y.transpose(0, 2, 3, 1).layout.contiguous
        np.testing.assert_array_equal(y.numpy(), expected.numpy())
