"""Runs each operator on its tensors' device. For other devices, PyTorch does that in C++.

PyTorch's C++ side takes device 0 for the current one, whatever `torch.npu.set_device` was told.
A program that only uses device 0 runs none of this.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch

from opwire.runtime.current import current_device, on_device
from opwire.torch.device import NAME, index_of, mixed_devices
from opwire.torch.frames import never_compiled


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


@cache
def follow_current_device() -> torch.library.Library:
    """Have `x.to("npu")` and `torch.tensor(..., device="npu")` choose the current device."""
    aten: Any = torch.ops.aten
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for key in ("CPU", "AutogradCPU", "PrivateUse1", "AutogradPrivateUse1"):
        for op in (aten.to.device, aten.to.dtype_layout):
            library.impl(op, partial(_to, op), key)
    return library  # type: ignore[no-any-return]


@never_compiled
def _to(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = _numbered(kwargs["device"])
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return op._op_dk(key, *map(_numbered, args), **kwargs)


def _numbered(value: Any) -> Any:
    is_bare = type(value) is torch.device and value.index is None and value.type == NAME
    return torch.device(NAME, current_device()) if is_bare else value
