"""Gathers, scatters, segments, and the functions that update their first argument."""

import numpy as np

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import at_least, integers, require_choice, wrap_axis
from opwire.array_api.dispatch import bind, copy_into, writing
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.elementwise import divide
from opwire.mindspore.functions.promotion import single, stored
from opwire.mindspore.functions.registry import (
    Floats,
    Integers,
    Ints,
    Numbers,
    Operand,
    Reals,
    operator,
    publish,
    require_ndim,
)
from opwire.prims import dtypes
from opwire.prims.core import require_rank, require_shape

# How each family's members combine an update with what is there.
_VERBS = {
    "update": "assigned",
    "add": "added",
    "sub": "subtracted",
    "mul": "multiplied in",
    "div": "divided out",
    "min": "kept where smaller",
    "max": "kept where larger",
}


def _from_zero(indices: Tensor, extent: int) -> Tensor:
    """`indices`, of which none may count from the end."""
    return bind(prims.checked_ids, indices, count=extent)


def _rows(x: Tensor, indices: Tensor, axis: int = 0) -> list[Tensor]:
    return [_from_zero(indices, x.shape[wrap_axis(axis, x.shape)])]


def _coordinates(x: Tensor, indices: Tensor) -> list[Tensor]:
    """The last axis of `indices`, as an index for each of the first axes of `x`."""
    if not indices.ndim or not 0 < indices.shape[-1] <= x.ndim:
        raise ValueError(f"indices has shape {indices.shape}; expected it to end in 1 to {x.ndim}")
    return list(map(_from_zero, xp.unstack(indices, -1), x.shape))


def _divided(x: Tensor, key: list[Tensor], updates: Tensor) -> Tensor:
    """Divide once, by the product of each element's divisors."""

    def product(dtype: dtypes.DType) -> Tensor:
        return _combined(
            xp.broadcast_to(scalar(1, dtype), x.shape), key, cast(updates, dtype), "mul"
        )

    if x.dtype not in dtypes.INTEGRAL:
        return cast(x / product(dtypes.promote_types(x.dtype, dtypes.float64)), x.dtype)
    # A product past the dtype's range would wrap. The quotient is then 0 or ±1.
    limits, size = np.iinfo(x.dtype), product(dtypes.float64)
    exact = xp.abs(size) < float(limits.max + 1)
    return xp.where(exact, divide(x, product(x.dtype)), cast(xp.where(exact, 0, x / size), x.dtype))


def _combined(x: Tensor, key: list[Tensor], updates: Tensor, how: str, axis: int = 0) -> Tensor:
    updates = stored("updates", updates, x)
    if how == "div":
        return _divided(x, key, updates)
    if how == "sub":
        updates, how = -updates, "add"
    if how == "mul" and updates.buffer.traced is not None:
        x = x.copy()  # the gradient keeps it, and it may be about to be overwritten
    mode = "set" if how == "update" else how
    return bind(prims.scatter, x, updates, *key, axis=axis, mode=mode)


def _in_place(x: Tensor, key: list[Tensor], updates: Tensor, how: str, axis: int = 0) -> Tensor:
    with writing(x):
        copy_into([x], [_combined(x, key, updates, how, axis)])
    return x


def _publish_scatters(how: str, verb: str) -> None:
    def copying(input_x: Tensor, indices: Integers, updates: Tensor) -> Tensor:
        return _combined(input_x, _coordinates(input_x, indices), updates, how)

    def by_coordinates(
        input_x: Tensor, indices: Integers, updates: Tensor, use_locking: bool = False
    ) -> Tensor:
        return _in_place(input_x, _coordinates(input_x, indices), updates, how)

    def by_rows(input_x: Tensor, indices: Integers, updates: Tensor) -> Tensor:
        return _in_place(input_x, _rows(input_x, indices), updates, how)

    where = f"`updates` {verb} at the coordinates that the last axis of `indices` holds."
    publish(f"tensor_scatter_{how}", copying, f"A copy with {where}")
    publish(f"scatter_nd_{how}", by_coordinates, f"In place: {where}")
    publish(f"scatter_{how}", by_rows, f"In place: `updates` {verb} at the rows `indices`.")


def _publish_row_update(how: str) -> None:
    def function(x: Tensor, v: Tensor, indices: Ints) -> Tensor:
        rows, count = integers("indices", indices), len(x)
        if not all(0 <= row < count for row in rows):
            raise ValueError(f"indices is {indices}; expected 0 to {count - 1}")
        return _combined(x, [xp.asarray(rows, dtypes.int64, device=x.device)], v, how)

    publish(f"inplace_{how}", function, f"A copy of `x` with `v` {_VERBS[how]} at rows `indices`.")


def _publish_segments(name: str, how: str, empty: str) -> None:
    def function(x: Reals, segment_ids: Integers, num_segments: int) -> Tensor:
        require_shape("segment_ids", segment_ids.layout.spec, x.shape[: segment_ids.ndim or 1])
        count, limits = at_least(1, "num_segments", num_segments), _limits(x.dtype)
        start = {"add": 0, "mul": 1, "max": limits[0], "min": limits[1]}[how]
        shape = (count + 1, *x.shape[segment_ids.ndim :])
        # Rows with a negative id go to a spare segment.
        ids = xp.where(segment_ids < 0, count, _from_zero(xp.maximum(segment_ids, 0), count))
        return _combined(xp.broadcast_to(scalar(start, x.dtype), shape), [ids], x, how)[:count]

    summary = f"The {name} of the rows with each id, or {empty}. A negative id drops its row."
    publish(f"unsorted_segment_{name}", function, summary)


