import numpy as np
import pytest

import opwire
from opwire.array_api.dispatch import copy_into

# Small writes are copied in and large ones computed in place, so each runs at both sizes.
SIDES = [4, 300]

PROGRAMS = [
    "x += y",
    "x *= x",
    "x += x.T",
    "x -= x[0]",
    "x[1:] += x[:-1]",
    "x[::-1] = x",
    "x[1] *= 3",
    "x.T[1:3] = y[0]",
    "x.reshape(-1)[5:] += 1",
    "x[x > 0] = 0",
    "x[[0, 2]] = x[[2, 0]]",
    "x[[0, 2]] = x[:2]",
    "x[:, [1, 3]] += y[:, :2]",
    "z = x + y; x[...] = z; y -= z",
    "v = x[1]; x += 1; y[0] = v",
    "x @= y > 0",
]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("side", SIDES)
def test_writes_and_views_behave_as_numpys(context, program, side):
    rng = np.random.default_rng(side)
    arrays = {name: rng.integers(-9, 9, (side, side)).astype(np.float32) for name in "xy"}
    tensors = {name: opwire.asarray(array) for name, array in arrays.items()}
    exec(program, arrays)
    exec(program, tensors)
    for name in "xy":
        np.testing.assert_array_equal(tensors[name].numpy(), arrays[name], strict=True)


def test_writes_that_would_lose_values_are_refused(embedded):
    x = opwire.arange(3)
    with pytest.raises(TypeError, match="add in place: the result is float64"):
        x += 0.5
    with pytest.raises(ValueError, match=r"shape \(2, 3\); expected \(3,\)"):
        x += opwire.ones((2, 3), opwire.int64)
    with pytest.raises(ValueError, match="more than once"):
        opwire.broadcast_to(x, (2, 3))[...] = 1
    with pytest.raises(TypeError, match="cannot write into a tensor"):
        np.add(1, 2, out=x)
    with pytest.raises(ValueError, match="read-only"):
        np.copyto(x, 5)
    assert x.tolist() == [0, 1, 2]


def test_targets_of_one_write_may_interleave_but_not_share_elements(embedded):
    x, ones = opwire.zeros(6), opwire.ones(3)
    with pytest.raises(ValueError, match="share elements"):
        copy_into([x[:3], x[:1:-1][1:]], [ones, ones])
    copy_into([x[::2], x[::-2]], [ones, ones * 2])
    assert x.tolist() == [1, 2] * 3
