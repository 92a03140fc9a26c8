"""Calls that Ascend accepts, and that PyTorch would refuse before they reach a device."""

import torch

from opwire.torch.aten.table import aten, composite


@composite("one_hot")
def _one_hot(ids: torch.Tensor, classes: int = -1) -> torch.Tensor:
    """Of any integers, and in their dtype."""
    if ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool:
        raise TypeError(f"input is {ids.dtype}; expected integers")
    return aten.one_hot.default.decompose(ids.long(), classes).to(ids.dtype)  # type: ignore[no-any-return]
