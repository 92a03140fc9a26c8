"""The overflow flag that loss scalers read."""

import threading

import opwire.array_api as xp
from opwire.array_api.catalog import api
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.layout import dense
from opwire.runtime.buffers import Buffer
from opwire.runtime.context import Context

__all__ = ["npu_alloc_float_status", "npu_clear_float_status", "npu_get_float_status"]

_STATUS = dense(dtypes.float32, (8,))
_making_flag = threading.Lock()


class _Kept(Buffer):
    """A buffer that lasts as long as its context."""

    __slots__ = ()

    def __del__(self) -> None:
        pass


def _zeros(context: Context) -> Tensor:
    return xp.zeros(_STATUS.shape, _STATUS.dtype, device=context)


def _flag(context: Context) -> Tensor:
    """The context's flag. The engine starts to keep it when it is first asked for."""
    if context.overflow_flag is None:
        made = _zeros(context).buffer
        with _making_flag:
            if context.overflow_flag is None:
                context.watch_overflow(made.handle)
                made.disown()
    return Tensor(_Kept(context, context.overflow_flag, _STATUS), _STATUS, 0)


@api("torch_npu")
def npu_alloc_float_status(self: Tensor) -> Tensor:
    """Start watching the context of `self` for overflow, and return eight zeros."""
    return _zeros(_flag(tensor(self).device).device)


@api("torch_npu")
def npu_clear_float_status(self: Tensor) -> Tensor:
    """Forget any overflow so far, watch for more, and return eight zeros."""
    return _zeros(_flag(tensor(self).device).fill(0).device)


@api("torch_npu")
def npu_get_float_status(self: Tensor) -> Tensor:
    """Eight floats. The first is 1 if finite inputs have given inf or NaN since the last clear.

    A float32 `self` of shape (8,) receives them too.
    """
    self = tensor(self)
    context = self.device
    status = _zeros(context) if context.overflow_flag is None else _flag(context).copy()
    if self.layout.spec == _STATUS.spec:
        self[...] = status
    return status
