"""The gamma function's family, and the error function's."""

from opwire.prims import dtypes
from opwire.prims.elementwise import binary, unary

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
