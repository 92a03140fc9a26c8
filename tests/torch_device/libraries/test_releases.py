"""The device goes by PyTorch's hooks, and not by its version."""

import opwire.torch  # noqa: F401
from opwire.torch.aten.table import ABSENT
from tests.helpers import run_python


def test_no_operator_is_misspelled():
    assert {"cholesky"} >= ABSENT  # which 2.14 dropped


def test_without_a_hook_only_the_device_fails():
    run_python("""
        import pytest, torch
        del torch.utils.backend_registration._setup_privateuseone_for_python_backend
        import opwire.torch

        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        model(torch.ones(2)).backward()
        assert model.bias.grad.tolist() == [1]
        with pytest.warns(match="pip install"):
            assert not torch.npu.is_available()
        for use in (
            "torch.ones(1, device='npu')", "model.to('npu')", "model.npu()", "model.bias.npu()",
            "torch.npu.set_device(0)", "from opwire.torch_npu.contrib import transfer_to_npu",
        ):
            with pytest.raises(RuntimeError, match="_setup_privateuseone.*pip install 'torch>="):
                exec(use)
    """)
