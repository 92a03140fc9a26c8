"""Whether the installed PyTorch can have the device, and what happens where it cannot.

The hooks for a device written in Python are private, so any release may drop one. What counts is
that they are there, and not the release's number.
"""

import os
import sys
import warnings
from collections.abc import Callable
from operator import attrgetter
from types import ModuleType
from typing import Any, NoReturn

import torch

from opwire import torch_npu

# The releases that the device's tests have been run on.
TESTED = "torch>=2.12,<2.17"

# Checked before anything is registered. The modules look up further private parts as they load.
_HOOKS = (
    "utils.backend_registration._setup_privateuseone_for_python_backend",
    "_C._acc.DeviceGuard",
    "_C._acc.create_empty_tensor",
    "_C._construct_storage_from_data_pointer",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._to_dlpack_versioned",
    "UntypedStorage._swap_data_ptr_",
)


def wants_cuda() -> bool:
    """Whether the program was started by `opwire run --cuda`."""
    return os.environ.get("OPWIRE_AS_CUDA") == "1"


def require_hooks() -> None:
    for hook in _HOOKS:
        attrgetter(hook)(torch)


def refuse_device(lack: Exception) -> Callable[..., Any]:
    """Make each way of using the device raise with what to install. Returns what raises."""
    message = (
        f'opwire cannot give PyTorch {torch.__version__} the device "npu" ({lack}); '
        f"install a release that it works with: pip install '{TESTED}'"
    )

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(message) from lack

    def is_available() -> bool:
        warnings.warn(message, stacklevel=2)
        return False

    def function(name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return refuse

    npu = ModuleType("torch.npu")
    vars(npu).update(
        __getattr__=function,
        # PyTorch calls this before it makes a tensor on the device.
        _lazy_init=refuse,
        is_available=is_available,
        is_initialized=lambda: False,
        device_count=lambda: 0,
        # `torch.manual_seed` calls these two for every device.
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
    )
    torch.utils.backend_registration.rename_privateuse1_backend("npu")
    vars(torch)["npu"] = vars(torch_npu)["npu"] = sys.modules["torch.npu"] = npu
    for owner in (torch.Tensor, torch.nn.Module):
        setattr(owner, "npu", refuse)  # noqa: B010
    vars(torch_npu.contrib)["__getattr__"] = lambda name: function(name)()
    if wants_cuda():
        vars(torch.cuda).update(_lazy_init=refuse, is_available=is_available)
    return refuse
