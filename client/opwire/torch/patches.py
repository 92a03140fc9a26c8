"""Everything that importing `opwire.torch` changes in PyTorch. docs/pytorch.md lists it for users.

The replacements are defined by subject in other modules, which assign nothing themselves.
`apply_for_cuda` changes more, but only for a program that imports `transfer_to_npu`.
"""

import importlib
import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from typing import Any

import torch
from torch.utils._device import DeviceContext, _device_constructors

from opwire.array_api.conversion import asarray
from opwire.array_api.tensor import Tensor
from opwire.launch.imports import when_imported
from opwire.torch import (
    adam,
    cuda,
    device,
    distributed,
    facilities,
    generation,
    generic_streams,
    npu,
    placement,
    printing,
    profiler,
    saving,
    storages,
    torchao_weights,
)
from opwire.torch.aten import flops
from opwire.torch.compiling.backend import BACKEND, backend, uses_device
from opwire.torch.compiling.regions import outside_transforms
from opwire.torch.custom_operators import IN_GRAPHS
from opwire.torch.device import NAME
from opwire.torch.frames import never_compiled
from opwire.torch.npu import compatibility
from opwire.torch.releases import wants_cuda
from opwire.torch_npu.products import collective
from opwire.torch_npu.signatures import OPERATORS

_FACTORIES = """
    arange empty empty_strided eye full linspace logspace ones rand randint randn randperm tensor
    zeros
"""
_FACTORIES_LIKE = "empty_like full_like ones_like rand_like randint_like randn_like zeros_like"
_FACTORY_METHODS = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
# The further functions of each owner that take a device, or a device's type.
_TAKING_A_DEVICE: list[tuple[Any, str]] = [
    (torch, f"{_FACTORIES} {_FACTORIES_LIKE} as_tensor asarray empty_permuted from_file normal"),
    (torch, "bartlett_window blackman_window hamming_window hann_window kaiser_window"),
    (torch, "range scalar_tensor tril_indices triu_indices get_autocast_dtype set_autocast_dtype"),
    (torch.accelerator, "current_stream set_device_index synchronize"),
    (torch.fft, "fftfreq rfftfreq"),
    (torch.Tensor, f"{_FACTORY_METHODS} new npu to"),
    (torch.UntypedStorage, "to"),
    (torch.nn.Module, "npu to to_empty"),
    (torch.serialization, "default_restore_location"),
    (torch.amp, "custom_bwd custom_fwd"),
    (torch.amp.autocast, "__init__"),
    (torch.amp.GradScaler, "__init__"),
    (DeviceContext, "__init__"),
    (type(generic_streams.Event), "__call__"),
    (type(generic_streams.Stream), "__call__"),
    (type(npu.FloatTensor), "__call__"),
    (npu.Stream, "__init__"),
    (npu.device, "__init__"),
]
# `torch.accelerator`'s names for those of `torch.npu`, where its own functions raise or mislead.
_ACCELERATOR = {
    "current_device_idx": "current_device",
    "current_device_index": "current_device",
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
    "set_device_idx": "set_device",
    "set_device_index": "set_device",
    "set_stream": "set_stream",
    "synchronize": "synchronize",
}
# Taggers run in the order of these numbers, which must differ. PyTorch's start at 10.
_FIRST_TAGGER = 7

_usual_compile = torch.compile
_inductor = torch._TorchCompileInductorWrapper.__call__


def _patch(owner: object, **replacements: Any) -> None:
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)


def _wrap(owner: object, names: str, wrapper: Callable[[Any], Any]) -> None:
    # `with torch.device` knows factories by identity. It meets the originals, and Dynamo these.
    factories = _device_constructors()
    for name in names.split():
        if (usual := getattr(owner, name, None)) is None:  # this release has dropped it
            continue
        setattr(owner, name, replacement := wrapper(usual))
        if usual in factories:
            factories.add(replacement)


