"""Reads a tensor that is spelled out inside a JSON or msgpack document."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import numpy as np

from opwire.prims import dtypes
from opwire.prims.layout import MAX_RANK, Shape, dense
from opwire.wire.calls import dtype_named
from opwire.wire.pieces import Array
from opwire_service.api.calls.bounds import PIECE_VALUES, Budget
from opwire_service.api.calls.long_json import LongList
from opwire_service.api.calls.spellings import InlineTensor

NON_FINITE = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}
Float: TypeAlias = float | Literal["nan", "inf", "-inf"]
_Bit: TypeAlias = bool | Annotated[int, msgspec.Meta(ge=0, le=1)]
# By the kind of a dtype that is not a float.
_EXPECTED = {"b": "true, false, 0 or 1", "c": "[real, imag]", "i": "an integer", "u": "an integer"}


def read_tensor(tensor: InlineTensor, budget: Budget) -> Array:
    dtype = dtype_named(tensor.dtype)
    if (tensor.data is None) == (tensor.base64 is None):
        raise ValueError("a tensor needs exactly one of `data` and `base64`")
    if isinstance(tensor.base64, bytearray):  # a long one, which is decoded already
        return _from_bytes(tensor.base64, dtype, tensor.shape)
    if tensor.base64 is not None:
        return _from_bytes(_decoded(tensor.base64), dtype, tensor.shape)
    if isinstance(tensor.data, bytes):
        return _from_bytes(tensor.data, dtype, tensor.shape)
    if isinstance(tensor.data, dict):
        raise ValueError(
            "`data` is an object; expected a list. In JavaScript, Array.from makes one of a "
            "typed array"
        )
    nesting = _nesting(tensor.data, dtype)
    shape = dense(dtype, nesting if tensor.shape is None else tensor.shape).shape
    if len(nesting) <= 1 and (found := math.prod(nesting)) != (size := math.prod(shape)):
        raise ValueError(f"`data` has {found} elements; expected {size} for shape {shape}")
    # Nothing nests inside an empty list, so the axes after it cannot be seen.
    if len(nesting) > 1 and nesting != (shape[: len(nesting)] if 0 in nesting else shape):
        raise ValueError(f"`data` nests as {nesting}; expected shape {shape}, or a flat list")
    pieces, elements = [], []
    for run in _runs_of_elements(tensor.data, nesting) if nesting else [[tensor.data]]:
        elements += run
        if len(elements) >= PIECE_VALUES:
            budget.pause()
            budget.reserve(2 * len(elements) * dtype.itemsize)
            pieces.append(_read_numbers(elements, dtype))
            elements = []
    last = _read_numbers(elements, dtype)
    return (np.concatenate([*pieces, last]) if pieces else last).reshape(shape)


def _decoded(text: Any) -> bytes:
    try:
        return msgspec.convert(text, bytes)
    except msgspec.ValidationError:
        raise ValueError("`base64` is not standard base64 with padding and no line ends") from None


def _from_bytes(raw: bytes | bytearray, dtype: dtypes.DType, shape: Shape | None) -> Array:
    if shape is None:
        raise ValueError("a tensor that is given as bytes needs a `shape`")
    layout = dense(dtype, shape)
    if len(raw) != layout.nbytes:
        raise ValueError(
            f"got {len(raw)} bytes for a {dtype} tensor of shape {shape}; expected {layout.nbytes}"
        )
    return np.frombuffer(raw, dtype).reshape(shape)


def _nesting(data: Any, dtype: dtypes.DType) -> Shape:
    """The shape that `data` has if every list is as long as the first at its depth."""
    extents: list[int] = []
    while isinstance(data, list | LongList) and len(extents) <= MAX_RANK + 1:
        extents.append(len(data))
        data = next(iter(data), None)
    if dtype in dtypes.COMPLEX and 0 not in extents:
        if extents[-1:] != [2]:
            raise ValueError(f"`data` has a {dtype} element that is not a pair [real, imag]")
        extents.pop()
    return tuple(extents)


def _runs_of_elements(data: Any, nesting: Shape) -> Iterator[list[Any]]:
    is_list = isinstance(data, list | LongList)
    if not is_list or len(data) != nesting[0]:
        found = f"a list of {len(data)}" if is_list else "an element"
        raise ValueError(f"`data` is ragged: it has {found} where a list of {nesting[0]} belongs")
    if len(nesting) > 1:
        inner = nesting[1:]
        for row in data:
            yield from _runs_of_elements(row, inner)
    elif isinstance(data, LongList):
        yield from data.runs()
    else:
        for start in range(0, len(data), PIECE_VALUES):
            yield data[start : start + PIECE_VALUES]


def _read_numbers(elements: list[Any], dtype: dtypes.DType) -> Array:
    """Checked element by element, since NumPy would read null as NaN and 1.5 as 1."""
    try:
        if dtype in dtypes.COMPLEX:
            pairs = msgspec.convert(elements, list[tuple[Float, Float]])
            parts = [x for pair in pairs for x in pair]
            return _read_numbers(parts, dtypes.real_part(dtype)).view(dtype)
        if dtype is dtypes.bool_:
            return np.array(msgspec.convert(elements, list[_Bit]), dtype)
        if dtype.kind in "iu":
            return np.array(msgspec.convert(elements, list[int], strict=False), dtype)
        with np.errstate(over="ignore"):
            return np.array(msgspec.convert(elements, list[Float]), np.float64).astype(dtype)
    except msgspec.ValidationError as error:
        element = elements[int(str(error).rpartition("`$[")[2].partition("]")[0])]
        shown = "a list" if isinstance(element, LongList) else f"{element!r:.40}"
        expected = _EXPECTED.get(dtype.kind, 'a number, "nan", "inf" or "-inf"')
        raise ValueError(
            f"`data` has {'null' if element is None else shown} among its {dtype} elements; "
            f"expected {expected}"
        ) from None
