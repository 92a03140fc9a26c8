"""What programs for CUDA or Ascend ask of the hardware, and a server has no true answer to."""

import os
import re
import warnings

import torch

from opwire.torch.npu.devices import DeviceLike, get_device_name, require_device
from opwire.torch.tensors import TORCH_DTYPES

__all__ = [
    "get_allocator_backend",
    "get_device_capability",
    "get_per_process_memory_fraction",
    "get_soc_version",
    "host_empty_cache",
    "ipc_collect",
    "set_per_process_memory_fraction",
    "utilization",
]

_CAPABILITY = "TORCH_NPU_DEVICE_CAPABILITY"
# The vendor's number for the first chip of each family.
_CHIPS = {
    "Ascend910A": 102,
    "Ascend310P": 200,
    "Ascend910B": 220,
    "Ascend310B": 240,
    "Ascend910_93": 250,
    "Ascend950": 260,
}


def get_soc_version() -> int:
    """That of the family which the device's name gives, or the vendor's -1 for an unknown one."""
    return next((n for family, n in _CHIPS.items() if get_device_name().startswith(family)), -1)


def get_device_capability(device: DeviceLike = None) -> tuple[int, int]:
    """The vendor's setting, or else 8.0, from which libraries conclude that bfloat16 works."""
    require_device(device)
    text = os.environ.get(_CAPABILITY) or "8.0"
    if not (parts := re.fullmatch(r"(\d+)\.(\d+)", text)):
        raise ValueError(f"{_CAPABILITY} is {text!r}; expected two numbers, such as 8.0")
    return int(parts[1]), int(parts[2])


def accelerator_capability(device: DeviceLike = None, /) -> dict[str, set[torch.dtype]]:
    """What `torch.accelerator` means by a capability."""
    require_device(device)
    return {"supported_dtypes": set(TORCH_DTYPES.values())}


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    require_device(device)
    if not 0 <= fraction <= 1:
        raise ValueError(f"fraction is {fraction}; expected 0 to 1")
    if fraction < 1:
        warnings.warn(
            "set_per_process_memory_fraction has no effect; "
            "the server's memory limit and the tenant's quota apply",
            stacklevel=2,
        )


def get_per_process_memory_fraction(device: DeviceLike = None) -> float:
    require_device(device)
    return 1.0


def utilization(device: DeviceLike = None) -> int:
    raise NotImplementedError("a server does not tell clients how busy it is; see its metrics")


def get_allocator_backend() -> str:
    return "native"


def ipc_collect() -> None:
    """Nothing to do: no tensor is shared with another process by a handle."""


def host_empty_cache() -> None:
    """Nothing to do: pinned tensors are in ordinary memory."""
