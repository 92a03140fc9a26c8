"""Bessel functions, the families of the gamma and error functions, and bit counts."""

from opwire.prims import dtypes
from opwire.prims.core import Kind, broadcast_shapes, primitive, require_dtype, require_same_dtype
from opwire.prims.elementwise import binary, unary
from opwire.prims.layout import Spec

# The suffix is the kind and the order. A final "e" scales away the exponential growth or decay.
BESSEL = tuple(
    unary(f"bessel_{suffix}", dtypes.FLOATING, in_place=True)
    for suffix in ("i0", "i0e", "i1", "i1e", "j0", "j1", "k0", "k0e", "k1", "k1e", "y0", "y1")
)
bitwise_count = unary("bitwise_count", dtypes.UNSIGNED, lambda _: dtypes.uint8, in_place=True)


lgamma = unary("lgamma", dtypes.FLOATING, in_place=True)
digamma = unary("digamma", dtypes.FLOATING, in_place=True)
# The derivative of `digamma`.
trigamma = unary("trigamma", dtypes.FLOATING, in_place=True)
erfinv = unary("erfinv", dtypes.FLOATING, in_place=True)
# exp(x²) · erfc(x)
erfcx = unary("erfcx", dtypes.FLOATING, in_place=True)
# The standard normal distribution's quantile.
ndtri = unary("ndtri", dtypes.FLOATING, in_place=True)
# Hurwitz's: the sum of (x2 + k) ** -x1 over k from 0.
zeta = binary("zeta", dtypes.FLOATING, in_place=True)
# The regularised incomplete gamma function of shape x1, from 0 to x2, and from x2 on.
gammainc = binary("gammainc", dtypes.FLOATING, in_place=True)
gammaincc = binary("gammaincc", dtypes.FLOATING, in_place=True)


@primitive(kind=Kind.ELEMENTWISE)
def betainc(a: Spec, b: Spec, x: Spec) -> Spec:
    """The regularised incomplete beta function, from 0 to `x`."""
    require_same_dtype(a=a, b=b, x=x)
    require_dtype("x", x, dtypes.FLOATING)
    return Spec(x.dtype, broadcast_shapes(a.shape, b.shape, x.shape))
