"""`pad`, by NumPy's rules."""

from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from opwire import prims
from opwire.array_api.arguments import require_choice
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.functions.creation import arange
from opwire.array_api.functions.elementwise import clip, minimum
from opwire.array_api.functions.gathering import take
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor
from opwire.array_api.views import flip, sliced
from opwire.array_api.writes import fitted

__all__ = ["pad"]

PadMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


def _pairs(name: str, value: Any, x: Tensor) -> list[list[Any]]:
    """A (before, after) pair for each axis."""
    if not x.ndim and isinstance(value, list | tuple) and not value:
        return []
    try:
        pairs: list[list[Any]] = np.broadcast_to(np.array(value, object), (x.ndim, 2)).tolist()
    except ValueError:
        raise ValueError(
            f"{name} is {value!r}; expected a number, a (before, after) pair, "
            f"or a pair for each axis of shape {x.shape}"
        ) from None
    return pairs


def _stretched(value: Any, x: Tensor, axis: int, width: int) -> Tensor:
    return fitted(value, x, (*x.shape[:axis], width, *x.shape[axis + 1 :]))


def _between(before: Tensor, after: Tensor, x: Tensor, axis: int) -> Tensor:
    parts = [part for part in (before, x, after) if part.shape[axis]]
    return bind(prims.concat, *parts, axis=axis)


def _filled(x: Tensor, axis: int, widths: list[int], values: list[Any]) -> Tensor:
    before, after = (
        _stretched(value, x, axis, width) for width, value in zip(widths, values, strict=True)
    )
    return _between(before, after, x, axis)


def _borders(x: Tensor, axis: int, widths: list[int], mode: PadMode) -> tuple[Tensor, Tensor]:
    """Views of `x`, for widths that are less than its extent."""
    (before, after), extent, skipped = widths, x.shape[axis], int(mode == "reflect")
    if mode == "wrap":
        return sliced(x, axis, extent - before, None), sliced(x, axis, None, after)
    if mode == "edge":
        first, last = sliced(x, axis, None, 1), sliced(x, axis, -1, None)
        return _stretched(first, x, axis, before), _stretched(last, x, axis, after)
    return (
        flip(sliced(x, axis, skipped, skipped + before), axis),
        sliced(flip(x, axis), axis, skipped, skipped + after),
    )


def _extended(x: Tensor, axis: int, widths: list[int], mode: PadMode) -> Tensor:
    extent = x.shape[axis]
    if not extent:
        raise ValueError(f"axis {axis} of shape {x.shape} is empty; only 'constant' can pad it")
    if max(widths) < extent:
        return _between(*_borders(x, axis, widths, mode), x, axis)
    places = arange(-widths[0], extent + widths[1], device=x.device)
    if mode == "edge" or extent == 1:
        return take(x, clip(places, 0, extent - 1), axis)
    if mode == "wrap":
        return take(x, places % extent, axis)
    repeats_edge = int(mode == "symmetric")
    period = 2 * (extent - 1 + repeats_edge)
    places = places % period
    return take(x, minimum(places, period - repeats_edge - places), axis)


@api()
def pad(
    x: Tensor, /, pad_width: Any, mode: PadMode = "constant", *, constant_values: Any = 0
) -> Tensor:
    """`x` with borders: `pad_width` is a number, a (before, after) pair or a pair for each axis.

    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap". `constant_values` takes the
    same forms as `pad_width`, or is a tensor of shape ().
    """
    require_choice("mode", mode, get_args(PadMode))
    x = result = tensor(x)
    widths = _pairs("pad_width", pad_width, x)
    if not all(isinstance(n, int | np.integer) and n >= 0 for pair in widths for n in pair):
        raise ValueError(f"pad_width is {pad_width!r}; expected integers that are 0 or more")
    if isinstance(constant_values, Tensor) and not constant_values.ndim:
        values = [[constant_values] * 2] * x.ndim
    else:
        values = _pairs("constant_values", constant_values, x)
    for axis, (before, after) in enumerate(widths):
        if (before or after) and mode == "constant":
            result = _filled(result, axis, [int(before), int(after)], values[axis])
        elif before or after:
            result = _extended(result, axis, [int(before), int(after)], mode)
    return x.copy() if result is x else result
