"""The methods of `UntypedStorage` that would follow a made-up address or a missing allocator.

`torch.save`, `torch.load`, pickling and `copy.deepcopy` are built on them.
"""

import operator
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from opwire.torch.device import NAME
from opwire.torch.placement import index_of
from opwire.torch.saving import on_cpu
from opwire.torch.tensors import bytes_of, new_storage

_Storage: Any = torch.UntypedStorage
_construct = _Storage.__new__


def _new(cls: type, *args: Any, **options: Any) -> Any:
    device = options.get("device")
    if device is None or (device := torch.device(device)).type != NAME:
        return _construct(cls, *args, **options)
    index = index_of(device)
    if args and not hasattr(args[0], "__index__"):
        contents = _Storage(*args)
        return new_storage(contents.nbytes(), index).copy_(contents)
    return new_storage(_size(*args), index)


def _size(nbytes: int = 0) -> int:
    if operator.index(nbytes) < 0:
        raise RuntimeError(f"a storage's size is {nbytes}; expected 0 or more")
    return operator.index(nbytes)


def _resize(storage: Any, nbytes: int) -> Any:
    index = storage.device.index
    resized: Any = new_storage(_size(nbytes), index)
    if storage.opwire_buffer is not None and (kept := min(nbytes, storage.nbytes())):
        bytes_of(resized)[:kept] = bytes_of(storage)[:kept]
    # Only an empty storage may be swapped with one of another size.
    storage._swap_data_ptr_(new_storage(0, index))
    storage._swap_data_ptr_(resized)
    storage.opwire_buffer = resized.opwire_buffer
    return storage


def _get(storage: Any, index: Any) -> Any:
    if isinstance(index, slice):
        raise NotImplementedError(f"a storage on {NAME} cannot be sliced; slice its tensor")
    return bytes_of(storage)[index].item()


def _changed_on_the_cpu(name: str) -> Callable[..., Any]:
    def method(storage: Any, *args: Any) -> Any:
        getattr(contents := storage.cpu(), name)(*args)
        return storage.copy_(contents)

    return method


def _refuse_sharing(*_: Any) -> None:
    raise RuntimeError(f"a tensor on {NAME} cannot be shared with another process; send its .cpu()")


_ON_DEVICE: dict[str, Callable[..., Any]] = {
    "new": lambda storage: new_storage(0, storage.device.index),
    "resize_": _resize,
    "cpu": on_cpu,
    "tolist": lambda storage: storage.cpu().tolist(),
    "__getitem__": _get,
    "_write_file": lambda storage, *args: storage.cpu()._write_file(*args),
    "_set_from_file": _changed_on_the_cpu("_set_from_file"),
    "_byteswap": _changed_on_the_cpu("_byteswap"),
    "_share_fd_cpu_": _refuse_sharing,
    "_share_filename_cpu_": _refuse_sharing,
}


def _by_device(usual: Callable[..., Any], on_device: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(usual)
    def method(storage: Any, *args: Any, **kwargs: Any) -> Any:
        return (on_device if storage.device.type == NAME else usual)(storage, *args, **kwargs)

    return method


METHODS = {
    "__new__": staticmethod(_new),
    **{name: _by_device(getattr(_Storage, name), method) for name, method in _ON_DEVICE.items()},
}