def apply() -> None:
    _wrap(torch, _FACTORIES, facilities.pinning)
    _wrap(torch, _FACTORIES_LIKE, facilities.pinning_like)
    _patch(torch, compile=_compile, Generator=facilities.Generator)
    _patch(torch, Stream=generic_streams.Stream, Event=generic_streams.Event)
    _patch(torch._TorchCompileInductorWrapper, __call__=_compile_by_device)
    _patch(torch.Tensor, pin_memory=facilities.pin_memory, is_pinned=facilities.is_pinned)
    _patch(torch.Tensor, record_stream=facilities.record_any_stream)
    _patch(torch.Tensor, **{name: x for name, x in vars(Tensor).items() if name in OPERATORS})
    _patch(torch.UntypedStorage, **storages.METHODS)
    writers = {name: getattr(torch.serialization, name) for name in ("_save", "_legacy_save")}
    _patch(torch.serialization, **{name: saving.reading_ahead(x) for name, x in writers.items()})
    torch.serialization.register_package(_FIRST_TAGGER, saving.note_pickled, lambda *_: None)
    when_imported("transformers.generation.configuration_utils", generation.switch_on)
    when_imported("torchao.quantization", torchao_weights.register)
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
    _patch(torch.accelerator, get_device_capability=compatibility.accelerator_capability)
    _patch(torch._C, _accelerator_getDeviceIndex=npu.current_device)
    _patch(torch._C, _accelerator_setDeviceIndex=npu.set_device)
    if not torch.cuda.is_available():  # then `DataParallel` chooses this device, and calls these
        _patch(torch._C, **facilities.DATA_PARALLEL)
    if distributed.is_available():
        _patch_distributed()
    _allow_on_lazy_parameters(getattr(torch.Tensor, NAME))
    placement.Several.patch = _follow_current_device
    composed = torch._C.DispatchKey.CompositeImplicitAutograd
    torch.ops.aten.linear_backward.default.py_impl(composed)(flops.linear_backward)
    # The transformer layers' shortcut for inference needs nested tensors, which the device lacks.
    torch.backends.mha.set_fastpath_enabled(False)


def _patch_distributed() -> None:
    # These are built on classes that PyTorch can be built without.
    from opwire.torch.distributed import backend, dtensors, named_groups, work  # noqa: PLC0415

    collective.FINDERS.append(named_groups.NamedGroup)
    _patch(torch._C._distributed_c10d.Backend, get_hccl_comm_name=named_groups.get_hccl_comm_name)
    backend.register(_allow_pinning)
    _patch(torch.distributed, is_hccl_available=distributed.is_hccl_available)
    _patch(torch.distributed.Work, is_completed=work.is_completed)
    _wrap(torch.distributed.ProcessGroup, "_register_backend", backend.as_default)
    _wrap(torch.distributed.device_mesh.DeviceMesh, "__init__", dtensors.teaching_dtensor)


@cache
def _follow_current_device() -> torch.library.Library:
    for name in ("new", "new_tensor"):
        setattr(torch.Tensor, name, placement.on_own_device(getattr(torch.Tensor, name)))
    # `x.to("npu")` and `torch.tensor(..., device="npu")` come to these.
    aten: Any = torch.ops.aten
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for key in ("CPU", "AutogradCPU", "PrivateUse1", "AutogradPrivateUse1"):
        for op in (aten.to.device, aten.to.dtype_layout):
            library.impl(op, partial(placement.to_numbered, op), key)
    return library  # type: ignore[no-any-return]


@cache
def _allow_pinning() -> torch.library.Library:
    """DDP's C++ asks for pinned memory. This slows the CPU's `empty_like`, so only ranks get it."""
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    usual = torch.library.get_kernel("aten::empty_strided", "CPU")
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        library.impl("empty_strided", partial(facilities.pinning_kernel, usual), "CPU")
    library.impl("is_pinned", facilities.is_pinned, "CPU")
    return library  # type: ignore[no-any-return]


def apply_for_cuda() -> None:
    # Dynamo takes classes from `torch.cuda` as it loads, and needs the real ones.
    interfaces = importlib.import_module("torch._dynamo.device_interface")
    _patch(interfaces.CudaInterface, is_available=staticmethod(lambda: False))  # so no Triton
    _redirect_functions()
    _redirect_tensors()
    _redirect_modules()
    if distributed.is_available():
        _redirect_distributed()
    _patch(npu.OutOfMemoryError, opening=f"{npu.OutOfMemoryError.opening}CUDA out of memory. ")
    # Or else transformers, told of "cuda", downloads compiled CUDA kernels for its layers.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    _patch_dynamo()
    _wrap(torch._dynamo.variables.TensorVariable, "method_attr_is_cuda", cuda.traced_as_cuda)
    _fold(torch.cuda.is_available, torch.cuda.is_bf16_supported, torch.cuda.device_count)
    _fold(torch.is_autocast_enabled, torch.get_autocast_dtype, torch.get_autocast_gpu_dtype)


