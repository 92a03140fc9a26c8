"""Resizing with `antialias`, one axis after the other."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from opwire.torch.aten.table import composite


class _Filter(NamedTuple):
    radius: int
    weigh: Callable[[torch.Tensor], torch.Tensor]


def _cubic(distance: torch.Tensor) -> torch.Tensor:
    """Keys's kernel, with a = -1/2."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return torch.where(distance < 1, near, far)


def _along_rows(kind: _Filter, x: torch.Tensor, new: int, corners: bool, scale: Any) -> Any:
    old = x.shape[-1]
    if new == old:
        return x
    step = (old - 1) / max(new - 1, 1) * (new > 1) if corners else 1 / scale if scale else old / new
    stretch = max(step, 1)
    reach = kind.radius * stretch
    centres = (torch.arange(new, dtype=torch.float64, device=x.device)[:, None] + 0.5) * step
    taps = torch.arange(math.ceil(2 * reach) + 1, device=x.device)
    places = (centres - reach + 0.5).floor().long() + taps
    distances = (places.double() + 0.5 - centres).abs() / stretch
    used = (places >= 0) & (places < old) & (distances < kind.radius)
    weights = kind.weigh(distances) * used
    weights = (weights / weights.sum(1, keepdim=True)).to(x.dtype)
    # A weight of zero would not keep out a NaN.
    return (x[..., places.clamp(0, old - 1)].where(used, 0) * weights).sum(-1)


def _resized(
    kind: _Filter,
    x: torch.Tensor,
    size: Sequence[int],
    corners: bool,
    row_scale: float | None = None,
    column_scale: float | None = None,
) -> Any:
    if x.ndim != 4 or not x.is_floating_point() or min(*size, *x.shape[2:]) < 1:
        raise ValueError(
            f"cannot resize {x.dtype} of shape {tuple(x.shape)} to {tuple(size)}; "
            "expected floating-point images and positive sizes"
        )
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    wide = _along_rows(kind, wide, size[1], corners, column_scale)
    wide = _along_rows(kind, wide.mT, size[0], corners, row_scale).mT
    return wide.to(x.dtype, memory_format=torch.contiguous_format, copy=True)


composite("_upsample_bilinear2d_aa")(partial(_resized, _Filter(1, lambda distance: 1 - distance)))
composite("_upsample_bicubic2d_aa")(partial(_resized, _Filter(2, _cubic)))
