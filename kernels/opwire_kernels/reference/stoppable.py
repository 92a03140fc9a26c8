"""NumPy's calls that may be long, cut so that a kernel can stop between the pieces.

An ordinary call is made whole. The cuts depend on shapes and dtypes alone.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from opwire.prims.layout import Shape
from opwire_kernels.arrays import Array
from opwire_kernels.cancellation import check

# What takes one core a fifth of a second or less: multiply-adds by BLAS, for each byte of an
# element; turns of NumPy's own loops; elements to sort.
_MOST_PRODUCTS, _MOST_TURNS, _MOST_SORTED = 2**35, 2**26, 2**24
# Terms are cut only for a result of up to this side, since each cut needs room for one more.
_SMALL_SIDE = 1024
_SMALL_RESULT = 2**14

Item = TypeVar("Item")


def checked(items: Iterable[Item]) -> Iterator[Item]:
    for item in items:
        check()
        yield item


def _halves(x: Array, axis: int) -> list[Array]:
    """One that is broadcast along `axis`, which counts from the end, is in both."""
    if x.ndim < -axis or x.shape[axis] == 1:
        return [x, x]
    return np.split(x, [x.shape[axis] // 2], axis)


def _most_products(dtype: np.dtype[Any]) -> int:
    return _MOST_PRODUCTS // dtype.itemsize if dtype.kind in "fc" else _MOST_TURNS


def _multiply_in_pieces(x1: Array, x2: Array, out: Array) -> None:
    check()
    (rows, columns), depth = out.shape[-2:], x1.shape[-1]
    # BLAS is no quicker for a side that does not fill its vectors.
    each = max(rows, 16) * max(columns, 16) if out.dtype.kind in "fc" else rows * columns
    work, most = math.prod(out.shape[:-2]) * each * depth, _most_products(out.dtype)
    stacked = [axis for axis in range(-out.ndim, -2) if out.shape[axis] > 1]
    if work <= most:
        np.matmul(x1, x2, out=out)
    elif stacked or max(rows, columns) > _SMALL_SIDE:
        axis = stacked[0] if stacked else -2 if rows >= columns else -1
        lefts = [x1, x1] if axis == -1 else _halves(x1, axis)
        rights = [x2, x2] if axis == -2 else _halves(x2, axis)
        for parts in zip(lefts, rights, _halves(out, axis), strict=True):
            _multiply_in_pieces(*parts)
    else:
        step = max(most // each, 1)
        np.matmul(x1[..., :step], x2[..., :step, :], out=out)
        for start in checked(range(step, depth, step)):
            out += x1[..., start : start + step] @ x2[..., start : start + step, :]


def matrix_product(x1: Array, x2: Array, out: Array | None = None) -> Array:
    """`x1 @ x2`, for operands of one dtype and two or more axes."""
    if x1.size * x2.size <= _MOST_TURNS:
        return np.matmul(x1, x2, out=out)
    if out is None:
        stack = np.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
        out = np.empty((*stack, x1.shape[-2], x2.shape[-1]), np.result_type(x1, x2))
    _multiply_in_pieces(x1, x2, out)
    return out


def reduced(
    ufunc: np.ufunc, x: Array, axes: Shape, dtype: Any = None, out: Array | None = None
) -> Array:
    """`ufunc.reduce` with `keepdims`. A broadcast `x` may be far larger than memory."""
    if x.size <= _MOST_TURNS:
        return ufunc.reduce(x, axes, dtype, out, keepdims=True)  # type: ignore[no-any-return]
    check()
    if out is None:
        out = np.empty(
            [1 if axis in axes else n for axis, n in enumerate(x.shape)], dtype or x.dtype
        )
    # Cutting one of `axes` needs room for a second result, so that waits until the result is small.
    shape = out.shape if out.size > _SMALL_RESULT else x.shape
    axis = shape.index(max(shape))
    first, second = _halves(x, axis - x.ndim)
    if axis in axes:
        reduced(ufunc, first, axes, dtype, out)
        ufunc(out, reduced(ufunc, second, axes, dtype, np.empty_like(out)), out=out)
    else:
        for half, result in zip((first, second), _halves(out, axis - x.ndim), strict=True):
            reduced(ufunc, half, axes, dtype, result)
    return out


def sort_rows(x: Array) -> None:
    """In place, along the last axis, and not stably."""
    check()
    if x.size <= _MOST_SORTED or not isinstance(x, np.ndarray):  # a GPU takes it whole
        x.sort()
        return
    axis = next(axis for axis in range(-x.ndim, 0) if x.shape[axis] > 1)
    if axis == -1:
        x.partition(x.shape[-1] // 2)
    for half in _halves(x, axis):
        sort_rows(half)
