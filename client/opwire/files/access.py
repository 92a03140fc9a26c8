"""`load` and `save`."""

import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from opwire.array_api.arguments import context_for
from opwire.array_api.catalog import api
from opwire.array_api.conversion import asarray
from opwire.array_api.tensor import Tensor
from opwire.files.atomic import replacing
from opwire.files.formats import DAMAGED, FORMATS, SAFETENSORS, Entry, Format, format_of
from opwire.files.shards import checkpoint_in, is_index, read_index
from opwire.prims import dtypes
from opwire.prims.dtypes import as_dtype
from opwire.runtime.context import Context
from opwire.runtime.progress import transfer_progress
from opwire.runtime.streams import current_stream
from opwire.wire.errors import OpwireError
from opwire.wire.messages import MAX_INLINE_BYTES
from opwire.wire.pieces import Array

Savable = Tensor | Array

_AS_NUMPY_WRITES = {"V1": ", as NumPy writes an 8-bit float", "V2": ", as NumPy writes bfloat16"}


# Neither is served: a path would be read on the server's disk.
@api(served=False)
def load(
    path: str | os.PathLike[str],
    *,
    keys: Iterable[str] | None = None,
    device: Context | None = None,
) -> Any:
    """The tensor of a .npy file, or the dict of tensors of a .safetensors or .npz file.

    `path` may also be a sharded checkpoint's .safetensors.index.json, or its folder. With `keys`,
    only those are read. The files are on the client's disk, and one tensor at a time passes
    through the client's memory.
    """
    source, context = Path(path).expanduser(), context_for(device)
    source.stat()  # or a mistyped folder would be blamed on its suffix
    files = checkpoint_in(source) if source.is_dir() else [source]
    kind = SAFETENSORS if is_index(files[0]) else format_of(files[0])
    if keys is not None and not kind.named:
        raise TypeError(f"keys was given, but a {kind.suffix} file holds one tensor with no name")
    homes = read_index(files[0]) if is_index(files[0]) else _homes(files, kind)
    if keys is not None:
        homes = _chosen(homes, keys, source)
    shares = _shares(homes, kind)  # before anything is sent
    tensors: dict[str, Tensor] = {}
    total = sum(sum(sizes.values()) for sizes in shares.values())
    with transfer_progress(source.name, total) as advance:
        for file, names in shares.items():
            tensors |= _upload_each(file, names, kind, context, advance)
    current_stream(context).synchronize()  # if they do not fit, this call is the one to say so
    return {name: tensors[name] for name in homes} if kind.named else tensors[source.stem]


