"""`opwire.compile` follows the device's tensors that a function names."""

import pytest
import torch

import opwire
from opwire.torch import to_opwire

pytestmark = pytest.mark.usefixtures("remote")


def test_writes_are_seen_and_new_data_is_traced_again():
    w, x, traces = torch.ones(2, device="npu"), opwire.ones(()), []
    scaled = opwire.compile(lambda x: traces.append(1) or x * to_opwire(w))
    assert scaled(x).tolist() == [1, 1]
    w[0] = 5
    assert scaled(x).tolist() == [5, 1]
    assert len(traces) == 1
    w.data = w * 2
    assert scaled(x).tolist() == [10, 2]
    w.data = w[1:]
    assert scaled(x).tolist() == [2]
