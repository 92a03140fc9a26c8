"""The devices, each of which is one of opwire's contexts."""

import os
from typing import Any, NamedTuple, TypeAlias

import torch

from opwire.runtime import current
from opwire.runtime.context import Context
from opwire.runtime.current import current_context, current_device
from opwire.runtime.devices import device_count
from opwire.torch.device import NAME
from opwire.torch.placement import index_of

__all__ = [
    "can_device_access_peer",
    "current_device",
    "device",
    "device_count",
    "device_of",
    "get_device_name",
    "get_device_properties",
    "init",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "set_device",
    "synchronize",
]

DeviceLike: TypeAlias = torch.device | str | int | None

# A device has to be named before it can be spelled.
torch.utils.backend_registration.rename_privateuse1_backend(NAME)
DEVICE = torch.device(NAME, 0)
# Libraries choose their Ascend code by looking for "Ascend910" in the name.
_DEFAULT_NAME = "Ascend910B (opwire)"


class DeviceProperties(NamedTuple):
    name: str
    total_memory: int
    multi_processor_count: int


def require_device(device: DeviceLike) -> int:
    """The device's number. None, and "npu" alone, stand for the current one."""
    if device is None:
        return current_device()
    named = torch.device(NAME, device) if isinstance(device, int) else torch.device(device)
    if named.type != NAME:
        raise ValueError(f"device is {named}; expected {DEVICE}")
    return index_of(named)


def context_of(device: DeviceLike) -> Context:
    return current.device_context(require_device(device))


def is_available() -> bool:
    """True, even if the server is down: libraries would otherwise move to the CPU unnoticed."""
    return True


def is_initialized() -> bool:
    return True


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def init() -> None:
    """Connect now, and not at the first use of a tensor."""
    current_context()


def set_device(device: DeviceLike) -> None:
    """Choose this thread's current device. A negative index chooses nothing, as in `torch.cuda`."""
    if not (isinstance(device, int) and device < 0):
        current.set_device(require_device(device))


class device:  # noqa: N801
    """A `with` block in which a device is the current one."""

    def __init__(self, device: DeviceLike) -> None:
        is_none = device is None or (isinstance(device, int) and device < 0)
        self.idx = -1 if is_none else require_device(device)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = current_device()
        set_device(self.idx)

    def __exit__(self, *_: object) -> None:
        set_device(self.prev_idx)


def device_of(obj: Any) -> device:
    return device(obj.device if obj.device.type == NAME else None)


def can_device_access_peer(device_id: DeviceLike, peer_device_id: DeviceLike) -> bool:
    return require_device(device_id) != require_device(peer_device_id)


def synchronize(device: DeviceLike = None) -> None:
    """Wait for the work on every stream, and raise the first error among it."""
    context_of(device).synchronize()


def get_device_name(device_name: DeviceLike = None) -> str:
    """OPWIRE_NPU_NAME, if it is set."""
    require_device(device_name)
    return os.environ.get("OPWIRE_NPU_NAME") or _DEFAULT_NAME


def get_device_properties(device_name: DeviceLike = None) -> DeviceProperties:
    """The name, the engine's memory limit and its number of threads."""
    name, status = get_device_name(device_name), context_of(device_name).status()
    return DeviceProperties(name, status["limit_bytes"], status["threads"])
