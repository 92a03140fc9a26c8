"""Primitives that select elements by the values of other tensors.

The indices broadcast together and address consecutive axes from `axis` on, as in NumPy's
`x[:, i, j]`. A negative index counts from the end; one out of range fails the call.
"""

from typing import Literal, TypeAlias

from opwire.prims import dtypes
from opwire.prims.core import (
    broadcast_shapes,
    primitive,
    require_axes,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
)
from opwire.prims.layout import Shape, Spec
from opwire.prims.work import one_pass

ScatterMode: TypeAlias = Literal["set", "add", "mul", "min", "max"]


def _selected_shape(x: Spec, indices: tuple[Spec, ...], axis: int) -> Shape:
    if not indices:
        raise ValueError("got no indices; expected at least one")
    require_axes(x, *range(axis, axis + len(indices)))
    for index in indices:
        require_dtype("indices", index, dtypes.INTEGRAL)
    picked = broadcast_shapes(*(index.shape for index in indices))
    return (*x.shape[:axis], *picked, *x.shape[axis + len(indices) :])


@primitive(work=one_pass, takes_float8=True)
def gather(x: Spec, *indices: Spec, axis: int) -> Spec:
    """The elements of `x` that the indices select."""
    return Spec(x.dtype, _selected_shape(x, indices, axis))


@primitive(work=one_pass, takes_float8=True, in_place=[{0}])
def scatter(x: Spec, updates: Spec, *indices: Spec, axis: int, mode: ScatterMode) -> Spec:
    """A copy of `x` with `updates` combined into the selected elements.

    Repeated indices all count, and with "set" the last in row-major order wins.
    """
    return _scattered(x, updates, _selected_shape(x, indices, axis), mode)


def _scattered(x: Spec, updates: Spec, selected: Shape, mode: ScatterMode) -> Spec:
    require_same_dtype(x=x, updates=updates)
    require_shape("updates", updates, selected)
    if mode != "set":
        dtypes.refuse_float8(x.dtype)
    if mode in ("min", "max"):
        require_dtype("x", x, dtypes.ORDERED)
    return x


def _shape_along(x: Spec, ids: Spec, axis: int) -> Shape:
    require_axes(x, axis)
    require_dtype("ids", ids, frozenset({dtypes.int64}))
    require_rank("ids", ids, len(x.shape), len(x.shape))
    shape = (*x.shape[:axis], ids.shape[axis], *x.shape[axis + 1 :])
    if any(n not in (1, m) for n, m in zip(ids.shape, shape, strict=True)) or 0 in ids.shape:
        raise ValueError(f"ids has shape {ids.shape}; expected elements, to broadcast to {shape}")
    return shape


@primitive(work=one_pass, takes_float8=True)
def gather_along(x: Spec, ids: Spec, *, axis: int) -> Spec:
    """From each lane along `axis`, the elements that its `ids` name. None counts from the end."""
    return Spec(x.dtype, _shape_along(x, ids, axis))


@primitive(work=one_pass, takes_float8=True, in_place=[{0}])
def scatter_along(x: Spec, updates: Spec, ids: Spec, *, axis: int, mode: ScatterMode) -> Spec:
    """As `scatter`, into the elements that `gather_along` would read."""
    return _scattered(x, updates, _shape_along(x, ids, axis), mode)


def _slotted_shape(cache: Spec, slots: Spec) -> Shape:
    require_rank("cache", cache, 2)
    require_dtype("slots", slots, frozenset({dtypes.int64}))
    require_rank("slots", slots, 1, 1)
    if slots.shape[0] and 0 in cache.shape[:2]:
        raise ValueError(f"cache has shape {cache.shape}; expected at least one slot")
    return (*slots.shape, *cache.shape[2:])


@primitive(work=one_pass, takes_float8=True, in_place=[()])
def gather_slots(cache: Spec, slots: Spec) -> Spec:
    """Rows of a (blocks, block size, ...) cache, numbered through the first two axes.

    A negative slot gives zeros.
    """
    return Spec(cache.dtype, _slotted_shape(cache, slots))


@primitive(work=one_pass, takes_float8=True, in_place=[{0}])
def scatter_slots(cache: Spec, rows: Spec, slots: Spec) -> Spec:
    """A copy of `cache` with `rows` where `gather_slots` reads. A negative slot is skipped.

    Of rows with one slot, the last wins.
    """
    return _scattered(cache, rows, _slotted_shape(cache, slots), "set")


@primitive(work=lambda table, weights, ids, *, out: ids.size * table.shape[1])
def embedding_bag(table: Spec, weights: Spec, ids: Spec) -> Spec:
    """For each row of `ids`, the weighted sum of the rows of `table` that it names.

    A negative id is skipped. For a 16-bit table, the weights and the sums are float32.
    """
    require_dtype("table", table, dtypes.FLOATING)
    require_rank("table", table, 2, 2)
    require_dtype("weights", weights, frozenset({dtypes.accumulator(table.dtype)}))
    require_dtype("ids", ids, frozenset({dtypes.int64}))
    require_rank("ids", ids, 2, 2)
    require_shape("weights", weights, ids.shape)
    if not table.shape[0] and 0 not in ids.shape:
        raise ValueError(f"table has shape {table.shape}; expected at least one row")
    return Spec(weights.dtype, (ids.shape[0], table.shape[1]))


@primitive(work=one_pass)
def flat_nonzero(mask: Spec, *, count: int) -> Spec:
    """The row-major positions of the first `count` true elements, then zeros if there are fewer.

    The caller reads the count first, so that no primitive's shape depends on its data.
    """
    require_dtype("mask", mask, dtypes.BOOLEAN)
    return Spec(dtypes.int64, (count,))
