"""Claims PyTorch's one slot for an outside device."""

import threading
from functools import partial
from types import ModuleType
from typing import Any

import torch

from opwire.torch.frames import never_compiled

NAME = "npu"

_run_backward = torch.autograd.graph._engine_run_backward
# Any call into C will do.
_notice_pending = partial(int)
_set_aside = threading.local()


class _Guard(torch._C._acc.DeviceGuard):
    """PyTorch calls this as it leaves a backward step, even while a hook's exception is pending.

    Python makes that a `SystemError`, which would abort the process from inside a destructor. So
    the exception is set aside here, and `backward` raises it.
    """

    _TYPE = torch._C._autograd.DeviceType.PrivateUse1

    @never_compiled
    def type_(self) -> Any:
        try:
            _notice_pending()
        except SystemError as error:
            _set_aside.error = error.__cause__
        return self._TYPE


def backward(*args: Any, **kwargs: Any) -> Any:
    try:
        # It then runs in the caller's thread, and so in its context and on its stream.
        with torch.autograd.set_multithreading_enabled(False):
            return _run_backward(*args, **kwargs)
    except Exception:
        if error := vars(_set_aside).pop("error", None):
            raise error from error.__cause__
        raise


def register(module: ModuleType) -> None:
    """Name the device, with `module` as `torch.npu`."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(
        NAME, module, device_guard=_Guard()
    )
