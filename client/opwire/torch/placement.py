"""Runs each operator on its tensors' device. For other devices, PyTorch does that in C++.

PyTorch's C++ side takes device 0 for the current one, whatever `torch.npu.set_device` was told.
A program that only uses device 0 runs none of this.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import torch

from opwire.runtime.current import current_device, on_device
from opwire.runtime.devices import device_count, has_device
from opwire.torch.device import NAME
from opwire.torch.frames import never_compiled


class Several:
    """Whether the program has named a device other than 0. Until then, nothing looks for one."""

    in_use = False
    # Mends the calls in which C++ asks for the current device, or sets it.
    patch: Callable[[], object]


def require_index(device: torch.device | None) -> None:
    if device is not None and device.index:
        if not has_device(device.index):
            last = device_count() - 1
            known = f"the last one is {NAME}:{last}" if last else f"the only one is {NAME}:0"
            raise RuntimeError(
                f"device {device} does not exist; {known}. OPWIRE_DEVICES sets their number"
            )
        use_several()


def index_of(device: torch.device | None) -> int:
    """The number of a device, which must exist. One that has none stands for the current one."""
    if device is None or (index := device.index) is None:
        return current_device()
    if index and (index != current_device() or not Several.in_use):
        require_index(device)
    return index


def mixed_devices(first: object, second: object) -> RuntimeError:
    return RuntimeError(
        "Expected all tensors to be on the same device, "
        f"but found at least two devices, {first} and {second}!"
    )


def placed(function: Callable[..., Any], args: Any, kwargs: Any, *, crosses: bool = False) -> Any:
    """Call it with its arguments' device current. Only one that `crosses` may take several."""
    named = kwargs.get("device")
    if type(named) is torch.device and named.type == NAME:
        index = index_of(named)
    else:
        found = _devices_among(args, [])
        if kwargs:
            _devices_among(kwargs.values(), found)
        if len(found) > 1 and not crosses:
            raise mixed_devices(*(torch.device(NAME, number) for number in found[:2]))
        index = found[0] if found else current_device()
    if index == current_device():
        return function(*args, **kwargs)
    with on_device(index):
        return function(*args, **kwargs)


def _devices_among(values: Iterable[Any], found: list[int]) -> list[int]:
    for value in values:
        if isinstance(value, torch.Tensor):
            if (index := value.get_device()) >= 0 and index not in found:
                found.append(index)
        elif type(value) is list:
            _devices_among(value, found)
    return found


def use_several() -> None:
    Several.patch()
    Several.in_use = True


def on_own_device(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        with on_device(x.get_device() if x.device.type == NAME else current_device()):
            return method(x, *args, **kwargs)

    return call


@never_compiled
def to_numbered(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = _numbered(kwargs["device"])
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return op._op_dk(key, *map(_numbered, args), **kwargs)


def _numbered(value: Any) -> Any:
    is_bare = type(value) is torch.device and value.index is None and value.type == NAME
    return torch.device(NAME, current_device()) if is_bare else value
