"""Lets the functions of `opwire.torch_npu` take device tensors and join PyTorch's autograd."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opwire import torch_npu
from opwire.array_api.catalog import ADAPTERS, FUNCTIONS
from opwire.array_api.ordering import in_row_major
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.runtime.context import Context
from opwire.torch.aten.gradients import Tensors, recorded
from opwire.torch.aten.table import Function, call_lowering, raised
from opwire.torch.device import NAME
from opwire.torch.npu.devices import context_of
from opwire.torch.placement import Several, placed
from opwire.torch.tensors import dtype_of, from_opwire, host_array, to_opwire
from opwire.transforms.reverse import vjp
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


OPERATORS = {
    dotted.rpartition(".")[2]: function
    for dotted, function in FUNCTIONS.items()
    if dotted.rpartition(".")[0] == _NAMESPACE
}


def register() -> None:
    ADAPTERS[_NAMESPACE] = _adapted
    for function in OPERATORS.values():
        vars(function)["default"] = function  # as under `torch.ops`


def _adapted(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    leaves, rebuild = flatten((args, kwargs))
    if not _is_from_pytorch(leaves):
        return function(*args, **kwargs)
    if Several.in_use:
        return placed(lambda *_: _run(function, leaves, rebuild, kwargs), leaves, {})
    return _run(function, leaves, rebuild, kwargs)


def _run(function: Callable[..., Any], leaves: list[Any], rebuild: Rebuild, kwargs: Any) -> Any:
    name = function.__name__
    call = _Call(function, leaves, rebuild)
    wanted = [x for x in leaves if isinstance(x, torch.Tensor) and x.requires_grad]
    if not (wanted and torch.is_grad_enabled()) or name in _WITHOUT_DERIVATIVES:
        return call.run()
    if kwargs.get("out") is not None:
        raise RuntimeError(
            f"{_NAMESPACE}.{name}: an argument requires grad, and out= has no derivative; "
            "call it under torch.no_grad()"
        )
    if name.endswith(("_", "_inplace")) and leaves[0].is_floating_point():
        wanted.append(leaves[0])  # what is written into it may carry a derivative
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
    return dtype_of(value) if isinstance(value, torch.dtype) else value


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

        (new, written), pullback, (others, labels) = vjp(traced, *primals, has_aux=True)
        for n, x in new.items():
            x.buffer.storage_format = labels[n]
        outputs, rebuild_outputs = flatten((new, written))
        unwritten = [x for n, x in enumerate(inputs) if n not in written]
        pull = partial(_pulled, pullback, rebuild_outputs)
        new, written = rebuild_outputs(_record(outputs, pull, unwritten, inputs))
        for n, values in written.items():
            inputs[n].copy_(values)
        return rebuilds[0](new.get(n, x) for n, x in enumerate(self._raised(others)))

    def run_refusing(self, inputs: list[torch.Tensor], reason: str) -> Any:
        """Run so that a backward pass through the results raises."""

        def refuse(_: Any) -> None:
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


def _pulled(pullback: Callable[[Any], Any], rebuild: Rebuild, *grads: torch.Tensor) -> Any:
    return tuple(map(from_opwire, pullback(rebuild(map(to_opwire, grads)))))


def _record(outputs: list[Tensor], pull: Function, saved: Tensors, inputs: Tensors) -> Any:
    """Tie results that are already made to their inputs, with a first derivative only."""
    # The function may draw or write, so its tape is kept where a pure one would be run again.
    once = torch.autograd.function.once_differentiable(lambda _, *grads: pull(*grads))
    return recorded(
        lambda: tuple(map(from_opwire, outputs)), lambda grads, _: once(None, *grads), saved, inputs
    )
