"""Allocation, views, copies and reads."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind, copy_into
from opwire.array_api.promotion import cast, scalar
from opwire.array_api.reading import to_numpy
from opwire.array_api.recording import thread
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape, axes_by_stride, dense, memory_order, strided
from opwire.runtime.current import current_context, current_device
from opwire.torch.aten.operands import Operand, converted, held, number
from opwire.torch.aten.table import BORROWED, KERNELS, composite, kernel, lowering, operators
from opwire.torch.device import NAME
from opwire.torch.placement import index_of, placed, require_index
from opwire.torch.tensors import (
    CPU_KEYS,
    PLAIN_TYPES,
    TORCH_DTYPES,
    bytes_reached,
    dtype_of,
    from_opwire,
    geometry_for,
    host_array,
    host_tensor,
    is_capturing,
    layout_of,
    new_storage,
    tensor_of,
    to_opwire,
    write,
)
from opwire.wire.messages import MAX_INLINE_BYTES

_CHANNELS_LAST = {torch.channels_last: (0, 2, 3, 1), torch.channels_last_3d: (0, 2, 3, 4, 1)}

for _op in operators(
    "view as_strided _reshape_alias unfold view_as_real view_as_complex is_set_to "
    "set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor"
):
    KERNELS[_op] = partial(_op._handle.redispatch_boxed, CPU_KEYS)
    BORROWED.add(_op)

# PyTorch composes these of an allocation, views and writes. As kernels, they are remembered whole.
for _op in operators("constant_pad_nd select_backward slice_backward"):
    KERNELS[_op] = partial(_op._handle.redispatch_boxed, CPU_KEYS)


def _order(memory_format: Any, like: Layout | None = None) -> Shape | None:
    if like is not None and memory_format in (None, torch.preserve_format):
        return memory_order(like)
    return _CHANNELS_LAST.get(memory_format)


def require_options(device: torch.device | None = None, layout: Any = None, **_: Any) -> None:
    """Check what every factory takes besides a dtype."""
    require_index(device)
    if layout not in (None, torch.strided):
        raise NotImplementedError(f"layout {layout} is not implemented for the {NAME} device")


@kernel("empty_strided")
def empty_strided(
    size: Sequence[int], stride: Sequence[int], *, dtype: Any = None, **options: Any
) -> torch.Tensor:
    require_options(layout=options.get("layout"))
    if min(stride, default=0) < 0:
        raise ValueError(f"stride is {stride}; expected none to be negative")
    layout = strided(dtype_of(dtype), tuple(size), tuple(stride))
    index = index_of(options.get("device"))
    return tensor_of(None, geometry_for(layout, 0, bytes_reached(layout), index))


@kernel("empty.memory_format")
def empty(size: Sequence[int], *, memory_format: Any = None, **options: Any) -> torch.Tensor:
    strides = dense(dtypes.uint8, tuple(size), _order(memory_format)).strides
    return empty_strided(size, strides, **options)


@kernel("_efficientzerotensor")
def _efficient_zeros(size: Sequence[int], **options: Any) -> torch.Tensor:
    return empty(size, **options).zero_()


@composite("_has_compatible_shallow_copy_type")
def _can_take_data_of(x: torch.Tensor, other: torch.Tensor) -> bool:
    """Else `Module.to` makes new parameters: tied ones part, and optimisers keep the old ones."""
    return all(t.layout is torch.strided and t.device.type in ("cpu", NAME) for t in (x, other))


@kernel("set_")
def _clear(x: torch.Tensor) -> torch.Tensor:
    return x.set_(new_storage(0, x.get_device()), 0, (0,), (1,))


@kernel("resize_")
def resize(x: torch.Tensor, size: Sequence[int], *, memory_format: Any = None) -> torch.Tensor:
    if x.shape == tuple(size) and memory_format is None:
        return x
    layout = dense(dtype_of(x.dtype), tuple(size), _order(memory_format))
    storage, offset = x.untyped_storage(), int(x.storage_offset())
    if (needed := bytes_reached(layout, offset)) > storage.nbytes():
        _grow(storage, needed)
    KERNELS[operators("set_.source_Storage_storage_offset")[0]](
        x, storage, offset, layout.shape, layout.strides
    )
    return x


def _grow(storage: Any, nbytes: int) -> None:
    """Enlarge a storage where it stands, so that all its views follow."""
    old = storage.opwire_buffer
    buffer = None
    if old is not None and old.layout.nbytes:
        kept = Tensor(old, dense(dtypes.uint8, (old.layout.nbytes,)), 0)
        grown = xp.zeros(nbytes, dtype=dtypes.uint8, device=old.context)
        copy_into([grown[: kept.size]], [kept])
        buffer = grown.buffer
    for size in (0, nbytes):  # PyTorch swaps unequal sizes only by way of zero
        storage._swap_data_ptr_(new_storage(size, storage.device.index))
    storage.opwire_buffer = buffer


def uploaded(x: torch.Tensor) -> Tensor:
    """A tensor of the CPU or of any device as one of opwire's, on the current device."""
    if x.is_cpu:
        if is_capturing():
            if hasattr(x.untyped_storage(), "opwire_pinned"):
                return _read_at_each_replay(x)
            _require_same_at_each_replay(x)
        return xp.asarray(host_array(x))
    here = x.get_device() == current_device()
    return to_opwire(x) if here else to_opwire(x).to_device(current_context())


