"""The file formats, each read and written one host array at a time by its own library."""

import tokenize
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import safetensors.numpy
from numpy.lib.format import read_array, write_array

from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.wire.pieces import Array

Entry: TypeAlias = tuple[str, Array]

_ZIP_ENTRY_MARK = b"PK\x01\x02"

# What the libraries raise for a file that is cut short, damaged or of another kind.
DAMAGED = (
    EOFError,
    OSError,
    RuntimeError,
    SyntaxError,
    ValueError,
    safetensors.SafetensorError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


class Format(NamedTuple):
    suffix: str
    read: Callable[[Path], Generator[Entry, None, None]]
    write: Callable[[Path, Iterable[Entry]], None]
    # About how many bytes of tensors a file holds.
    size: Callable[[Path], int]
    dtypes: frozenset[DType]
    # Whether it holds tensors by name, or one alone.
    named: bool = True


def _file_size(path: Path) -> int:
    return path.stat().st_size


def _read_safetensors(path: Path) -> Generator[Entry, None, None]:
    # A mapped file would stay resident, and kill the process if it shrank meanwhile.
    with safetensors.safe_open(path, "numpy", backend="pread") as file:
        for name in file.offset_keys():
            try:
                yield name, file.get_tensor(name)
            except (AttributeError, TypeError):  # NumPy has no 8-bit floats
                raise TypeError(
                    f"{name!r} has dtype {file.get_slice(name).get_dtype()}, which is not supported"
                ) from None


def _write_safetensors(path: Path, entries: Iterable[Entry]) -> None:
    try:
        safetensors.numpy.save_file(dict(entries), path)
    except safetensors.SafetensorError as error:  # a full disk, for one
        raise OSError(str(error)) from None


def _read_whole(file: IO[bytes]) -> Array:
    array = read_array(file, allow_pickle=False)
    if file.read(1):  # a zip file's checksum, too, is checked only at the end
        raise ValueError(f"more bytes follow an array of shape {array.shape}")
    return array


def _read_npy(path: Path) -> Generator[Entry, None, None]:
    with path.open("rb") as file:
        yield path.stem, _read_whole(file)


def _write_npy(path: Path, entries: Iterable[Entry]) -> None:
    ((_, array),) = entries
    with path.open("wb") as file:
        write_array(file, array, allow_pickle=False)


# numpy.savez takes names as keywords, so "file" clashes, and numpy.load mistakes "a.npy" for "a".
def _read_npz(path: Path) -> Generator[Entry, None, None]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if _ZIP_ENTRY_MARK in member.comment:  # zipfile does not count a directory's entries
                raise ValueError(f"the entries after {member.filename!r} are unreadable")
            if not member.is_dir():
                with archive.open(member) as file:
                    yield member.filename.removesuffix(".npy"), _read_whole(file)


def _write_npz(path: Path, entries: Iterable[Entry]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in entries:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                write_array(file, array, allow_pickle=False)


def _npz_size(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


_NUMPY_DTYPES = dtypes.ALL - {dtypes.bfloat16}
_SAFETENSORS_DTYPES = dtypes.ALL - {dtypes.complex128}
FORMATS = (
    Format(".safetensors", _read_safetensors, _write_safetensors, _file_size, _SAFETENSORS_DTYPES),
    Format(".npz", _read_npz, _write_npz, _npz_size, _NUMPY_DTYPES),
    Format(".npy", _read_npy, _write_npy, _file_size, _NUMPY_DTYPES, named=False),
)


def format_of(path: Path) -> Format:
    for candidate in FORMATS:
        if path.name.lower().endswith(candidate.suffix):
            return candidate
    suffixes = ", ".join(candidate.suffix for candidate in FORMATS)
    raise ValueError(f"path is {path}; expected a name that ends in one of {suffixes}")
