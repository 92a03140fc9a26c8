"""`torch.npu.utils`: the vendor's second home for several names, and its overflow flag."""

import torch

from opwire import torch_npu
from opwire.array_api.functions.creation import zeros
from opwire.prims import dtypes
from opwire.torch.npu.devices import *  # noqa: F403
from opwire.torch.npu.streams import *  # noqa: F403


def get_cann_version(module: str = "CANN") -> str:
    """Empty, which is the vendor's answer for a part of its toolkit that is not installed."""
    return ""


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    return False


def is_support_inf_nan() -> bool:
    """Overflow gives infinities, and does not saturate."""
    return True


def get_npu_overflow_flag() -> bool:
    """Whether an operator has overflowed since `clear_npu_overflow_flag`."""
    return bool(torch_npu.npu_get_float_status(zeros(8, dtypes.float32))[0])


def clear_npu_overflow_flag() -> None:
    torch_npu.npu_clear_float_status(zeros(8, dtypes.float32))


def npu_check_overflow(grad: object) -> bool:
    """Whether a number or a tensor holds an infinity or NaN."""
    return not torch.as_tensor(grad).isfinite().all()