def _require_same_at_each_replay(x: torch.Tensor) -> None:
    """CUDA refuses to capture a copy from memory that is not pinned. Here it is a constant."""
    captured = host_array(x).tobytes()

    def compare() -> None:
        if host_array(x).tobytes() != captured:
            raise RuntimeError(
                f"the graph copies a CPU tensor of shape {list(x.shape)}, which has changed since "
                "the capture; pin it, or copy it to a tensor on the device before each replay"
            )

    if thread.recorder is not None:
        thread.recorder.repeat(compare)


def _read_at_each_replay(x: torch.Tensor) -> Tensor:
    """A captured copy from pinned memory takes the values that the memory has by then."""
    if x.nbytes > MAX_INLINE_BYTES:
        raise ValueError(
            f"a graph can copy at most {MAX_INLINE_BYTES} bytes from a pinned tensor; got "
            f"{x.nbytes}, so copy it to a tensor on the device before each replay"
        )
    layout, recorder = dense(dtype_of(x.dtype), tuple(x.shape)), thread.recorder
    assert recorder is not None
    fed = recorder.fed(layout, current_context(), lambda _: host_array(x).tobytes())
    return bind(prims.copy, fed)


def _download(target: torch.Tensor, source: Tensor) -> torch.Tensor:
    """Straight into the target if it can: after a copy, PyTorch's threads spin for milliseconds."""
    is_plain = type(target) in PLAIN_TYPES and not (target.is_conj() or target.is_neg())
    if is_plain and (target.dtype, target.shape) == (TORCH_DTYPES[source.dtype], source.shape):
        order = axes_by_stride(layout_of(target.dtype, target.shape, target.stride()))
        memory = host_array(target).transpose(order)
        # The first releases of NumPy 2.2 make every array from DLPack read-only.
        if memory.flags.c_contiguous and memory.flags.writeable:
            permuted = Tensor(source.buffer, source.layout.permuted(order), source.offset)
            to_numpy([permuted], out=[memory])
            return target
    return target.copy_(host_tensor(source.numpy()))


