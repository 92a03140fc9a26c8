"""How an ATen operator is given to the device.

A `lowering` is written on opwire tensors, and a `kernel` on PyTorch's. Either takes the arguments
of the operator's schema, less any trailing ones that have their default values.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch

from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.ordering import in_row_major
from opwire.array_api.tensor import Tensor
from opwire.runtime.buffers import Buffer
from opwire.torch.tensors import from_opwire, is_whole, to_opwire

Operator: TypeAlias = Any
Function: TypeAlias = Callable[..., Any]
Defined = TypeVar("Defined", bound=Function)

aten: Any = torch.ops.aten

_PLAIN = frozenset((int, float, bool, type(None)))

LOWERINGS: dict[Operator, Function] = {}
KERNELS: dict[Operator, Function] = {}
# Lowerings that check their own arguments, and so can skip PyTorch's checks and its allocation.
DIRECT: set[Operator] = set()
# Kernels of PyTorch's own that touch no element, and so are given to it with no Python around them.
BORROWED: set[Operator] = set()
# Kernels for other dispatch keys than the device's own.
LAYERED: dict[tuple[Operator, str], Function] = {}
# Names that the installed PyTorch has no operator for.
ABSENT: set[str] = set()


def operators(names: str) -> list[Operator]:
    """The overloads that names such as "add.Tensor relu" stand for, where this release has them."""
    found = []
    for full_name in names.split():
        name, _, overload = full_name.partition(".")
        try:
            found.append(getattr(getattr(aten, name), overload or "default"))
        except AttributeError:
            ABSENT.add(full_name)
    return found


def lowering(names: str, *, direct: bool = False) -> Callable[[Defined], Defined]:
    """Define pure operators. Their in-place and `out=` forms follow from the schemas."""

    def define(function: Defined) -> Defined:
        LOWERINGS.update(dict.fromkeys(operators(names), function))
        DIRECT.update(operators(names) if direct else ())
        return function

    return define


def kernel(names: str) -> Callable[[Defined], Defined]:
    def define(function: Defined) -> Defined:
        KERNELS.update(dict.fromkeys(operators(names), function))
        return function

    return define


def composite(names: str) -> Callable[[Defined], Defined]:
    """Define operators by other ones, above autograd, which then needs no formula for them."""

    def define(function: Defined) -> Defined:
        LAYERED.update({(op, "AutogradPrivateUse1"): function for op in operators(names)})
        return kernel(names)(function)

    return define


def call_lowering(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call it with PyTorch's arguments. Each tensor that it returns owns all of a new buffer."""
    taken: list[Buffer] = []
    if kwargs:
        kwargs = {name: _lowered(value, taken) for name, value in kwargs.items()}
    args = [value if type(value) in _PLAIN else _lowered(value, taken) for value in args]
    # Programs call `view` on the results that PyTorch makes contiguous.
    return _owned(in_row_major(function, *args, **kwargs), taken)


def raised(result: Any) -> Any:
    """What a lowering returned, as PyTorch's tensors."""
    if isinstance(result, Tensor):
        return from_opwire(result)
    return type(result)(map(raised, result)) if type(result) in (tuple, list) else result


def _lowered(value: Any, taken: list[Buffer]) -> Any:
    if type(value) is list:
        if _PLAIN.issuperset(map(type, value)):
            return tuple(value)
        return tuple([_lowered(item, taken) for item in value])
    if isinstance(value, torch.Tensor):
        value = to_opwire(value)
        taken.append(value.buffer)
    return value


def _owned(result: Any, taken: list[Buffer]) -> Any:
    if isinstance(result, Tensor):
        if result.buffer in taken or not is_whole(result):
            return bind(prims.copy, result)
        taken.append(result.buffer)
    elif isinstance(result, tuple):
        return tuple([_owned(item, taken) for item in result])
    elif isinstance(result, list):
        return [_owned(item, taken) for item in result]
    return result