def _limits(dtype: dtypes.DType) -> tuple[float, float]:
    limits = xp.iinfo(dtype) if dtype in dtypes.INTEGRAL else xp.finfo(dtype)
    return limits.min, limits.max


for _how, _verb in _VERBS.items():
    _publish_scatters(_how, _verb)
for _how in ("update", "add", "sub"):
    _publish_row_update(_how)
_publish_segments("sum", "add", "0")
_publish_segments("prod", "mul", "1")
_publish_segments("max", "max", "the lowest finite value")
_publish_segments("min", "min", "the highest finite value")


@operator()
def sparse_segment_mean(x: Floats, indices: Integers, segment_ids: Integers) -> Tensor:
    """The mean of the rows `x[indices]` with each id, or 0. Waits for the highest id."""
    require_ndim("indices", indices, 1)
    require_shape("segment_ids", segment_ids.layout.spec, indices.shape)
    count = max(int(xp.max(segment_ids)) + 1, 0) if indices.size else 0
    rows, ids = wide(xp.take(x, _rows(x, indices)[0], 0)), _from_zero(segment_ids, count)
    sums = xp.scatter(
        xp.zeros((count, *x.shape[1:]), rows.dtype, device=x.device), ids, rows, mode="add"
    )
    sizes = xp.scatter(xp.zeros(count, dtypes.int64, device=x.device), ids, 1, mode="add")
    divisors = cast(xp.maximum(sizes, 1), rows.dtype).reshape(count, *[1] * (x.ndim - 1))
    return cast(sums / divisors, x.dtype)


@operator()
def gather(input_params: Tensor, input_indices: Integers, axis: int) -> Tensor:
    """The slices at `input_indices` along `axis`."""
    return xp.take(input_params, input_indices, axis)


def _corner(x: Tensor, indices: Tensor, axis: int) -> tuple[slice, ...]:
    """The part of `x` that is as large as `indices` on every axis but `axis`."""
    axis = wrap_axis(axis, x.shape)
    key = tuple(slice(None if a == axis else n) for a, n in enumerate(indices.shape))
    if indices.ndim != x.ndim or any((s.stop or 0) > n for s, n in zip(key, x.shape, strict=True)):
        raise ValueError(
            f"the indices have shape {indices.shape}; expected one within {x.shape} off axis {axis}"
        )
    return key


@operator("gather_d")
def gather_elements(x: Tensor, dim: int, index: Integers) -> Tensor:
    """From each lane along `dim`, the elements that the same lane of `index` names."""
    return xp.take_along_axis(x[_corner(x, index, dim)], index, dim)


@operator()
def tensor_scatter_elements(
    input_x: Tensor, indices: Integers, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    """A copy with `updates` assigned, or added, where `gather_elements` would read."""
    require_choice("reduction", reduction, ("none", "add"))
    _corner(input_x, indices, axis)
    key = [
        xp.arange(extent, device=input_x.device).reshape(extent, *[1] * (indices.ndim - 1 - a))
        for a, extent in enumerate(indices.shape)
    ]
    key[axis] = indices
    return _combined(input_x, key, updates, "add" if reduction == "add" else "update")


@operator()
def gather_nd(input_x: Tensor, indices: Integers) -> Tensor:
    """The slices at the coordinates that the last axis of `indices` holds."""
    return bind(prims.gather, input_x, *_coordinates(input_x, indices), axis=0)


@operator()
def scatter_nd(indices: Integers, updates: Numbers, shape: Ints) -> Tensor:
    """Zeros of `shape`, with `updates` added where `gather_nd` would read."""
    zeros = xp.broadcast_to(scalar(0, updates.dtype), shape)
    return _combined(zeros, _coordinates(zeros, indices), updates, "add")


@operator()
def index_add(
    x: Numbers,
    indices: Integers,
    y: Numbers,
    axis: int,
    use_lock: bool = True,
    check_index_bound: bool = True,
) -> Tensor:
    """In place: add `y` to the slices `indices` along `axis`. Indices are always checked."""
    require_ndim("indices", indices, 1)
    return _in_place(x, _rows(x, indices, axis), y, "add", wrap_axis(axis, x.shape))


@operator()
def index_fill(x: Tensor, dim: int, index: Integers, value: Operand) -> Tensor:
    """A copy with the slices `index` along `dim` set to `value`."""
    require_rank("index", index.layout.spec, 0, 1)
    return xp.scatter(x, index, single("value", value, x.dtype), dim)


def _assignable(variable: Tensor, value: Operand) -> Tensor:
    source = stored("value", value, variable)
    if source.size != 1 or variable.size != 1:
        require_shape("value", source.layout.spec, variable.shape)
    return source.reshape(variable.shape)


@operator()
def assign(variable: Tensor, value: Operand) -> Tensor:
    """In place: variable = value. The shapes must be equal."""
    copy_into([variable], [_assignable(variable, value)])
    return variable


@operator()
def assign_add(variable: Numbers, value: Operand) -> Tensor:
    """In place: variable += value. The shapes must be equal."""
    variable += _assignable(variable, value)
    return variable


@operator()
def assign_sub(variable: Numbers, value: Operand) -> Tensor:
    """In place: variable -= value. The shapes must be equal."""
    variable -= _assignable(variable, value)
    return variable
