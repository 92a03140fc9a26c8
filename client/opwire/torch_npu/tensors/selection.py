"""Operators that pick, order or overwrite elements by position."""

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import at_least, wrap_axis
from opwire.array_api.dispatch import bind, writing
from opwire.array_api.promotion import cast, tensor
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.torch_npu.operands import indices_of, of_kind, real_operand, shaped, target
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.tensors.shapes import npu_pad

__all__ = [
    "npu_gather_sparse_index",
    "npu_masked_fill_range",
    "npu_max",
    "npu_min",
    "npu_one_hot",
    "npu_prefetch",
    "npu_scatter",
    "npu_scatter_nd_update",
    "npu_scatter_nd_update_",
    "npu_sort_v2",
    "scatter_update",
    "scatter_update_",
]


def _places(extent: int, axis: int, rank: int, like: Tensor) -> Tensor:
    """0 to `extent` - 1, along `axis` of `rank` axes."""
    return xp.arange(extent, device=like.device).reshape(extent, *[1] * (rank - 1 - axis))


def _replacement(name: str, value: Tensor, x: Tensor, *pattern: int) -> Tensor:
    return shaped(name, value, *pattern, kinds=frozenset({x.dtype}), beside=x)


@operator()
def npu_one_hot(
    self: Tensor, num_classes: int = -1, depth: int = 1, on_value: float = 1, off_value: float = 0
) -> Tensor:
    """float32 one-hot rows of length `depth`. `num_classes` is the axis that they lie along."""
    x = of_kind("self", self, dtypes.REAL)
    axis = wrap_axis(num_classes, x.shape, added=1, name="num_classes")
    hot = xp.expand_dims(x, axis) == _places(at_least(0, "depth", depth), axis, x.ndim + 1, x)
    on = real_operand("on_value", on_value, dtypes.float32)
    return xp.where(hot, on, real_operand("off_value", off_value, dtypes.float32))


@operator()
def npu_scatter(self: Tensor, indices: Tensor, updates: Tensor, dim: int) -> Tensor:
    """A copy with one element of each line along `dim` replaced. The other two lack that axis."""
    self = tensor(self)
    axis = wrap_axis(dim, self.shape, name="dim")
    lines = self.shape[:axis] + self.shape[axis + 1 :]
    indices = shaped("indices", indices, *lines, kinds=dtypes.INTEGRAL, beside=self)
    updates = _replacement("updates", updates, self, *lines)
    picks, values = xp.expand_dims(indices, axis), xp.expand_dims(updates, axis)
    return xp.scatter_along_axis(self, picks, values, axis)


