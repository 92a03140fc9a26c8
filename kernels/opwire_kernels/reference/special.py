from typing import Any

import numpy as np
from scipy import special

from opwire import prims
from opwire.prims import dtypes
from opwire_kernels.arrays import Array
from opwire_kernels.reference.elementwise import wide_kernel
from opwire_kernels.table import REFERENCE


def _trigamma(x: Array) -> Any:
    # SciPy would count up from a negative x in steps of one.
    x = x.astype(np.float64)
    series = special.zeta(2, np.where(x < 0, 1 - x, x))
    return np.where(x < 0, (np.pi / np.sin(np.pi * (x - np.round(x)))) ** 2 - series, series)


def _erfinv(x: Array) -> Any:
    # SciPy throws and catches a C++ exception for each value out of range.
    return special.erfinv(np.where(abs(x) > 1, np.nan, x))


for _primitive in prims.BESSEL:
    wide_kernel(_primitive, getattr(special, _primitive.name.removeprefix("bessel_")), copies=2)
wide_kernel(prims.lgamma, special.gammaln, copies=3)
wide_kernel(prims.trigamma, _trigamma, copies=10)
wide_kernel(prims.erfinv, _erfinv, copies=3)
wide_kernel(prims.zeta, special.zeta, copies=3)
wide_kernel(prims.betainc, special.betainc)

# Any other elementwise primitive of floats that has the name of a SciPy ufunc is that ufunc.
for _primitive, _accepted in prims.ELEMENTWISE.items():
    _ufunc = getattr(special, _primitive.name, None)
    if (
        _accepted == dtypes.FLOATING
        and _primitive not in REFERENCE
        and isinstance(_ufunc, np.ufunc)
    ):
        wide_kernel(_primitive, _ufunc, copies=3)
