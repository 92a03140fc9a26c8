"""`x[key]` and `x[key] = value`, by NumPy's rules."""

import operator
from typing import Any, NamedTuple

import numpy as np

from opwire import prims
from opwire.array_api.catalog import BAD_ARGUMENT, api, name_error
from opwire.array_api.dispatch import bind, copy_into, writing
from opwire.array_api.promotion import cast, scalar, tensor
from opwire.array_api.tensor import Tensor, TensorLike, tensor_method
from opwire.array_api.traced_numbers import TracedInt, note_pick
from opwire.array_api.views import broadcast_to, moveaxis, reshape, restrided
from opwire.array_api.writes import assign, fitted
from opwire.prims import dtypes
from opwire.prims.core import broadcast_shapes, require_rank
from opwire.prims.layout import Shape, memory_order

__all__ = ["nonzero"]


class Selection(NamedTuple):
    """What a key picks: a view, and the tensors that index its axes from `axis` on, if any."""

    view: Tensor
    indices: list[Tensor]
    axis: int

    @property
    def shape(self) -> Shape:
        picked = broadcast_shapes(*(index.shape for index in self.indices))
        after = self.view.shape[self.axis + len(self.indices) :]
        return (*self.view.shape[: self.axis], *picked, *after)


@tensor_method("__getitem__")
def getitem(x: Tensor, key: Any) -> Tensor:
    try:
        view, indices, axis = select(x, key)
        if not indices:
            return view
        note_pick(key, x, picked := bind(prims.gather, view, *indices, axis=axis))
        return picked
    except BAD_ARGUMENT as error:
        name_error(error, "Tensor[key]")
        raise


@tensor_method("__setitem__")
def setitem(x: Tensor, key: Any, value: TensorLike) -> None:
    try:
        if _is_mask(key) and key.ndim and key.shape == x.shape[: key.ndim] and np.ndim(value) == 0:
            # One value under a mask needs no positions, and so no wait for their count.
            mask = reshape(tensor(key, x), key.shape + (1,) * (x.ndim - key.ndim))
            filler = fitted(value, x, ())
            with writing(x):
                copy_into([x], [bind(prims.where, mask, filler, x)])
            return
        view, indices, axis = selection = select(x, key)
        if not indices:
            assign(view, value)
            return
        updates = fitted(value, x, selection.shape)
        # A result that lies as its target does can be written in place.
        attrs = {"axis": axis, "mode": "set", "order": memory_order(view.layout)}
        with writing(view):
            copy_into([view], [bind(prims.scatter, view, updates, *indices, **attrs)])
    except BAD_ARGUMENT as error:
        name_error(error, "Tensor[key] = value")
        raise


def select(x: Tensor, key: Any) -> Selection:
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    shape: list[int] = []
    strides: list[int] = []
    indices: dict[int, Tensor] = {}
    # Where in the key the arrays and integers are, and where the first falls in the view.
    advanced: list[int] = []
    first_place = shift = axis = 0
    spare = x.ndim - sum(map(_axes_used, items))
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"key has too many parts for shape {x.shape}, or more than one `...`")
    for position, item in enumerate(items):
        used = spare if item is ... else _axes_used(item)
        extents, steps = x.shape[axis : axis + used], x.strides[axis : axis + used]
        if isinstance(item, slice):
            picked = range(extents[0])[item]
            shift += picked.start * steps[0]
            extents, steps = (len(picked),), (steps[0] * (picked.step if len(picked) > 1 else 1),)
        elif item is None:
            extents, steps = (1,), (0,)
        elif item is not ...:
            first_place = first_place if advanced else len(shape)
            advanced.append(position)
            index = item.as_index(extents[0]) if type(item) is TracedInt else item
            if isinstance(index, int):
                _require_in_range(index, index, axis, extents[0])
                shift += index % extents[0] * steps[0]
                extents = steps = ()
            else:
                indices.update(enumerate(_index_tensors(index, x, axis), len(shape)))
                extents, steps = extents or (1,), steps or (0,)
        shape += extents
        strides += steps
        axis += used
    view = restrided(x, [*shape, *x.shape[axis:]], [*strides, *x.strides[axis:]], shift)
    if not indices:
        return Selection(view, [], 0)
    try:
        broadcast_shapes(*(index.shape for index in indices.values()))
    except ValueError as error:
        raise IndexError(f"the index arrays' {error}") from None
    if advanced[-1] - advanced[0] >= len(advanced):  # apart in the key, so their axes go first
        view, first_place = moveaxis(view, list(indices), range(len(indices))), 0
    return Selection(view, list(indices.values()), first_place)


