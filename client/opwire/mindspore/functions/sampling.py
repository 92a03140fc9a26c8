"""Resizing, and sampling at the points of a grid."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import at_least, integers, require_choice
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.promotion import wide
from opwire.mindspore.functions.registry import Floats, Ints, operator, require_ndim
from opwire.prims import dtypes
from opwire.prims.core import require_shape


def _resized_asymmetrically(x: Tensor, axis: int, size: int) -> Tensor:
    extent = x.shape[axis]
    scaled = xp.arange(size, device=x.device) * extent
    below = scaled // size
    weight = cast(scaled % size / size, x.dtype).reshape(size, *[1] * (x.ndim - 1 - axis))
    first = xp.take(x, below, axis)
    return first + weight * (xp.take(x, xp.minimum(below + 1, extent - 1), axis) - first)


@operator()
def interpolate(
    x: Floats,
    roi: None = None,
    scales: Sequence[float] | None = None,
    sizes: Ints | None = None,
    coordinate_transformation_mode: str = "align_corners",
    mode: str | None = None,
    *,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    align_corners: bool | None = None,
) -> Tensor:
    """Resize to `sizes`, or by `scales` (one for every axis). `mode` is "linear" or "bilinear".

    `size` or `scale_factor` selects release 2's interface, in which `mode` defaults to "nearest".
    """
    if [scales, sizes, size, scale_factor].count(None) != 3:
        raise ValueError("expected exactly one of scales, sizes, size and scale_factor")
    if scales is None and sizes is None:
        return nn.interpolate(x, size, scale_factor, mode or "nearest", align_corners)  # type: ignore[arg-type]
    mode, placing = mode or "linear", coordinate_transformation_mode
    require_choice("mode", mode, ("linear", "bilinear"))
    require_choice(
        "coordinate_transformation_mode", placing, ("align_corners", "half_pixel", "asymmetric")
    )
    require_ndim("x", x, 3 if mode == "linear" else 4)
    if scales is not None:
        if len(scales) != x.ndim or tuple(scales[:2]) != (1, 1):
            raise ValueError(f"scales is {scales}; expected {x.ndim} factors, the first two 1.0")
        sizes = [int(n * factor) for n, factor in zip(x.shape[2:], scales[2:], strict=True)]
    extents = [at_least(1, "each size", n) for n in integers("sizes", sizes)]
    if len(extents) != x.ndim - 2:
        raise ValueError(f"sizes is {sizes}; expected {x.ndim - 2} extents")
    if placing != "asymmetric":
        x = x[(..., *(slice(1 if n == 1 else None) for n in extents))]  # a lone output reads 0
        return nn.interpolate(x, extents, None, mode, placing == "align_corners")  # type: ignore[arg-type]
    resized = wide(x)
    for axis, extent in enumerate(extents, 2):
        resized = _resized_asymmetrically(resized, axis, extent)
    return cast(resized, x.dtype)


def _pixel(grid: Tensor, extent: int, padding_mode: str, align_corners: bool) -> Tensor:
    """Pixel coordinates, no further outside than it takes to read only zeros. NaN stays."""
    if padding_mode == "reflection":
        grid = xp.abs((grid - 1) % 4 - 2) - 1
    pixel = grid * ((extent - align_corners) / 2) + (extent - 1) / 2
    return xp.clip(pixel, -1, extent) if padding_mode == "zeros" else xp.clip(pixel, 0, extent - 1)


@operator()
def grid_sample(
    input_x: Floats,
    grid: Floats,
    interpolation_mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """Sample images or volumes at the (x, y[, z]) points of `grid`, where ±1 are the edges."""
    require_choice("interpolation_mode", interpolation_mode, ("bilinear", "nearest"))
    require_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    require_ndim("input_x", input_x, 4, 5)
    require_ndim("grid", grid, input_x.ndim)
    (batch, channels), extents = input_x.shape[:2], input_x.shape[2:]
    require_shape("grid", grid.layout.spec, (batch, *grid.shape[1:-1], len(extents)))
    # With channels last and a border of zeros, each corner is one gather of rows with no mask.
    image = xp.pad(xp.moveaxis(wide(input_x), 1, -1), [(0, 0), *[(1, 2)] * len(extents), (0, 0)])
    rows = image.reshape(math.prod(image.shape[:-1]), channels)
    first = xp.arange(batch, device=grid.device).reshape(batch, *[1] * len(extents))
    fractions, steps = [], []
    for axis, extent in enumerate(extents):
        points = cast(grid[..., -1 - axis], rows.dtype)
        pixel = _pixel(points, extent, padding_mode, bool(align_corners))
        whole = xp.round(pixel) if interpolation_mode == "nearest" else xp.floor(pixel)
        first = first * (extent + 3) + cast(xp.where(xp.isnan(whole), -1, whole), dtypes.int64) + 1
        fractions.append((pixel - whole)[..., None])
        steps.append(math.prod(image.shape[axis + 2 : -1]))

    def corner(far: tuple[int, ...]) -> Tensor:
        weights = (f if side else 1 - f for f, side in zip(fractions, far, strict=True))
        shift = sum(map(int.__mul__, far, steps))
        return xp.take(rows, first + shift, 0) * reduce(xp.multiply, weights)

    if interpolation_mode == "nearest":
        sampled = xp.take(rows, first, 0)
    else:
        sampled = reduce(xp.add, map(corner, product((0, 1), repeat=len(extents))))
    return cast(xp.moveaxis(sampled, -1, 1), input_x.dtype)
