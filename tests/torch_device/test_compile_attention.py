"""A choice of attention kernel does not keep a graph from being recorded."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import opwire.torch  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("remote"),
    pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning"),
]


@pytest.mark.parametrize("is_split", [False, True])
def test_sdpa_kernel_is_recorded_and_undone(is_split, caplog):
    def attend(x):
        with sdpa_kernel(SDPBackend.MATH):
            y = F.scaled_dot_product_attention(x, x, x, is_causal=True)
            if is_split:
                torch._dynamo.graph_break()
            return F.scaled_dot_product_attention(y, x, x)

    compiled = torch.compile(attend)
    with caplog.at_level(logging.INFO, "opwire.torch"):
        for x in torch.linspace(-1, 1, 128).reshape(2, 1, 2, 4, 8):
            torch.testing.assert_close(compiled(x.npu()).cpu(), attend(x))
            assert torch.backends.cuda.flash_sdp_enabled()
    assert not [x for x in caplog.records if x.name == "opwire.torch"]
