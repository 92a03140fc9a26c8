"""Lets the functions of `opwire.torch_npu` take device tensors and join PyTorch's autograd."""

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain, repeat
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException

import opwire.array_api as xp
from opwire import torch_npu
from opwire.array_api.catalog import ADAPTERS
from opwire.array_api.ordering import in_row_major
from opwire.array_api.recording import UnreadableError, thread
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.runtime.context import Context
from opwire.torch import custom_schemas
from opwire.torch.aten.gradients import Tensors, is_fake, recorded
from opwire.torch.aten.mathematics.random import _seed as seed_from
from opwire.torch.aten.table import Function, call_lowering, raised
from opwire.torch.device import NAME
from opwire.torch.npu import graph_tasks
from opwire.torch.npu.devices import context_of
from opwire.torch.placement import Several, placed
from opwire.torch.tensors import (
    TORCH_DTYPES,
    bytes_reached,
    from_opwire,
    host_array,
    layout_of,
    to_opwire,
)
from opwire.torch_npu.products import collective
from opwire.torch_npu.signatures import OPERATORS, TRAITS, Traits
from opwire.torch_npu.type_codes import QUANTIZED_CODES
from opwire.transforms.compiling.shapes import without_values
from opwire.transforms.reverse import Recording
from opwire.transforms.trees import Rebuild, flatten

_NAMESPACE = "torch_npu"
_PYTORCHS = (torch.Tensor, torch.dtype, torch.device, torch.layout)
# These use a tensor's label or its device, and none of its values.
_WITHOUT_DERIVATIVES = (
    "get_npu_format",
    "npu_alloc_float_status",
    "npu_clear_float_status",
    "npu_format_cast_",
    "npu_get_float_status",
)


# Their results are not tensors' values alone, or come from other ranks, so they end a graph.
_OUTSIDE_GRAPHS = (
    *_WITHOUT_DERIVATIVES,
    *collective.__all__,
    "empty_with_format",
    "from_storage",
    "to_storage",
)
# The vendor reads these arguments on the host, so programs pass them as CPU tensors.
_ON_THE_HOST = re.compile("len|^seed$|^offset$")
# diffusers calls this whenever it can import torch_npu, whatever device the model is on.
_ALSO_FOR_THE_CPU = ("npu_geglu",)
# The vendor raises RuntimeError for a bad argument, so programs catch that.
_AS_RUNTIME_ERRORS = {
    kind: type(kind.__name__, (kind, RuntimeError), {"__module__": __name__})
    for kind in (TypeError, ValueError)
}

_TRACERS = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FUNCTIONAL

IN_GRAPHS = {name: x for name, x in OPERATORS.items() if name not in _OUTSIDE_GRAPHS}


def register() -> None:
    ADAPTERS[_NAMESPACE] = _adapted
    custom_schemas.register()


def _adapted(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if (intercept := graph_tasks.state.interceptor) is not None:
        named = dict(zip(_parameter_names(function), args, strict=False)) | kwargs
        return intercept(function.__name__, named, partial(_converted, function, ()))
    return _converted(function, args, kwargs)


def _converted(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    leaves, rebuild = flatten((args, kwargs))
    if not _is_from_pytorch(leaves):
        return function(*args, **kwargs)
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    if torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _TRACERS)):
        is_wanted = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        return custom_schemas.traced(function.__name__, args, kwargs, is_wanted)
    try:
        if any(x.is_meta or is_fake(x) for x in tensors):
            return _described(function, leaves, rebuild)
        if any(x.is_cpu and x.ndim for x in tensors):
            if function.__name__ in _ALSO_FOR_THE_CPU:
                args, kwargs = rebuild(x.to(NAME) if torch.is_tensor(x) else x for x in leaves)
                return tuple(x.cpu() for x in _adapted(function, args, kwargs))
            leaves, rebuild = flatten(_with_host_arrays(function, args, kwargs))
        if Several.in_use:
            return placed(lambda *_: _run(function, leaves, rebuild), leaves, {})
        return _run(function, leaves, rebuild)
    except (TypeError, ValueError) as error:
        if type(error) not in _AS_RUNTIME_ERRORS:
            raise
        both = _AS_RUNTIME_ERRORS[type(error)](*error.args)
        vars(both).update(vars(error))
        raise both.with_traceback(error.__traceback__) from None


