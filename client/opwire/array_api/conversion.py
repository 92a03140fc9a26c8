"""Tensors from host data, and from tensors of another dtype or context."""

from types import NoneType
from typing import Any

import numpy as np

from opwire import prims
from opwire.array_api import recording
from opwire.array_api.arguments import context_for
from opwire.array_api.catalog import FUNCTIONS, api
from opwire.array_api.detached import DetachedFloat
from opwire.array_api.dispatch import bind
from opwire.array_api.ordering import following
from opwire.array_api.sharing import copy_on_server
from opwire.array_api.tensor import Scalar, Tensor
from opwire.array_api.traced_numbers import TracedNumber
from opwire.prims import dtypes
from opwire.prims.dtypes import DType, as_dtype
from opwire.prims.layout import MAX_RANK, dense
from opwire.runtime.awaiting import awaited
from opwire.runtime.buffers import ReadOnlyBuffer
from opwire.runtime.context import Context
from opwire.runtime.transfer import upload
from opwire.wire.messages import MAX_INLINE_BYTES
from opwire.wire.pieces import Array

__all__ = ["asarray", "asarray_async", "astype"]


def constant(array: Array, context: Context | None) -> Tensor:
    """A small read-only tensor that takes no memory in the engine: calls carry its bytes."""
    layout = dense(as_dtype(array.dtype), array.shape)
    data = array.astype(layout.dtype, copy=False).tobytes()
    return Tensor(ReadOnlyBuffer(context, data, layout), layout, 0)


@api()
def asarray(
    obj: Any, /, dtype: Any = None, *, device: Context | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor from a tensor, a NumPy array, a number or nested sequences of them.

    Host data is copied before this returns, so it is safe to change afterwards. An object
    that wraps a tensor stands for it, with no copy, if its `__opwire_tensor__()` returns it.
    """
    if hasattr(type(obj), "__opwire_tensor__"):
        obj = obj.__opwire_tensor__()
    wanted = None if dtype is None else as_dtype(dtype)
    if isinstance(obj, Tensor) and (device is None or context_for(device) is obj.device):
        if wanted is None or wanted is obj.dtype:
            return bind(prims.copy, obj) if copy else obj
        if copy is not False:
            return bind(prims.cast, obj, dtype=wanted, **following(obj))
    if copy is False:
        raise ValueError("copy is False, but a new tensor is needed; pass None to allow one")
    is_large = isinstance(obj, Tensor) and obj.layout.nbytes > MAX_INLINE_BYTES
    if is_large and (moved := copy_on_server(obj, context_for(device))) is not None:
        return asarray(moved, wanted)
    if isinstance(obj, DetachedFloat):
        obj = obj.as_operand()
    if isinstance(obj, TracedNumber) and obj.is_live:
        wanted = as_dtype(obj.__class__) if wanted is None else wanted
        return bind(prims.copy, obj.tape.scalar(obj, wanted, context_for(device)))
    if isinstance(obj, list | tuple) and _holds_tensors(obj):
        return asarray(FUNCTIONS["stack"](obj), wanted, device=device)
    array, context = _host_array(obj, wanted), context_for(device)
    if array.nbytes <= MAX_INLINE_BYTES:
        return bind(prims.copy, constant(array, context))
    buffer = upload(context, array)
    uploaded = Tensor(buffer, buffer.layout, 0)
    # A program captures the upload, and each replay must start from these values.
    return uploaded if recording.thread.recorder is None else bind(prims.copy, uploaded)


async def asarray_async(obj: Any, /, dtype: Any = None, *, device: Context | None = None) -> Tensor:
    """`asarray` for an asyncio program, which a large upload would otherwise hold up."""
    context = context_for(device)
    return await awaited(context, lambda: asarray(obj, dtype, device=context))


@api()
def astype(x: Tensor, dtype: Any, /, *, copy: bool = True, device: Context | None = None) -> Tensor:
    """`x` converted to `dtype`. Floats become integers by truncation."""
    dtype = as_dtype(dtype)
    if copy and isinstance(x, Tensor) and x.dtype is dtype and device in (None, x.device):
        return bind(prims.copy, x, **following(x))
    return asarray(x, dtype, device=device, copy=copy or None)


def _holds_tensors(items: list[Any] | tuple[Any, ...], depth: int = 0) -> bool:
    """On the way, refuses what NumPy would quietly turn into a number."""
    kinds = set(map(type, items))
    if not kinds.isdisjoint((NoneType, str, bytes)):
        raise TypeError("obj holds None or text; expected numbers, with nan for a missing one")
    if DetachedFloat in kinds:
        for item in items:
            if isinstance(item, DetachedFloat):
                item.as_operand()
    if any(issubclass(kind, Tensor) for kind in kinds):
        return True
    nested = (item for item in items if isinstance(item, list | tuple))
    return (
        depth < MAX_RANK  # a list may hold itself
        and not kinds.isdisjoint((list, tuple))
        and any(_holds_tensors(item, depth + 1) for item in nested)
    )


def _host_array(obj: Any, dtype: DType | None) -> Array:
    if isinstance(obj, np.ndarray) and type(obj) is not np.ndarray and np.ma.is_masked(obj):
        raise ValueError("obj has masked elements, which a tensor cannot; pass obj.filled(value)")
    # Python's numbers go to `dtype` directly: none passes through a float, and each must fit.
    is_python = isinstance(obj, list | tuple | Scalar) and not isinstance(obj, np.generic)
    with np.errstate(over="ignore"):
        array = np.asarray(obj, dtype if is_python else None)
    if array.dtype.kind in "OSU":
        raise TypeError(
            f"obj is a {type(obj).__name__} with {array.dtype.name} elements; "
            "expected numbers that fit 64 bits, in nested sequences or an array"
        )
    if dtype is None or dtype == array.dtype:
        return array
    with np.errstate(all="ignore"):
        return (array.real if dtype in dtypes.REAL else array).astype(dtype)
