"""The gamma function's family, and the error function's."""

from opwire.prims import dtypes
from opwire.prims.elementwise import _binary, _unary

lgamma = _unary("lgamma", dtypes.FLOATING)
digamma = _unary("digamma", dtypes.FLOATING)
# The derivative of `digamma`.
trigamma = _unary("trigamma", dtypes.FLOATING)
erfinv = _unary("erfinv", dtypes.FLOATING)
# exp(x²) · erfc(x)
erfcx = _unary("erfcx", dtypes.FLOATING)
# The standard normal distribution's quantile.
ndtri = _unary("ndtri", dtypes.FLOATING)
# Hurwitz's: the sum of (x2 + k) ** -x1 over k from 0.
zeta = _binary("zeta", dtypes.FLOATING)
