"""The file formats, each read and written one host array at a time."""

import tokenize
import zipfile
import zlib
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

from numpy.lib.format import read_array, write_array

from opwire.files import safetensors_file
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
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


class Format(NamedTuple):
    suffix: str
    # The names of a file's tensors, with about how many bytes each has.
    sizes: Callable[[Path], dict[str, int]]
    read: Callable[[Path, Collection[str]], Generator[Entry, None, None]]
    write: Callable[..., None]
    dtypes: frozenset[DType]
    # Whether it holds tensors by name, or one alone.
    named: bool = True


def _safetensors_sizes(path: Path) -> dict[str, int]:
    with path.open("rb") as file:
        return safetensors_file.Reader(file).sizes


def _read_safetensors(path: Path, names: Collection[str]) -> Generator[Entry, None, None]:
    with path.open("rb") as file:
        reader = safetensors_file.Reader(file)
        for name in reader.sizes:
            if name in names:
                yield name, reader.read(name)


def _write_safetensors(
    path: Path, entries: Iterable[Entry], metadata: Mapping[str, str] | None = None
) -> None:
    safetensors_file.write(path, dict(entries), metadata or {})


def _read_whole(file: IO[bytes]) -> Array:
    array = read_array(file, allow_pickle=False)
    if file.read(1):  # a zip file's checksum, too, is checked only at the end
        raise ValueError(f"more bytes follow an array of shape {array.shape}")
    return array


def _npy_sizes(path: Path) -> dict[str, int]:
    return {path.stem: path.stat().st_size}


def _read_npy(path: Path, _names: Collection[str]) -> Generator[Entry, None, None]:
    with path.open("rb") as file:
        yield path.stem, _read_whole(file)


def _write_npy(path: Path, entries: Iterable[Entry]) -> None:
    ((_, array),) = entries
    with path.open("wb") as file:
        write_array(file, array, allow_pickle=False)


# numpy.savez takes names as keywords, so "file" clashes, and numpy.load mistakes "a.npy" for "a".
def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    for member in archive.infolist():
        if _ZIP_ENTRY_MARK in member.comment:  # zipfile does not count a directory's entries
            raise ValueError(f"the entries after {member.filename!r} are unreadable")
    return {x.filename.removesuffix(".npy"): x for x in archive.infolist() if not x.is_dir()}


def _npz_sizes(path: Path) -> dict[str, int]:
    with zipfile.ZipFile(path) as archive:
        members = _members(archive)
        for member in archive.infolist():  # which compares each name with its second copy
            archive.open(member).close()
        return {name: member.file_size for name, member in members.items()}


def _read_npz(path: Path, names: Collection[str]) -> Generator[Entry, None, None]:
    with zipfile.ZipFile(path) as archive:
        for name, member in _members(archive).items():
            if name in names:
                with archive.open(member) as file:
                    yield name, _read_whole(file)


def _write_npz(path: Path, entries: Iterable[Entry]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in entries:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                write_array(file, array, allow_pickle=False)


_NUMPY_DTYPES = dtypes.ALL - {dtypes.bfloat16}
SAFETENSORS = Format(
    ".safetensors",
    _safetensors_sizes,
    _read_safetensors,
    _write_safetensors,
    frozenset(safetensors_file.DTYPES.values()),
)
FORMATS = (
    SAFETENSORS,
    Format(".npz", _npz_sizes, _read_npz, _write_npz, _NUMPY_DTYPES),
    Format(".npy", _npy_sizes, _read_npy, _write_npy, _NUMPY_DTYPES, named=False),
)


def format_of(path: Path) -> Format:
    for candidate in FORMATS:
        if path.name.lower().endswith(candidate.suffix):
            return candidate
    suffixes = ", ".join(candidate.suffix for candidate in FORMATS)
    raise ValueError(f"path is {path}; expected a name that ends in one of {suffixes}")