@api(served=False)
def save(
    path: str | os.PathLike[str],
    tensors: Savable | Mapping[str, Savable],
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write one tensor to a .npy file, or a dict of them to a .safetensors or .npz file.

    A .safetensors file also takes `metadata`, a dict of strings. The file is on the client's disk.
    If the save fails, an earlier file stays as it was.
    """
    file = Path(path).expanduser()
    kind = format_of(file)
    options = {} if metadata is None else {"metadata": _checked_metadata(metadata, kind)}
    if isinstance(tensors, Mapping) != kind.named:
        expected = "a dict of tensors by name" if kind.named else "one tensor"
        raise TypeError(
            f"tensors is a {type(tensors).__name__}; expected {expected} for a {kind.suffix} file"
        )
    named = dict(tensors) if isinstance(tensors, Mapping) else {file.stem: tensors}
    for name, x in named.items():
        _require_savable(name, x, kind)
    total = sum(x.nbytes for x in named.values() if isinstance(x, Tensor))
    with replacing(file) as draft, transfer_progress(file.name, total) as advance:
        try:
            kind.write(draft, _download_each(named, advance), **options)
        except OpwireError:
            raise
        except OSError as error:
            reason = f"opwire.save: {file} was not written: {error.strerror or error}"
            raise (OSError(error.errno, reason) if error.errno else OSError(reason)) from None


@contextmanager
def _reading(file: Path, kind: Format) -> Iterator[None]:
    file.open("rb").close()  # the usual OSError, which is no sign of damage
    try:
        yield
    except OpwireError:
        raise
    except DAMAGED as error:
        raise ValueError(
            f"{file} is cut short, damaged or not a {kind.suffix} file of numbers: {error}"
        ) from None
    except TypeError as error:
        hint = ". To read only the others, pass keys" if kind.named else ""
        raise TypeError(f"in {file}, {error}{hint}") from None
    except MemoryError as error:
        raise MemoryError(f"opwire.load: a tensor of {file} is too large: {error}") from None


def _sizes(file: Path, kind: Format) -> dict[str, int]:
    with _reading(file, kind):
        return kind.sizes(file)


def _homes(files: list[Path], kind: Format) -> dict[str, Path]:
    """The file of each tensor."""
    homes: dict[str, Path] = {}
    for file in files:
        for name in _sizes(file, kind):
            if homes.setdefault(name, file) != file:
                raise ValueError(f"{name!r} is in both {homes[name]} and {file}; load each by name")
    return homes


def _chosen(homes: dict[str, Path], keys: Iterable[str], source: Path) -> dict[str, Path]:
    if isinstance(keys, str):
        raise TypeError(f"keys is the string {keys!r}; expected a list of names")
    try:
        return {key: homes[key] for key in keys}
    except KeyError as error:
        raise ValueError(
            f"{source} has no tensor named {error}; it has {reprlib.repr(list(homes))}"
        ) from None


def _shares(homes: dict[str, Path], kind: Format) -> dict[Path, dict[str, int]]:
    """For each file, the sizes of the tensors to take from it."""
    held = {file: _sizes(file, kind) for file in dict.fromkeys(homes.values())}
    shares: dict[Path, dict[str, int]] = {file: {} for file in held}
    for name, file in homes.items():
        if name not in held[file]:
            raise ValueError(f"{file} has no tensor named {name!r}, though its index says so")
        shares[file][name] = held[file][name]
    return shares


def _upload_each(
    file: Path,
    names: Collection[str],
    kind: Format,
    context: Context,
    advance: Callable[[int], object],
) -> dict[str, Tensor]:
    tensors = {}
    with _reading(file, kind), closing(kind.read(file, names)) as entries:
        for name, array in entries:
            if array.dtype.newbyteorder("=") not in dtypes.STORED:
                hint = _AS_NUMPY_WRITES.get(array.dtype.str[1:], "")
                raise TypeError(
                    f"{name!r} has dtype {array.dtype}{hint}; "
                    f"expected {dtypes.describe(kind.dtypes)}"
                )
            tensors[name] = asarray(array, device=context)
            advance(_unreported_bytes(array))
            del array  # before the next one is read
    return tensors


def _download_each(
    tensors: Mapping[str, Savable], advance: Callable[[int], object]
) -> Iterator[Entry]:
    for name, x in tensors.items():
        # safetensors takes an array's memory as it lies, whatever its strides.
        yield name, np.asarray(x, as_dtype(x.dtype), order="C")
        if isinstance(x, Tensor):
            advance(_unreported_bytes(x))


def _unreported_bytes(x: Savable) -> int:
    """Small tensors travel inside batches. Large ones report their own progress."""
    return x.nbytes if x.nbytes <= MAX_INLINE_BYTES else 0


def _checked_metadata(metadata: object, kind: Format) -> Mapping[str, str]:
    if kind is not SAFETENSORS:
        raise TypeError(f"a {kind.suffix} file cannot hold metadata; save to .safetensors")
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata is a {type(metadata).__name__}; expected a dict of strings")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata has {key!r}: {value!r}; expected strings, as from str()")
    return metadata


def _require_savable(name: object, x: object, kind: Format) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a tensor is named {name!r}; expected a string")
    # A zip file ends a name at a NUL, and safetensors keeps the other for its own use.
    if kind.named and ("\0" in name or (name, kind.suffix) == ("__metadata__", ".safetensors")):
        raise ValueError(f"a {kind.suffix} file cannot name a tensor {name!r}; rename it")
    if type(x).__module__.partition(".")[0] == "torch":
        raise TypeError(
            f"{name!r} is PyTorch's {type(x).__name__}; expected opwire's tensor or a NumPy array. "
            "Save PyTorch's with torch.save or safetensors.torch.save_file"
        )
    if not isinstance(x, Tensor | np.ndarray) or isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name!r} is a {type(x).__name__}; expected a tensor or a NumPy array")
    if (dtype := as_dtype(x.dtype)) not in kind.dtypes:
        other = next(other for other in FORMATS if dtype in other.dtypes)
        raise TypeError(
            f"{name!r} has dtype {dtype}, which a {kind.suffix} file cannot hold; "
            f"save to {other.suffix}, or convert it with astype"
        )
