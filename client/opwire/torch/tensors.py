"""PyTorch tensors as opwire's and back, sharing their memory.

A device storage holds an opwire buffer, and PyTorch's own sizes, strides and offset make the view.
A storage from `torch.empty` gets its buffer at first use, so that it can adopt a result as it is.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache
from operator import is_
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch

from opwire import prims
from opwire.array_api.conversion import constant
from opwire.array_api.dispatch import bind, copy_into
from opwire.array_api.functions.creation import zeros
from opwire.array_api.recording import recording_to, thread
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape, dense, memory_order, strided
from opwire.runtime.buffers import Buffer
from opwire.runtime.current import current_device, device_context
from opwire.runtime.devices import MOST_DEVICES
from opwire.torch.device import NAME
from opwire.torch.placement import Several, mixed_devices, use_several
from opwire.wire.pieces import Array

TORCH_DTYPES: dict[DType, torch.dtype] = {
    dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items()
}
_OPWIRE_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
# PyTorch and NumPy exchange these only as integers of their size.
_CARRIERS = {dtypes.bfloat16: dtypes.int16, **dict.fromkeys(dtypes.FLOAT8, dtypes.uint8)}

# The CPU's kernels for views touch no element, so they serve this device too.
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
_blank_tensor = torch._C._acc.create_empty_tensor
_storage_at = torch._C._construct_storage_from_data_pointer
_restrided: Any = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
_Guards: Any = torch._C._dynamo.guards.TensorGuards
_DEVICE_TYPE = _blank_tensor((), torch.uint8).device.type
_DEVICES = [torch.device(_DEVICE_TYPE, index) for index in range(MOST_DEVICES)]


class Geometry(NamedTuple):
    """A device tensor apart from its buffer."""

    dtype: torch.dtype
    shape: Shape
    # None for those that `torch.empty` would give, with no offset.
    strides: Shape | None
    offset: int
    storage_bytes: int
    device_index: int


class _Addresses:
    """Made-up addresses, never used twice: libraries compare them to find shared memory."""

    def __init__(self) -> None:
        self.next = 2**56
        self.lock = threading.RLock()


_addresses = _Addresses()


class _Capture(threading.local):
    # While this thread captures a graph, the address of the first storage made since it began.
    first_address = 0
    blanks: WeakSet[Buffer] | None = None


_capture = _Capture()


@contextmanager
def capturing(blanks: WeakSet[Buffer]) -> Iterator[None]:
    """`blanks` collects the buffers of `torch.empty` tensors that no result filled whole."""
    _capture.first_address, _capture.blanks = _addresses.next, blanks
    try:
        yield
    finally:
        _capture.first_address, _capture.blanks = 0, None


def is_capturing() -> bool:
    return bool(_capture.first_address)


def _predates_graph(storage: Any) -> bool:
    """Whether it was there before the capture that is under way, and must outlast its failure."""
    return bool((first := _capture.first_address) and storage.data_ptr() < first)


class _Exported:
    """A DLPack capsule as NumPy takes it. `Tensor.__dlpack__` would cost four times as long."""

    __slots__ = ("capsule",)

    def __init__(self, capsule: Any) -> None:
        self.capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule


class _Wrapper(torch.Tensor):
    __torch_dispatch__: Any = NotImplemented


def dtype_of(dtype: torch.dtype | None) -> DType:
    """opwire's dtype for one of PyTorch's, or for its default."""
    try:
        return _OPWIRE_DTYPES[dtype or torch.get_default_dtype()]
    except KeyError:
        raise TypeError(
            f"dtype {dtype} is not supported on {NAME}; expected one of {', '.join(dtypes.BY_NAME)}"
        ) from None


@lru_cache(maxsize=16384)
def layout_of(dtype: torch.dtype, shape: Shape, strides: Shape) -> Layout:
    layout = strided(dtype_of(dtype), tuple(shape), strides)
    return dense(layout.dtype, layout.shape) if layout.contiguous else layout


def bytes_reached(layout: Layout, offset: int = 0) -> int:
    return (offset + layout.highest + 1) * layout.dtype.itemsize if layout.size else 0


def new_storage(nbytes: int, index: int, buffer: Buffer | None = None) -> torch.UntypedStorage:
    """A device storage. PyTorch's own constructor would need an allocator, which there is not."""
    storage = _reserved(nbytes, index)
    storage.opwire_buffer = buffer
    return storage  # type: ignore[no-any-return]


