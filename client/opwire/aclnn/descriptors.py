"""aclTensor, aclScalar and aclIntArray, and what is accepted in place of each."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from opwire.aclnn import constants as acl
from opwire.aclnn.memory import DEVICE_MEMORY, HOST_MEMORY, Allocation, HostPointer, host_bytes
from opwire.aclnn.status import aclnn_status, is_null, null_on_error, require_present
from opwire.array_api.arguments import integer, integers
from opwire.array_api.promotion import DEFAULT_DTYPES
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.dtypes import DType, as_dtype
from opwire.prims.layout import Layout, Shape, dense, strided
from opwire.runtime.buffers import Buffer
from opwire.wire.pieces import Array

__all__ = [
    "aclCreateIntArray", "aclCreateScalar", "aclCreateTensor", "aclDestroyIntArray",
    "aclDestroyScalar", "aclDestroyTensor",
]  # fmt: skip

Value = TypeVar("Value")

_DTYPES = {
    acl.ACL_FLOAT: dtypes.float32,
    acl.ACL_FLOAT16: dtypes.float16,
    acl.ACL_INT8: dtypes.int8,
    acl.ACL_INT32: dtypes.int32,
    acl.ACL_UINT8: dtypes.uint8,
    acl.ACL_INT16: dtypes.int16,
    acl.ACL_UINT16: dtypes.uint16,
    acl.ACL_UINT32: dtypes.uint32,
    acl.ACL_INT64: dtypes.int64,
    acl.ACL_UINT64: dtypes.uint64,
    acl.ACL_DOUBLE: dtypes.float64,
    acl.ACL_BOOL: dtypes.bool_,
    acl.ACL_COMPLEX64: dtypes.complex64,
    acl.ACL_COMPLEX128: dtypes.complex128,
    acl.ACL_BF16: dtypes.bfloat16,
}
# The formats that only name the axes. The others rearrange memory.
_PLAIN_FORMATS = (
    acl.ACL_FORMAT_NCHW, acl.ACL_FORMAT_NHWC, acl.ACL_FORMAT_ND, acl.ACL_FORMAT_HWCN,
    acl.ACL_FORMAT_NDHWC, acl.ACL_FORMAT_NCDHW, acl.ACL_FORMAT_NC, acl.ACL_FORMAT_NCL,
)  # fmt: skip


class Placement(NamedTuple):
    """A view of device memory that does not keep it alive. An empty one has no allocation."""

    allocation: Allocation[Tensor] | None
    layout: Layout
    offset: int


class Descriptor(Generic[Value]):
    """A handle. It is an object, since an int could not be told from a scalar's value."""

    def __init__(self, value: Value) -> None:
        self._value: Value | None = value

    def value(self, name: str) -> Value:
        if self._value is None:
            raise ValueError(f"{name} has been destroyed; expected a live {type(self).__name__}")
        return self._value

    @classmethod
    def destroy(cls, name: str, handle: object) -> int:
        require_present(**{name: handle})
        if not isinstance(handle, cls):
            raise TypeError(f"{name} is a {type(handle).__name__}; expected an {cls.__name__}")
        handle.value(name)
        handle._value = None
        return acl.ACLNN_SUCCESS


class aclTensor(Descriptor[Placement]): ...


class aclScalar(Descriptor[Array]): ...


class aclIntArray(Descriptor[Shape]): ...


def held_tensor(name: str, value: Any) -> Tensor | Placement:
    """A tensor argument as an executor remembers it."""
    if isinstance(value, aclTensor):
        return value.value(name)
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} is a {type(value).__name__}; expected an aclTensor or an opwire.Tensor"
        )
    return value


def live_tensor(name: str, held: Tensor | Placement) -> Tensor:
    if isinstance(held, Tensor):
        return held
    allocation, layout, offset = held
    if allocation is None:
        return Tensor(Buffer(None, b"", layout), layout, 0)
    if (contents := allocation.contents) is None:
        raise ValueError(f"the memory of {name}, at {allocation.start:#x}, has been freed")
    return Tensor(contents.buffer, layout, offset)


def scalar_value(name: str, value: Any) -> Array:
    """A scalar argument with its dtype. Python's numbers are BOOL, INT64 and DOUBLE."""
    if isinstance(value, aclScalar):
        return value.value(name)
    if isinstance(value, np.generic):
        return np.array(value, as_dtype(value.dtype))
    if type(value) not in DEFAULT_DTYPES:
        raise TypeError(f"{name} is a {type(value).__name__}; expected a number or an aclScalar")
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} is {value}; expected an integer that fits int64")
    return np.array(value, DEFAULT_DTYPES[type(value)])


