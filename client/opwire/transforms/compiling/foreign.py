"""What the walk has to be told about other libraries' types, since it does not read their code."""

import io
import random
import sys
import threading
import weakref
from collections import ChainMap, UserDict, UserList
from collections.abc import Callable, MappingView
from configparser import RawConfigParser, SectionProxy
from contextvars import ContextVar
from functools import cached_property, partial
from operator import attrgetter, call, methodcaller
from types import (
    MappingProxyType,
    MethodType,
)
from typing import Any

import numpy as np

from opwire.transforms.compiling.guards import Found, Guards

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
RANDOM_MODULES = ("random", "numpy.random")
# What only holds other values. A new one with the same parts will do.
PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    cached_property: ("func",),
}
# How to reach what the standard library's other holders have, since their code is not read.
_HELD: dict[type, Callable[[Any], Any]] = {
    UserDict: attrgetter("data"),
    UserList: attrgetter("data"),
    ChainMap: attrgetter("maps"),
    MappingProxyType: dict,
    MappingView: list,
    weakref.WeakValueDictionary: dict,
    weakref.ref: call,
    RawConfigParser: attrgetter("_defaults", "_sections"),
    SectionProxy: attrgetter("parser"),
    ContextVar: methodcaller("get", None),
}
# Each has attributes, but no dictionary of its own.
FORWARDING: tuple[Any, ...] = (threading.local, *weakref.ProxyTypes)
# These pass for iterators, but are seldom used as such.
NOT_DRAWN: tuple[Any, ...] = (io.IOBase, *weakref.ProxyTypes)


def getters_of(value: Any, is_read: bool) -> list[Callable[[Any], Any]]:
    """The ways to what a library's object holds."""
    kind, torch = type(value), sys.modules.get("torch")
    getters = [getter for holder, getter in _HELD.items() if issubclass(kind, holder)]
    if is_read and torch and issubclass(kind, torch.nn.Module):
        getters.append(attrgetter("_parameters", "_buffers", "_modules"))
    if is_read and is_torch_tensor(value, "npu"):
        # It is captured, but `w.data = ...` gives it other memory.
        getters.append(methodcaller("untyped_storage"))
    if is_read and kind.__module__.startswith("pandas") and hasattr(kind, "to_numpy"):
        getters.append(methodcaller("to_numpy"))
    return getters


def is_torch_tensor(value: Any, device: str) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and issubclass(type(value), torch.Tensor) and value.device.type == device)


def guard_torch_tensor(guards: Guards, found: Found) -> bool:
    """Returns whether it is a leaf on the CPU, whose `grad` needs a guard too."""
    value = found.value
    if is_torch_tensor(value, "npu"):
        guards.expect(found, _torch_layout)
    elif is_torch_tensor(value, "cpu"):  # of which a program has only a copy
        if value.layout == sys.modules["torch"].strided and not (
            value.is_quantized or value.is_nested
        ):
            guards.expect(found, _torch_contents, value.nbytes)
            return bool(value.is_leaf and value.requires_grad)
        guards.is_blind = True
    return False


def _torch_contents(value: Any) -> tuple[Any, ...]:
    """Its version would miss a write through `data` or NumPy, and NumPy lacks some dtypes."""
    dense = value.new_empty(value.shape).copy_(value.detach())
    data = dense.view(-1).view(sys.modules["torch"].uint8).numpy()
    return value.device, value.dtype, value.shape, data.tobytes()


def _torch_layout(value: Any) -> tuple[Any, ...]:
    return value.dtype, value.shape, value.stride(), value.storage_offset()
