"""Sampling at the points of a grid, for the front ends."""

import math
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_dtype, require_shape

# With this many channels, a pixel is quicker to fetch as one row.
_MANY_CHANNELS = 16


class _Tap(NamedTuple):
    """Along one axis, a pixel that each point reads."""

    place: Tensor
    inside: Tensor
    weight: Tensor | None


def _taps(grid: Tensor, extent: int, nearest: bool, padding: str, corners: bool) -> list[_Tap]:
    if padding == "reflection":
        grid = xp.abs((grid - 1) % 4 - 2) - 1
    middle = (extent - 1) / 2
    pixel = grid * ((extent - corners) / 2) + middle
    # No further outside than it takes to read only zeros. NaN stays.
    low, high = (-2, extent + 1) if padding == "zeros" else (0, extent - 1)
    # Unlike `clip`, this has no slope on a bound, where the next pixel would count as 0.
    pixel = xp.where(pixel <= low, low, xp.where(pixel >= high, high, pixel))

    def tap(whole: Tensor, weight: Tensor | None) -> _Tap:
        inside = xp.abs(whole - middle) <= middle
        return _Tap(cast(xp.where(inside, whole, 0), dtypes.int64), inside, weight)

    if nearest:
        return [tap(xp.round(pixel), None)]
    below = xp.floor(pixel)
    fraction = pixel - below
    return [tap(below, 1 - fraction), tap(below + 1, fraction)]


def _interpolated(corners: list[Tensor], fractions: list[Any], spread: Any) -> Tensor:
    """By Horner's rule, on the differences of a cell's corners along every set of axes."""
    for _ in fractions:
        corners = [*corners[::2], *map(xp.subtract, corners[1::2], corners[::2])]
    for fraction in reversed(fractions):
        pairs = zip(corners[::2], corners[1::2], strict=True)
        corners = [value + slope * fraction[spread] for value, slope in pairs]
    return corners[0]


def sample_grid(
    x: Tensor,
    grid: Tensor,
    *,
    nearest: bool,
    padding: str,
    corners: bool,
    by_differences: bool = False,
) -> Tensor:
    """(N, C, spatial...) at the (x, y[, z]) points of `grid`, where ±1 are the edges.

    `padding` is "zeros", "border" or "reflection". With `corners`, the edges are pixels' centres.
    `by_differences` subtracts neighbours before it weights them. The grid's gradient is then a sum
    of differences, and more exact than a difference of sums, but an infinite pixel gives NaN.
    """
    (batch, channels), extents = x.shape[:2], x.shape[2:]
    require_dtype("input", x.layout.spec, dtypes.FLOATING)
    require_shape("grid", grid.layout.spec, (batch, *grid.shape[1:-1], len(extents)))
    if 0 in extents:
        raise ValueError(f"input has shape {x.shape}; expected at least one pixel")
    wide = dtypes.accumulator(x.dtype)
    by_axis = [
        _taps(cast(grid[..., -1 - axis], wide), extent, nearest, padding, corners)
        for axis, extent in enumerate(extents)
    ]
    # A copy with the channels last pays only if a good part of it is read.
    in_rows = channels >= _MANY_CHANNELS and 4 * math.prod(grid.shape[1:-1]) >= math.prod(extents)
    image = xp.moveaxis(x, 1, -1).copy() if in_rows else xp.moveaxis(x, 1, 0)
    spread = (..., None) if in_rows else (...,)
    samples = xp.arange(batch, device=grid.device).reshape(batch, *[1] * len(extents))
    terms = []
    for corner in product(*by_axis):
        places, insides, weights = zip(*corner, strict=True)
        inside = reduce(xp.logical_and, insides)[spread]
        weight = None if nearest or by_differences else reduce(xp.multiply, weights)[spread]
        values = bind(prims.gather, image, samples, *places, axis=int(not in_rows))
        values = xp.where(inside, cast(values, wide), 0)
        terms.append(values if weight is None else values * weight)
    if by_differences:
        terms = [_interpolated(terms, [taps[1].weight for taps in by_axis], spread)]
    return cast(xp.moveaxis(reduce(xp.add, terms), -1 if in_rows else 0, 1), x.dtype)
