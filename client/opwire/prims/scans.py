"""Primitives that keep a running total along an axis."""

from opwire.prims import dtypes
from opwire.prims.core import Kind, Primitive, require_axes, require_dtype
from opwire.prims.layout import Spec
from opwire.prims.work import one_pass


def _running_total(x: Spec, *, axis: int) -> Spec:
    require_dtype("x", x, dtypes.NUMERIC)
    require_axes(x, axis)
    return x


cumulative_sum = Primitive("cumulative_sum", _running_total, kind=Kind.ALONG_AXIS, work=one_pass)
cumulative_prod = Primitive("cumulative_prod", _running_total, kind=Kind.ALONG_AXIS, work=one_pass)
