"""A tenant's published tensors: safetensors files, and the one copy of each that is in memory."""

import fcntl
import hashlib
import math
import os
import shutil
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from opwire.prims import dtypes
from opwire.wire.errors import InvalidRequestError, LimitError, NotFoundError, OpwireError
from opwire.wire.messages import Published
from opwire.wire.units import format_bytes
from opwire_kernels.arrays import Array
from opwire_service.engine.account import Account
from opwire_service.engine.buffers import Buffer, ReadOnlyBuffer

# The version of what a file's metadata means. A later one must go on reading this one's files.
FORMAT_VERSION = "1"

_SUFFIX = ".safetensors"
_MAX_NAME_BYTES = 1024
# What a file takes on disk at the least, so that the quota also bounds their number.
_LEAST_FILE_BYTES = 2**20


class Weights:
    def __init__(self, folder: Path, account: Account) -> None:
        self.disk_quota = 0
        self._folder = folder
        self._account = account
        self._loading = threading.Lock()
        # By version and key. Each stays for as long as some context holds it.
        self._loaded: weakref.WeakValueDictionary[tuple[str, str], Buffer] = (
            weakref.WeakValueDictionary()
        )

    def publish(self, name: str, arrays: Mapping[str, Array]) -> Published:
        """Store contiguous arrays. They are on disk once this returns; if not, the old ones are."""
        path = self._path(name)
        for key, array in arrays.items():
            if key == "__metadata__" or array.dtype == dtypes.complex128:
                raise InvalidRequestError(
                    f"safetensors cannot hold a {array.dtype} tensor named {key!r}"
                )
        size = sum(array.nbytes for array in arrays.values())
        metadata = {"opwire_format": FORMAT_VERSION, "name": name, "version": os.urandom(16).hex()}
        with self._changing() as drafts:
            self._require_room(size, replacing=path)
            draft = drafts / path.name
            safetensors.numpy.save_file(dict(arrays), draft, metadata)
            _sync(draft)
            size = draft.stat().st_size
            self._require_room(size, replacing=path)
            draft.replace(path)
        return Published(name, len(arrays), size)

    def lookup(self, name: str, keys: Collection[str] | None = None) -> dict[str, Buffer]:
        with self._loading, self._open(self._path(name), name) as file:
            version, known = file.metadata()["version"], file.offset_keys()
            if missing := set(keys or ()).difference(known):
                raise NotFoundError(f"{name!r} has no tensor named {missing.pop()!r}")
            return {
                key: self._load(file, version, key) for key in (known if keys is None else keys)
            }

    def names(self) -> list[Published]:
        listed = []
        for path in self._folder.glob(f"*{_SUFFIX}"):
            # One that is damaged, or was deleted just now, does not hide the others.
            with suppress(OpwireError), self._open(path, path.stem) as file:
                listed.append(
                    Published(file.metadata()["name"], len(file.keys()), path.stat().st_size)
                )
        return sorted(listed, key=lambda published: published.name)

    def delete(self, name: str) -> None:
        path = self._path(name)
        with self._changing():
            if not path.exists():
                raise _unknown(name)
            path.unlink()

    def _path(self, name: str) -> Path:
        if not 0 < len(encoded := name.encode(errors="surrogatepass")) <= _MAX_NAME_BYTES:
            raise InvalidRequestError(
                f"a name has 1 to {_MAX_NAME_BYTES} bytes, not {len(encoded)}"
            )
        return self._folder / (hashlib.sha256(encoded).hexdigest() + _SUFFIX)

    def _require_room(self, size: int, *, replacing: Path) -> None:
        others = [path for path in self._folder.glob(f"*{_SUFFIX}") if path != replacing]
        used = sum(max(path.stat().st_size, _LEAST_FILE_BYTES) for path in others)
        if used + size > self.disk_quota:
            raise LimitError(
                f"needs {format_bytes(size)} of disk, but {format_bytes(used)} of the quota of "
                f"{format_bytes(self.disk_quota)} is in use; unpublish something"
            )

    @contextmanager
    def _changing(self) -> Iterator[Path]:
        """Exclude other writers, in any process, and yield an empty folder for drafts."""
        drafts = self._folder / "drafts"
        try:
            for folder in (self._folder.parents[1], self._folder.parent, self._folder):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with (self._folder / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                drafts.mkdir(exist_ok=True)
                try:
                    yield drafts
                finally:
                    shutil.rmtree(drafts)  # with whatever a killed server left there
                for folder in (self._folder, *self._folder.parents[:2]):
                    _sync(folder)
        except (OSError, safetensors.SafetensorError) as error:
            reason = getattr(error, "strerror", None) or "the write failed"
            raise OpwireError(f"the server could not store it: {reason}") from error

    @contextmanager
    def _open(self, path: Path, name: str) -> Iterator[Any]:
        try:
            with safetensors.safe_open(path, "numpy", backend="pread") as file:
                if (found := (file.metadata() or {}).get("opwire_format")) != FORMAT_VERSION:
                    raise OpwireError(f"{name!r} is in format {found}; it needs a newer server")
                yield file
        except FileNotFoundError:
            raise _unknown(name) from None
        except (OSError, safetensors.SafetensorError) as error:
            raise OpwireError(f"the file of {name!r} is damaged; publish it again") from error

    def _load(self, file: Any, version: str, key: str) -> Buffer:
        buffer = self._loaded.get((version, key))
        if buffer is None:
            part = file.get_slice(key)
            # Counted before it is read. A dtype's name ends with its width in bits, but for BOOL.
            bits = int("".join(filter(str.isdigit, part.get_dtype())) or 8)
            nbytes = math.prod(part.get_shape()) * bits // 8
            buffer = ReadOnlyBuffer(self._account, nbytes, lambda: file.get_tensor(key))
            self._loaded[version, key] = buffer
        return buffer


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(f"nothing is published as {name!r}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
