"""Functions that reshape, cut, join and select."""

import math
from collections.abc import Sequence
from typing import Any

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import at_least, integers, wrap_axis
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.promotion import promoted, single
from opwire.mindspore.functions.registry import (
    Bools,
    Integers,
    Ints,
    Operand,
    Tensors,
    operator,
    require_ndim,
    require_tensor,
)
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.prims.layout import Shape

Pairs = Sequence[Sequence[int]]


@operator()
def reshape(input_x: Tensor, input_shape: Ints) -> Tensor:
    """The elements in another shape, of which one extent may be -1."""
    return xp.reshape(input_x, input_shape)


@operator()
def flatten(input_x: Tensor, *, start_dim: int | None = None, end_dim: int = -1) -> Tensor:
    """The shape (first extent, the rest), or with the axes `start_dim` to `end_dim` merged."""
    shape = input_x.shape or (1,)
    first = 1 if start_dim is None else wrap_axis(start_dim, shape, name="start_dim")
    stop = wrap_axis(end_dim, shape, name="end_dim") + 1
    if first >= stop and start_dim is not None:
        raise ValueError(f"start_dim is {start_dim}; expected it no later than end_dim, {end_dim}")
    return input_x.reshape((*shape[:first], math.prod(shape[first:stop]), *shape[stop:]))


@operator("unsqueeze")
def expand_dims(input_x: Tensor, axis: int) -> Tensor:
    """With a new axis of extent 1."""
    return xp.expand_dims(input_x, axis)


@operator()
def squeeze(input_x: Tensor, axis: Ints | None = ()) -> Tensor:
    """Without the named axes of extent 1, or without all of them."""
    return xp.squeeze(input_x, None if axis is None else integers("axis", axis) or None)


@operator("permute")
def transpose(input_x: Tensor, input_perm: Ints) -> Tensor:
    """With the axes in the order given."""
    return xp.permute_dims(input_x, integers("input_perm", input_perm))


@operator()
def broadcast_to(x: Tensor, shape: Ints) -> Tensor:
    """Repeated to fill `shape`, in which -1 keeps an extent."""
    extents = integers("shape", shape)
    own = ((-1,) * len(extents) + x.shape)[x.ndim :]
    return xp.broadcast_to(x, [old if n == -1 else n for n, old in zip(extents, own, strict=True)])


@operator("cat")
def concat(input_x: Tensors, axis: int = 0) -> Tensor:
    """Tensors of one dtype, joined along an axis that they have."""
    return xp.concat(input_x, axis)


@operator()
def stack(input_x: Tensors, axis: int = 0) -> Tensor:
    """Tensors of one dtype and shape, joined along a new axis."""
    return xp.stack(input_x, axis)


