"""The one device, which is opwire's current context."""

import os
from typing import Any, NamedTuple, TypeAlias

import torch

from opwire.runtime.current import current_context
from opwire.torch.device import NAME, require_index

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


def require_device(device: DeviceLike) -> None:
    if device is not None:
        named = torch.device(NAME, device) if isinstance(device, int) else torch.device(device)
        if named.type != NAME:
            raise ValueError(f"device is {named}; expected {DEVICE}")
        require_index(named)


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


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: DeviceLike) -> None:
    """Check that the device exists. A negative index chooses nothing, as in `torch.cuda`."""
    if not (isinstance(device, int) and device < 0):
        require_device(device)


class device:  # noqa: N801
    """A `with` block in which a device is the current one."""

    def __init__(self, device: DeviceLike) -> None:
        set_device(device)
        self.idx = 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


def device_of(obj: Any) -> device:
    return device(obj.device if obj.device.type == NAME else None)


def can_device_access_peer(device_id: DeviceLike, peer_device_id: DeviceLike) -> bool:
    require_device(device_id)
    require_device(peer_device_id)
    return False


def synchronize(device: DeviceLike = None) -> None:
    """Wait for the work on every stream, and raise the first error among it."""
    require_device(device)
    current_context().synchronize()


def get_device_name(device_name: DeviceLike = None) -> str:
    """OPWIRE_NPU_NAME, if it is set."""
    require_device(device_name)
    return os.environ.get("OPWIRE_NPU_NAME") or _DEFAULT_NAME


def get_device_properties(device_name: DeviceLike = None) -> DeviceProperties:
    """The name, the engine's memory limit and its number of threads."""
    name, status = get_device_name(device_name), current_context().status()
    return DeviceProperties(name, status["limit_bytes"], status["threads"])
