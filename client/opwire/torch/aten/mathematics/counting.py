"""Distinct values and histograms. Most read a count, and so wait for the server."""

import math
from typing import Any

import opwire.array_api as xp
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch.aten.operands import axis_of, widened
from opwire.torch.aten.table import lowering


def _unwanted(x: Tensor) -> Tensor:
    return xp.zeros(0, dtypes.int64, device=x.device)


@lowering("_unique2")
def _unique(x: Tensor, _: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    if inverse:
        found = xp.unique_all(x)
        return found.values, found.inverse_indices, found.counts if counts else _unwanted(x)
    values, lengths = xp.unique_counts(x) if counts else (xp.unique_values(x), _unwanted(x))
    return values, _unwanted(x), lengths


lowering("_unique")(lambda *args: _unique(*args)[:2])


def _runs(slices: Tensor, inverse: bool = True, counts: bool = True) -> Any:
    """The first of each run of equal slices, each slice's run, and the runs' lengths."""
    differs = xp.any(slices[1:] != slices[:-1], tuple(range(1, slices.ndim)))
    starts = xp.pad(differs, ((min(len(slices), 1), 0),), constant_values=True)
    (firsts,) = xp.nonzero(starts)
    owners = lengths = _unwanted(slices)
    if inverse:
        owners = xp.cumulative_sum(starts) - 1
    if counts:
        lengths = xp.pad(firsts, ((0, 1),), constant_values=len(slices))[1:] - firsts
    return slices[firsts], owners, lengths


@lowering("unique_consecutive")
def _unique_consecutive(
    x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Any:
    if dim is None or not x.ndim:
        values, owners, lengths = _runs(x.reshape(-1), inverse, counts)
        return values, owners.reshape(x.shape) if inverse else owners, lengths
    axis = axis_of(dim, x.ndim)
    values, owners, lengths = _runs(xp.moveaxis(x, axis, 0))
    return xp.moveaxis(values, 0, axis), owners, lengths


@lowering("unique_dim")
def _unique_dim(x: Tensor, dim: int, *_: bool) -> Any:
    axis = axis_of(dim, x.ndim)
    slices = xp.moveaxis(x, axis, 0)
    order = xp.arange(len(slices), device=x.device)
    if x.size:
        # Rank the elements, then merge neighbouring columns' ranks until one column is left.
        ranks = xp.unique_inverse(slices).inverse_indices.reshape(len(slices), -1)
        while ranks.shape[1] > 1:
            ranks = xp.pad(ranks, ((0, 0), (0, ranks.shape[1] % 2)))
            ranks = xp.unique_inverse(ranks[:, ::2] * x.size + ranks[:, 1::2]).inverse_indices
        order = xp.argsort(ranks[:, 0])
    values, owners, lengths = _runs(slices[order])
    return xp.moveaxis(values, 0, axis), xp.scatter(owners, order, owners), lengths


@lowering("bincount")
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if weights is None or not x.size:
        return xp.bincount(x, minlength=minlength)
    dtype = dtypes.float32 if weights.dtype is dtypes.float32 else dtypes.float64
    return cast(xp.bincount(x, weights, minlength), dtype)


@lowering("histc")
def _histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    if low == high and x.size:
        low, high = xp.stack([xp.min(x), xp.max(x)]).tolist()
    if low == high:
        low, high = low - 1, high + 1
    if bins < 1 or not -math.inf < low < high < math.inf:
        raise ValueError(f"got {bins} bins from {low} to {high}; expected some, in a finite range")
    values = (
        widened(x).reshape(-1)
        if x.dtype in dtypes.FLOATING
        else cast(x, dtypes.float64).reshape(-1)
    )
    places = xp.minimum(cast((values - low) * bins / (high - low), dtypes.int64), bins - 1)
    places = xp.where((values >= low) & (values <= high), places, bins)
    counts = xp.scatter(xp.zeros(bins + 1, dtypes.int64, device=x.device), places, 1, mode="add")
    return cast(counts[:bins], x.dtype)