@operator(writes="self")
def npu_scatter_nd_update_(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Replace, in place, the slices that the rows of `indices` name. The last duplicate wins."""
    indices = of_kind("indices", indices, dtypes.INTEGRAL, beside=target("self", self))
    if not indices.ndim or not 1 <= indices.shape[-1] <= self.ndim:
        raise ValueError(
            f"indices has shape {indices.shape}; expected a last axis of 1 to {self.ndim}"
        )
    *rows, depth = indices.shape
    updates = _replacement("updates", updates, self, *rows, *self.shape[depth:])
    self[xp.unstack(indices[None], -1)] = updates[None]
    return self


@operator()
def npu_scatter_nd_update(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """`npu_scatter_nd_update_` of a copy."""
    return npu_scatter_nd_update_(tensor(self).copy(), indices, updates)


@operator()
def npu_masked_fill_range(
    self: Tensor, start: Tensor, end: Tensor, value: Tensor, axis: int = -1
) -> Tensor:
    """A copy in which sample n is `value[r]` from `start[r, n]` up to `end[r, n]` along `axis`.

    Later ranges overwrite earlier ones. Samples with no column in `start` are left as they are.
    """
    self = tensor(self)
    require_rank("self", self.layout.spec, 1, 3)
    axis, samples = wrap_axis(axis, self.shape), self.shape[0] if self.ndim > 1 else 1
    start = shaped("start", start, "R", "N", kinds=dtypes.INTEGRAL, beside=self)
    ranges, columns = start.shape
    if columns > samples:
        raise ValueError(f"start has shape {start.shape}; expected up to {samples} columns")
    end = shaped("end", end, ranges, columns, kinds=dtypes.INTEGRAL, beside=self)
    value = _replacement("value", value, self, ranges)
    if not ranges:
        return self.copy()
    low, high = (
        npu_pad(x, (0, 0, 0, samples - columns)).reshape(ranges, samples, *[1] * (self.ndim - 1))
        for x in (start, end)
    )
    places = _places(self.shape[axis], axis, self.ndim, self)
    covers = xp.flip((places >= low) & (places < high), 0)
    return xp.where(xp.any(covers, 0), xp.take(xp.flip(value), xp.argmax(covers, 0)), self)


@operator(writes="out")
def npu_sort_v2(
    self: Tensor, dim: int = -1, descending: bool = False, out: Tensor | None = None
) -> Tensor:
    """The sorted values, without their indices. NaN counts as the largest."""
    self = of_kind("self", self, dtypes.ORDERED)
    axis = wrap_axis(dim, self.shape, name="dim")
    if out is None:
        return xp.sort(self, axis, descending=descending)
    with writing(_replacement("out", target("out", out), self, *self.shape)):
        return out.fill(xp.sort(self, axis, descending=descending))


def _extreme(x: Tensor, dim: int, keepdim: bool, *, largest: bool) -> tuple[Tensor, Tensor]:
    x = of_kind("self", x, dtypes.ORDERED)
    axis = wrap_axis(dim, x.shape, name="dim")
    places = (xp.argmax if largest else xp.argmin)(x, axis, keepdims=True)
    values, places = xp.take_along_axis(x, places, axis), cast(places, dtypes.int32)
    return (values, places) if keepdim else (values.squeeze(axis), places.squeeze(axis))


@operator()
def npu_max(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The largest values along `dim`, and the int32 index of the first of each. NaN wins."""
    return _extreme(self, dim, keepdim, largest=True)


@operator()
def npu_min(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The smallest values along `dim`, and the int32 index of the first of each. NaN wins."""
    return _extreme(self, dim, keepdim, largest=False)


@operator()
def npu_gather_sparse_index(input: Tensor, index: Tensor) -> Tensor:
    """The rows of a matrix that `index` names."""
    x = shaped("input", input, "H", "W", kinds=dtypes.ALL)
    ids = of_kind("index", index, dtypes.INTEGRAL, beside=x)
    return xp.take(x, bind(prims.checked_ids, ids, count=len(x)), 0)


@operator(writes="self", spelled={"data": "self"})
def scatter_update_(self: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Write sample b of `updates` into sample b of `self`, from `indices[b]` on along `axis`.

    A row of (B, 2) `indices` names the sample of `self` first.
    """
    axis = wrap_axis(axis, target("self", self).shape)
    if not axis:
        raise ValueError("axis is 0, which counts the samples; expected a later one")
    pattern: list[int | str] = ["B", *self.shape[1:axis], "n", *self.shape[axis + 1 :]]
    updates = shaped("updates", updates, *pattern, kinds=frozenset({self.dtype}), beside=self)
    starts = tensor(indices, self)
    starts = indices_of("indices", starts, len(updates), *[2][: starts.ndim - 1], beside=self)
    samples = xp.arange(len(updates), device=self.device)
    if starts.ndim == 2:
        samples, starts = bind(prims.checked_ids, starts[:, 0], count=len(self)), starts[:, 1]
    steps = starts[:, None] + xp.arange(updates.shape[axis], device=self.device)
    steps = bind(prims.checked_ids, steps, count=self.shape[axis])
    # The axes between get indices too, so that the write goes straight into `self`.
    between = [_places(self.shape[n], n, axis + 1, self) for n in range(1, axis)]
    ones = [1] * (axis - 1)
    self[
        (
            samples.reshape(len(samples), *ones, 1),
            *between,
            steps.reshape(len(steps), *ones, steps.shape[1]),
        )
    ] = updates
    return self


@operator(spelled={"data": "self"})
def scatter_update(self: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """`scatter_update_` of a copy."""
    return scatter_update_(tensor(self).copy(), indices, updates, axis)


@operator()
def npu_prefetch(self: Tensor, dependency: Tensor | None, max_size: int, offset: int = 0) -> None:
    """A hint to load bytes of `self` into Ascend's cache. Here its arguments are only checked."""
    at_least(1, "max_size", max_size)
    if at_least(0, "offset", offset) >= (size := tensor(self).nbytes):
        raise ValueError(f"offset is {offset}; expected less than the tensor's {size} bytes")
