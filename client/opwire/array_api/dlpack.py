"""DLPack exchange with other libraries. It always goes through a copy in this process's memory."""

from typing import Any

import numpy as np

from opwire.array_api.arguments import context_for
from opwire.array_api.catalog import api
from opwire.array_api.conversion import asarray
from opwire.array_api.tensor import Tensor, tensor_method
from opwire.runtime.context import Context

__all__ = ["from_dlpack"]

# DLPack's type and number for main memory.
HOST_DEVICE = (1, 0)
_NEEDS_COPY = "copy is False, but a tensor cannot share memory with another library or device"


tensor_method("__dlpack_device__")(lambda _: HOST_DEVICE)


@tensor_method("__dlpack__")
def export(x: Tensor, /, *, copy: bool | None = None, **options: Any) -> Any:
    if copy is False:
        raise BufferError(_NEEDS_COPY)
    return x.numpy().__dlpack__(**options)


@api(served=False)
def from_dlpack(x: Any, /, *, device: Context | None = None, copy: bool | None = None) -> Tensor:
    """A tensor with the values of any object that has `__dlpack__`."""
    is_here = isinstance(x, Tensor) and (device is None or context_for(device) is x.device)
    if copy is False and not is_here:
        raise BufferError(_NEEDS_COPY)
    source = x if isinstance(x, Tensor) else np.from_dlpack(x, device="cpu")
    return asarray(source, device=device, copy=copy)
