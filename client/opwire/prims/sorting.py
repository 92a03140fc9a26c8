"""Primitives that order elements. NaN counts as the largest value, and equal to itself."""

from typing import Literal, TypeAlias

from opwire.prims import dtypes
from opwire.prims.core import (
    Kind,
    primitive,
    require_axes,
    require_dtype,
    require_rank,
    require_same_dtype,
)
from opwire.prims.layout import Spec
from opwire.prims.work import n_log_n

Side: TypeAlias = Literal["left", "right"]


@primitive(kind=Kind.ALONG_AXIS, work=n_log_n)
def sort(x: Spec, *, axis: int, descending: bool) -> Spec:
    """The elements in order along `axis`."""
    require_dtype("x", x, dtypes.ORDERED)
    require_axes(x, axis)
    return x


def _positions(x: Spec, axis: int, count: int) -> Spec:
    require_dtype("x", x, dtypes.ORDERED)
    require_axes(x, axis)
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"count is {count}; expected 0 to {x.shape[axis]}")
    return Spec(dtypes.int64, (*x.shape[:axis], count, *x.shape[axis + 1 :]))


@primitive(kind=Kind.ALONG_AXIS, work=n_log_n)
def argsort(x: Spec, *, axis: int, descending: bool, count: int) -> Spec:
    """The positions of the first `count` elements in order. Of equals, the earlier goes first."""
    return _positions(x, axis, count)


@primitive(kind=Kind.ALONG_AXIS, work=lambda x, **_: n_log_n(x, out=x))
def top_k(x: Spec, *, axis: int, descending: bool, count: int) -> tuple[Spec, Spec]:
    """The elements that `argsort` finds, and their positions."""
    positions = _positions(x, axis, count)
    return Spec(x.dtype, positions.shape), positions


@primitive(work=n_log_n)
def searchsorted(x1: Spec, x2: Spec, *, side: Side) -> Spec:
    """Where each element of a row of `x2` would go in the same row of `x1`, which ascends."""
    require_same_dtype(x1=x1, x2=x2)
    require_dtype("x1", x1, dtypes.ORDERED)
    require_rank("x1", x1, 1)
    if x2.ndim != x1.ndim or x2.shape[:-1] != x1.shape[:-1]:
        raise ValueError(f"x2 has shape {x2.shape}; expected {x1.shape} on every axis but the last")
    return Spec(dtypes.int64, x2.shape)
