"""aclTensor, aclScalar, aclIntArray and aclTensorList, and what is accepted in place of each."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from opwire.aclnn import constants as acl
from opwire.aclnn.memory import DEVICE_MEMORY, HOST_MEMORY, HostPointer, host_bytes
from opwire.aclnn.status import NullError, aclnn_status, is_null, null_on_error, require_present
from opwire.array_api.arguments import integer, integers
from opwire.array_api.promotion import DEFAULT_DTYPES
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.dtypes import DType, as_dtype
from opwire.prims.layout import Layout, Shape, dense, strided
from opwire.runtime.buffers import Buffer
from opwire.wire.pieces import Array

__all__ = [
    "aclCreateIntArray", "aclCreateScalar", "aclCreateTensor", "aclCreateTensorList",
    "aclDestroyIntArray", "aclDestroyScalar", "aclDestroyTensor", "aclDestroyTensorList",
]  # fmt: skip

Value = TypeVar("Value")

DTYPES = {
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
# Those that only name the axes, and that of prepared weights. The others rearrange memory.
_FORMATS = (
    acl.ACL_FORMAT_NCHW, acl.ACL_FORMAT_NHWC, acl.ACL_FORMAT_ND, acl.ACL_FORMAT_HWCN,
    acl.ACL_FORMAT_NDHWC, acl.ACL_FORMAT_NCDHW, acl.ACL_FORMAT_NC, acl.ACL_FORMAT_NCL,
    acl.ACL_FORMAT_FRACTAL_NZ,
)  # fmt: skip


class Placement(NamedTuple):
    """A view of device memory that does not keep it alive."""

    # The program's pointer, and the elements from there to the first.
    address: int | None
    offset: int
    layout: Layout
    format: int
    # For 4-bit integers, `layout` is of bytes, each of which holds two along this axis.
    packed_axis: int | None = None
    # At an address that their size does not divide, elements of this dtype are given by a
    # `layout` of bytes, whose last axis holds one.
    unaligned: DType | None = None


class Number(NamedTuple):
    """A scalar argument."""

    dtype: DType
    data: bytes

    @property
    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(())

    @property
    def value(self) -> Any:
        return self.array.item()


class Descriptor(Generic[Value]):
    """A handle. It is an object, since an int could not be told from a scalar's value."""

    def __init__(self, value: Value) -> None:
        self._value: Value | None = value

    def value(self, name: str) -> Value:
        if self._value is None:
            raise ValueError(f"{name} has been destroyed; expected a live {type(self).__name__}")
        return self._value

    def end(self) -> None:
        self._value = None

    @classmethod
    def destroy(cls, name: str, handle: object) -> int:
        require_present(**{name: handle})
        if not isinstance(handle, cls):
            raise TypeError(f"{name} is a {type(handle).__name__}; expected an {cls.__name__}")
        handle.value(name)
        handle.end()
        return acl.ACLNN_SUCCESS


class aclTensor(Descriptor[Placement]): ...


class aclScalar(Descriptor[Number]): ...


class aclIntArray(Descriptor[Shape]): ...


class aclTensorList(Descriptor[tuple[Any, ...]]): ...


def held_tensor(name: str, value: Any) -> Tensor | Placement:
    """A tensor argument as an executor remembers it."""
    if isinstance(value, aclTensor):
        return value.value(name)
    if not isinstance(value, Tensor | Placement):
        raise TypeError(
            f"{name} is a {type(value).__name__}; expected an aclTensor or an opwire.Tensor"
        )
    return value


def live_tensor(name: str, held: Tensor | Placement) -> Tensor:
    """The tensor that is there now. It has to lie inside one allocation."""
    if isinstance(held, Tensor):
        return held
    address, offset, layout, format, *_ = held
    if not layout.size:
        return Tensor(Buffer(None, b"", layout), layout, 0)
    if is_null(address):
        raise NullError(f"the device address in {name} is null; only an empty tensor needs none")
    itemsize = layout.dtype.itemsize
    begin, end = itemsize * (offset + layout.lowest), itemsize * (offset + layout.highest + 1)
    memory, place = DEVICE_MEMORY.around(name, address, begin, end)
    if place + begin < 0 or place + end > memory.size:
        raise ValueError(
            f"{name}, a {layout.dtype} view of shape {layout.shape}, strides {layout.strides} and "
            f"offset {offset}, takes bytes {place + begin} to {place + end} of an allocation of "
            f"{memory.size}"
        )
    # That call leaves a matrix as it is, so any other in this format would be misread.
    if format == acl.ACL_FORMAT_FRACTAL_NZ and (
        address not in DEVICE_MEMORY.find(name, address)[0].weights
    ):
        raise ValueError(f"{name} is FRACTAL_NZ; expected it to come from aclnnTransMatmulWeight")
    return Tensor(memory.buffer, layout, (memory.offset + place) // itemsize + offset)


def scalar_value(name: str, value: Any) -> Number:
    """A scalar argument with its dtype. Python's numbers are BOOL, INT64 and DOUBLE."""
    if isinstance(value, Number):
        return value
    if isinstance(value, aclScalar):
        return value.value(name)
    if isinstance(value, np.generic):
        return _number(value, as_dtype(value.dtype))
    if type(value) not in DEFAULT_DTYPES:
        raise TypeError(f"{name} is a {type(value).__name__}; expected a number or an aclScalar")
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} is {value}; expected an integer that fits int64")
    return _number(value, DEFAULT_DTYPES[type(value)])


