"""Resizing, and sampling at the points of a grid."""

from collections.abc import Sequence

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import at_least, integers, require_choice
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.registry import Floats, Ints, operator, require_ndim
from opwire.nn.sampling import sample_grid


def resized_asymmetrically(x: Tensor, axis: int, size: int) -> Tensor:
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
        resized = resized_asymmetrically(resized, axis, extent)
    return cast(resized, x.dtype)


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
    nearest, corners = interpolation_mode == "nearest", bool(align_corners)
    return sample_grid(input_x, grid, nearest=nearest, padding=padding_mode, corners=corners)
