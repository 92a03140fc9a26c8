"""Calls that Ascend accepts, and that PyTorch would refuse before they reach a device."""

from functools import partial
from typing import Any

import torch
from torch import is_autocast_enabled

from opwire.torch.aten.table import aten, composite
from opwire.torch.device import NAME


@composite("one_hot")
def _one_hot(ids: torch.Tensor, classes: int = -1) -> torch.Tensor:
    """Of any integers, and in their dtype."""
    if ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool:
        raise TypeError(f"input is {ids.dtype}; expected integers")
    # `decompose` would pick PyTorch's Python form, whose assertions wait for the values.
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return aten.one_hot.default._op_dk(key, ids.long(), classes).to(ids.dtype)  # type: ignore[no-any-return]


@composite("lstm_cell")
def _lstm_cell(x: torch.Tensor, state: list[torch.Tensor], *parameters: Any) -> Any:
    """A 16-bit input may meet float32 weights. The step is then in float32, and rounded once."""
    step = aten.lstm_cell.default.decompose
    if x.itemsize != 2 or parameters[0].dtype is not torch.float32 or is_autocast_enabled(NAME):
        return step(x, state, *parameters)
    return tuple(y.to(x.dtype) for y in step(x.float(), [y.float() for y in state], *parameters))


@composite("kl_div")
def _kl_div(x: torch.Tensor, target: torch.Tensor, *args: Any, **options: Any) -> Any:
    """16-bit floats are rounded once, since the terms of the target's gradient cancel."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    loss = partial(aten.kl_div.default._op_dk, key)
    if x.dtype is not target.dtype or x.dtype not in (torch.float16, torch.bfloat16):
        return loss(x, target, *args, **options)
    return loss(x.float(), target.float(), *args, **options).to(x.dtype)
