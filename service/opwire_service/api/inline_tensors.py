"""Tensors spelled out inside a JSON or msgpack document."""

import base64
import math
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import numpy as np

from opwire.prims import dtypes
from opwire.prims.layout import dense
from opwire.wire.calls import dtype_named
from opwire.wire.messages import Message
from opwire.wire.pieces import Array, bytes_of

Encoding: TypeAlias = Literal["data", "base64", "bytes"]

NON_FINITE = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}
_Float: TypeAlias = float | Literal["nan", "inf", "-inf"]
_Bit: TypeAlias = bool | Annotated[int, msgspec.Meta(ge=0, le=1)]


class InlineTensor(Message):
    """`data` is a list in row-major order or raw bytes; `base64` is the raw bytes as text."""

    dtype: str
    shape: tuple[int, ...]
    data: Any = None
    base64: bytes | None = None


def read_tensor(document: dict[str, Any]) -> Array:
    tensor = msgspec.convert(document, InlineTensor)
    layout = dense(dtype_named(tensor.dtype), tensor.shape)
    if (tensor.data is None) == (tensor.base64 is None):
        raise ValueError("a tensor needs exactly one of `data` and `base64`")
    raw = tensor.data if tensor.base64 is None else tensor.base64
    if isinstance(raw, bytes):
        if len(raw) != layout.nbytes:
            raise ValueError(
                f"got {len(raw)} bytes for a {layout.dtype} tensor of shape {layout.shape}; "
                f"expected {layout.nbytes}"
            )
        return np.frombuffer(raw, layout.dtype).reshape(layout.shape)
    values = _read_numbers(raw, layout.dtype)
    if values.size != layout.size:
        raise ValueError(
            f"`data` has {values.size} elements; expected {layout.size} for shape {layout.shape}"
        )
    return values.reshape(layout.shape)


def write_tensor(array: Array, encoding: Encoding) -> dict[str, Any]:
    head = {"dtype": array.dtype.name, "shape": array.shape}
    if encoding == "base64":
        return {**head, "base64": base64.b64encode(bytes_of(array)).decode()}
    return {**head, "data": bytes_of(array) if encoding == "bytes" else _write_numbers(array)}


def write_float(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _read_numbers(data: Any, dtype: dtypes.DType) -> Array:
    """Checked element by element, since NumPy would read null as NaN and 1.5 as 1."""
    try:
        if dtype in dtypes.COMPLEX:
            pairs = msgspec.convert(data, list[tuple[_Float, _Float]])
            return _read_numbers([x for pair in pairs for x in pair], dtypes.real_part(dtype)).view(
                dtype
            )
        if dtype in dtypes.FLOATING:
            with np.errstate(over="ignore"):
                return np.array(msgspec.convert(data, list[_Float]), np.float64).astype(dtype)
        if dtype is dtypes.bool_:
            return np.array(msgspec.convert(data, list[_Bit]), dtype)
        return np.array(msgspec.convert(data, list[int], strict=False), dtype)
    except msgspec.ValidationError as error:
        raise ValueError(f"`data` is not a flat list of {dtype} elements: {error}") from None


def _write_numbers(array: Array) -> list[Any]:
    flat = array.reshape(-1)
    if array.dtype in dtypes.COMPLEX:
        return list(zip(_write_numbers(flat.real), _write_numbers(flat.imag), strict=True))
    numbers: list[Any] = flat.tolist()
    for position in np.flatnonzero(~np.isfinite(flat)):
        numbers[position] = write_float(numbers[position])
    return numbers