def int_array_value(name: str, value: Any) -> Shape:
    return value.value(name) if isinstance(value, aclIntArray) else integers(name, value)


def _dtype(data_type: int) -> DType:
    if integer("dataType", data_type) not in _DTYPES:
        raise ValueError(f"dataType is {data_type}; expected one of {sorted(_DTYPES)}")
    return _DTYPES[data_type]


def _counted(name: str, values: Any, count: int) -> Shape:
    """The first `count` int64 of a sequence, or at a host pointer."""
    count = integer(f"the count of {name}", count)
    if count == 0:
        return ()
    if isinstance(values, int):
        values = host_bytes(name, values, 8 * count).view(np.int64)
    numbers = integers(name, values)
    if not 0 <= count <= len(numbers):
        raise ValueError(f"{name} has {len(numbers)} entries; its count says {count}")
    return numbers[:count]


@null_on_error
def aclCreateTensor(
    viewDims: Sequence[int],
    viewDimsNum: int,
    dataType: int,
    stride: Sequence[int] | None,
    offset: int,
    format: int,
    storageDims: Sequence[int] | None,
    storageDimsNum: int,
    tensorData: int | None,
) -> aclTensor:
    """A strided view of the device memory at `tensorData`, or None if it does not fit in it.

    `stride` and `offset` count elements, and a null `stride` means row-major. The allocation
    bounds the view, so `storageDims` plays no part. An empty tensor needs no memory.
    """
    dtype, shape = _dtype(dataType), _counted("viewDims", viewDims, viewDimsNum)
    if integer("format", format) not in _PLAIN_FORMATS:
        raise ValueError(f"format is {format}; expected an unblocked one, of {_PLAIN_FORMATS}")
    if is_null(stride):
        layout = dense(dtype, shape)
    else:
        layout = strided(dtype, shape, _counted("stride", stride, len(shape)))
    if not layout.size:
        return aclTensor(Placement(None, layout, 0))
    allocation, _ = DEVICE_MEMORY.find("tensorData", tensorData)
    first, misalignment = divmod(
        integer("tensorData", tensorData) - allocation.start, dtype.itemsize
    )
    if misalignment:
        raise ValueError(f"tensorData is {tensorData:#x}; expected a multiple of {dtype.itemsize}")
    first += integer("offset", offset)
    begin, end = (dtype.itemsize * (first + n) for n in (layout.lowest, layout.highest + 1))
    if begin < 0 or end > allocation.size:
        raise ValueError(
            f"a {dtype} view of shape {shape}, strides {layout.strides} and offset {offset} "
            f"takes bytes {begin} to {end} of an allocation of {allocation.size}"
        )
    return aclTensor(Placement(allocation, layout, first))


@null_on_error
def aclCreateScalar(value: Any, dataType: int) -> aclScalar:
    """A scalar of `dataType` from a number or a host pointer, or None."""
    dtype = _dtype(dataType)
    if isinstance(value, HostPointer | bytes) or HOST_MEMORY.holds(value):
        return aclScalar(host_bytes("value", value, dtype.itemsize).copy().view(dtype).reshape(()))
    if not isinstance(value, int | float | complex | np.generic):
        raise TypeError(f"value is {value!r}; expected a number or a host pointer")
    with np.errstate(over="ignore"):
        return aclScalar(np.array(value, dtype))


@null_on_error
def aclCreateIntArray(value: Sequence[int] | int, size: int) -> aclIntArray:
    """An array of the first `size` integers of a sequence, or int64 at a host pointer; or None."""
    return aclIntArray(_counted("value", value, size))


@aclnn_status
def aclDestroyTensor(tensor: aclTensor) -> int:
    """End the handle. The memory that it describes stays."""
    return aclTensor.destroy("tensor", tensor)


@aclnn_status
def aclDestroyScalar(scalar: aclScalar) -> int:
    """End the handle."""
    return aclScalar.destroy("scalar", scalar)


@aclnn_status
def aclDestroyIntArray(array: aclIntArray) -> int:
    """End the handle."""
    return aclIntArray.destroy("array", array)
