"""A tenant's published tensors: safetensors files, and the one copy of each that is in memory."""

import fcntl
import hashlib
import logging
import os
import shutil
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
from blake3 import blake3

from opwire.files import safetensors_file
from opwire.files.atomic import sync
from opwire.files.safetensors_file import METADATA_KEY, Reader
from opwire.prims import dtypes
from opwire.wire.errors import InvalidRequestError, LimitError, NotFoundError, OpwireError
from opwire.wire.messages import Published
from opwire.wire.units import format_bytes
from opwire_kernels.arrays import Array
from opwire_service.engine.memory.account import Account
from opwire_service.engine.memory.buffers import Buffer, ReadOnlyBuffer

log = logging.getLogger("opwire")

# The version of what a file's metadata means. A later one must go on reading this one's files.
# `checksums` is optional in it, so the nodes of a pool can be upgraded one at a time.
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
            if key == METADATA_KEY or array.dtype == dtypes.complex128:
                raise InvalidRequestError(
                    f"safetensors cannot hold a {array.dtype} tensor named {key!r}"
                )
        size = sum(array.nbytes for array in arrays.values())
        metadata = {
            "opwire_format": FORMAT_VERSION,
            "name": name,
            "version": os.urandom(16).hex(),
            "checksums": " ".join(_checksum(key, arrays[key]) for key in sorted(arrays)),
        }
        with self._changing() as drafts:
            self._require_room(size, replacing=path)
            draft = drafts / path.name
            safetensors_file.write(draft, arrays, metadata)
            sync(draft)
            size = draft.stat().st_size
            self._require_room(size, replacing=path)
            draft.replace(path)
        return Published(name, len(arrays), size)

    def lookup(self, name: str, keys: Collection[str] | None = None) -> dict[str, Buffer]:
        with self._loading, self._open(self._path(name), name) as file:
            version, sizes, checksums = file.metadata["version"], file.sizes, _checksums(file)
            if missing := set(keys or ()).difference(sizes):
                raise NotFoundError(f"{name!r} has no tensor named {missing.pop()!r}")
            found = {}
            for key in sizes if keys is None else keys:
                if (buffer := self._loaded.get((version, key))) is None:
                    read = partial(_read, file, key, checksums.get(key))
                    buffer = ReadOnlyBuffer(self._account, sizes[key], read)
                found[key] = self._loaded[version, key] = buffer
            return found

    def names(self) -> list[Published]:
        listed = []
        for path in self._folder.glob(f"*{_SUFFIX}"):
            # One that is damaged, or was deleted just now, does not hide the others.
            with suppress(OpwireError), self._open(path, path.stem) as file:
                listed.append(
                    Published(file.metadata["name"], len(file.sizes), path.stat().st_size)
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
                    sync(folder)
        except OSError as error:
            raise self._fault(f"the server could not store it: {_cause(error)}", error) from error

    @contextmanager
    def _open(self, path: Path, name: str) -> Iterator[Reader]:
        try:
            with path.open("rb") as opened:
                file = Reader(opened)
                if (found := file.metadata["opwire_format"]) != FORMAT_VERSION:
                    raise OpwireError(f"{name!r} is in format {found}; it needs a newer server")
                yield file
        except OpwireError:
            raise
        except FileNotFoundError:
            raise _unknown(name) from None
        except OSError as error:
            message = f"the server could not read {name!r}: {_cause(error)}"
            raise self._fault(message, error) from error
        except (KeyError, TypeError, ValueError) as error:
            message = f"the file of {name!r} is damaged; publish it again"
            raise self._fault(message, f"{path}: {error}") from error

    def _fault(self, message: str, detail: object) -> OpwireError:
        """The tenant's error. Only the operator can mend a disk, so it is logged too."""
        facts = {"tenant": self._folder.name, "reason": str(detail)}
        log.error("published tensors not stored or read", extra=facts)
        return OpwireError(message)


def _checksum(key: str, array: Array) -> str:
    digest = blake3(f"{key}\0{array.dtype.name}\0{list(array.shape)}\0".encode())
    digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest(16)


def _checksums(file: Reader) -> dict[str, str]:
    if (listed := file.metadata.get("checksums")) is None:
        return {}
    return dict(zip(sorted(file.sizes), listed.split(), strict=True))


def _read(file: Reader, key: str, checksum: str | None) -> Array:
    array = file.read(key)
    if checksum is not None and checksum != _checksum(key, array):
        raise ValueError("a tensor does not match its checksum")
    return array


def _cause(error: OSError) -> str:
    """Without the paths, which are the operator's business."""
    return error.strerror or "the write failed"


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(f"nothing is published as {name!r}")
