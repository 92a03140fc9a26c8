"""Calls that Ascend accepts, and that PyTorch would refuse before they reach a device."""

from functools import partial
from typing import Any

import torch
from torch import is_autocast_enabled
from torch._decomp import decomposition_table

from opwire.torch.aten.table import Operator, aten, composite, kernel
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


def _lstm(op: Operator, x: torch.Tensor, *args: Any) -> Any:
    """As `_lstm_cell`, for whole layers. Packed sequences have their sizes before the state."""
    run = partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    place = int(op is aten.lstm.data)
    state, parameters = args[place : place + 2]
    if x.itemsize != 2 or parameters[0].dtype is not torch.float32 or is_autocast_enabled(NAME):
        return run(x, *args)
    results = run(x.float(), *args[:place], [y.float() for y in state], *args[place + 1 :])
    return tuple(y.to(x.dtype) for y in results)


composite("lstm.input")(partial(_lstm, aten.lstm.input))
composite("lstm.data")(partial(_lstm, aten.lstm.data))


@kernel("renorm")
def _renorm(x: torch.Tensor, p: float, dim: int, maxnorm: float) -> Any:
    """With `p` 0, a slice's norm counts the elements that are not 0."""
    usual = decomposition_table[aten.renorm.default]
    if p != 0:
        return usual(x, p, dim, maxnorm)
    if not (x.is_floating_point() or x.is_complex()):
        raise TypeError(f"input has dtype {x.dtype}; expected floating-point or complex")
    wide = torch.promote_types(x.dtype, torch.float32)
    # A count is the 1-norm of the flags, and these come back as the slice's factor.
    return (x * usual((x != 0).to(wide), 1, dim, maxnorm)).to(x.dtype)


@composite("kl_div")
def _kl_div(x: torch.Tensor, target: torch.Tensor, *args: Any, **options: Any) -> Any:
    """16-bit floats are rounded once, since the terms of the target's gradient cancel."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    loss = partial(aten.kl_div.default._op_dk, key)
    if x.dtype is not target.dtype or x.dtype not in (torch.float16, torch.bfloat16):
        return loss(x, target, *args, **options)
    return loss(x.float(), target.float(), *args, **options).to(x.dtype)
