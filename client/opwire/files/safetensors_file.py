"""Reads and writes safetensors files as NumPy arrays, for `load`, `save` and the server's store.

The library's own reader cannot give NumPy an 8-bit float.
"""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Annotated

import msgspec
import numpy as np
import safetensors.numpy

from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.wire.pieces import Array

DTYPES = {
    "BOOL": dtypes.bool_,
    **{f"{x.kind.upper()}{8 * x.itemsize}": x for x in dtypes.INTEGRAL},
    "F8_E4M3": dtypes.float8_e4m3fn,
    "F8_E5M2": dtypes.float8_e5m2,
    "F16": dtypes.float16,
    "BF16": dtypes.bfloat16,
    "F32": dtypes.float32,
    "F64": dtypes.float64,
    "C64": dtypes.complex64,
}
METADATA_KEY = "__metadata__"

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


class Reader:
    """Reads one tensor at a time, and raises ValueError for a file that is not whole.

    A mapped file would stay resident, and kill the process if it shrank meanwhile.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
        self._start = 8 + length
        if length > _MAX_HEADER_BYTES or self._start > size:
            raise ValueError(f"its header would take {length} bytes, and the file has {size}")
        header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        metadata = header.pop(METADATA_KEY, b"null")
        self.metadata = msgspec.json.decode(metadata, type=dict[str, str] | None) or {}
        entries = {key: msgspec.json.decode(raw, type=_Entry) for key, raw in header.items()}
        self._entries = dict(sorted(entries.items(), key=lambda item: item[1].data_offsets))
        self._require_filled(size - self._start)

    def _require_filled(self, size: int) -> None:
        reached = 0
        for key, entry in self._entries.items():
            start, end = entry.data_offsets
            dtype = DTYPES.get(entry.dtype)  # one that is not known harms only who asks for it
            wanted = end - start if dtype is None else math.prod(entry.shape) * dtype.itemsize
            if start != reached or end < start or end - start != wanted:
                raise ValueError(f"bytes {start} to {end} cannot be those of {key!r}")
            if end > size:
                raise ValueError(f"the file ends inside {key!r}")
            reached = end
        if reached != size:
            raise ValueError(f"its tensors take {reached} bytes, and {size} follow the header")

    @property
    def sizes(self) -> dict[str, int]:
        """Each tensor's bytes, in the order of the file."""
        return {key: x.data_offsets[1] - x.data_offsets[0] for key, x in self._entries.items()}

    def read(self, key: str) -> Array:
        entry = self._entries[key]
        dtype: DType | None = DTYPES.get(entry.dtype)
        if dtype is None:
            raise TypeError(f"{key!r} has dtype {entry.dtype}, which is not supported")
        array = np.empty(entry.shape, dtype)
        self._file.seek(self._start + entry.data_offsets[0])
        if self._file.readinto(array.reshape(-1).view(np.uint8)) != array.nbytes:  # type: ignore[attr-defined]
            raise ValueError(f"the file ends inside {key!r}")
        return array


def write(path: Path, arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """The arrays must be contiguous: the library takes their memory as it lies."""
    try:
        safetensors.numpy.save_file(dict(arrays), path, dict(metadata) or None)
    except safetensors.SafetensorError as error:
        if number := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from None
        raise OSError(str(error)) from None
