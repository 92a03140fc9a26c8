"""`torch.npu.FloatTensor` and its kin."""

from typing import Any

import torch

from opwire.torch.device import NAME
from opwire.torch.npu.devices import DeviceLike, require_device

__all__ = [
    "BFloat16Tensor",
    "BoolTensor",
    "ByteTensor",
    "CharTensor",
    "DoubleTensor",
    "FloatTensor",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
    "ShortTensor",
]


class _TensorType(type):
    dtype: torch.dtype
    on_cpu: Any

    def __call__(cls, *args: Any, device: DeviceLike = None) -> Any:
        place = torch.device(NAME, require_device(device))
        if len(args) == 1 and isinstance(args[0], cls):
            return args[0]
        return cls.on_cpu(*args).to(place)

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, torch.Tensor) and (x.dtype, x.device.type) == (cls.dtype, NAME)


def _typed(kind: str) -> Any:
    on_cpu = getattr(torch, f"{kind}Tensor")
    # `Tensor.type` goes by the name of the class.
    return _TensorType(f"torch.{NAME}.{kind}Tensor", (), {"dtype": on_cpu.dtype, "on_cpu": on_cpu})


BFloat16Tensor = _typed("BFloat16")
BoolTensor = _typed("Bool")
ByteTensor = _typed("Byte")
CharTensor = _typed("Char")
DoubleTensor = _typed("Double")
FloatTensor = _typed("Float")
HalfTensor = _typed("Half")
IntTensor = _typed("Int")
LongTensor = _typed("Long")
ShortTensor = _typed("Short")
