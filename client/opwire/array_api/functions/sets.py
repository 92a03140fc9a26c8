"""Functions on the distinct values of a tensor. Those whose size depends on the values wait."""

from functools import reduce
from typing import NamedTuple

from opwire.array_api.arguments import integer
from opwire.array_api.catalog import api
from opwire.array_api.functions import reductions
from opwire.array_api.functions.creation import zeros, zeros_like
from opwire.array_api.functions.data_types import nan
from opwire.array_api.functions.elementwise import (
    comparison_operands,
    isnan,
    logical_or,
    mixes_signs,
    where,
)
from opwire.array_api.functions.gathering import scatter, take
from opwire.array_api.functions.joining import concat, stack
from opwire.array_api.functions.padding import pad
from opwire.array_api.functions.scans import cumulative_sum, diff
from opwire.array_api.functions.sorting import argsort, searchsorted, sort
from opwire.array_api.indexing import nonzero
from opwire.array_api.promotion import cast, floating, promoted, tensor
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.array_api.views import reshape
from opwire.prims import dtypes
from opwire.prims.core import require_dtype, require_rank, require_shape

__all__ = [
    "bincount", "isin", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values",
]  # fmt: skip

# So many comparisons cost no more than a search.
_FEW_MEMBERS = 8


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _order(x: Tensor) -> Tensor:
    """The flat positions that sort `x`, by real and then by imaginary part if it is complex."""
    if x.dtype not in dtypes.COMPLEX:
        return argsort(x, None)
    by_imaginary = argsort(x.imag, None)
    return by_imaginary[argsort(take(x.real, by_imaginary))]


def _sorted(x: Tensor) -> Tensor:
    return take(x, _order(x)) if x.dtype in dtypes.COMPLEX else sort(x, None)


def _starts_run(ordered: Tensor, *, equal_nan: bool = False) -> Tensor:
    """Whether each element differs from the one before it."""
    differs = ordered[1:] != ordered[:-1]
    if equal_nan and ordered.dtype in dtypes.INEXACT:
        is_number = ~isnan(ordered)
        differs = differs & (is_number[1:] | is_number[:-1])
    return pad(differs, (min(ordered.size, 1), 0), constant_values=True)


def _run_numbers(order: Tensor, starts_run: Tensor) -> Tensor:
    """For each element in its first place, the number of the run that it is sorted into."""
    return scatter(order, order, cumulative_sum(starts_run) - 1)


def _unique_all(x: Tensor, *, equal_nan: bool) -> UniqueAll:
    if equal_nan and x.dtype in dtypes.COMPLEX:  # which brings every NaN into one run
        x = where(isnan(x), nan, x)
    order = _order(x)
    ordered = take(x, order)
    starts_run = _starts_run(ordered, equal_nan=equal_nan)
    (starts,) = nonzero(starts_run)
    inverse = reshape(_run_numbers(order, starts_run), x.shape)
    return UniqueAll(ordered[starts], order[starts], inverse, diff(starts, append=x.size))


@api()
def unique_all(x: Tensor, /) -> UniqueAll:
    """The distinct values, where each first occurs, which each element is, and their counts."""
    return _unique_all(tensor(x), equal_nan=False)


@api()
def unique_counts(x: Tensor, /) -> UniqueCounts:
    """The distinct values, and how often each occurs."""
    ordered = _sorted(tensor(x))
    (starts,) = nonzero(_starts_run(ordered))
    return UniqueCounts(ordered[starts], diff(starts, append=ordered.size))


@api()
def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """The distinct values, and the indices into them that give `x` back."""
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


@api()
def unique_values(x: Tensor, /) -> Tensor:
    """The distinct values in ascending order. Every NaN is distinct."""
    ordered = _sorted(tensor(x))
    return ordered[_starts_run(ordered)]


@api()
def unique(
    x: Tensor,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """The distinct values, with whichever parts of `unique_all` are asked for. NaNs are one."""
    x, wanted = tensor(x), (True, return_index, return_inverse, return_counts)
    if not any(wanted[1:]) and x.dtype not in dtypes.COMPLEX:
        ordered = _sorted(x)
        return ordered[_starts_run(ordered, equal_nan=True)]
    found = _unique_all(x, equal_nan=True)
    parts = tuple(part for part, is_wanted in zip(found, wanted, strict=True) if is_wanted)
    return parts if len(parts) > 1 else found.values


def _is_among(x1: TensorLike, x2: TensorLike) -> Tensor:
    elements, members = promoted(x1, x2)
    if not members.size:
        return zeros_like(elements, dtypes.bool_)
    if members.size <= _FEW_MEMBERS:
        return reduce(logical_or, (elements == member for member in members.reshape(-1)))
    if elements.dtype in dtypes.COMPLEX:  # equal numbers share a run, and runs have an order
        both = concat([elements, members], None)
        order = _order(both)
        runs = _run_numbers(order, _starts_run(both[order]))
        elements, members = runs[: elements.size].reshape(elements.shape), runs[elements.size :]
    members = sort(members, None)
    # Searching all but the last member keeps every place in range.
    return take(members, searchsorted(members[:-1], elements)) == elements


@api()
def isin(x1: TensorLike, x2: TensorLike, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals some element of `x2`, or with `invert`, none."""
    elements, members = comparison_operands(x1, x2)
    if mixes_signs(elements, members):
        fits_both = cast(elements, dtypes.int64) >= 0
        wide = dtypes.uint64 if members.dtype is dtypes.uint64 else dtypes.int64
        found = _is_among(cast(elements, wide), members) & fits_both
    else:
        found = _is_among(elements, members)
    return ~found if invert else found


@api()
def bincount(x: Tensor, /, weights: TensorLike | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, 2 and so on occurs in a vector, or the sum of its `weights`."""
    x, length = tensor(x, weights), integer("minlength", minlength)
    require_dtype("x", x.layout.spec, dtypes.INTEGRAL)
    require_rank("x", x.layout.spec, 1, 1)
    if x.size:
        lowest, highest = stack([reductions.min(x), reductions.max(x)]).tolist()
        if lowest < 0:
            raise ValueError(f"x holds {lowest}; expected integers that are 0 or more")
        length = max(length, highest + 1)
    if weights is None:
        return scatter(zeros(length, dtypes.int64, device=x.device), x, 1, mode="add")
    amounts = floating(tensor(weights, x))
    require_shape("weights", amounts.layout.spec, x.shape)
    wide = dtypes.promote_types(amounts.dtype, dtypes.float64)
    return scatter(zeros(length, wide, device=x.device), x, amounts, mode="add")
