"""The overflow flag that loss scalers read. It is eight floats, as on Ascend."""

import threading

import opwire.array_api as xp
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.layout import dense
from opwire.runtime.buffers import Buffer
from opwire.runtime.context import Context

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


def watch(context: Context) -> Tensor:
    return _zeros(_flag(context).device)


def clear(context: Context) -> Tensor:
    return _zeros(_flag(context).fill(0).device)


def read(into: Tensor) -> Tensor:
    """The flag, which `into` receives too if it has the flag's dtype and shape."""
    context = into.device
    status = _zeros(context) if context.overflow_flag is None else _flag(context).copy()
    if into.layout.spec == _STATUS.spec:
        into[...] = status
    return status