def _reserved(nbytes: int, index: int) -> Any:
    # No call comes between these two lines, so no other thread can.
    address = _addresses.next
    _addresses.next = address + (nbytes | 511) + 1
    return _storage_at(address, _DEVICES[index], nbytes)


def tensor_of(buffer: Buffer | None, geometry: Geometry) -> torch.Tensor:
    """A tensor with a storage of its own."""
    dtype, shape, strides, offset, nbytes, index = geometry
    if index:
        strides = strides or dense(dtypes.uint8, shape).strides
        return tensor_over(new_storage(nbytes, index, buffer), dtype, shape, strides, offset)
    # Setting a tensor's storage takes three times as long as filling the empty one that it has.
    result: Any = _blank_tensor(shape, dtype)
    storage = result.untyped_storage()
    storage._swap_data_ptr_(_reserved(nbytes, 0))
    storage.opwire_buffer = buffer
    return result if strides is None else _restrided(result, shape, strides, offset)  # type: ignore[no-any-return]


def geometry_of(x: torch.Tensor) -> Geometry:
    layout = strided(dtype_of(x.dtype), tuple(x.shape), x.stride())
    nbytes = x.untyped_storage().nbytes()
    return geometry_for(layout, int(x.storage_offset()), nbytes, x.get_device())


@lru_cache(maxsize=16384)
def geometry_for(layout: Layout, offset: int, nbytes: int, index: int) -> Geometry:
    is_usual = not offset and layout.strides == dense(layout.dtype, layout.shape).strides
    # An axis of one element may be reversed.
    strides = None if is_usual else tuple(map(abs, layout.strides))
    return Geometry(TORCH_DTYPES[layout.dtype], layout.shape, strides, offset, nbytes, index)


def tensor_over(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int = 0,
) -> torch.Tensor:
    result: torch.Tensor
    if Several.in_use and (index := storage.device.index):
        result = _template(index, dtype, torch.is_inference_mode_enabled()).data
    else:
        result = _blank_tensor((), dtype)
    _set_storage(CPU_KEYS, result, storage, offset, shape, strides)
    return result


def bytes_of(storage: Any) -> torch.Tensor:
    return tensor_over(storage, torch.uint8, (storage.nbytes(),), (1,))


@cache
def _template(index: int, dtype: torch.dtype, _is_inference: bool) -> torch.Tensor:
    """A tensor on a device other than 0, which only the constructor of subclasses can make."""
    with torch._C._DisableTorchDispatch():
        wrapper = torch.Tensor._make_wrapper_subclass(
            _Wrapper, (0,), dtype=dtype, device=_DEVICES[index]
        )
        return torch.Tensor._make_subclass(torch.Tensor, wrapper)


def from_opwire(x: Tensor) -> torch.Tensor:
    """`x` as a device tensor that shares its memory. PyTorch has no reversed views: those copy."""
    if x.layout.lowest or type(x.buffer.handle) is bytes:
        x = bind(prims.copy, x)
    buffer = x.buffer
    context: Any = buffer.context
    if index := context.index:
        use_several()
    layout = dense(x.layout.dtype, x.layout.shape) if x.layout.contiguous else x.layout
    return tensor_of(buffer, geometry_for(layout, x.offset, buffer.layout.nbytes, index))


def to_opwire(x: torch.Tensor) -> Tensor:
    """A device tensor as an opwire tensor that shares its memory.

    A CPU tensor of shape () becomes a constant, and a lazy conjugate or negation a copy.
    """
    if x.is_cpu and not x.ndim:
        return constant(host_array(x), None)
    result = _stored(x)
    if x.is_conj():
        result = bind(prims.conj, result)
    return bind(prims.negative, result) if x.is_neg() else result


def write(target: torch.Tensor, source: Tensor) -> None:
    """Give `target` the values of `source`, which has its dtype and shape and is used up."""
    if target.is_conj():
        source = bind(prims.conj, source)
    if target.is_neg():
        source = bind(prims.negative, source)
    storage = _storage_of(target)
    if storage.opwire_buffer is None and not (target.storage_offset() or _predates_graph(storage)):
        layout = layout_of(target.dtype, target.shape, target.stride())
        if storage.nbytes() == layout.nbytes and not layout.overlaps_itself():
            if source.layout is not layout or not is_whole(source):
                source = bind(prims.copy, source, order=memory_order(layout))
            if settled(storage, source.buffer) is source.buffer:
                return
    copy_into([_stored(target)], [source])


