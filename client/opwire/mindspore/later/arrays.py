"""Later functions that make, rearrange and index tensors."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import opwire.array_api as xp
from opwire import random
from opwire.array_api.arguments import at_least, integers, wrap_axis
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions import arrays, building, scattering
from opwire.mindspore.functions.promotion import single
from opwire.mindspore.functions.random import draw_options, sequence
from opwire.mindspore.functions.registry import (
    OPERATORS,
    Bools,
    Integers,
    Ints,
    Operand,
    add_later,
    later,
)
from opwire.prims import dtypes
from opwire.prims.dtypes import DType, int32, int64


def _cut(x: Tensor, edges: Any, axis: int) -> tuple[Tensor, ...]:
    before = (slice(None),) * wrap_axis(axis, x.shape)
    return tuple(x[(*before, slice(*pair))] for pair in pairwise(edges))


def split_by_size(
    tensor: Tensor, split_size_or_sections: Ints, axis: int = 0
) -> tuple[Tensor, ...]:
    extent, sizes = tensor.shape[wrap_axis(axis, tensor.shape)], split_size_or_sections
    if not isinstance(sizes, list | tuple):
        step = at_least(1, "split_size_or_sections", sizes)
        return _cut(tensor, [*range(0, extent or 1, step), extent], axis)
    if sum(sizes) != extent or min(sizes) < 0:
        raise ValueError(f"the sizes are {sizes}; expected them to add up to {extent}")
    return _cut(tensor, [0, *accumulate(sizes)], axis)


@later()
def chunk(input: Tensor, chunks: int, axis: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` parts of one size, but for the last."""
    extent = input.shape[wrap_axis(axis, input.shape)]
    return split_by_size(input, -(-extent // at_least(1, "chunks", chunks)) or 1, axis)


@later()
def tensor_split(input: Tensor, indices_or_sections: Ints, axis: int = 0) -> tuple[Tensor, ...]:
    """So many parts of nearly one size, or the parts between the indices given."""
    extent, cuts = input.shape[wrap_axis(axis, input.shape)], indices_or_sections
    if isinstance(cuts, list | tuple):
        return _cut(input, [0, *cuts, extent], axis)
    size, longer = divmod(extent, at_least(1, "indices_or_sections", cuts))
    return _cut(input, [n * size + min(n, longer) for n in range(cuts + 1)], axis)


def flatten(input: Tensor, order: str = "C", *, start_dim: int = 1, end_dim: int = -1) -> Tensor:
    if order not in ("C", "F"):
        raise ValueError(f"order is {order!r}; expected 'C' or 'F'")
    if input.ndim < 2 and start_dim == 1:
        return input.reshape(-1)
    x = input.transpose() if order == "F" else input
    return arrays.flatten(x, start_dim=start_dim, end_dim=end_dim)


def squeeze(input: Tensor, axis: Ints | None = None) -> Tensor:
    """An axis that is longer than 1 stays."""
    if axis is None or not (named := integers("axis", axis)):
        return xp.squeeze(input)
    return xp.squeeze(input, tuple(a for a in named if input.shape[wrap_axis(a, input.shape)] == 1))


@later()
def unflatten(input: Tensor, axis: int, sizes: Ints) -> Tensor:
    """With one axis divided into several."""
    axis = wrap_axis(axis, input.shape)
    return input.reshape(*input.shape[:axis], *integers("sizes", sizes), *input.shape[axis + 1 :])


def _of_rank(widen: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    def function(inputs: Any) -> Any:
        return tuple(map(widen, inputs)) if isinstance(inputs, list | tuple) else widen(inputs)

    return function


def _as_matrix(x: Tensor) -> Tensor:
    return x if x.ndim > 1 else x.reshape(1, x.size)


def _as_volume(x: Tensor) -> Tensor:
    return x if x.ndim > 2 else _as_matrix(x)[..., None]


@later()
def rot90(input: Tensor, k: int = 1, dims: Ints = (0, 1)) -> Tensor:
    """Turned by `k` right angles, from the first of `dims` toward the second."""
    first, second = integers("dims", dims)
    for _ in range(k % 4):
        input = xp.swapaxes(xp.flip(input, second), first, second)
    return input


@later()
def gather(input_params: Tensor, input_indices: Integers, axis: int, batch_dims: int = 0) -> Tensor:
    """The slices at `input_indices` along `axis`. The first `batch_dims` axes are paired."""
    if not batch_dims:
        return xp.take(input_params, input_indices, axis)
    x, axis = input_params, wrap_axis(axis, input_params.shape)
    batch, picks = input_indices.shape[:batch_dims], input_indices.shape[batch_dims:]
    if batch != x.shape[:batch_dims] or not 0 < batch_dims <= axis:
        raise ValueError(f"batch_dims is {batch_dims}; expected shared axes before axis {axis}")
    shape = (*batch, *[1] * (axis - batch_dims), math.prod(picks), *[1] * (x.ndim - axis - 1))
    taken = xp.take_along_axis(x, input_indices.reshape(shape), axis)
    return taken.reshape(*x.shape[:axis], *picks, *x.shape[axis + 1 :])


def scatter_along(how: str) -> Callable[..., Tensor]:
    def function(input: Tensor, axis: int, index: Integers, src: Operand) -> Tensor:
        """A copy with `src` stored where `gather_elements` would read."""
        if isinstance(src, Tensor) and src.ndim:
            updates = src[tuple(map(slice, index.shape))]
        else:
            updates = xp.broadcast_to(single("src", src, input.dtype), index.shape)
        return scattering.tensor_scatter_elements(input, index, updates, axis, how)

    return function


@later()
def masked_scatter(input: Tensor, mask: Bools, source: Tensor) -> Tensor:
    """A copy with the elements of `source`, in order, wherever `mask` is true."""
    mask = xp.broadcast_to(mask, input.shape)
    places = xp.cumulative_sum(mask.reshape(-1)).reshape(input.shape) - 1
    return xp.where(mask, xp.take(source, xp.maximum(places, 0)), input) if source.size else input


@later()
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The int64 coordinates of the elements that are not zero: a row each, or a vector an axis."""
    return tuple(xp.nonzero(input)) if as_tuple else xp.argwhere(input)


@later()
def where(condition: Bools, input: Any = None, other: Any = None) -> Any:
    """`input` where `condition` is true, and `other` elsewhere."""
    if input is None and other is None:
        return tuple(xp.nonzero(condition))
    return arrays.select(condition, input, other)


@later()
def searchsorted(
    sorted_sequence: Tensor,
    values: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go in its row of `sorted_sequence`."""
    rows = sorted_sequence if sorter is None else xp.take_along_axis(sorted_sequence, sorter)
    end: Any = side or ("right" if right else "left")
    if rows.ndim == 1:
        found = xp.searchsorted(rows, values, end)
    else:
        before = xp.less_equal if end == "right" else xp.less
        found = xp.sum(before(rows[..., None, :], xp.expand_dims(values, -1)), -1)  # type: ignore[arg-type]
    return cast(found, int32 if out_int32 else int64)


@later()
def reverse_sequence(x: Tensor, seq_lengths: Integers, seq_dim: int, batch_dim: int = 0) -> Tensor:
    """With the first `seq_lengths` steps of each sequence reversed."""
    moved = xp.moveaxis(x, (batch_dim, seq_dim), (0, 1))
    steps, lengths = xp.arange(moved.shape[1], device=x.device), seq_lengths[:, None]
    order = xp.where(steps < lengths, lengths - 1 - steps, steps)
    return xp.moveaxis(gather(moved, order, 1, 1), (0, 1), (batch_dim, seq_dim))


@later()
def randint(
    low: int, high: int, size: Ints, seed: int | None = None, *, dtype: DType | None = None
) -> Tensor:
    """Uniform draws from low to high - 1, int64 by default."""
    drawn = random.integers(low, high, **draw_options(size, int64, sequence("randint", seed)))
    return drawn if dtype is None else cast(drawn, dtype)


@later()
def randperm(n: int, seed: int = 0, offset: int = 0, dtype: DType = int64) -> Tensor:
    """0 to n - 1 in a random order."""
    source = sequence(f"randperm {offset}", seed if seed > 0 else None)
    return cast(random.permutation(n, seed=source), dtype)


def _drawn_like(name: str) -> Callable[..., Tensor]:
    def function(input: Tensor, seed: int | None = None, *, dtype: DType | None = None) -> Any:
        kind = input.dtype if dtype is None else dtype
        return OPERATORS[name](input.shape, dtype=kind, seed=seed)

    return function


add_later(
    argwhere=xp.argwhere,
    atleast_1d=_of_rank(lambda x: x if x.ndim else x[None]),
    atleast_2d=_of_rank(_as_matrix),
    atleast_3d=_of_rank(_as_volume),
    bincount=xp.bincount,
    bucketize=lambda input, boundaries, *, right=False: searchsorted(
        xp.asarray(boundaries, device=input.device), input, out_int32=True, right=right
    ),
    column_stack=lambda tensors: xp.concat([x if x.ndim > 1 else x[:, None] for x in tensors], 1),
    diagflat=lambda input, offset=0: xp.diag(input.reshape(-1), offset),
    diagonal=lambda input, offset=0, dim1=0, dim2=1: xp.diagonal(input, offset, dim1, dim2),
    dstack=lambda inputs: xp.concat(list(map(_as_volume, inputs)), 2),
    fliplr=lambda input: xp.flip(input, 1),
    flipud=lambda input: xp.flip(input, 0),
    full_like=lambda input, fill_value, *, dtype=None: building.fill(
        input.dtype if dtype is None else dtype, input.shape, fill_value
    ),
    hsplit=lambda input, cuts: tensor_split(input, cuts, min(input.ndim - 1, 1)),
    hstack=xp.hstack,
    index_select=lambda input, axis, index: xp.take(input, index, axis),
    is_complex=lambda input: input.dtype in dtypes.INEXACT - dtypes.FLOATING,
    is_floating_point=lambda input: input.dtype in dtypes.FLOATING,
    moveaxis=lambda x, source, destination: xp.moveaxis(x, source, destination),
    movedim=lambda x, source, destination: xp.moveaxis(x, source, destination),
    numel=building.size,
    rand_like=_drawn_like("rand"),
    randint_like=lambda input, low, high, seed=None, *, dtype=None: randint(
        low, high, input.shape, seed, dtype=input.dtype if dtype is None else dtype
    ),
    randn_like=_drawn_like("randn"),
    ravel=xp.ravel,
    repeat_interleave=lambda input, repeats, axis=None: xp.repeat(input, repeats, axis),
    reverse=lambda x, axis: xp.flip(x, axis),
    roll=lambda input, shifts, dims=None: xp.roll(input, shifts, dims),
    scatter=scatter_along("none"),
    swapaxes=lambda input, axis0, axis1: xp.swapaxes(input, axis0, axis1),
    swapdims=lambda input, dim0, dim1: xp.swapaxes(input, dim0, dim1),
    t=lambda input: input.mT if input.ndim > 1 else input,
    take=lambda input, index: xp.take(input, index),
    unbind=lambda input, dim=0: tuple(xp.unstack(input, dim)),
    vsplit=lambda input, cuts: tensor_split(input, cuts, 0),
    vstack=xp.vstack,
)
