"""Arguments that would otherwise give a wrong result with no error."""

import numpy as np
import pytest

import opwire
from opwire import int8, nn
from opwire.mindspore import Tensor, ops


def test_an_integer_bound_past_the_dtype_limits_nothing_or_is_refused(embedded):
    x = np.array([-7, 5, 100], int8)
    assert opwire.clip(x, -300, 255).tolist() == [-7, 5, 100]
    assert opwire.compile(lambda x, high: opwire.clip(x, 0, high))(x, 255).tolist() == [0, 5, 100]
    assert ops.clip_by_value(Tensor(x), 0, 255).tolist() == [0, 5, 100]
    assert ops.clamp(Tensor(x), -300, np.int64(50)).tolist() == [-7, 5, 50]
    with pytest.raises(ValueError, match="clip_value_min is 200; expected -128 to 127"):
        ops.clamp(Tensor(x), 200)


@pytest.mark.parametrize(
    "call",
    [
        "opwire.clip(x, 200)",
        "opwire.maximum(x, 200)",
        "opwire.where(x > 0, x, 200)",
        "opwire.full_like(x, 200)",
        "opwire.pad(x, 1, constant_values=200)",
        "opwire.scatter(x, [0], 200)",
        "opwire.searchsorted(x, 200)",
        "nn.pad(x, (1, 1), value=200)",
        "x.fill(200)",
    ],
)
def test_a_number_that_the_dtype_cannot_hold_does_not_wrap(embedded, call):
    with pytest.raises(OverflowError):
        eval(call, {"opwire": opwire, "nn": nn, "x": opwire.asarray([1, 2], int8)})


def test_a_sorter_has_one_position_for_each_element(context):
    x = opwire.asarray([3.0, 1, 2])
    assert opwire.searchsorted(x, 2.5, sorter=[1, 2, 0]).item() == 2
    with pytest.raises(ValueError, match="sorter has shape"):
        opwire.searchsorted(x, 2.5, sorter=[1, 2])
    with pytest.raises(IndexError):
        opwire.searchsorted(x, 2.5, sorter=[1, -1, 0]).item()


@pytest.mark.parametrize("bad", [2.0, -0.1, np.nan])
def test_binary_cross_entropy_takes_only_probabilities(context, bad):
    good, wrong = opwire.asarray([0.5, 1.0]), opwire.asarray([0.5, bad])
    for x, target in ((wrong, good), (good, wrong)):
        with pytest.raises(ValueError, match="for a probability; expected 0 to 1"):
            nn.binary_cross_entropy(x, target).item()
