"""Reductions and running totals. A reduced axis stays in the result, with extent 1."""

from typing import Any

from opwire.prims import dtypes
from opwire.prims.core import Kind, Primitive, primitive, require_axes, require_dtype
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape, Spec
from opwire.prims.work import one_pass


def reduced_shape(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))


def _require_elements(x: Spec, axes: Shape) -> None:
    for axis in axes:
        if x.shape[axis] == 0:
            raise ValueError(f"axis {axis} of shape {x.shape} is empty; expected an element")


def _reduction(
    name: str, accepted: frozenset[DType], *, has_identity: bool = True, **traits: Any
) -> Primitive:
    def rule(x: Spec, *, axes: Shape) -> Spec:
        require_dtype("x", x, accepted)
        require_axes(x, *axes)
        if not has_identity:
            _require_elements(x, axes)
        return Spec(x.dtype, reduced_shape(x.shape, axes))

    return Primitive(name, rule, kind=Kind.REDUCTION, **traits)


def _position_of_extreme(x: Spec, *, axis: int) -> Spec:
    """The first position along `axis` that holds the extreme. NaN beats every number."""
    require_dtype("x", x, dtypes.ORDERED)
    require_axes(x, axis)
    _require_elements(x, (axis,))
    return Spec(dtypes.int64, reduced_shape(x.shape, (axis,)))


reduce_sum = _reduction("reduce_sum", dtypes.NUMERIC, fuses=True, memory_format="any")
reduce_mean = _reduction("reduce_mean", dtypes.INEXACT, fuses=True, memory_format="any")
reduce_prod = _reduction("reduce_prod", dtypes.NUMERIC)
reduce_max = _reduction(
    "reduce_max", dtypes.ORDERED, has_identity=False, fuses=True, memory_format="any"
)
reduce_min = _reduction("reduce_min", dtypes.ORDERED, has_identity=False, fuses=True)
reduce_all = _reduction("reduce_all", dtypes.BOOLEAN)
reduce_any = _reduction("reduce_any", dtypes.BOOLEAN)
argmax = Primitive("argmax", _position_of_extreme, kind=Kind.REDUCTION)
argmin = Primitive("argmin", _position_of_extreme, kind=Kind.REDUCTION)


def _running_total(x: Spec, *, axis: int) -> Spec:
    require_dtype("x", x, dtypes.NUMERIC)
    require_axes(x, axis)
    return x


cumulative_sum = Primitive("cumulative_sum", _running_total, kind=Kind.ALONG_AXIS, work=one_pass)
cumulative_prod = Primitive("cumulative_prod", _running_total, kind=Kind.ALONG_AXIS, work=one_pass)


@primitive(kind=Kind.ALONG_AXIS, work=one_pass)
def running_extreme(x: Spec, *, axis: int, largest: bool) -> Spec:
    """Where along `axis` the largest or smallest element so far was last seen. NaN beats all."""
    require_dtype("x", x, dtypes.REAL)
    require_axes(x, axis)
    return Spec(dtypes.int64, x.shape)