@kernel("copy_")
def copy_(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        return fill_(target, source)
    if target.is_cpu:
        return _download(target, to_opwire(source))
    values = original = uploaded(source)
    if (dtype := dtype_of(target.dtype)) is not original.dtype:
        values = converted(original, dtype, memory_order(original.layout))
    values = xp.broadcast_to(values, target.shape)
    unused = target.untyped_storage().opwire_buffer is None  # type: ignore[attr-defined]
    if unused and values.buffer is original.buffer and source.get_device() == target.get_device():
        order = memory_order(layout_of(target.dtype, target.shape, target.stride()))
        values = bind(prims.copy, values, order=order)  # the target is about to adopt it
    write(target, values)
    return target


@kernel("_copy_from")
def _copy_from(source: torch.Tensor, target: torch.Tensor, _: bool = False) -> torch.Tensor:
    placed(copy_, (target, source), {}, crosses=True)
    return target


def _is_row_major(x: torch.Tensor) -> bool:
    """With the usual strides even on axes of one element, by which PyTorch tells channels-last."""
    return not is_lazy(x) and x.stride() == dense(dtype_of(x.dtype), tuple(x.shape)).strides


@kernel("_to_copy")
def _to_copy(
    x: torch.Tensor,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    memory_format: Any = None,
    **options: Any,
) -> torch.Tensor:
    device = device or x.device
    as_it_is = dtype in (None, x.dtype) and memory_format in (None, torch.preserve_format)
    if device.type == NAME and x.is_cpu and as_it_is and _is_row_major(x):
        require_options(device, **options)
        return from_opwire(uploaded(x))
    if device.type != NAME or x.get_device() != index_of(device):
        layout = options.get("layout")
        like = torch.empty_like(
            x, dtype=dtype, device=device, layout=layout, memory_format=memory_format
        )
        return like.copy_(x)
    require_options(device, **options)
    source = to_opwire(x)
    order = _order(memory_format, source.layout)
    if dtype in (None, x.dtype):
        return from_opwire(bind(prims.copy, source, order=order))
    return from_opwire(converted(source, dtype_of(dtype), order))


@lowering("clone")
def clone(x: Tensor, *, memory_format: Any = None) -> Tensor:
    return bind(prims.copy, x, order=_order(memory_format, x.layout))


@kernel("_local_scalar_dense")
def _item(x: torch.Tensor) -> Any:
    return to_opwire(x).item()


def filler(value: Operand, dtype: DType) -> Tensor:
    """The value to fill with, which must fit `dtype` unless it is a tensor."""
    if isinstance(value, Tensor):
        if value.ndim:
            raise ValueError(f"value has shape {value.shape}; expected a number or shape ()")
        return number(value, dtype)
    if dtype is dtypes.float8_e4m3fn:
        return number(scalar(value, dtypes.float32), dtype)
    if dtype in dtypes.UNSIGNED and isinstance(value, int) and value < 0:
        value += 1 << 8 * dtype.itemsize
    return scalar(value, dtype)


def checked_filler(value: Operand, dtype: DType) -> Tensor:
    """`filler`, where a tensor must fit too. As on CUDA, one that may not is read first."""
    if isinstance(value, Tensor) and dtype in dtypes.INTEGRAL and not value.ndim:
        fits = dtypes.promote_types(value.dtype, dtype) is dtype
        value = value if fits else held(value.item(), dtype)
    return filler(value, dtype)


@kernel("fill_.Scalar fill_.Tensor zero_")
def fill_(x: torch.Tensor, value: Any = 0) -> torch.Tensor:
    value = to_opwire(value) if isinstance(value, torch.Tensor) else value
    # Filling is the one write that PyTorch allows into a view that holds an element twice.
    target = x
    if 0 in x.stride():
        shape = [n if step else min(n, 1) for n, step in zip(x.shape, x.stride(), strict=True)]
        target = x.as_strided(shape, x.stride())
    values = filler(value, dtype_of(x.dtype))
    if values.buffer.writable:
        values = bind(prims.copy, values)
    if not target.is_contiguous() and to_opwire(target).layout.overlaps_itself():
        return _fill_overlapping(x, from_opwire(values))
    write(target, xp.broadcast_to(values, target.shape))
    return x


def _fill_overlapping(x: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    span = layout_of(x.dtype, x.shape, x.stride()).highest + 1
    places = torch.arange(span, device=x.device).as_strided(x.shape, x.stride())
    x.as_strided((span,), (1,)).index_fill_(0, places.reshape(-1), value)
    return x


@lowering("arange.start arange.start_step")
def arange(start: Any, end: Any, step: Any = 1, *, dtype: Any = None, **options: Any) -> Tensor:
    require_options(**options)
    if dtype is torch.int64:
        start, end, step = int(start), int(end), int(step)
    whole = all(isinstance(n, int) for n in (start, end, step))
    if not step or (end - start) * step < 0:
        raise ValueError(f"step is {step}; expected one that leads from {start} to {end}")
    dtype = dtype_of(dtype or (torch.int64 if whole else None))
    length = len(range(start, end, step)) if whole else -int((start - end) / step // 1)
    exact = dtypes.int64 if whole or dtype in dtypes.INTEGRAL else dtypes.float64
    return bind(prims.arange, scalar(start, exact), scalar(step, exact), length=length, dtype=dtype)


lowering("arange")(partial(arange, 0))


@lowering("range range.step")
def _range(start: Any, end: Any, step: Any = 1, *, dtype: Any = None, **options: Any) -> Tensor:
    """`arange` with the end included."""
    require_options(**options)
    dtype = dtype_of(dtype)
    exact = dtypes.int64 if dtype in dtypes.INTEGRAL else dtypes.float64
    if exact is dtypes.int64:
        start, end, step = int(start), int(end), int(step)
    if not step or (end - start) * step < 0:
        raise ValueError(f"step is {step}; expected one that leads from {start} to {end}")
    length = int((end - start) / step + 1)
    return bind(prims.arange, scalar(start, exact), scalar(step, exact), length=length, dtype=dtype)


@lowering("linspace")
def _linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, **options: Any) -> Tensor:
    require_options(**options)
    if steps < 0:
        raise ValueError(f"steps is {steps}; expected 0 or more")
    if dtype is None and complex in (type(start), type(end)):
        dtype = torch.get_default_dtype().to_complex()
    dtype = dtype_of(dtype)
    if dtype in dtypes.INTEGRAL:
        start, end = held(start, dtype), held(end, dtype)
    # Each half counts from its own end, so that both ends are exact.
    step, first = (end - start) / max(steps - 1, 1), min(max(steps // 2, 1), steps)
    exact = dtypes.complex128 if isinstance(step, complex) else dtypes.float64
    made = dtype if dtype.kind == exact.kind else exact
    rising, falling = (
        bind(prims.arange, scalar(origin, exact), scalar(pace, exact), length=length, dtype=made)
        for origin, pace, length in ((start, step, first), (end, -step, steps - first))
    )
    return cast(xp.concat([rising, falling[::-1]]), dtype)


@lowering("logspace")
def _logspace(
    start: Any, end: Any, steps: int, base: float = 10, *, dtype: Any = None, **options: Any
) -> Tensor:
    is_complex = complex in (type(start), type(end))
    dtype = dtype_of(dtype or (torch.get_default_dtype().to_complex() if is_complex else None))
    if dtype in dtypes.INTEGRAL:
        start, end = int(start), int(end)
    exact = torch.complex128 if dtype in dtypes.COMPLEX else torch.float64
    return cast(base ** _linspace(start, end, steps, dtype=exact, **options), dtype)


@kernel("record_stream")
def _record_stream(*_: Any) -> None:
    """The engine orders a tensor's uses across streams by itself."""