def _number(value: Any, dtype: DType) -> Number:
    return Number(dtype, np.array(value, dtype).tobytes())


def int_array_value(name: str, value: Any) -> Shape:
    return value.value(name) if isinstance(value, aclIntArray) else integers(name, value)


def tensor_list_value(name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, aclTensorList):
        return value.value(name)
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} is a {type(value).__name__}; expected an aclTensorList or a list")
    return tuple(value)


def dtype_value(name: str, data_type: int) -> DType:
    if integer(name, data_type) not in DTYPES:
        raise ValueError(f"{name} is {data_type}; expected one of {sorted(DTYPES)}")
    return DTYPES[data_type]


def placement(
    shape: Shape, data_type: int, strides: Shape | None, offset: int, format: int, address: Any
) -> Placement:
    if format not in _FORMATS:
        raise ValueError(f"format is {format}; expected one of {_FORMATS}")
    is_packed = data_type == acl.ACL_INT4
    dtype = dtypes.int8 if is_packed else dtype_value("dataType", data_type)
    row_major = dense(dtype, shape).strides
    # Programs leave anything at all as the stride of an axis that is never stepped along.
    strides = tuple(
        given if n > 1 else usual
        for n, given, usual in zip(shape, strides or row_major, row_major, strict=True)
    )
    if is_packed:
        return _packed_placement(shape, strides, offset, format, address)
    if is_null(address) or integer("tensorData", address) % (size := dtype.itemsize) == 0:
        return Placement(address, offset, strided(dtype, shape, strides), format)
    in_bytes = strided(dtypes.uint8, (*shape, size), (*(size * step for step in strides), 1))
    return Placement(address, size * offset, in_bytes, format, unaligned=dtype)


def _packed_placement(
    shape: Shape, strides: Shape, offset: int, format: int, address: Any
) -> Placement:
    axis = next((a for a, n in enumerate(shape) if strides[a] == 1 and n % 2 == 0), None)
    others = [step for a, step in enumerate(strides) if a != axis and shape[a] > 1]
    if axis is None or any(n % 2 for n in (offset, *others)):
        raise ValueError(
            f"an INT4 view has shape {shape}, strides {strides} and offset {offset}; "
            "expected rows of whole bytes"
        )
    halved = tuple(n // 2 if a == axis else n for a, n in enumerate(shape))
    steps = tuple(1 if a == axis else step // 2 for a, step in enumerate(strides))
    return Placement(address, offset // 2, strided(dtypes.int8, halved, steps), format, axis)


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
    shape = _counted("viewDims", viewDims, viewDimsNum)
    strides = None if is_null(stride) else _counted("stride", stride, len(shape))
    offset, format = integer("offset", offset), integer("format", format)
    view = placement(shape, dataType, strides, offset, format, tensorData)
    live_tensor("tensorData", view)
    return aclTensor(view)


@null_on_error
def aclCreateScalar(value: Any, dataType: int) -> aclScalar:
    """A scalar of `dataType` from a number or a host pointer, or None."""
    dtype = dtype_value("dataType", dataType)
    if isinstance(value, HostPointer | bytes) or HOST_MEMORY.holds(value):
        return aclScalar(Number(dtype, host_bytes("value", value, dtype.itemsize).tobytes()))
    if not isinstance(value, int | float | complex | np.generic):
        raise TypeError(f"value is {value!r}; expected a number or a host pointer")
    with np.errstate(over="ignore"):
        return aclScalar(_number(value, dtype))


@null_on_error
def aclCreateIntArray(value: Sequence[int] | int, size: int) -> aclIntArray:
    """An array of the first `size` integers of a sequence, or int64 at a host pointer; or None."""
    return aclIntArray(_counted("value", value, size))


@null_on_error
def aclCreateTensorList(value: Sequence[Any], size: int) -> aclTensorList:
    """A list of the first `size` tensors of a sequence, or None. It takes over their handles."""
    if not 0 <= integer("size", size) <= len(value):
        raise ValueError(f"value has {len(value)} entries; its count says {size}")
    return aclTensorList(tuple(value[:size]))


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


@aclnn_status
def aclDestroyTensorList(array: aclTensorList) -> int:
    """End the handle, and those of its tensors."""
    for member in array.value("array") if isinstance(array, aclTensorList) else ():
        if isinstance(member, aclTensor):
            member.end()
    return aclTensorList.destroy("array", array)
