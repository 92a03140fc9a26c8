"""Bessel functions, bit counts and running extremes."""

from opwire.prims import dtypes
from opwire.prims.core import Kind, primitive, require_axes, require_dtype
from opwire.prims.elementwise import unary
from opwire.prims.layout import Spec
from opwire.prims.work import one_pass

# The suffix is the kind and the order. A final "e" scales away the exponential growth or decay.
BESSEL = tuple(
    unary(f"bessel_{suffix}", dtypes.FLOATING, in_place=True)
    for suffix in ("i0", "i0e", "i1", "i1e", "j0", "j1", "k0", "k0e", "k1", "k1e", "y0", "y1")
)
bitwise_count = unary("bitwise_count", dtypes.UNSIGNED, lambda _: dtypes.uint8, in_place=True)


@primitive(kind=Kind.ALONG_AXIS, work=one_pass)
def running_extreme(x: Spec, *, axis: int, largest: bool) -> Spec:
    """Where along `axis` the largest or smallest element so far was last seen. NaN beats all."""
    require_dtype("x", x, dtypes.REAL)
    require_axes(x, axis)
    return Spec(dtypes.int64, x.shape)
