"""The replacements that give a CUDA program this device. `patches` puts them in place."""

import re
import warnings
from collections.abc import Callable
from functools import wraps
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from opwire.torch import facilities, npu
from opwire.torch.device import NAME
from opwire.torch.npu.mstx import mstx

_DEVICE = re.compile(r"cuda(:\d+)?")
_TYPE = re.compile(r"torch\.cuda\.(\w+Tensor)")

# `torch.cuda`'s names for those of `torch.npu`, where the two differ.
_RENAMED = {"CUDAGraph": "NPUGraph"}
_BACKENDS = {"nccl": "hccl", "cuda:nccl": f"{NAME}:hccl", "cuda:gloo": f"{NAME}:hccl"}

NVTX = {
    "mark": mstx.mark,
    "range": lambda msg, *args, **kwargs: mstx(msg.format(*args, **kwargs)),
    "range_end": mstx.range_end,
    "range_pop": mstx.range_pop,
    "range_push": lambda msg: mstx.range_push(msg),
    "range_start": lambda msg: mstx.range_start(msg),
}


def moved(value: Any) -> Any:
    """This device, if `value` names one of CUDA's."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device(NAME, value.index)
    if isinstance(value, str) and _DEVICE.fullmatch(value):
        return value.replace("cuda", NAME)
    return value


def redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, given this device wherever its caller names CUDA, by position or by keyword."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(moved, args), **{name: moved(x) for name, x in kwargs.items()})

    stand_in = facilities.standing_in(function, call)
    # The names by which pickle finds it.
    if getattr(torch, name := stand_in.__name__, None) is function:
        stand_in.__qualname__ = name
    elif getattr(torch.Tensor, name, None) is function:
        stand_in.__module__, stand_in.__qualname__ = "torch", f"Tensor.{name}"
    return stand_in


def with_hccl(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, to which "nccl" and "cuda:nccl" in a back end's name mean this device's."""

    def renamed(x: Any) -> Any:
        if not isinstance(x, str):
            return x
        return ",".join(_BACKENDS.get(part.lower(), part) for part in x.split(","))

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "backend" in kwargs:
            kwargs["backend"] = renamed(kwargs["backend"])
        return function(*map(renamed, args), **kwargs)

    return redirected(call)


def _properties(device: Any = None) -> Any:
    major, minor = npu.get_device_capability(device)
    ours = npu.get_device_properties(device)
    return SimpleNamespace(**ours._asdict(), major=major, minor=minor, gcnArchName=ours.name)


def counterparts() -> dict[str, Any]:
    """What `torch.npu` has, by the names of `torch.cuda`."""
    found = {name: x for name, x in vars(npu).items() if not isinstance(x, ModuleType)}
    found |= {theirs: found[ours] for theirs, ours in _RENAMED.items() if ours in found}
    # The vendor has another name for the argument.
    found["get_device_name"] = lambda device=None: npu.get_device_name(device)
    found["get_device_properties"] = _properties
    # CUDA's own is made of `current_stream` and `set_stream`, and Dynamo needs it to be a class.
    del found["StreamContext"]
    return {
        name: redirected(x) if callable(x) and not isinstance(x, type) else x
        for name, x in found.items()
        if not name.startswith("_")
    }


def by_default_on_cuda(function: Callable[..., Any], others: int) -> Callable[..., Any]:
    """One of autocast's switches, which is CUDA's if it gets only its `others` arguments."""

    def call(*args: Any, **kwargs: Any) -> Any:
        named = [NAME] if len(args) + len(kwargs) == others else []
        return function(*named, *args, **kwargs)

    return redirected(facilities.standing_in(function, call))


def with_cuda_types(method: Callable[..., Any]) -> Callable[..., Any]:
    """`Tensor.type`, which also takes a type by its name."""

    @wraps(method)
    def call(x: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dtype, str):
            dtype = _TYPE.sub(rf"torch.{NAME}.\1", dtype)
        return method(x, dtype, *args, **kwargs)

    return call


def with_cuda_default(usual: Callable[[Any], None]) -> Callable[[Any], None]:
    """`set_default_tensor_type`, as a default dtype and a default device."""

    @wraps(usual)
    def call(t: Any) -> None:
        named = _TYPE.fullmatch(t) if isinstance(t, str) else None
        on_cpu = getattr(getattr(npu, named[1]) if named else t, "on_cpu", None)
        usual(on_cpu or t)
        torch.set_default_device(NAME if on_cpu else None)

    return call


def with_cuda_locations(usual: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`torch.load`'s reading of `map_location`. A file saved here says "npu:0" for "cuda:0"."""

    def call(locations: Any) -> Any:
        if isinstance(locations, dict):
            locations = {moved(old): new for old, new in locations.items()} | locations
        return usual(locations)

    return call


def traced_as_cuda(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo's own answer for `is_cuda`, so that compiled code takes the same branches."""

    def is_cuda(variable: Any, tracer: Any) -> Any:
        if variable.device is not None and variable.device.type == NAME:
            return torch._dynamo.variables.ConstantVariable.create(True)
        return usual(variable, tracer)

    return is_cuda


def on_the_client(usual: Callable[..., None]) -> Callable[..., None]:
    """The older profiler's constructor. Told of CUDA, it would log a failure for each operator."""

    @wraps(usual)
    def init(*args: Any, **options: Any) -> None:
        if options.pop("use_cuda", False) | (options.pop("use_device", None) is not None):
            message = "torch.autograd.profiler times only the client; use torch.profiler.profile"
            warnings.warn(message, stacklevel=2)
        usual(*args, **options)

    return init


def storage_on_device(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
    """`UntypedStorage.cuda`."""
    place = torch.device(NAME, device) if isinstance(device, int) else moved(device or NAME)
    return storage.to(device=torch.device(place), non_blocking=non_blocking)
