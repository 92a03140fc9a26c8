"""Reductions that are made of simpler ones."""

import math

from opwire.array_api.arguments import wrap_axes
from opwire.array_api.catalog import api
from opwire.array_api.functions import reductions
from opwire.array_api.functions.elementwise import exp, isfinite, isnan, log, sqrt, square, where
from opwire.array_api.functions.reductions import mean
from opwire.array_api.functions.sorting import sort
from opwire.array_api.promotion import cast, floating, tensor, wide
from opwire.array_api.tensor import Axes, Tensor
from opwire.array_api.views import expand_dims, moveaxis, reshape
from opwire.prims import dtypes
from opwire.prims.dtypes import real_part

__all__ = ["count_nonzero", "logsumexp", "median", "std", "var"]


def root(total: Tensor, order: float = 2) -> Tensor:
    """The root of a sum of powers. Where that is 0, the slope is 0 as for `abs`, and not NaN."""
    guarded = total.buffer.traced is not None and order > 0
    base = where(total == 0, 1, total) if guarded else total
    result = sqrt(base) if order == 2 else base ** (1 / order)
    return where(total == 0, 0, result) if guarded else result


def _wide_variance(x: Tensor, axis: Axes, correction: float, ddof: float, keepdims: bool) -> Tensor:
    if correction and ddof:
        raise ValueError("got both correction and ddof; expected one, as they mean the same")
    # Each pass widens for itself, so that it fuses and no wide copy is stored.
    center = mean(wide(x), axis, keepdims=True)
    centered = wide(x) - center
    if x.dtype in dtypes.COMPLEX:
        squares = square(centered.real) + square(centered.imag)
    else:
        squares = square(centered)
    if not (lost := float(correction or ddof)):
        return mean(squares, axis, keepdims=keepdims)
    count = math.prod(x.shape[a] for a in wrap_axes(axis, x.shape))
    return reductions.sum(squares, axis, keepdims=keepdims) / (
        count - lost if count > lost else math.nan
    )


@api()
def var(
    x: Tensor,
    /,
    axis: Axes = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float = 0,
) -> Tensor:
    """The variance, with divisor N - `correction`, which NumPy calls `ddof`."""
    x = floating(x)
    return cast(_wide_variance(x, axis, correction, ddof, keepdims), real_part(x.dtype))


@api()
def std(
    x: Tensor,
    /,
    axis: Axes = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float = 0,
) -> Tensor:
    """The standard deviation: the square root of `var`."""
    x = floating(x)
    return cast(root(_wide_variance(x, axis, correction, ddof, keepdims)), real_part(x.dtype))


@api()
def count_nonzero(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    return reductions.sum(cast(tensor(x), dtypes.bool_), axis, keepdims=keepdims)


@api()
def logsumexp(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow on the way."""
    x = floating(x)
    if not x.size:
        return log(reductions.sum(x, axis, keepdims=keepdims))
    peak = wide(reductions.max(x, axis, keepdims=True))
    shift = where(isfinite(peak), peak, 0)
    logarithm = log(reductions.sum(exp(wide(x) - shift), axis, keepdims=keepdims))
    return cast(logarithm + reshape(shift, logarithm.shape), x.dtype)


@api()
def median(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The middle value, or the mean of the middle two. NaN if there is one, or no value."""
    x = tensor(x)
    if not x.size:
        return mean(x, axis, keepdims=keepdims)
    if x.dtype not in dtypes.INEXACT:  # narrower integers have no fast sort
        x = cast(x, dtypes.promote_types(x.dtype, dtypes.int32))
    axes = wrap_axes(axis, x.shape)
    moved = moveaxis(x, axes, range(-len(axes), 0))
    rows = sort(reshape(moved, (*moved.shape[: x.ndim - len(axes)], -1)))
    length, last = rows.shape[-1], rows[..., -1]
    middle = mean(rows[..., (length - 1) // 2 : length // 2 + 1], -1)
    result = where(isnan(last), last, middle) if x.dtype in dtypes.INEXACT else middle
    return expand_dims(result, axes) if keepdims else result
