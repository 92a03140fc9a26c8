"""Interpolation and padding."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

import numpy as np

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import integers, require_choice
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.functions.padding import PadMode
from opwire.array_api.promotion import floating, tensor
from opwire.array_api.tensor import Tensor
from opwire.nn.geometry import PerAxis, per_axis
from opwire.prims.core import require_rank
from opwire.prims.layout import Shape
from opwire.prims.resampling import Zooms

__all__ = ["interpolate", "pad"]

InterpolationMode: TypeAlias = Literal[
    "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area"
]
# The modes that weigh neighbours: the primitive's name for each, and its number of spatial axes.
_WEIGHING = {
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
}
_PAD_MODES: dict[str, PadMode] = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


def _scaled(extents: Shape, scale_factor: float | Sequence[float]) -> tuple[Shape, Zooms]:
    """The new extents, and the factors that are not just the ratio of new to old."""
    factors = np.asarray(scale_factor, float).ravel().tolist()
    if len(factors) not in (1, len(extents)) or not all(0 < f < math.inf for f in factors):
        raise ValueError(
            f"scale_factor is {scale_factor}; expected one positive number, or {len(extents)}"
        )
    factors *= len(extents) // len(factors)
    exact = [extent * factor for extent, factor in zip(extents, factors, strict=True)]
    zooms = (0.0 if size.is_integer() else f for size, f in zip(exact, factors, strict=True))
    return tuple(map(math.floor, exact)), tuple(zooms)


@api("nn")
def interpolate(
    x: Tensor,
    size: PerAxis | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: InterpolationMode = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """Resize the spatial axes of (N, C, spatial...) to `size`, or by `scale_factor`."""
    require_choice("mode", mode, get_args(InterpolationMode))
    x = tensor(x) if mode.startswith("nearest") else floating(x)
    require_rank("x", x.layout.spec, 3, 5)
    method, rank = _WEIGHING.get(mode, (mode, x.ndim - 2))
    require_rank("x", x.layout.spec, rank + 2, rank + 2)
    if align_corners is not None and mode not in _WEIGHING:
        raise ValueError(f"align_corners is given with mode {mode!r}; expected None")
    if (size is None) == (scale_factor is None):
        raise ValueError("size and scale_factor are both given or both None; expected one")
    zooms: Zooms = (0.0,) * rank
    if scale_factor is None:
        extents = per_axis("size", size, rank)
    else:
        extents, factors = _scaled(x.shape[2:], scale_factor)
        zooms = zooms if recompute_scale_factor else factors
    if method == "linear":  # PyTorch leaves an axis alone if its extent stays the same
        zooms = tuple(
            z * (old != new) for z, old, new in zip(zooms, x.shape[2:], extents, strict=True)
        )
    attrs = {"mode": method, "align_corners": bool(align_corners), "zooms": zooms}
    return bind(prims.resample, x, extents=extents, **attrs)


@api("nn")
def pad(
    x: Tensor,
    pad: Sequence[int],
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant",
    value: float | None = None,
) -> Tensor:
    """`x` with borders. `pad` has a before and an after for each axis, from the last one back.

    A negative amount crops.
    """
    require_choice("mode", mode, list(_PAD_MODES))
    x, amounts = tensor(x), integers("pad", pad)
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
        raise ValueError(f"pad is {pad}; expected pairs of integers for up to {x.ndim} axes")
    if value and mode != "constant":
        raise ValueError(f"value is {value} with mode {mode!r}; expected None")
    amounts += (0,) * (2 * x.ndim - len(amounts))
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    if any(n + min(a, 0) + min(b, 0) < 0 for n, (a, b) in zip(x.shape, pairs, strict=True)):
        raise ValueError(f"pad is {pad}; expected to crop no more than shape {x.shape} has")

    def cropped(x: Tensor) -> Tensor:
        return x[(..., *(slice(max(-a, 0), b if b < 0 else None) for a, b in pairs))]

    widths = [(max(a, 0), max(b, 0)) for a, b in pairs]
    if mode == "circular":  # what is cropped does not wrap round
        return xp.pad(cropped(x), widths, "wrap")
    return cropped(xp.pad(x, widths, _PAD_MODES[mode], constant_values=value or 0))
