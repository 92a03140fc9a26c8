"""Importing this, as `torch_npu.contrib.transfer_to_npu`, sends a CUDA program to the device."""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo  # it takes classes from `torch.cuda` as it loads, and needs the real ones
from torch.utils._device import DeviceContext, _device_constructors

from opwire.torch import facilities, npu
from opwire.torch.device import NAME

_CUDA = re.compile(r"cuda(:\d+)?")
_MORE_FACTORIES = """
    empty_like from_file full_like hann_window normal ones_like rand_like randint_like randn_like
    zeros_like
"""
_TENSOR_METHODS = """
    new new_empty new_empty_strided new_full new_ones new_tensor new_zeros npu to
"""
# Functions of these that take a device, or a device's type, by position or by any keyword.
_TAKING_A_DEVICE: list[tuple[Any, str]] = [
    (torch, " ".join(x.__name__ for x in _device_constructors() if hasattr(torch, x.__name__))),
    (torch, _MORE_FACTORIES),
    (torch, "get_autocast_dtype is_autocast_enabled"),
    (torch.Tensor, _TENSOR_METHODS),
    (torch.nn.Module, "npu to to_empty"),
    (torch.serialization, "default_restore_location"),
    (torch.amp, "custom_bwd custom_fwd"),
    (torch.amp.autocast, "__init__"),
    (torch.amp.GradScaler, "__init__"),
    (DeviceContext, "__init__"),
    (npu.Stream, "__init__"),
    (npu.device, "__init__"),
]


def _moved(value: Any) -> Any:
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device(NAME, value.index)
    if isinstance(value, str) and _CUDA.fullmatch(value):
        return value.replace("cuda", NAME)
    return value


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_moved, args), **{name: _moved(x) for name, x in kwargs.items()})

    return facilities.standing_in(function, call)


def _redirect() -> None:
    for owner, names in _TAKING_A_DEVICE:
        for name in set(names.split()):
            setattr(owner, name, _redirected(getattr(owner, name)))
    generator: Any = facilities.Generator
    generator.__new__ = staticmethod(_redirected(generator.__new__))
    for owner in (torch.Tensor, torch.nn.Module):
        setattr(owner, "cuda", getattr(owner, NAME))  # noqa: B010
    setattr(torch.Tensor, "is_cuda", vars(torch.Tensor)[f"is_{NAME}"])  # noqa: B010
    for ours, theirs in ((npu, torch.cuda), (npu.amp, torch.cuda.amp)):
        for name, value in vars(ours).items():
            if callable(value) and name in vars(theirs):
                setattr(theirs, name, value if isinstance(value, type) else _redirected(value))


_redirect()
