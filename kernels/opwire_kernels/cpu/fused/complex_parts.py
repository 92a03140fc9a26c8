"""Runs complex calls that treat the two parts alike as calls on real numbers."""

from functools import partial

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.layout import MAX_RANK, Layout, Shape, strided
from opwire_kernels.cpu.fused.elementwise import plan_alone
from opwire_kernels.cpu.fused.reduction import REDUCTIONS
from opwire_kernels.table import Plan, Planner


def _in_parts(x: Layout) -> Layout:
    """The same bytes, with a last axis for the parts. A launch takes only an array's address."""
    strides = (*(2 * stride for stride in x.strides), 1)
    return strided(dtypes.real_part(x.dtype), (*x.shape, 2), strides)


def _negative(x: Layout, *, out: Layout) -> Plan | None:
    if x.dtype not in dtypes.COMPLEX or x.strides != out.strides or x.ndim == MAX_RANK:
        return None
    return plan_alone(prims.negative, _in_parts(x), out=_in_parts(out))


def _total(primitive: Primitive, x: Layout, *, out: Layout, axes: Shape) -> Plan | None:
    if x.dtype not in dtypes.COMPLEX or x.ndim == MAX_RANK:
        return None
    return REDUCTIONS[primitive](_in_parts(x), out=_in_parts(out), axes=axes)


PLANNERS: dict[Primitive, Planner] = {
    prims.negative: _negative,
    **{total: partial(_total, total) for total in (prims.reduce_sum, prims.reduce_mean)},
}
