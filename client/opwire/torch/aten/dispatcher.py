"""Hands the tables to PyTorch's dispatcher, and finds a way to run each operator they lack."""

import threading
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_map_only

from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch.aten.fallback import run_on_cpu
from opwire.torch.aten.gradients import is_observed
from opwire.torch.aten.memory import resize
from opwire.torch.aten.operands import number
from opwire.torch.aten.remembering import remembering
from opwire.torch.aten.schemas import first_written, functional_form, in_place_form, out_names
from opwire.torch.aten.table import (
    BORROWED,
    DIRECT,
    KERNELS,
    LAYERED,
    LOWERINGS,
    Function,
    Operator,
    aten,
    call_lowering,
    raised,
)
from opwire.torch.frames import never_compiled
from opwire.torch.placement import Several, placed
from opwire.torch.tensors import TORCH_DTYPES, dtype_of, to_opwire, write, write_lock
from opwire.wire.errors import OpwireError

_is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor

_KEY = "PrivateUse1"
# A decomposition may call its own operator on simpler arguments, but not this many times over.
_MAX_NESTING = 6
# These fill an output of any shape that has the right number of elements.
_SEQUENCES = frozenset(("arange", "range", "linspace", "logspace"))
_BETWEEN_DEVICES = frozenset(
    (aten.copy_.default, aten._copy_from.default, aten._has_compatible_shallow_copy_type.default)
)
# As PyTorch's messages spell them.
_TYPE_NAMES = {
    dtype: name.removesuffix("Storage")
    for dtype, name in torch.storage._dtype_to_storage_type_map().items()
}

# Registrations last as long as these do.
_libraries: list[torch.library.Library] = []


class _Nesting(threading.local):
    def __init__(self) -> None:
        self.operators: list[Operator] = []


_nesting = _Nesting()


def install() -> None:
    opened: Any = torch.library.Library
    library, everything = opened("aten", "IMPL"), opened("_", "IMPL")
    _libraries.extend((library, everything))
    direct = [op for op in LOWERINGS if op in DIRECT or not _checks_then_calls_out(op)]
    in_place = filter(None, map(in_place_form, DIRECT))
    # PyTorch would compose `addr.out` of steps that each round.
    for op in {*KERNELS, *direct, *in_place, aten.addr.out}:
        library.impl(op, KERNELS[op] if op in BORROWED else _implementation(op), _KEY)
    for (op, key), function in LAYERED.items():
        run = _as_kernel(op, function)
        is_composite = key == f"Autograd{_KEY}" and first_written(op) is None
        library.impl(op, _above_autograd(op, run) if is_composite else run, key)
    everything.fallback(_fallback, _KEY)
    everything.fallback(torch.library.fallthrough_kernel, f"Autocast{_KEY}")


def _checks_then_calls_out(op: Operator) -> bool:
    """Whether PyTorch checks the arguments and lays out the results, then calls the `out=` form."""
    return bool(op.has_kernel_for_dispatch_key("CompositeExplicitAutogradNonFunctional"))


@never_compiled
def _fallback(op: Operator, /, *args: Any, **kwargs: Any) -> Any:
    return _implementation(op)(*args, **kwargs)


@cache
def _implementation(op: Operator) -> Function:
    if op in LOWERINGS and op not in KERNELS:
        return _remembering(op, _as_kernel(op, LOWERINGS[op], lowers=True), calls_torch=False)
    return _remembering(op, _as_kernel(op, _derived(op)), calls_torch=True)


def _remembering(op: Operator, function: Function, *, calls_torch: bool) -> Function:
    takes_tensors = any("Tensor" in str(x.type) for x in op._schema.arguments)
    can_repeat = op.namespace == "aten" and not op.is_view and torch.Tag.inplace_view not in op.tags
    return (
        remembering(function, calls_torch=calls_torch) if takes_tensors and can_repeat else function
    )


def _above_autograd(op: Operator, function: Function) -> Function:
    """Only a call that records no derivative can be remembered."""
    remembered = _remembering(op, function, calls_torch=True)

    @never_compiled
    def run(*args: Any, **kwargs: Any) -> Any:
        is_plain = not (torch.is_grad_enabled() or is_observed())
        return (remembered if is_plain else function)(*args, **kwargs)

    return run


