"""Everything that importing `opwire.torch` changes in PyTorch. docs/pytorch.md lists it for users.

The replacements are defined by subject in other modules, which assign nothing themselves.
`transfer_to_npu` changes more, but only for a program that imports it.
"""

import importlib
from collections.abc import Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch.utils._device import _device_constructors

from opwire.array_api.conversion import asarray
from opwire.array_api.tensor import Tensor
from opwire.torch import adam, device, facilities, generic_streams, npu, printing, storages
from opwire.torch.compiling.backend import BACKEND, backend, uses_device
from opwire.torch.compiling.regions import outside_transforms
from opwire.torch.custom_operators import OPERATORS
from opwire.torch.device import NAME
from opwire.torch.frames import never_compiled

_FACTORIES = ("arange", "empty", "full", "ones", "rand", "randint", "randn", "tensor", "zeros")
# `torch.accelerator`'s names for those of `torch.npu`, where its own functions raise or mislead.
_ACCELERATOR = {
    "current_stream": "current_stream",
    "device_index": "device",
    "empty_cache": "empty_cache",
    "empty_host_cache": "empty_cache",
    "get_memory_info": "mem_get_info",
    "max_memory_allocated": "max_memory_allocated",
    "max_memory_reserved": "max_memory_reserved",
    "memory_allocated": "memory_allocated",
    "memory_reserved": "memory_reserved",
    "memory_stats": "memory_stats",
    "reset_accumulated_memory_stats": "reset_accumulated_memory_stats",
    "reset_peak_memory_stats": "reset_peak_memory_stats",
    "set_device_index": "set_device",
    "set_stream": "set_stream",
    "synchronize": "synchronize",
}

_usual_compile = torch.compile
_inductor = torch._TorchCompileInductorWrapper.__call__


def _patch(owner: object, **replacements: Any) -> None:
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)


def apply() -> None:
    factories = {name: facilities.pinning(getattr(torch, name)) for name in _FACTORIES}
    # `with torch.device` knows factories by identity. It meets the originals, and Dynamo these.
    _device_constructors().update(factories.values())
    _patch(torch, **factories, compile=_compile, Generator=facilities.Generator)
    _patch(torch, Stream=generic_streams.Stream, Event=generic_streams.Event)
    _patch(torch._TorchCompileInductorWrapper, __call__=_compile_by_device)
    _patch(torch.Tensor, pin_memory=facilities.pin_memory, is_pinned=facilities.is_pinned)
    _patch(torch.Tensor, record_stream=facilities.record_any_stream)
    _patch(torch.Tensor, **{name: x for name, x in vars(Tensor).items() if name in OPERATORS})
    _patch(getattr(torch.ops, NAME), **OPERATORS)
    _patch(torch.UntypedStorage, **storages.METHODS)
    _patch(torch._tensor_str, _tensor_str=printing.read_first)
    _patch(torch.autograd, _engine_run_backward=device.backward)
    _patch(importlib.import_module("torch.optim.adam"), _multi_tensor_adam=adam.step)
    # On a device that it does not know, `linear_cross_entropy` would add its chunks in 16 bits.
    options = getattr(torch.nn, "LinearCrossEntropyOptions", None)  # new in 2.13
    if adjust := getattr(options, "_adjust", None):
        _patch(options, _adjust=facilities.as_on_the_cpu(adjust))
    for module in (torch.accelerator, torch.accelerator.memory):
        names = _ACCELERATOR.keys() & vars(module)
        _patch(module, **{name: getattr(npu, _ACCELERATOR[name]) for name in names})
    if not torch.cuda.is_available():  # then `DataParallel` chooses this device, and calls these
        _patch(torch._C, _scatter=facilities.scatter, _gather=facilities.gather)
    # So that `.npu()` takes a lazy module, whose parameters have no shapes yet.
    parameters: Any = torch.nn.parameter
    parameters.UninitializedTensorMixin._allowed_methods.append(getattr(torch.Tensor, NAME))
    # The transformer layers' shortcut for inference needs nested tensors, which the device lacks.
    torch.backends.mha.set_fastpath_enabled(False)


@wraps(_usual_compile)
def _compile(*args: Any, **kwargs: Any) -> Any:
    _patch_dynamo()  # not before now, since it takes seconds to import
    return _usual_compile(*args, **kwargs)


def _compile_by_device(self: Any, module: Any, examples: Sequence[Any], **options: Any) -> Any:
    if uses_device(module):
        return backend(module, examples)
    return _inductor(self, module, examples, **options)  # type: ignore[no-untyped-call]


@cache
def _patch_dynamo() -> None:
    dynamo: Any = torch._dynamo
    dynamo.register_backend(backend, name=BACKEND)
    function = dynamo.variables.misc.AutogradFunctionVariable
    _patch(function, call_apply=outside_transforms(function.call_apply))
    # A draw from a generator ends a graph, but Dynamo knows only the exact class.
    builder = dynamo.variables.builder.VariableBuilder
    builder._type_dispatch()[type(torch.Generator(NAME))] = builder.wrap_user_defined
    # A call of opwire's own ends a graph. All public functions have one code object, a wrapper's.
    never_compiled(asarray)
    for package in ("opwire", "opwire_service", "opwire_kernels"):
        dynamo.trace_rules.add(package)
    dynamo.trace_rules.clear_lru_cache()
