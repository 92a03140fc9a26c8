"""Functions that read elements at given positions, and their counterparts that write them."""

from typing import get_args

from opwire import prims
from opwire.array_api.arguments import require_choice, wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.functions.creation import arange
from opwire.array_api.indexing import Selection, checked_indices
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.array_api.views import along, reshape
from opwire.array_api.writes import fitted
from opwire.prims.indexing import ScatterMode

__all__ = ["scatter", "scatter_along_axis", "take", "take_along_axis"]


def _slices(x: Tensor, indices: TensorLike, axis: int) -> Selection:
    return Selection(x, [checked_indices(indices, x, axis)], axis)


def _lanes(x: Tensor, indices: TensorLike, axis: int) -> Selection:
    """A key in which `indices` picks along `axis`, and every other axis counts itself off."""
    picks = checked_indices(indices, x, axis)
    others = [a for a in range(x.ndim) if a != axis]
    if picks.ndim != x.ndim or any(
        picks.shape[a] != x.shape[a] and 1 not in (picks.shape[a], x.shape[a]) for a in others
    ):
        raise ValueError(
            f"indices has shape {picks.shape}; "
            f"expected one that broadcasts with {x.shape} on every axis but {axis}"
        )
    key = [picks] * x.ndim
    for a in others:
        key[a] = reshape(arange(x.shape[a], device=x.device), (x.shape[a], *[1] * (x.ndim - 1 - a)))
    return Selection(x, key, 0)


def _gathered(selection: Selection) -> Tensor:
    return bind(prims.gather, selection.view, *selection.indices, axis=selection.axis)


def _scattered(selection: Selection, updates: TensorLike, mode: ScatterMode) -> Tensor:
    require_choice("mode", mode, get_args(ScatterMode))
    x, indices, axis = selection
    values = fitted(updates, x, selection.shape)
    return bind(prims.scatter, x, values, *indices, axis=axis, mode=mode)


@api()
def take(x: Tensor, indices: TensorLike, /, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`, or its elements at flat positions."""
    x, axis = along(tensor(x, indices), axis)
    return _gathered(_slices(x, indices, axis))


@api()
def take_along_axis(x: Tensor, indices: TensorLike, /, axis: int | None = -1) -> Tensor:
    """From each lane of `x` along `axis`, the elements that the same lane of `indices` names."""
    x, axis = along(tensor(x, indices), axis)
    return _gathered(_lanes(x, indices, axis))


@api()
def scatter(
    x: Tensor,
    indices: TensorLike,
    updates: TensorLike,
    /,
    axis: int = 0,
    *,
    mode: ScatterMode = "set",
) -> Tensor:
    """A copy of `x` with `updates` combined into the slices that `take` would read.

    `mode` is "set", "add", "mul", "min" or "max". Repeated indices all count, and with "set" the
    last wins. `updates` broadcasts, and is cast to the dtype of `x`.
    """
    x = tensor(x, indices, updates)
    return _scattered(_slices(x, indices, wrap_axis(axis, x.shape)), updates, mode)


@api()
def scatter_along_axis(
    x: Tensor,
    indices: TensorLike,
    updates: TensorLike,
    /,
    axis: int = -1,
    *,
    mode: ScatterMode = "set",
) -> Tensor:
    """As `scatter`, into the elements that `take_along_axis` would read."""
    x = tensor(x, indices, updates)
    return _scattered(_lanes(x, indices, wrap_axis(axis, x.shape)), updates, mode)
