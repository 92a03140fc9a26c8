"""Lets `torch.save` read many storages in one wait, where it would wait for each."""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

import opwire.array_api as xp
from opwire.runtime.streams import current_stream
from opwire.torch.device import NAME
from opwire.torch.tensors import bytes_of, to_opwire
from opwire.wire.errors import OutOfMemoryError

# What one read takes, of the client's memory and of the server's.
_MOST_BYTES, _MOST_STORAGES = 64 * 2**20, 2048


class _Saving(threading.local):
    # By id, the storages that have been pickled, and those that have been read but not written.
    unread: dict[int, Any] | None = None
    read: dict[int, torch.UntypedStorage]


_saving = _Saving()


def reading_ahead(save: Callable[..., None]) -> Callable[..., None]:
    @wraps(save)
    def call(*args: Any, **kwargs: Any) -> None:
        _saving.unread, _saving.read = {}, {}
        try:
            save(*args, **kwargs)
        finally:
            _saving.unread, _saving.read = None, {}

    return call


def note_pickled(storage: Any) -> None:
    """A tagger for `torch.serialization.register_package` that leaves tags to the next one."""
    if _saving.unread is not None and storage.device.type == NAME:
        _saving.unread[id(storage)] = storage


def on_cpu(storage: Any) -> torch.UntypedStorage:
    if _saving.unread is not None:
        if id(storage) in _saving.unread and not _saving.read:
            _read_from(storage, _saving.unread)
        _saving.unread.pop(id(storage), None)
        if id(storage) in _saving.read:
            return _saving.read.pop(id(storage))
    return bytes_of(storage).cpu().untyped_storage()


def _read_from(first: Any, unread: dict[int, Any]) -> None:
    context, room = to_opwire(bytes_of(first)).device, _MOST_BYTES
    group: dict[int, xp.Tensor] = {}
    for key, storage in unread.items():
        if (room := room - storage.nbytes()) < 0 or len(group) == _MOST_STORAGES:
            break
        if (part := to_opwire(bytes_of(storage))).device is context:
            group[key] = part
    if len(group) < 2:
        return
    current_stream(context).synchronize()  # so that the error below cannot be the program's own
    try:
        joined = xp.concat(list(group.values())).numpy()
    except OutOfMemoryError:
        unread.clear()
        return
    for key, part in group.items():
        _saving.read[key] = torch.from_numpy(joined[: part.size]).untyped_storage()
        joined = joined[part.size :]
