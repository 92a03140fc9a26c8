"""Printing a device tensor in one read, where PyTorch would make several for each element."""

from typing import Any

import torch

from opwire.torch.device import NAME

_module: Any = torch._tensor_str
_values_as_text = _module._tensor_str


class _Corners(torch.Tensor):
    """Stands for a tensor that is too large to be shown whole."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def numel(self) -> Any:
        return _module.PRINT_OPTS.threshold + 1


def read_first(x: torch.Tensor, indent: int) -> Any:
    if x.device.type != NAME:
        return _values_as_text(x, indent)
    if x.numel() <= _module.PRINT_OPTS.threshold:
        return _values_as_text(x.cpu(), indent)
    edge = _module.PRINT_OPTS.edgeitems
    for dim, extent in enumerate(x.shape):
        if extent > 2 * edge + 1:  # the one extra is what "..." stands for
            x = torch.cat([x.narrow(dim, 0, edge + 1), x.narrow(dim, extent - edge, edge)], dim)
    return _values_as_text(x.cpu().as_subclass(_Corners), indent)