def _as_kernel(op: Operator, function: Function, *, lowers: bool = False) -> Function:
    # A copy never reads its target, and its transfer should not hold up other threads' writes.
    written = None if op is aten.copy_.default else first_written(op)
    crosses = op in _BETWEEN_DEVICES

    @never_compiled
    def run(*args: Any, _is_placed: bool = False, **kwargs: Any) -> Any:
        # A factory or a copy may be the first to name another device.
        index: Any = getattr(kwargs.get("device"), "index", 0) if kwargs else 0
        if (Several.in_use or index) and not _is_placed:
            return placed(partial(run, _is_placed=True), args, kwargs, crosses=crosses)
        try:
            if written is not None:
                with _lock_of(args[written] if isinstance(written, int) else kwargs[written]):
                    if lowers:
                        return raised(call_lowering(function, args, kwargs))
                    return function(*args, **kwargs)
            if lowers:
                return raised(call_lowering(function, args, kwargs))
            return function(*args, **kwargs)
        except (TypeError, ValueError, OverflowError) as error:
            if isinstance(error, OpwireError):
                raise
            # PyTorch reports bad arguments so, and programs catch that.
            raise RuntimeError(f"{op}: {error}") from error

    return run


def _lock_of(target: Any) -> AbstractContextManager[object]:
    """Held from reading a target to writing it, or another thread's write could be lost."""
    if type(target) is list:
        target = target[0] if target else None
    # Under `torch.func` a layered operator gets wrappers, which have no storage.
    return nullcontext() if target is None or _is_wrapper(target) else write_lock(target)


def _derived(op: Operator) -> Function:
    if op in KERNELS:
        return KERNELS[op]
    pure = functional_form(op)
    if pure is not None and (pure in LOWERINGS or pure in KERNELS or pure in decomposition_table):
        return partial(_into_out if out_names(op) else _in_place, op, _values_of(pure))
    if op in decomposition_table:
        return partial(_decomposed, op, decomposition_table[op])
    if pure is not None and not out_names(op):
        # PyTorch makes some pure forms out of the in-place one, which would lead back here.
        copied = partial(_in_place, op, lambda args, kwargs: to_opwire(pure(*args, **kwargs)))
        return partial(_decomposed, op, copied)
    return partial(run_on_cpu, op)


def _values_of(pure: Operator) -> Function:
    """A function from the operator's arguments to its results as opwire tensors."""
    if pure in LOWERINGS:
        return partial(call_lowering, LOWERINGS[pure])
    function = _derived(pure)

    def values(args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        lowered = tree_map_only(torch.Tensor, to_opwire, result)
        # The detour gives each result a buffer that no argument has.
        return call_lowering(lambda *_: lowered, args, {})

    return values


def _in_place(op: Operator, values: Function, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    target: torch.Tensor = args[0]
    result = values(args, kwargs)
    if result.shape != target.shape:
        raise RuntimeError(
            f"output with shape {list(target.shape)} doesn't match "
            f"the broadcast shape {list(result.shape)}"
        )
    _store(target, result)
    return target


def _into_out(op: Operator, values: Function, /, *args: Any, **kwargs: Any) -> Any:
    targets = [kwargs.pop(name) for name in out_names(op)]
    for name in _taken_from_out(op):
        kwargs[name] = kwargs.get(name) or getattr(targets[0], name)
    results = values(args, kwargs)
    for target, result in zip(targets, results if len(targets) > 1 else [results], strict=True):
        if result is None:
            continue
        if op._opname in _SEQUENCES and target.numel() == result.size:
            result = result.reshape(tuple(target.shape))  # noqa: PLW2901
        if op._opname in ("all", "any") and target.dtype is torch.bool:
            result = cast(result, dtypes.bool_)  # noqa: PLW2901  (those of uint8 are uint8)
        if target.shape != result.shape:
            if target.numel():
                warnings.warn(
                    f"{op}: an output of shape {list(target.shape)} was resized "
                    f"to {list(result.shape)}",
                    stacklevel=3,
                )
            resize(target, result.shape)
        _store(target, result)
    return targets[0] if len(targets) == 1 else tuple(targets)


@cache
def _taken_from_out(op: Operator) -> set[str]:
    """The options of the pure form that default to those of the output."""
    options = {x.name for x in functional_form(op)._schema.arguments if x.kwarg_only}
    # A norm of complex numbers is real, so its output's dtype is not the one it works in.
    return set() if "norm" in op.name() else options & {"dtype", "device"}


def _store(target: torch.Tensor, result: Tensor) -> None:
    dtype = TORCH_DTYPES[result.dtype]
    if dtype is not target.dtype and not torch.can_cast(dtype, target.dtype):
        ours, theirs = (_TYPE_NAMES.get(x, x) for x in (dtype, target.dtype))
        raise RuntimeError(f"result type {ours} can't be cast to the desired output type {theirs}")
    write(target, number(result, dtype_of(target.dtype)))


def _decomposed(op: Operator, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    running = _nesting.operators
    if running.count(op) >= _MAX_NESTING:
        return run_on_cpu(op, *args, **kwargs)
    running.append(op)
    try:
        return function(*args, **kwargs)
    finally:
        running.pop()