@operator()
def unstack(input_x: Tensor, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along `axis`."""
    return tuple(xp.unstack(input_x, axis))


@operator()
def split(input_x: Tensor, axis: int = 0, output_num: int = 1) -> tuple[Tensor, ...]:
    """`output_num` equal parts along `axis`."""
    return tuple(xp.split(input_x, at_least(1, "output_num", output_num), axis))


@operator()
def tile(input_x: Tensor, multiples: Ints) -> Tensor:
    """Whole copies side by side, `multiples` of them along each axis."""
    return xp.tile(input_x, integers("multiples", multiples))


@operator()
def repeat_elements(x: Tensor, rep: int, axis: int = 0) -> Tensor:
    """Each slice along `axis`, `rep` times over."""
    return xp.repeat(x, at_least(1, "rep", rep), axis)


@operator()
def flip(x: Tensor, dims: Ints) -> Tensor:
    """Reversed along `dims`."""
    return xp.flip(x, dims)


@operator()
def meshgrid(inputs: Tensor | Tensors, *more: Any, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Coordinate grids from a tuple of vectors, or from vectors given one by one."""
    if isinstance(inputs, list | tuple) and len(more) == 1:
        indexing, more = more[0], ()
    vectors = [*inputs, *more] if isinstance(inputs, list | tuple) else [inputs, *more]
    for vector in vectors:
        require_tensor("an item of inputs", vector)
        require_ndim("an item of inputs", vector, 1)
    return tuple(xp.meshgrid(*vectors, indexing=indexing))  # type: ignore[arg-type]


@operator("tensor_slice")
def slice_(input_x: Tensor, begin: Ints, size: Ints) -> Tensor:
    """The block of `size` at `begin`. A size of -1 runs to the end."""
    starts, sizes = integers("begin", begin), integers("size", size)
    key = [
        slice(start, extent if count == -1 else start + count)
        for start, count, extent in zip(starts, sizes, input_x.shape, strict=False)
    ]
    if not len(starts) == len(sizes) == input_x.ndim or not all(
        0 <= part.start <= part.stop <= n for part, n in zip(key, input_x.shape, strict=True)
    ):
        raise ValueError(f"begin is {starts} and size {sizes}; expected a block of {input_x.shape}")
    return input_x[tuple(key)]


@operator()
def narrow(inputs: Tensor, axis: int, start: int, length: int) -> Tensor:
    """`length` slices along `axis`, from `start` on."""
    begin, size = [0] * inputs.ndim, [-1] * inputs.ndim
    axis = wrap_axis(axis, inputs.shape)
    begin[axis], size[axis] = start, at_least(1, "length", length)
    return slice_(inputs, begin, size)


@operator()
def strided_slice(x: Tensor, begin: Ints, end: Ints, strides: Ints) -> Tensor:
    """x[begin[0]:end[0]:strides[0], ...], by Python's rules."""
    parts = integers("begin", begin), integers("end", end), integers("strides", strides)
    if len(set(map(len, parts))) > 1 or len(parts[0]) > x.ndim:
        raise ValueError(f"got {parts}; expected three tuples of one length, up to {x.ndim}")
    return x[tuple(map(slice, *parts))]


def _pairs(name: str, pairs: Any, count: int) -> list[Shape]:
    found = [integers(name, pair) for pair in pairs]
    if len(found) != count or any(len(pair) != 2 for pair in found):
        raise ValueError(f"{name} is {pairs}; expected {count} pairs of (before, after)")
    return found


@operator()
def pad(
    input_x: Tensor, paddings: Pairs | Ints, mode: str = "constant", value: float | None = None
) -> Tensor:
    """With borders: a (before, after) pair for each axis, or a flat list from the last axis back.

    Negative amounts crop.
    """
    amounts: Any = paddings
    if isinstance(paddings, list | tuple) and any(isinstance(x, list | tuple) for x in paddings):
        amounts = [n for pair in _pairs("paddings", paddings, input_x.ndim)[::-1] for n in pair]
    padded = nn.pad(input_x, amounts, mode, value)  # type: ignore[arg-type]
    if input_x.size and not padded.size:
        raise ValueError(f"paddings is {paddings}; expected to leave some of {input_x.shape}")
    return padded


@operator()
def padding(x: Tensor, pad_dim_size: int = 8) -> Tensor:
    """With zeros after a last axis of extent 1, to make it `pad_dim_size` long."""
    if x.ndim < 2 or x.shape[-1] != 1:
        raise ValueError(f"x has shape {x.shape}; expected two axes or more, the last of extent 1")
    return nn.pad(x, (0, at_least(1, "pad_dim_size", pad_dim_size) - 1))


def _blocking(x: Tensor, blocks: Ints, name: str, pairs: Pairs) -> tuple[Shape, list[Shape], Shape]:
    """The blocks, the pairs for every axis, and the order that moves block offsets to the front."""
    sizes = integers("the blocks", blocks) * (len(pairs) if isinstance(blocks, int) else 1)
    require_rank("input_x", x.layout.spec, len(sizes) + 1)
    amounts = _pairs(name, pairs, len(sizes))
    if min(sizes) < 1 or min(map(min, amounts)) < 0:
        raise ValueError(f"got blocks {sizes} and {name} {pairs}; expected none below 1 and 0")
    kept, rank = x.ndim - len(sizes), x.ndim + len(sizes)
    order = (*range(kept + 1, rank, 2), *range(kept), *range(kept, rank, 2))
    return sizes, [(0, 0)] * kept + amounts, order


@operator()
def space_to_batch_nd(input_x: Tensor, block_size: Ints, paddings: Pairs) -> Tensor:
    """Pad the last axes, and move each offset within their blocks to the batch."""
    blocks, amounts, order = _blocking(input_x, block_size, "paddings", paddings)
    x = pad(input_x, amounts)
    kept, spatial = x.shape[: -len(blocks)], x.shape[-len(blocks) :]
    counts, left = zip(*map(divmod, spatial, blocks), strict=True)
    if any(left):
        raise ValueError(f"the padded extents are {spatial}; expected multiples of {blocks}")
    x = x.reshape(*kept, *(n for pair in zip(counts, blocks, strict=True) for n in pair))
    return x.transpose(order).reshape(kept[0] * math.prod(blocks), *kept[1:], *counts)


@operator()
def batch_to_space_nd(input_x: Tensor, block_shape: Ints, crops: Pairs) -> Tensor:
    """The inverse of `space_to_batch_nd`."""
    blocks, amounts, order = _blocking(input_x, block_shape, "crops", crops)
    batch, left = divmod(len(input_x), math.prod(blocks))
    if left:
        raise ValueError(f"the batch is {len(input_x)}; expected a multiple of {math.prod(blocks)}")
    x = input_x.reshape(*blocks, batch, *input_x.shape[1:])
    x = xp.moveaxis(x, range(x.ndim), order)
    spatial = map(int.__mul__, input_x.shape[-len(blocks) :], blocks)
    x = x.reshape(batch, *input_x.shape[1 : -len(blocks)], *spatial)
    return pad(x, [(-before, -after) for before, after in amounts])


@operator("where")
def select(cond: Bools, x: Operand, y: Operand) -> Tensor:
    """`x` where `cond` is true, and `y` elsewhere."""
    if not isinstance(x, Tensor) and not isinstance(y, Tensor):
        x = promoted(cond[(*[slice(0)] * cond.ndim,)], x)[1]
    return xp.where(cond, *promoted(x, y))


@operator()
def masked_fill(input_x: Tensor, mask: Bools, value: Operand) -> Tensor:
    """A copy with `value` wherever `mask` is true."""
    return xp.where(mask, single("value", value, input_x.dtype), input_x)


@operator()
def masked_select(x: Tensor, mask: Bools) -> Tensor:
    """The elements where `mask` is true, as a vector. Waits for their count."""
    x, mask = xp.broadcast_arrays(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@operator()
def nonzero(x: Tensor) -> Tensor:
    """The int64 coordinates of the elements that are not zero, a row each."""
    return xp.argwhere(x)


@operator()
def unique(x: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct values in order of first appearance, and each element's place among them."""
    found = xp.unique_all(x)
    order = xp.argsort(found.indices)
    places = cast(xp.argsort(order), x.dtype if x.dtype is dtypes.int64 else dtypes.int32)
    return xp.take(found.values, order), xp.take(places, found.inverse_indices)


@operator()
def unique_with_pad(x: Integers, pad_num: int) -> tuple[Tensor, Tensor]:
    """As `unique`, with the values filled up to the length of `x` by `pad_num`."""
    require_ndim("x", x, 1)
    values, places = unique(x)
    return nn.pad(values, (0, len(x) - len(values)), value=pad_num), cast(places, x.dtype)


@operator()
def unique_consecutive(
    x: Tensor, return_idx: bool = False, return_counts: bool = False, axis: int | None = None
) -> Tensor | tuple[Tensor, ...]:
    """One of each run of equal elements or slices; then, if asked, int64 places and lengths."""
    rows = x.reshape(-1) if axis is None else xp.moveaxis(x, axis, 0)
    differs = xp.any(rows[1:] != rows[:-1], tuple(range(1, rows.ndim)))
    begins = xp.concat([xp.ones(min(len(rows), 1), dtypes.bool_, device=x.device), differs])
    (starts,) = xp.nonzero(begins)
    results = [xp.take(x, starts, axis)]
    if return_idx:
        places = xp.cumulative_sum(begins) - 1
        results.append(places.reshape(x.shape) if axis is None else places)
    if return_counts:
        results.append(xp.diff(nn.pad(starts, (0, 1), value=len(rows))))
    return tuple(results) if len(results) > 1 else results[0]
