"""Reductions, running totals and orderings."""

import math
from functools import partial
from typing import Any

import opwire.array_api as xp
from opwire import linalg, prims
from opwire.array_api.dispatch import bind, bind_all
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import Primitive, require_dtype, require_shape
from opwire.prims.layout import Shape
from opwire.torch.aten.indexing import checked
from opwire.torch.aten.operands import (
    Dims,
    Operand,
    axes_of,
    lanes,
    number,
    pointwise,
    promoted,
    widened,
)
from opwire.torch.aten.table import lowering
from opwire.torch.tensors import dtype_of


def _dropped(result: Tensor, x: Tensor, axes: Shape, keepdim: bool) -> Tensor:
    """A result that kept the reduced axes of `x`, in the shape that was asked for."""
    if keepdim and x.ndim:
        return result
    return result.reshape([n for axis, n in enumerate(x.shape) if axis not in axes])


def _reduce(primitive: Primitive, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    axes = axes_of(dim, x.ndim)
    return _dropped(bind(primitive, x, axes=axes), x, axes, keepdim)


def _summand(x: Tensor, dtype: Any) -> Tensor:
    if dtype is not None:
        return cast(x, dtype_of(dtype))
    return x if x.dtype in dtypes.INEXACT else cast(x, dtypes.int64)


def _total(primitive: Primitive, x: Tensor, *where: Any, dtype: Any = None) -> Tensor:
    x = _summand(x, dtype)
    if x.dtype is dtypes.bool_:
        primitive = prims.reduce_any if primitive is prims.reduce_sum else prims.reduce_all
    return _reduce(primitive, x, *where)


lowering("sum sum.dim_IntList", direct=True)(partial(_total, prims.reduce_sum))
lowering("prod prod.dim_int", direct=True)(partial(_total, prims.reduce_prod))
lowering("max amax", direct=True)(partial(_reduce, prims.reduce_max))
lowering("min amin", direct=True)(partial(_reduce, prims.reduce_min))


@lowering("mean mean.dim", direct=True)
def _mean(x: Tensor, *where: Any, dtype: Any = None) -> Tensor:
    return _reduce(prims.reduce_mean, x if dtype is None else cast(x, dtype_of(dtype)), *where)


@lowering("nansum")
def _nansum(x: Tensor, *where: Any, dtype: Any = None) -> Tensor:
    x = xp.where(xp.isnan(x), 0, x) if x.dtype in dtypes.INEXACT else x
    return _total(prims.reduce_sum, x, *where, dtype=dtype)


def _truth(primitive: Primitive, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    truths = number(x, dtypes.bool_)
    result = truths if dim == () else _reduce(primitive, truths, dim, keepdim)
    return cast(result, x.dtype) if x.dtype is dtypes.uint8 else result


lowering("all all.dim all.dims", direct=True)(partial(_truth, prims.reduce_all))
lowering("any any.dim any.dims", direct=True)(partial(_truth, prims.reduce_any))


@lowering("count_nonzero.dim_IntList")
def _count_nonzero(x: Tensor, dim: Dims) -> Tensor:
    return _total(prims.reduce_sum, pointwise(prims.not_equal, x, False), dim)


@lowering("aminmax _aminmax _aminmax.dim")
def _aminmax(x: Tensor, dim: Dims = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _reduce(prims.reduce_min, x, dim, keepdim), _reduce(prims.reduce_max, x, dim, keepdim)


@lowering("equal")
def _equal(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and bool(xp.all(xp.equal(*promoted(x, y))))


@lowering("_assert_async _assert_async.msg")
def _assert(x: Tensor, message: str = "the tensor is zero") -> None:
    if not x:
        raise RuntimeError(message)


def _position(primitive: Primitive, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    if dim is None:
        return bind(primitive, x.reshape(-1), axis=0).reshape((1,) * x.ndim if keepdim else ())
    values, axis = lanes(x, dim)
    return _dropped(bind(primitive, values, axis=axis), x, (axis,), keepdim)


lowering("argmax", direct=True)(partial(_position, prims.argmax))
lowering("argmin", direct=True)(partial(_position, prims.argmin))


def _picked(x: Tensor, positions: Tensor, axis: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The one element of each lane that `positions` names, and those positions."""
    values = xp.take_along_axis(lanes(x, axis)[0], positions, axis)
    return _dropped(values, x, (axis,), keepdim), _dropped(positions, x, (axis,), keepdim)


def _extreme(primitive: Primitive, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    values, axis = lanes(x, dim)
    return _picked(x, bind(primitive, values, axis=axis), axis, keepdim)


lowering("max.dim", direct=True)(partial(_extreme, prims.argmax))
lowering("min.dim", direct=True)(partial(_extreme, prims.argmin))


@lowering("var_mean.correction")
def _var_mean(
    x: Tensor,
    dim: Dims = None,
    *,
    correction: Any = None,
    keepdim: bool = False,
    root: bool = False,
) -> tuple[Tensor, Tensor]:
    require_dtype("input", x.layout.spec, dtypes.INEXACT)
    axes = axes_of(dim, x.ndim)
    freedom = math.prod(x.shape[a] for a in axes) - (1 if correction is None else correction)
    # Each pass widens for itself and keeps the memory order, so that it fuses into one kernel.
    mean = bind(prims.reduce_mean, widened(x), axes=axes)
    gaps = pointwise(prims.subtract, widened(x), mean)
    squares = pointwise(prims.square, abs(gaps) if x.dtype in dtypes.COMPLEX else gaps)
    spread = xp.sum(squares, axes, keepdims=True) / max(freedom, 0)
    spread = cast(xp.sqrt(spread) if root else spread, dtypes.real_part(x.dtype))
    return _dropped(spread, x, axes, keepdim), _dropped(cast(mean, x.dtype), x, axes, keepdim)


lowering("std_mean.correction")(partial(_var_mean, root=True))
lowering("var.correction")(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
lowering("std.correction")(lambda *args, **kwargs: _var_mean(*args, **kwargs, root=True)[0])


@lowering("linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype")
def _vector_norm(
    x: Tensor, order: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    x = x if dtype is None else cast(x, dtype_of(dtype))
    order = 2 if order is None else order
    axes = axes_of(dim, x.ndim)
    if order == 2 and x.dtype in dtypes.FLOATING:  # in the memory order of x
        total = _reduce(prims.reduce_sum, pointwise(prims.square, widened(x)), axes, keepdim)
        return cast(xp.sqrt(total), x.dtype)
    return linalg.vector_norm(x, axis=axes, keepdims=keepdim, ord=order)


@lowering("logsumexp")
def _logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    (x,), axes = promoted(x, inexact=True), axes_of(dim, x.ndim)
    if not x.size:
        return xp.log(_reduce(prims.reduce_sum, x, axes, keepdim))
    peak = widened(bind(prims.reduce_max, x.real if x.dtype in dtypes.COMPLEX else x, axes=axes))
    shift = xp.where(xp.isfinite(peak), peak, 0)
    weights = pointwise(prims.exp, pointwise(prims.subtract, widened(x), shift))
    result = xp.log(bind(prims.reduce_sum, weights, axes=axes)) + shift
    return _dropped(cast(result, x.dtype), x, axes, keepdim)


def _running(primitive: Primitive, x: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    values, axis = lanes(_summand(x, dtype), dim)
    return bind(primitive, values, axis=axis).reshape(x.shape)


lowering("cumsum", direct=True)(partial(_running, prims.cumulative_sum))
lowering("cumprod", direct=True)(partial(_running, prims.cumulative_prod))


@lowering("_logcumsumexp")
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    require_dtype("input", x.layout.spec, dtypes.FLOATING)
    values, axis = lanes(cast(x, dtypes.float64), dim)  # or each doubling would round again
    totals = xp.moveaxis(values, axis, 0).copy()
    for doubling in range(max(len(totals) - 1, 0).bit_length()):
        reach = 1 << doubling
        totals[reach:] = xp.logaddexp(totals[reach:], totals[:-reach])
    return cast(xp.moveaxis(totals, 0, axis), x.dtype).reshape(x.shape)


def _first(x: Tensor, dim: int, descending: bool, count: int | None) -> tuple[Tensor, Tensor]:
    values, axis = lanes(x, dim)
    count = values.shape[axis] if count is None else count
    attrs = {"axis": axis, "descending": descending, "count": count}
    first, positions = bind_all(prims.top_k, [values], attrs)
    return (first, positions) if x.ndim else (first.reshape(()), positions.reshape(()))


@lowering("sort.stable", direct=True)
def _sort(x: Tensor, *, stable: Any, dim: int = -1, descending: bool = False) -> Any:
    return _first(x, dim, descending, None)


@lowering("topk", direct=True)
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, _: bool = True) -> Any:
    return _first(x, dim, largest, k if x.ndim or k else 1)  # shape () cannot be made empty


@lowering("kthvalue")
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    values, axis = lanes(x, dim)
    if not 1 <= k <= values.shape[axis]:
        raise ValueError(f"k is {k}; expected 1 to {values.shape[axis]}")
    order = bind(prims.argsort, values, axis=axis, descending=False, count=k)
    return _picked(x, xp.views.sliced(order, axis, k - 1, k), axis, keepdim)


def _median_rank(x: Tensor, axis: int, skip_nan: bool) -> Tensor:
    numbers = x.shape[axis] - xp.sum(xp.isnan(x), axis, keepdims=True)
    rank = xp.maximum(numbers - 1, 0) // 2
    # NaNs sort last, and the first of them wins.
    return rank if skip_nan else xp.where(numbers < x.shape[axis], numbers, rank)


def _median(x: Tensor, dim: int, keepdim: bool = False, *, skip_nan: bool) -> Any:
    values, axis = lanes(x, dim)
    if not values.shape[axis]:
        raise IndexError(f"Expected reduction dim {dim} to have non-zero size.")
    rank = _median_rank(values, axis, skip_nan)
    return _picked(x, xp.take_along_axis(xp.argsort(values, axis), rank, axis), axis, keepdim)


def _median_of_all(x: Tensor, *, skip_nan: bool) -> Any:
    if not x.size:
        return xp.full((), math.nan, dtype=x.dtype, device=x.device)
    flat = x.reshape(-1)
    return xp.take(xp.sort(flat), _median_rank(flat, 0, skip_nan).reshape(()))


for _name, _skip in (("median", False), ("nanmedian", True)):
    lowering(f"{_name}.dim")(partial(_median, skip_nan=_skip))
    lowering(_name)(partial(_median_of_all, skip_nan=_skip))


@lowering("mode")
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    values, axis = lanes(x, dim)
    ordered, order = _first(xp.moveaxis(values, axis, -1), -1, False, None)
    ends = bind(prims.searchsorted, ordered, ordered, side="right")
    counts = ends - bind(prims.searchsorted, ordered, ordered, side="left")
    last = xp.take_along_axis(ends, xp.argmax(counts, -1, keepdims=True)) - 1
    return _picked(x, xp.moveaxis(xp.take_along_axis(order, last), -1, axis), axis, keepdim)


@lowering("searchsorted.Tensor searchsorted.Scalar")
def _searchsorted(
    ordered: Tensor,
    values: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if right and side == "left":
        raise ValueError("side is 'left' and right is True; expected them to agree")
    if sorter is not None:
        require_shape("sorter", sorter.layout.spec, ordered.shape)
        require_dtype("sorter", sorter.layout.spec, frozenset({dtypes.int64}))
        ordered = xp.take_along_axis(ordered, checked(sorter, ordered.shape[-1]))
    ordered, values = promoted(ordered, values)
    rows = values.reshape(-1) if ordered.ndim == 1 else values
    places = bind(prims.searchsorted, ordered, rows, side=side or ("right" if right else "left"))
    return cast(places, dtypes.int32 if out_int32 else dtypes.int64).reshape(values.shape)


@lowering("bucketize.Tensor bucketize.Scalar")
def _bucketize(values: Operand, boundaries: Tensor, **options: Any) -> Tensor:
    return _searchsorted(boundaries, values, **options)


def _running_extreme(x: Tensor, values: Tensor, places: Tensor, dim: int, *, largest: bool) -> None:
    source, axis = lanes(cast(x, dtypes.uint8) if x.dtype is dtypes.bool_ else x, dim)
    found = bind(prims.running_extreme, source, axis=axis, largest=largest)
    values[...], places[...] = xp.take_along_axis(source, found, axis), found


lowering("_cummax_helper")(partial(_running_extreme, largest=True))
lowering("_cummin_helper")(partial(_running_extreme, largest=False))
