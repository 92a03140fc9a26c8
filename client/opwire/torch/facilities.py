"""What PyTorch expects of a device's C++ side: generators, pinned memory, `torch.accelerator`."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from opwire.torch import npu
from opwire.torch.device import NAME
from opwire.torch.frames import never_compiled
from opwire.torch.npu.devices import DEVICE, require_device
from opwire.torch.tensors import CPU_KEYS, PLAIN_TYPES

_PlainGenerator: Any = torch.Generator
_record_stream = torch.Tensor.record_stream


class _AnyGenerator(type(_PlainGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, _PlainGenerator) if cls is Generator else super().__instancecheck__(x)


class Generator(_PlainGenerator, metaclass=_AnyGenerator):  # type: ignore[misc]
    """`torch.Generator`, which also takes the device "npu"."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if torch.device(device).type != NAME:
            return _PlainGenerator.__new__(_PlainGenerator if cls is Generator else cls, device)
        made = _PlainGenerator.__new__(_DeviceGenerator)
        made.device = torch.device(NAME, require_device(device))
        return made


class _DeviceGenerator(_PlainGenerator):  # type: ignore[misc]
    """Its state is a CPU generator's, from which each operator on the device takes a seed."""

    device = DEVICE

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self.device,), (self.initial_seed(), None, self.get_state())

    def clone_state(self) -> Any:
        return Generator(self.device).set_state(self.get_state())


def pin_memory(x: torch.Tensor, device: Any = None) -> torch.Tensor:
    """A copy that says it is pinned. Transfers to the engine are as fast from any memory."""
    return x if is_pinned(x) else _pinned(x.clone())


def _pinned(x: torch.Tensor) -> torch.Tensor:
    if not x.is_cpu:
        raise RuntimeError(f"cannot pin '{x.type()}' only dense CPU tensors can be pinned")
    vars(x.untyped_storage())["opwire_pinned"] = True
    return x


def is_pinned(x: torch.Tensor, device: Any = None) -> bool:
    return torch._C._has_storage(x) and hasattr(x.untyped_storage(), "opwire_pinned")


def pinning(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """PyTorch would ask the device for an allocator of pinned memory, which only C++ can give."""

    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if not kwargs.get("pin_memory"):
            return factory(*args, **kwargs)
        return _pinned(factory(*args, **kwargs | {"pin_memory": False}))

    stand_in = standing_in(factory, make)
    stand_in.__qualname__ = factory.__name__  # by which pickle finds it
    return stand_in


@never_compiled
def pinning_kernel(usual: Any, /, *args: Any, pin_memory: bool = False, **options: Any) -> Any:
    """`pinning`, for one of the CPU's kernels."""
    x = usual.call_boxed(CPU_KEYS, *args, **options)
    return _pinned(x) if pin_memory else x


def pinning_like(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """`pinning` for `zeros_like` and its kin, which a tensor's class may override by identity."""
    name, usual = factory.__name__, pinning(factory)

    def make(*args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) not in PLAIN_TYPES and has_torch_function(args[:1]):
            try:
                return handle_torch_function(getattr(torch, name), args[:1], *args, **kwargs)
            except TypeError as error:  # a class that was imported earlier knows the original
                if "no implementation found" not in str(error):
                    raise
        return usual(*args, **kwargs)

    stand_in = standing_in(factory, make)
    stand_in.__qualname__ = name
    return stand_in


def standing_in(function: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """`wrapper`, which TorchScript then takes for the built-in `function` and does not compile."""
    builtins: Any = torch.jit._builtins
    if builtin := builtins._find_builtin(function):
        builtins._register_builtin(wrapper, builtin)
    return update_wrapper(wrapper, function)


def record_any_stream(x: torch.Tensor, stream: Any) -> None:
    # The engine orders a tensor's uses across streams by itself.
    if not isinstance(stream, npu.Stream):
        _record_stream(x, stream)


def scatter(
    x: torch.Tensor, devices: list[int], sizes: list[int] | None, dim: int, *_: Any
) -> list[torch.Tensor]:
    parts = x.split_with_sizes(sizes, dim) if sizes else x.chunk(len(devices), dim)
    return [part.to(f"{NAME}:{index}") for part, index in zip(parts, devices, strict=False)]


def broadcast(tensors: list[torch.Tensor], devices: list[int], _: int) -> list[list[torch.Tensor]]:
    return [[x.to(f"{NAME}:{index}") for x in tensors] for index in devices]


def gather(parts: list[torch.Tensor], dim: int, destination: int | None) -> torch.Tensor:
    device = "cpu" if destination == -1 else f"{NAME}:{require_device(destination)}"
    return torch.cat([part.to(device) for part in parts], dim)


# The functions of `torch._C` that `DataParallel` calls.
DATA_PARALLEL = {"_broadcast_coalesced": broadcast, "_gather": gather, "_scatter": scatter}


def as_on_the_cpu(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method that is told of the CPU wherever its caller names this device."""

    def told(x: Any) -> Any:
        return torch.device("cpu") if isinstance(x, torch.device) and x.type == NAME else x

    def call(*args: Any, **kwargs: Any) -> Any:
        return method(*map(told, args), **{name: told(x) for name, x in kwargs.items()})

    return update_wrapper(call, method)
