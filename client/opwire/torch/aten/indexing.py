"""Operators that pick, place and join elements."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import DEFAULT_DTYPES, cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import broadcast_shapes, require_dtype, require_rank, require_same_dtype
from opwire.prims.indexing import ScatterMode
from opwire.prims.layout import Shape
from opwire.torch.aten.memory import checked_filler, filler, uploaded
from opwire.torch.aten.operands import Operand, axes_of, axis_of, lanes, pointwise, widened
from opwire.torch.aten.table import kernel, lowering, raised
from opwire.torch.tensors import TORCH_DTYPES, dtype_of, to_opwire, write

_MODES: dict[str, ScatterMode] = {
    "sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul",
    "amax": "max", "amin": "min",
}  # fmt: skip
# Among PyTorch's numbers for a loss's reduction.
MEAN = 1
# Among this many elements, PyTorch's `isin` compares a number without rounding it to their dtype.
_LEAST_SORTED = 10


def checked(index: Tensor, count: int) -> Tensor:
    """Indices for an operator in which none may count from the end."""
    return bind(prims.checked_ids, index, count=count)


def _ids(index: Tensor, count: int) -> Tensor:
    """For a primitive that checks them itself."""
    return index if index.dtype is dtypes.int64 else checked(index, count)


def _slice_ids(index: Tensor, x: Tensor, axis: int) -> Tensor:
    """The same ids for every lane."""
    return _ids(index, x.shape[axis]).reshape(*[1] * axis, -1, *[1] * (x.ndim - 1 - axis))


class _Picks:
    """`x[indices]`, arranged so that the indexed axes stand together from `axis` on."""

    def __init__(self, x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> None:
        whole = to_opwire(x)
        by_axis: list[Tensor | None] = []
        for index in indices:
            if index is None:
                by_axis.append(None)
            elif index.dtype in (torch.bool, torch.uint8):
                covered = whole.shape[len(by_axis) :][: index.ndim]
                if index.shape != covered:
                    raise IndexError(f"a mask has shape {list(index.shape)}; expected {covered}")
                by_axis.extend(xp.nonzero(uploaded(index)))
            elif index.dtype in (torch.int64, torch.int32):
                by_axis.append(uploaded(index))
            else:
                raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
        if len(by_axis) > whole.ndim:
            raise IndexError(f"too many indices for tensor of dimension {whole.ndim}")
        axes = [axis for axis, index in enumerate(by_axis) if index is not None]
        self.indices = [index for index in by_axis if index is not None]
        try:
            picked = broadcast_shapes(*(index.shape for index in self.indices))
        except ValueError as error:
            raise IndexError(f"shape mismatch among the indices: {error}") from None
        self.axis = axes[0] if axes and axes[-1] - axes[0] < len(axes) else 0
        self.view = xp.moveaxis(whole, axes, range(self.axis, self.axis + len(axes)))
        shape = self.view.shape
        self.shape = (*shape[: self.axis], *picked, *shape[self.axis + len(axes) :])


@kernel("index.Tensor _unsafe_index.Tensor")
def _index(x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Any:
    if x.is_cpu:
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )
    picks = _Picks(x, indices)
    return raised(bind(prims.gather, picks.view, *picks.indices, axis=picks.axis))


@kernel("_index_put_impl_")
def _index_put(
    x: torch.Tensor,
    indices: Sequence[Any],
    values: torch.Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> torch.Tensor:
    if x.is_conj() or x.is_neg():
        return x.copy_(_index_put(x.clone(), indices, values, accumulate))
    source = to_opwire(values)
    if values.dtype is not x.dtype:
        raise TypeError(f"the values are {values.dtype}; expected the target's {x.dtype}")
    mask = indices[0] if len(indices) == 1 else None
    if mask is not None and mask.dtype is torch.bool and source.size == 1 and not accumulate:
        # One value under a mask needs no count of it, and so no wait.
        if mask.shape != x.shape[: mask.ndim]:
            raise IndexError(
                f"a mask has shape {list(mask.shape)}; expected {x.shape[: mask.ndim]}"
            )
        chosen = uploaded(mask).reshape(*mask.shape, *[1] * (x.ndim - mask.ndim))
        write(x, bind(prims.where, chosen, source.reshape(()), to_opwire(x)))
        return x
    picks = _Picks(x, indices)
    updates = xp.writes.fitted(source, picks.view, picks.shape)
    mode = "add" if accumulate else "set"
    result = bind(prims.scatter, picks.view, updates, *picks.indices, axis=picks.axis, mode=mode)
    xp.dispatch.copy_into([picks.view], [result])
    return x


@lowering("index_select", direct=True)
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    require_rank("index", index.layout.spec, 0, 1)
    values, axis = lanes(x, dim)
    if values.size and index.size:
        result = bind(prims.gather_along, values, _slice_ids(index, values, axis), axis=axis)
    else:
        result = xp.take(values, checked(index.reshape(-1), values.shape[axis]), axis)
    return result if x.ndim else result.reshape(())


@lowering("embedding", direct=True)
def _embedding(weight: Tensor, ids: Tensor, *_: Any) -> Tensor:
    require_rank("weight", weight.layout.spec, 2, 2)
    return bind(prims.gather, weight, checked(ids, weight.shape[0]), axis=0)


@lowering("embedding_dense_backward")
def _embedding_backward(
    grad: Tensor, ids: Tensor, count: int, padding_idx: int, by_frequency: bool
) -> Tensor:
    wide = widened(grad)
    if by_frequency:
        wide = (
            wide / cast(xp.bincount(ids.reshape(-1), minlength=count)[ids], wide.dtype)[..., None]
        )
    blank = xp.broadcast_to(filler(0, wide.dtype), (count, grad.shape[-1]))
    total = bind(prims.scatter, blank, wide, ids, axis=0, mode="add")
    if padding_idx >= 0:
        total[padding_idx] = 0
    return cast(total, grad.dtype)


@lowering("nll_loss_backward")
def _nll_loss_backward(grad: Tensor, x: Tensor, target: Tensor, *rest: Any) -> Tensor:
    """One pass over the scores, of which a language model has very many."""
    weight, reduction, ignored, total_weight = rest
    counts = target.reshape(-1, 1) != ignored
    classes = checked(xp.where(counts, cast(target, dtypes.int64).reshape(-1, 1), 0), x.shape[-1])
    weights = None if weight is None else widened(weight[classes])
    if reduction == MEAN and x.dtype in dtypes.HALF:  # in 16 bits it has rounded or overflowed
        counted = counts if weights is None else xp.where(counts, weights, 0)
        total_weight = xp.sum(counted, dtype=dtypes.float32)
    slopes = -(widened(grad) / total_weight if reduction == MEAN else widened(grad)).reshape(-1, 1)
    slopes = cast(xp.where(counts, slopes if weights is None else slopes * weights, 0), x.dtype)
    blank = xp.broadcast_to(filler(0, x.dtype), (len(classes), x.shape[-1]))
    return xp.scatter_along_axis(blank, classes, slopes, 1).reshape(x.shape)


def _corner(name: str, x: Tensor, shape: Shape, whole_axis: int | None = None) -> Tensor:
    """The part of `x` that an index of `shape` covers."""
    extents = [None if axis == whole_axis else n for axis, n in enumerate(shape)]
    if x.ndim != len(shape) or any((n or 0) > m for n, m in zip(extents, x.shape, strict=True)):
        raise ValueError(f"index has shape {shape}; expected one within {name}'s, {x.shape}")
    return x[tuple(map(slice, extents))]


@lowering("gather", direct=True)
def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if not index.size:
        return xp.zeros(index.shape, dtype=x.dtype, device=x.device)
    (values, axis), picks = lanes(x, dim), lanes(index, 0)[0]
    part = _corner("input", values, picks.shape, axis)
    ids = _ids(picks, values.shape[axis])
    return bind(prims.gather_along, part, ids, axis=axis).reshape(index.shape)


@lowering("scatter.src scatter.value scatter.reduce scatter.value_reduce", direct=True)
def _scatter(
    x: Tensor, dim: int, index: Tensor, source: Operand, *, reduce: str | None = None
) -> Tensor:
    if not index.size:
        return x
    if reduce is not None and reduce not in _MODES:
        raise ValueError(f"reduce is {reduce!r}; expected one of {', '.join(_MODES)}")
    (values, axis), picks = lanes(x, dim), lanes(index, 0)[0]
    if isinstance(source, Tensor):
        require_same_dtype(input=x.layout.spec, src=source.layout.spec)
        updates = _corner("src", lanes(source, 0)[0], picks.shape)
    else:
        updates = filler(source, x.dtype)
    part = _corner("input", values, picks.shape, axis)
    mode = "set" if reduce is None else _MODES[reduce]
    ids = _ids(picks, part.shape[axis]) if part.size else checked(picks, 0)
    updates = xp.writes.fitted(updates, part, picks.shape)
    result = bind(prims.scatter_along, part, updates, ids, axis=axis, mode=mode)
    if part.shape != values.shape:
        values = values.copy()
        values[tuple(map(slice, part.shape))] = result
        result = values
    return result.reshape(x.shape)


@lowering("scatter_add", direct=True)
def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter(x, dim, index, source, reduce="sum")


@lowering("scatter_reduce.two")
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce == "mean" and x.dtype in dtypes.HALF and source.dtype is x.dtype:
        wide = _scatter_reduce(
            widened(x), dim, index, widened(source), reduce, include_self=include_self
        )
        return cast(wide, x.dtype)
    if not include_self:
        # Any one of a place's updates is a neutral start for its extreme.
        x = _scatter(x, dim, index, {"sum": 0, "mean": 0, "prod": 1}.get(reduce, source))
    result = _scatter(x, dim, index, source, reduce=reduce)
    if reduce != "mean":
        return result
    counts = xp.full(x.shape, int(include_self), device=x.device)
    counts = xp.maximum(_scatter(counts, dim, index, 1, reduce="sum"), 1)
    if x.dtype in dtypes.INEXACT:
        return result / cast(counts, x.dtype)
    return cast(result // counts, x.dtype)


@lowering("index_reduce")
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, *args: Any, **kw: Any) -> Any:
    source, axis = lanes(source, dim)
    spread = xp.broadcast_to(index.reshape(-1, *[1] * (source.ndim - 1 - axis)), source.shape)
    return _scatter_reduce(x, dim, spread, source, *args, **kw)


def _into_slices(x: Tensor, dim: int, index: Tensor, source: Tensor, mode: ScatterMode) -> Tensor:
    values, axis = lanes(x, dim)
    if not (values.size and index.size):
        picks = checked(index.reshape(-1), values.shape[axis])
        return xp.scatter(values, picks, source, axis, mode=mode).reshape(x.shape)
    shape = (*values.shape[:axis], index.size, *values.shape[axis + 1 :])
    updates, ids = xp.writes.fitted(source, values, shape), _slice_ids(index, values, axis)
    return bind(prims.scatter_along, values, updates, ids, axis=axis, mode=mode).reshape(x.shape)


@lowering("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    if alpha == 1:
        return _into_slices(x, dim, index, source, "add")
    require_same_dtype(input=x.layout.spec, source=source.layout.spec)
    scaled = widened(source) * filler(alpha, dtypes.accumulator(source.dtype))
    return cast(_into_slices(widened(x), dim, index, scaled, "add"), x.dtype)


@lowering("index_copy")
def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _into_slices(x, dim, index, source, "set")


@lowering("index_fill.int_Scalar index_fill.int_Tensor", direct=True)
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    require_rank("index", index.layout.spec, 0, 1)
    values, axis = lanes(x, dim)
    value = checked_filler(value, x.dtype)
    return xp.scatter(values, index.reshape(-1), value, axis).reshape(x.shape)


@lowering("take")
def _take(x: Tensor, index: Tensor) -> Tensor:
    return xp.take(x, index)


@lowering("put", direct=True)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    mode: ScatterMode = "add" if accumulate else "set"
    return xp.scatter(x.reshape(-1), index, source.reshape(index.shape), mode=mode).reshape(x.shape)


@lowering("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    require_dtype("mask", mask.layout.spec, dtypes.BOOLEAN)
    x, mask = xp.broadcast_arrays(x, mask)
    return x[mask]


@lowering("masked_scatter", direct=True)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = xp.broadcast_arrays(x, mask)
    # Position 0 is a filler, so too short a source fails as an index out of range.
    places = (xp.cumulative_sum(mask.reshape(-1)) * mask.reshape(-1)).reshape(x.shape)
    padded = bind(prims.concat, filler(0, x.dtype).reshape(1), source.reshape(-1), axis=0)
    return bind(prims.where, mask, xp.take(padded, places), x)


@lowering("nonzero")
def _nonzero(x: Tensor) -> Tensor:
    return xp.argwhere(x) if x.ndim else xp.argwhere(x.reshape(1))[:, :0]


@lowering("nonzero_static")
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if size < 0:
        raise ValueError(f"size is {size}; expected 0 or more")
    if not (size and x.size and x.ndim):
        return xp.full((size, x.ndim), fill_value, device=x.device)
    mask = cast(x, dtypes.bool_)
    positions = bind(prims.flat_nonzero, mask, count=size)
    # Only the first of the true positions can be 0, which also marks those that are left over.
    found = positions > 0
    found[0] = mask.reshape(-1)[positions[:1]][0]
    places = [positions // math.prod(x.shape[a + 1 :]) % n for a, n in enumerate(x.shape)]
    return xp.where(found[:, None], xp.stack(places, -1), fill_value)


@lowering("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    require_rank("repeats", repeats.layout.spec, 1, 1)
    ends = xp.cumulative_sum(checked(repeats, 2**48))
    total = int(xp.sum(repeats)) if output_size is None else output_size
    owners = xp.searchsorted(ends, xp.arange(total, device=ends.device), side="right")
    return cast(owners, repeats.dtype)


@lowering("cat", direct=True)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not tensors or not all(x.ndim for x in tensors):
        raise ValueError("expected at least one tensor, and none of shape ()")
    dtype = dtype_of(reduce(torch.promote_types, {TORCH_DTYPES[x.dtype] for x in tensors}))
    if len(tensors) == 2 and all(x.layout.dtype is dtype and x.layout.size for x in tensors):
        return bind(prims.concat, *tensors, axis=axis_of(dim, tensors[0].ndim))  # as a cache grows
    # Shape (0,) joins with anything.
    parts = [cast(x, dtype) for x in tensors if x.shape != (0,)]
    return xp.concat(parts, axis=axis_of(dim, parts[0].ndim)) if parts else cast(tensors[0], dtype)


@lowering("flip")
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return xp.flip(x, axes_of(dims, x.ndim)) if dims else x


@lowering("roll")
def _roll(x: Tensor, shifts: Shape, dims: Shape = ()) -> Tensor:
    if len(shifts) != max(len(dims), 1):
        raise ValueError(f"shifts is {shifts}; expected one for each of the dims {dims}")
    return xp.roll(x, shifts, dims or None) if x.size else x


@lowering("tril")
def _tril(x: Tensor, diagonal: int = 0) -> Tensor:
    return xp.tril(x, k=diagonal)


@lowering("triu")
def _triu(x: Tensor, diagonal: int = 0) -> Tensor:
    return xp.triu(x, k=diagonal)


@lowering("isin.Tensor_Tensor")
def _isin(x: Tensor, among: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    return xp.isin(x, among, invert=invert)


@lowering("isin.Scalar_Tensor")
def _is_among(value: Any, among: Tensor, *, invert: bool = False, **_: Any) -> Tensor:
    if among.size >= _LEAST_SORTED:
        both = (TORCH_DTYPES[dtype] for dtype in (among.dtype, DEFAULT_DTYPES[type(value)]))
        among = cast(among, dtype_of(torch.promote_types(*both)))
    found = xp.any(pointwise(prims.equal, among, value))
    return ~found if invert else found
