"""Copies that layers put in an operand's way: to check its values, or to stop its gradient."""

from opwire.prims import dtypes
from opwire.prims.core import primitive, require_dtype
from opwire.prims.layout import Spec
from opwire.prims.work import one_pass


@primitive(work=one_pass)
def checked_ids(ids: Spec, *, count: int) -> Spec:
    """`ids` as int64. One outside 0 to `count` - 1 fails the call: none counts from the end."""
    require_dtype("ids", ids, dtypes.INTEGRAL)
    return Spec(dtypes.int64, ids.shape)


@primitive(work=one_pass)
def checked_probabilities(x: Spec) -> Spec:
    """A copy of `x`. A value outside 0 to 1 fails the call, and so does NaN."""
    require_dtype("x", x, dtypes.FLOATING)
    return x


@primitive(work=one_pass, takes_float8=True)
def frozen(x: Spec) -> Spec:
    """A copy of `x` that is a constant to every derivative."""
    return x
