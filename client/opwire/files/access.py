"""`load` and `save`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from opwire.array_api.arguments import context_for
from opwire.array_api.catalog import api
from opwire.array_api.conversion import asarray
from opwire.array_api.tensor import Tensor
from opwire.files.atomic import replacing
from opwire.files.formats import DAMAGED, FORMATS, Entry, Format, format_of
from opwire.prims import dtypes
from opwire.prims.dtypes import as_dtype
from opwire.runtime.context import Context
from opwire.runtime.progress import transfer_progress
from opwire.runtime.streams import current_stream
from opwire.wire.errors import OpwireError
from opwire.wire.messages import MAX_INLINE_BYTES
from opwire.wire.pieces import Array

Savable = Tensor | Array


# Neither is served: a path would be read on the server's disk.
@api(served=False)
def load(path: str | os.PathLike[str], *, device: Context | None = None) -> Any:
    """The tensor of a .npy file, or the dict of tensors of a .safetensors or .npz file.

    The file is on the client's disk. One tensor at a time passes through the client's memory.
    """
    file = Path(path).expanduser()
    kind, context = format_of(file), context_for(device)
    file.open("rb").close()  # the usual OSError, which safetensors would reword
    try:
        tensors = _upload_all(file, kind, context)
    except OpwireError:
        raise
    except DAMAGED as error:
        raise ValueError(
            f"{file} is cut short, damaged or not a {kind.suffix} file of numbers: {error}"
        ) from None
    except TypeError as error:
        raise TypeError(f"in {file}, {error}") from None
    except MemoryError as error:
        raise MemoryError(f"opwire.load: a tensor of {file} is too large: {error}") from None
    current_stream(context).synchronize()  # if they do not fit, this call is the one to say so
    return tensors if kind.named else tensors[file.stem]


@api(served=False)
def save(path: str | os.PathLike[str], tensors: Savable | Mapping[str, Savable]) -> None:
    """Write one tensor to a .npy file, or a dict of them to a .safetensors or .npz file.

    The file is on the client's disk. If the save fails, an earlier file stays as it was.
    """
    file = Path(path).expanduser()
    kind = format_of(file)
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
            kind.write(draft, _download_each(named, advance))
        except OpwireError:
            raise
        except OSError as error:
            reason = f"opwire.save: {file} was not written: {error.strerror or error}"
            raise (OSError(error.errno, reason) if error.errno else OSError(reason)) from None


def _upload_all(file: Path, kind: Format, context: Context) -> dict[str, Tensor]:
    tensors = {}
    with (
        transfer_progress(file.name, kind.size(file)) as advance,
        closing(kind.read(file)) as entries,
    ):
        for name, array in entries:
            if array.dtype.newbyteorder("=") not in dtypes.ALL:
                hint = ", as NumPy writes bfloat16" if array.dtype == "V2" else ""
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


def _require_savable(name: object, x: object, kind: Format) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a tensor is named {name!r}; expected a string")
    # A zip file ends a name at a NUL, and safetensors keeps the other for its own use.
    if kind.named and ("\0" in name or (name, kind.suffix) == ("__metadata__", ".safetensors")):
        raise ValueError(f"a {kind.suffix} file cannot name a tensor {name!r}; rename it")
    if not isinstance(x, Tensor | np.ndarray) or isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name!r} is a {type(x).__name__}; expected a tensor or a NumPy array")
    if (dtype := as_dtype(x.dtype)) not in kind.dtypes:
        other = next(other for other in FORMATS if dtype in other.dtypes)
        raise TypeError(
            f"{name!r} has dtype {dtype}, which a {kind.suffix} file cannot hold; "
            f"save to {other.suffix}, or convert it with astype"
        )
