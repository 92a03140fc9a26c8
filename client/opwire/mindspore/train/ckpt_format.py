"""MindSpore's `.ckpt` files, as NumPy arrays and strings by name.

A file is this protocol buffer, perhaps followed by a checksum. A large tensor is several values.

    Checkpoint  { repeated Value value = 1; }
    Value       { string tag = 1; TensorProto tensor = 2; }
    TensorProto { repeated int64 dims = 1; string tensor_type = 2; bytes tensor_content = 3; }

Nothing there marks the end, so a file that is cut between two values would pass for a whole one.
opwire's files therefore begin with a list of their names, in a field that MindSpore skips.
"""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import IO, NamedTuple

import msgspec
import numpy as np

from opwire.mindspore.dtype import BY_ELEMENT
from opwire.wire.pieces import Array

_VALUE, _CONTENTS = 1, 2047
_TAG, _TENSOR = 1, 2
_DIMS, _TYPE, _BYTES = 1, 2, 3
_NUMBER, _SIZED = 0, 2
_CHECKSUM_MARK, _CHECKSUM_BYTES = b"crc_num", 10
# A protocol buffer's message must stay under 2 GiB.
_SLICE_BYTES = 2**29
_DTYPES = {kind.name: element for element, kind in BY_ELEMENT.items()}


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _opening(field: int, size: int) -> bytes:
    return _varint(field << 3 | _SIZED) + _varint(size)


def _sized(field: int, content: bytes) -> bytes:
    return _opening(field, len(content)) + content


def _pieces(name: str, value: Array | str) -> Iterator[bytes | memoryview]:
    array = np.asarray(value, order="C")
    kind = "str" if isinstance(value, str) else BY_ELEMENT[array.dtype].name
    shape = (0,) if kind == "str" else array.shape
    dims = b"".join(_varint(_DIMS << 3 | _NUMBER) + _varint(n) for n in shape)
    data = array.reshape(-1).view(np.uint8).data
    for start in range(0, max(len(data), 1), _SLICE_BYTES):
        part = data[start : start + _SLICE_BYTES]
        head = dims + _sized(_TYPE, kind.encode()) + _opening(_BYTES, len(part))
        head = _sized(_TAG, name.encode()) + _opening(_TENSOR, len(head) + len(part)) + head
        yield _opening(_VALUE, len(head) + len(part)) + head
        yield part


def write(file: IO[bytes], names: Sequence[str], values: Iterable[Array | str], crc: bool) -> None:
    file.write(contents := _sized(_CONTENTS, msgspec.json.encode(names)))
    checksum = zlib.crc32(contents)
    for name, value in zip(names, values, strict=True):
        for piece in _pieces(name, value):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum) if crc else 0
    if crc:
        file.write(_CHECKSUM_MARK + checksum.to_bytes(_CHECKSUM_BYTES, "big"))


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for n, byte in enumerate(data[at : at + 10]):
        number |= (byte & 127) << 7 * n
        if byte < 128:
            return number, at + n + 1
    raise ValueError("it ends early")


def _fields(data: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """A field that is cut short is given as far as it goes, and the error comes after it."""
    at = 0
    while at < len(data):
        key, at = _read_varint(data, at)
        if key & 7 not in (_NUMBER, _SIZED) or not key >> 3:
            raise ValueError("it holds something other than a checkpoint's fields")
        number, at = _read_varint(data, at)
        if key & 7 == _NUMBER:
            yield key >> 3, number
        else:
            yield key >> 3, data[at : at + number]
            if (at := at + number) > len(data):
                raise ValueError("it ends early")


class _Slice(NamedTuple):
    name: str
    dims: tuple[int, ...]
    kind: str
    content: memoryview


def _slice(value: memoryview) -> _Slice:
    name, dims, parts = "a value", [], {}
    try:
        for field, item in _fields(value):
            if field == _TAG and isinstance(item, memoryview):
                name = str(item, "utf-8")
            elif field == _TENSOR and isinstance(item, memoryview):
                for part, content in _fields(item):
                    if isinstance(content, memoryview):
                        parts[part] = content
                    elif part == _DIMS:
                        dims.append(content)
        return _Slice(name, tuple(dims), str(parts[_TYPE], "utf-8"), parts[_BYTES])
    except (ValueError, KeyError):
        raise ValueError(f"{name} is cut short, or is not a dense tensor") from None


def _joined(name: str, slices: list[_Slice]) -> Array | str:
    _, dims, kind, content = slices[0]
    data = b"".join(x.content for x in slices) if slices[1:] else content
    if kind == "str":
        return str(data, "utf-32-le").rstrip("\0")
    if kind not in _DTYPES:
        raise ValueError(f"{name} has the type {kind!r}, which is not supported")
    shape = () if dims == (0,) and len(data) else dims  # as older releases mark a scalar
    if len(data) != (size := math.prod(shape) * _DTYPES[kind].itemsize):
        raise ValueError(f"{name} has {len(data)} bytes, and its shape {shape} needs {size}")
    return np.frombuffer(data, _DTYPES[kind]).reshape(shape)


def _has_checksum(content: bytes) -> bool:
    return content[-len(_CHECKSUM_MARK) - _CHECKSUM_BYTES : -_CHECKSUM_BYTES] == _CHECKSUM_MARK


def shows_its_end(content: bytes) -> bool:
    """Whether a file that `read` took is sure to have all its values."""
    return _has_checksum(content) or content.startswith(_varint(_CONTENTS << 3 | _SIZED))


def read(content: bytes, crc: bool) -> dict[str, Array | str]:
    """Raises ValueError, with the name of the tensor at fault, for a file that is not whole."""
    data = memoryview(content)
    if has_checksum := _has_checksum(content):
        data = data[: -len(_CHECKSUM_MARK) - _CHECKSUM_BYTES]
        if crc and zlib.crc32(data) != int.from_bytes(content[-_CHECKSUM_BYTES:], "big"):
            raise ValueError("its checksum does not match")
    if not content:
        raise ValueError("it is empty")
    slices: list[_Slice] = []
    listed: list[str] = []
    fault = None
    try:
        for field, value in _fields(data):
            if field == _CONTENTS and isinstance(value, memoryview):
                listed = msgspec.json.decode(value, type=list[str])
            elif field == _VALUE and isinstance(value, memoryview):
                slices.append(_slice(value))
    except (ValueError, msgspec.DecodeError) as error:
        fault = f"{error}, after {slices[-1].name}" if slices else str(error)
    present = {x.name for x in slices}
    if lacking := [name for name in listed if name not in present]:
        raise ValueError(f"it is cut short or damaged at {lacking[0]}")
    if fault:
        raise ValueError(fault)
    if crc and not has_checksum:
        last = f" after {slices[-1].name}" if slices else ""
        raise ValueError(f"it has no checksum: it is cut short{last}, or was saved without one")
    return {name: _joined(name, list(group)) for name, group in groupby(slices, lambda x: x.name)}