@api()
def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """For each axis, the coordinates of the elements that are not zero. Waits for their count."""
    mask = cast(tensor(x), dtypes.bool_)
    require_rank("x", mask.layout.spec, 1)
    positions = bind(prims.flat_nonzero, mask, count=int(mask.sum()))
    coordinates = []
    for extent in mask.shape[:0:-1]:
        outer = positions // max(extent, 1)
        coordinates.append(positions - outer * extent)  # far quicker than a remainder
        positions = outer
    return (positions, *reversed(coordinates))


def checked_indices(indices: TensorLike, x: Tensor, axis: int) -> Tensor:
    """An argument that lists positions along `axis` of `x`, as an integer tensor."""
    item = _item(indices)
    if isinstance(item, int):
        item = np.array(item)
    if not _is_array(item) or _is_mask(item):
        raise TypeError("indices is not an integer tensor; expected one, or a list of integers")
    return _index_tensors(item, x, axis)[0]


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray)


def _is_mask(item: Any) -> bool:
    return _is_array(item) and item.dtype == dtypes.bool_


def _item(item: Any) -> Any:
    """One part of a key as None, `...`, a slice, an int, or an integer or boolean array."""
    if item is None or item is ... or type(item) in (slice, int, TracedInt):
        return item
    if isinstance(item, np.integer):
        return operator.index(item)
    if isinstance(item, list | tuple) and any(isinstance(part, Tensor) for part in item):
        item = tensor(item)
    array = item if isinstance(item, Tensor) else np.asarray(item)
    if isinstance(item, list | tuple | range) and not array.size:
        return np.zeros(array.shape, np.int64)
    if array.dtype.kind in "iub":
        return array
    if not _is_array(item) and hasattr(item, "__index__"):
        return operator.index(item)
    raise IndexError(
        f"an index has {array.dtype} elements; "
        "expected integers, booleans, arrays of either, slices, `...` or None"
    )


def _axes_used(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return int(item.ndim) if _is_mask(item) else 1


def _index_tensors(item: Any, x: Tensor, axis: int) -> list[Tensor]:
    """An integer tensor for each axis that an array in a key covers."""
    if not _is_mask(item):
        if isinstance(item, np.ndarray) and item.size:
            _require_in_range(int(item.min()), int(item.max()), axis, x.shape[axis])
        return [tensor(item, x)]
    if not item.ndim:  # adds an axis, and keeps or drops its one element
        return [broadcast_to(scalar(0, dtypes.int64), int(bool(item)))]
    expected = x.shape[axis : axis + item.ndim]
    if any(got not in (0, extent) for got, extent in zip(item.shape, expected, strict=True)):
        raise IndexError(f"the mask has shape {item.shape}; expected {expected}")
    if isinstance(item, Tensor):
        return list(nonzero(item))
    return [tensor(coordinates, x) for coordinates in item.nonzero()]


def _require_in_range(lowest: int, highest: int, axis: int, extent: int) -> None:
    if lowest < -extent or highest >= extent:
        expected = f"expected {-extent} to {extent - 1}" if extent else "it is empty"
        raise IndexError(
            f"index {lowest if lowest < -extent else highest} is out of range "
            f"for axis {axis} of size {extent}; {expected}"
        )