def _redirect_functions() -> None:
    _wrap(torch.Tensor, _FACTORY_METHODS, facilities.pinning)
    for owner, names in _TAKING_A_DEVICE:
        _wrap(owner, names, cuda.redirected)
    for kind in (facilities.Generator, torch.UntypedStorage):
        _wrap(kind, "__new__", lambda usual: staticmethod(cuda.redirected(usual)))
    _wrap(torch, "is_autocast_enabled", partial(cuda.by_default_on_cuda, others=0))
    _wrap(torch, "set_autocast_enabled", partial(cuda.by_default_on_cuda, others=1))
    _patch(torch, get_autocast_gpu_dtype=lambda: torch.get_autocast_dtype(NAME))
    _patch(torch, set_autocast_gpu_dtype=lambda dtype: torch.set_autocast_dtype(NAME, dtype))
    _wrap(torch, "set_default_tensor_type", cuda.with_cuda_default)
    _wrap(getattr(torch.jit, "_serialization", None), "validate_map_location", cuda.redirected)
    _wrap(torch.serialization, "_get_restore_location", cuda.with_cuda_locations)


def _redirect_tensors() -> None:
    tensor: Any = torch.Tensor
    _wrap(tensor, "type", cuda.with_cuda_types)
    _patch(tensor, cuda=tensor.npu, is_cuda=tensor.is_npu)
    _patch(torch.nn.Module, cuda=getattr(torch.nn.Module, NAME))
    _patch(torch.UntypedStorage, cuda=cuda.storage_on_device)
    _patch(torch.TypedStorage, is_cuda=property(lambda x: x.device.type == NAME))
    _allow_on_lazy_parameters(tensor.npu, tensor.to)


def _redirect_modules() -> None:
    ours = cuda.counterparts()
    for part in ("", ".graphs", ".memory", ".random", ".streams"):
        module = importlib.import_module(f"torch.cuda{part}")
        _patch(module, **{name: ours[name] for name in ours.keys() & vars(module)})
    if not wants_cuda():  # CUDA's own skips only the optimiser that overflowed
        _patch(torch.cuda.amp, GradScaler=npu.amp.GradScaler)
    _patch(torch.cuda.nvtx, **cuda.NVTX)
    _patch(torch.cuda.profiler, start=lambda: None, stop=lambda: None)  # these signal Nsight
    _wrap(torch.autograd.profiler.profile, "__init__", cuda.on_the_client)
    _patch(torch.profiler, profile=profiler.profile)
    for name in ("_utils", "nn.parallel.data_parallel"):
        _patch(importlib.import_module(f"torch.{name}"), _get_available_device_type=lambda: NAME)
    _patch(torch._C, **facilities.DATA_PARALLEL)


def _redirect_distributed() -> None:
    dist: Any = torch.distributed
    for module in (dist, dist.distributed_c10d):
        _wrap(module, "init_process_group new_group", cuda.with_hccl)
    _patch(dist, is_nccl_available=distributed.is_hccl_available)
    _wrap(dist.ProcessGroup, "_get_backend", cuda.redirected)
    sharded = importlib.import_module("torch.distributed.fsdp").FullyShardedDataParallel
    stage = importlib.import_module("torch.distributed.pipelining").PipelineStage
    for kind in (dist.DeviceMesh, sharded, stage):
        _wrap(kind, "__init__", cuda.redirected)


def _allow_on_lazy_parameters(*methods: Any) -> None:
    """So that a lazy module can be moved, whose parameters have no shapes yet."""
    parameters: Any = torch.nn.parameter
    parameters.UninitializedTensorMixin._allowed_methods.extend(methods)


def _fold(*functions: Any) -> None:
    """Have Dynamo take these functions' results for constants, as it does the originals'."""
    dynamo: Any = torch._dynamo
    dynamo.allow_in_graph(list(functions))
    dynamo.variables.torch.constant_fold_functions.update(dict.fromkeys(functions))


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
    dynamo.allow_in_graph(list(IN_GRAPHS.values()))
    # Any other call of opwire's own ends a graph. They all have one code object, a wrapper's.
    never_compiled(asarray)
    for package in ("opwire", "opwire_service", "opwire_kernels"):
        dynamo.trace_rules.add(package)
    dynamo.trace_rules.clear_lru_cache()
