"""Claims PyTorch's one slot for an outside device."""

from types import ModuleType
from typing import Any

import torch

NAME = "npu"
# The hooks for a device written in Python are private, and change between releases.
SUPPORTED_VERSION = "2.13"

if not torch.__version__.startswith(f"{SUPPORTED_VERSION}."):
    raise ImportError(
        f"opwire.torch: PyTorch {torch.__version__} is installed; expected {SUPPORTED_VERSION}"
    )


def register(module: ModuleType) -> None:
    """Name the device, with `module` as `torch.npu`."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    # So that `.npu()` takes a lazy module, whose parameters have no shapes yet.
    parameters: Any = torch.nn.parameter
    parameters.UninitializedTensorMixin._allowed_methods.append(getattr(torch.Tensor, NAME))
    # Backward then runs in the caller's thread, and so in its context and on its stream. The
    # setting is each thread's own, so it is made around every call.
    autograd: Any = torch.autograd
    in_this_thread = autograd.set_multithreading_enabled(False)
    autograd._engine_run_backward = in_this_thread(autograd._engine_run_backward)
    # The transformer layers' shortcut for inference needs nested tensors, which the device lacks.
    torch.backends.mha.set_fastpath_enabled(False)


def require_index(device: torch.device | None) -> None:
    if device is not None and device.index:
        raise RuntimeError(f"device {device} does not exist; the only one is {NAME}:0")
