"""Printing a device tensor in one read, where PyTorch would make several for each element."""

from typing import Any

import torch

from opwire.torch.device import NAME

_module: Any = torch._tensor_str
_values_as_text = _module._tensor_str


def read_first(x: torch.Tensor, indent: int) -> Any:
    # Of a larger tensor only the corners are shown, and only they are read.
    if x.device.type == NAME and x.numel() <= _module.PRINT_OPTS.threshold:
        x = x.cpu()
    return _values_as_text(x, indent)
