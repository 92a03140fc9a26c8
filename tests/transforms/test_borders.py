"""Zeros that a compiled function puts round an image become a convolution's own padding."""

import numpy as np
import pytest

import opwire
from opwire import nn
from tests.transforms.test_fusing import compared, normal


def written_into_zeros(x, value=0):
    whole = opwire.full((2, 4, 8, 10), value, dtype=x.dtype)
    whole[:, :, 1:7, 2:9] = x
    return whole


def changed_after(x):
    whole = written_into_zeros(x)
    whole[:, :, 0] = 1
    return whole


def with_source_changed_after(x):
    source = x + 1
    whole = nn.pad(source, (1, 1))
    source *= 2
    return whole


def every_other_row(x):
    whole = opwire.zeros((2, 4, 12, 7), dtype=x.dtype)
    whole[:, :, ::2] = x
    return whole


FOLDED = [written_into_zeros, lambda x: nn.pad(x, (0, 1, 2, 0)), lambda x: nn.pad(x, (1, 1))]
KEPT = [
    changed_after,
    with_source_changed_after,
    every_other_row,
    lambda x: written_into_zeros(x, 1),
    lambda x: written_into_zeros(x)[:, :, 1:],
    lambda x: nn.pad(x, (1, 1), value=2),
    lambda x: nn.pad(x, (9, 0)),
]


@pytest.mark.parametrize("padded", FOLDED + KEPT)
@pytest.mark.usefixtures("embedded")
def test_only_plain_borders_are_folded(padded):
    found, expected, steps = compared(
        lambda x, weight: nn.conv2d(padded(x), weight, stride=2, padding=1),
        normal(2, 4, 6, 7),
        normal(5, 4, 4, 4),
    )
    np.testing.assert_array_equal(found, expected)
    assert ("copy" not in steps and "concat" not in steps) == (padded in FOLDED), steps