def write_lock(target: torch.Tensor) -> AbstractContextManager[object]:
    """`writing`, for a tensor that may have no buffer yet."""
    buffer = getattr(target.untyped_storage(), "opwire_buffer", None)
    context = None if buffer is None else buffer.context
    if context is None:
        context = device_context(current_device() if target.is_cpu else target.get_device())
    return context.batcher.write_lock


def is_whole(x: Tensor) -> bool:
    """Whether `x` is all of a writable buffer, either row-major or as its primitive laid it out."""
    layout, made = x.layout, x.buffer.layout
    return x.buffer.writable and (
        layout is made or (layout.contiguous and layout.nbytes == made.nbytes)
    )


def layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells in one call of C whether others have these types, dtypes, shapes, strides and flags."""
    seen: dict[int, int] = {}
    firsts = [seen.setdefault(id(x), place) for place, x in enumerate(tensors)]
    distinct = list(seen.values())
    examples = map(tensors.__getitem__, distinct)
    guards = _Guards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check

    def check_distinct(*others: Any) -> bool:
        """PyTorch's check fails whenever it gets one tensor twice, as in `x * x`."""
        pick = others.__getitem__
        return all(map(is_, others, map(pick, firsts))) and check(*map(pick, distinct))

    return check if len(distinct) == len(tensors) else check_distinct


def host_array(x: torch.Tensor) -> Array:
    """The values of a CPU tensor, to be used at once. Those of a plain one share its memory.

    `Tensor.numpy` would leave the storage unresizable for good, so that is used only on a copy.
    """
    if (dtype := dtype_of(x.dtype)) in _CARRIERS:
        bits = x.detach().resolve_neg().view(TORCH_DTYPES[_CARRIERS[dtype]])
        return host_array(bits).view(dtype)
    if type(x) not in PLAIN_TYPES or x.is_conj() or x.is_neg() or x._is_zerotensor():
        return x.detach().clone().numpy(force=True)
    return np.from_dlpack(_Exported(torch._C._to_dlpack_versioned(x)))


def host_tensor(array: Array) -> torch.Tensor:
    if array.dtype in _CARRIERS:
        return torch.from_numpy(array.view(_CARRIERS[array.dtype])).view(TORCH_DTYPES[array.dtype])
    return torch.from_numpy(array)


def _storage_of(x: torch.Tensor) -> Any:
    storage = x.untyped_storage()
    if not hasattr(storage, "opwire_buffer"):
        raise mixed_devices(f"{NAME}:{current_device()}", x.device)
    return storage


def settled(storage: Any, offered: Buffer) -> Buffer:
    """The storage's buffer: the one offered, unless another thread has just given it one."""
    with _addresses.lock:
        if storage.opwire_buffer is None:
            storage.opwire_buffer = offered
        return storage.opwire_buffer  # type: ignore[no-any-return]


def _stored(x: torch.Tensor) -> Tensor:
    buffer = getattr(x.untyped_storage(), "opwire_buffer", None)
    if buffer is None:
        storage = _storage_of(x)
        context = device_context(x.get_device())
        # A graph's replays must not clear a tensor that was there before it.
        with recording_to(None if _predates_graph(storage) else thread.recorder):
            blank = zeros(storage.nbytes(), dtype=dtypes.uint8, device=context)
        buffer = settled(storage, blank.buffer)
        if _capture.blanks is not None:
            _capture.blanks.add(buffer)
    layout = layout_of(x.dtype, x.shape, x.stride())
    offset: Any = x.storage_offset() if layout.size else 0
    # The server would refuse the whole batch, which ends the context.
    if (offset or layout is not buffer.layout) and (
        bytes_reached(layout, offset) > buffer.layout.nbytes
    ):
        raise RuntimeError(
            f"a view of shape {layout.shape}, strides {layout.strides} and offset {offset} "
            f"reaches outside its storage of {buffer.layout.nbytes} bytes"
        )
    return Tensor(buffer, layout, offset)
