"""Functions that repeat, shift and mask elements. Each returns new memory."""

from typing import Literal

import numpy as np

from opwire.array_api.arguments import integer, integers, require_choice, wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.functions.creation import arange, zeros
from opwire.array_api.functions.elementwise import where
from opwire.array_api.functions.gathering import take
from opwire.array_api.functions.joining import concat
from opwire.array_api.functions.scans import cumulative_sum
from opwire.array_api.functions.sorting import searchsorted
from opwire.array_api.promotion import scalar, tensor
from opwire.array_api.tensor import Axes, Tensor, TensorLike
from opwire.array_api.views import (
    along,
    broadcast_arrays,
    diagonal,
    expand_dims,
    reshape,
    restrided,
    sliced,
)
from opwire.prims import dtypes
from opwire.prims.core import require_rank

__all__ = ["diag", "meshgrid", "repeat", "roll", "tile", "tril", "triu"]


def _duplicated(x: Tensor, counts: dict[int, int], *, each_element: bool) -> Tensor:
    """A copy in which given axes are `counts` times as long, by repeating them or each element."""
    loops = []
    for axis, own in enumerate(zip(x.shape, x.strides, strict=True)):
        copies = (counts.get(axis, 1), 0)
        loops += [
            loop for loop in ((own, copies) if each_element else (copies, own)) if loop[0] != 1
        ]
    spread = restrided(x, [extent for extent, _ in loops], [stride for _, stride in loops])
    return reshape(spread, [n * counts.get(a, 1) for a, n in enumerate(x.shape)], copy=True)


@api()
def tile(x: Tensor, repetitions: int | tuple[int, ...], /) -> Tensor:
    """The whole of `x` repeated along each axis, counting axes from the last."""
    x, counts = tensor(x), integers("repetitions", repetitions)
    if min(counts, default=0) < 0:
        raise ValueError(f"repetitions is {repetitions}; expected counts of 0 or more")
    x = expand_dims(x, range(len(counts) - x.ndim))
    return _duplicated(x, dict(enumerate(counts, x.ndim - len(counts))), each_element=False)


@api()
def repeat(x: Tensor, repeats: TensorLike, /, axis: int | None = None) -> Tensor:
    """Each slice along `axis`, or each element, repeated. Waits for counts that are a tensor."""
    x, axis = along(tensor(x, repeats), axis)
    counts, extent = np.asarray(repeats), x.shape[axis]
    if counts.size and counts.dtype.kind not in "iub":
        raise TypeError(f"repeats has dtype {counts.dtype}; expected integers")
    if counts.shape not in ((), (1,), (extent,)):
        raise ValueError(f"repeats has shape {counts.shape}; expected one count, or {extent}")
    if (lowest := counts.min(initial=0)) < 0:
        raise ValueError(f"repeats holds {lowest}; expected counts of 0 or more")
    if counts.size == 1:
        return _duplicated(x, {axis: int(counts.item())}, each_element=True)
    places = arange(int(counts.sum(dtype=np.float64)), device=x.device)
    ends = cumulative_sum(tensor(repeats, x), dtype=dtypes.int64)
    return take(x, searchsorted(ends, places, "right"), axis)


@api()
def roll(x: Tensor, /, shift: int | tuple[int, ...], axis: Axes = None) -> Tensor:
    """`x` shifted along axes, or in flattened order, with what falls off the end at the start."""
    x, shifts = tensor(x), integers("shift", shift)
    if axis is None:
        return reshape(roll(reshape(x, -1), sum(shifts), 0), x.shape)
    axes = [wrap_axis(a, x.shape) for a in integers("axis", axis)]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"shift is {shift}; expected one number, or one for each of axes {axis}")
    result = x
    for distance, a in zip(
        shifts * len(axes) if len(shifts) == 1 else shifts,
        axes * len(shifts) if len(axes) == 1 else axes,
        strict=True,
    ):
        if cut := -distance % (x.shape[a] or 1):
            result = concat([sliced(result, a, cut, None), sliced(result, a, None, cut)], a)
    return x.copy() if result is x else result


def _on_or_below(x: Tensor, k: int) -> Tensor:
    """A mask of the diagonal `k` and all below it. It is a view of one flag for each diagonal."""
    require_rank("x", x.layout.spec, 2)
    rows, columns = x.shape[-2:]
    flags = arange(-rows, columns, device=x.device) <= k
    return restrided(flags, (rows, columns), (-1, 1), rows)


@api()
def tril(x: Tensor, /, k: int = 0) -> Tensor:
    """Each matrix with zeros above the diagonal that lies `k` above the main one."""
    x = tensor(x)
    return where(_on_or_below(x, integer("k", k)), x, scalar(0, x.dtype))


@api()
def triu(x: Tensor, /, k: int = 0) -> Tensor:
    """Each matrix with zeros below the diagonal that lies `k` above the main one."""
    x = tensor(x)
    return where(_on_or_below(x, integer("k", k) - 1), scalar(0, x.dtype), x)


@api()
def diag(x: Tensor, /, k: int = 0) -> Tensor:
    """A square matrix with a vector on its diagonal `k`, or a copy of that diagonal of a matrix."""
    x, k = tensor(x), integer("k", k)
    require_rank("x", x.layout.spec, 1, 2)
    if x.ndim == 2:
        return diagonal(x, k).copy()
    matrix = zeros((len(x) + abs(k),) * 2, x.dtype, device=x.device)
    diagonal(matrix, k).fill(x)
    return matrix


@api()
def meshgrid(*arrays: Tensor, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """A grid of coordinates for each vector. With "xy", the first two axes are exchanged."""
    require_choice("indexing", indexing, ("xy", "ij"))
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    vectors = [
        expand_dims(reshape(tensor(x, *arrays), -1), [a for a in axes if a != axis])
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return tuple(grid.copy() for grid in broadcast_arrays(*vectors))