def _with_host_arrays(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    def lowered(name: str, x: Any) -> Any:
        is_count = torch.is_tensor(x) and x.is_cpu and not x.is_floating_point()
        return host_array(x).copy() if is_count and _ON_THE_HOST.search(name) else x

    names = chain(_parameter_names(function), repeat(""))
    return tuple(map(lowered, names, args)), {name: lowered(name, x) for name, x in kwargs.items()}


@cache
def _parameter_names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _described(function: Callable[..., Any], leaves: list[Any], rebuild: Rebuild) -> Any:
    """The results for fake or meta tensors. Their shapes are fixed, as a program's are."""

    def stand_in(x: Any) -> Any:
        if isinstance(x, torch.SymInt | torch.SymFloat):
            return int(x) if isinstance(x, torch.SymInt) else float(x)
        if not isinstance(x, torch.Tensor):
            return None if isinstance(x, torch.Generator) else _lowered(x)
        layout = layout_of(x.dtype, tuple(map(int, x.shape)), tuple(map(int, x.stride())))
        return Tensor(xp.empty(bytes_reached(layout), dtypes.uint8).buffer, layout, 0)

    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    try:
        with without_values():
            lowered = [stand_in(x) for x in leaves]
            args, kwargs = rebuild(lowered)
            results, rebuild = flatten(in_row_major(function, *args, **kwargs))
            owned = call_lowering(lambda: results, (), {})
    except UnreadableError as error:  # Dynamo then ends its graph before the call
        raise DataDependentOutputException(torch.ops.aten._local_scalar_dense.default) from error
    originals = dict(zip(map(id, lowered), leaves, strict=True))
    device = next((x.device for x in tensors if not x.is_cpu), tensors[0].device)
    wanted = [x for x in tensors if x.requires_grad and torch.is_grad_enabled()]

    def result(x: Any, ours: Any) -> Any:
        if not isinstance(x, Tensor) or id(x) in originals:
            return originals.get(id(x), x) if isinstance(x, Tensor) else x
        make = partial(
            torch.empty_strided,
            ours.shape,
            ours.strides,
            dtype=TORCH_DTYPES[x.dtype],
            device=device,
        )
        if not (wanted and _is_inexact(x)):
            return make()
        return recorded(make, lambda _, saved: [torch.empty_like(y) for y in saved], wanted, wanted)

    return rebuild(map(result, results, owned))


def _run(function: Callable[..., Any], leaves: list[Any], rebuild: Rebuild) -> Any:
    name = function.__name__
    call = _Call(function, leaves, rebuild)
    wanted = [x for x in leaves if isinstance(x, torch.Tensor) and x.requires_grad]
    if not (wanted and torch.is_grad_enabled()) or name in _WITHOUT_DERIVATIVES:
        return call.run()
    (args, kwargs), traits = rebuild(leaves), TRAITS.get(name, Traits())
    if any(kwargs.get(x) is not None for x in ("out", *traits.out)):
        raise RuntimeError(
            f"{_NAMESPACE}.{name}: an argument requires grad, and out= has no derivative; "
            "call it under torch.no_grad()"
        )
    # What is written into a tensor may carry a derivative.
    named = dict(zip(_parameter_names(function), args, strict=False)) | kwargs
    written = [named.get(x) for x in traits.writes]
    wanted += [x for x in written if torch.is_tensor(x) and x.is_floating_point()]
    inputs = list({id(x): x for x in wanted if not x.is_cpu}.values())
    try:
        return call.run_recorded(inputs)
    except TypeError as error:
        if "has no derivative" not in str(error):
            raise
        # In PyTorch that is an error only once a gradient is asked for.
        return call.run_refusing(inputs, f"{_NAMESPACE}.{name}: {error}")


def _is_from_pytorch(leaves: Sequence[Any]) -> bool:
    if any(isinstance(x, _PYTORCHS) for x in leaves):
        return True
    # Nothing need tell whose program calls a factory, except how it imported this package.
    ours = any(isinstance(x, Tensor | Context) or hasattr(x, "dtype") for x in leaves)
    return not ours and sys.modules.get(_NAMESPACE) is torch_npu


def _lowered(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        # Programs pass an empty CPU tensor for an operand that is not used.
        return host_array(value) if value.is_cpu and not value.numel() else to_opwire(value)
    if isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(NAME)):
        return context_of(value)
    if isinstance(value, torch.dtype):
        # By name, so that an operator can refuse one that opwire lacks under the argument's name.
        name = str(value).removeprefix("torch.")
        return dtypes.BY_NAME.get(name, QUANTIZED_CODES.get(name, name))
    return seed_from(value) if isinstance(value, torch.Generator) else value


class _Call:
    """One call, whose arguments are `leaves` to PyTorch and `lowered` to opwire."""

    def __init__(self, function: Callable[..., Any], leaves: list[Any], rebuild: Rebuild) -> None:
        self.function, self.leaves, self.rebuild = function, leaves, rebuild
        self.lowered = [_lowered(x) for x in leaves]

    def run(self) -> Any:
        results, rebuild = self._evaluate(self.lowered)
        return rebuild(self._raised(results))

    def run_recorded(self, inputs: list[torch.Tensor]) -> Any:
        """Run with a derivative in `inputs`. One that was written to gets its values by `copy_`."""
        places = {id(x): place for place, x in enumerate(inputs)}
        primals = [to_opwire(x) for x in inputs]
        rebuilds: list[Rebuild] = []

        def traced(*tracers: Tensor) -> Any:
            for tracer, primal in zip(tracers, primals, strict=True):
                tracer.buffer.storage_format = primal.buffer.storage_format
            versions = [x.buffer.version for x in tracers]
            results, rebuild = self._evaluate(
                [
                    tracers[places[id(x)]] if id(x) in places else lowered
                    for x, lowered in zip(self.leaves, self.lowered, strict=True)
                ]
            )
            rebuilds.append(rebuild)
            new = {n: x for n, x in enumerate(results) if _is_inexact(x)}
            written = {n: x for n, x in enumerate(tracers) if x.buffer.version != versions[n]}
            labels = {n: x.buffer.storage_format for n, x in new.items()}
            others = [None if n in new else x for n, x in enumerate(results)]
            return (new, written), (others, labels)

        tape = Recording("vjp", traced, primals, has_aux=True)
        (new, written), ((others, labels),) = tape.result, tape.aux
        for n, x in new.items():
            x.buffer.storage_format = labels[n]
        outputs, rebuild_outputs = flatten((new, written))
        unwritten = [x for n, x in enumerate(inputs) if n not in written]
        # A compiled graph's backward pass gets a replay's values only in what autograd has saved.
        kept = _kept_by(tape) if thread.recorder is not None else []
        pull = partial(_pulled, tape, len(kept))
        saved = [*map(from_opwire, kept), *unwritten]
        new, written = rebuild_outputs(_record(outputs, pull, saved, inputs))
        for n, values in written.items():
            inputs[n].copy_(values)
        return rebuilds[0](new.get(n, x) for n, x in enumerate(self._raised(others)))

    def run_refusing(self, inputs: list[torch.Tensor], reason: str) -> Any:
        """Run so that a backward pass through the results raises."""

        def refuse(*_: Any) -> None:
            raise RuntimeError(reason)

        results, rebuild = self._evaluate(self.lowered)
        return rebuild(
            _record([to_opwire(x)], refuse, (), inputs)[0] if _is_inexact(ours) else x
            for ours, x in zip(results, self._raised(results), strict=True)
        )

    def _evaluate(self, lowered: list[Any]) -> tuple[list[Any], Rebuild]:
        """The results, with PyTorch's own tensor for each that is an argument."""
        given = [
            (theirs, ours, ours.buffer.version)
            for theirs, ours in zip(self.leaves, lowered, strict=True)
            if isinstance(theirs, torch.Tensor) and isinstance(ours, Tensor)
        ]
        args, kwargs = self.rebuild(lowered)
        results, rebuild = flatten(in_row_major(self.function, *args, **kwargs))
        for theirs, ours, version in given:
            if ours.buffer.version != version and ours.buffer.traced is None:
                torch.autograd.graph.increment_version(theirs)
        originals = {id(ours): theirs for theirs, ours, _ in given}
        return [originals.get(id(x), x) for x in results], rebuild

    def _raised(self, results: list[Any]) -> Any:
        """PyTorch's tensors, none of which shares memory with an argument."""
        on_device = [x for x in self.leaves if isinstance(x, torch.Tensor) and not x.is_cpu]
        return raised(call_lowering(lambda *_: results, on_device, {}))


def _is_inexact(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in dtypes.INEXACT


def _is_kept(x: Any, version: int) -> bool:
    """Whether a tape's operand is on the device, and still as it was."""
    return (
        isinstance(x, Tensor) and type(x.buffer.handle) is not bytes and x.buffer.version == version
    )


def _kept_by(tape: Recording) -> list[Any]:
    operands = (
        pair for entry in tape.entries for pair in zip(entry.inputs, entry.marks, strict=True)
    )
    return [x for x, version in operands if _is_kept(x, version)]


def _pulled(tape: Recording, count: int, saved: Tensors, *grads: torch.Tensor) -> Any:
    """The first `count` saved tensors take the places of the tape's own."""
    entries, supply = tape.entries, map(to_opwire, saved)

    def operand(x: Any, mark: int) -> tuple[Any, int]:
        return (given := next(supply), given.buffer.version) if _is_kept(x, mark) else (x, mark)

    if count:
        operands = [list(map(operand, entry.inputs, entry.marks)) for entry in entries]
        entries = [
            entry._replace(inputs=[x for x, _ in pairs], marks=[mark for _, mark in pairs])
            for entry, pairs in zip(entries, operands, strict=True)
        ]
    return tuple(map(from_opwire, tape.pull(list(map(to_opwire, grads)), reversed(entries))))


def _record(outputs: list[Tensor], pull: Function, saved: Tensors, inputs: Tensors) -> Any:
    """Tie results that are already made to their inputs, with a first derivative only."""
    # The function may draw or write, so its tape is kept where a pure one would be run again.
    once = torch.autograd.function.once_differentiable(pull)
    return recorded(
        lambda: tuple(map(from_opwire, outputs)),
        lambda grads, held: once(held, *grads),
        saved,
        inputs,
    )
