"""Bessel functions, the families of the gamma and error functions, and bit counts."""

from opwire.prims import dtypes
from opwire.prims.elementwise import binary, unary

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
