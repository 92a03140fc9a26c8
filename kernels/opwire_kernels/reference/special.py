from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.reference.elementwise import PLAIN_UFUNCS
from opwire_kernels.table import REFERENCE, kernel, wide_copies


def _apply(function: Callable[..., Array], *inputs: Array, out: Array) -> None:
    store(out, function(*map(widened, inputs)))


for _primitive in prims.BESSEL:
    _function = getattr(special, _primitive.name.removeprefix("bessel_"))
    kernel(_primitive, temporaries=wide_copies(2))(partial(_apply, _function))
    PLAIN_UFUNCS[_primitive] = (_function, dtypes.FLOATING)


def _trigamma(x: Array) -> Any:
    # SciPy would count up from a negative x in steps of one.
    x = x.astype(np.float64)
    series = special.zeta(2, np.where(x < 0, 1 - x, x))
    return np.where(x < 0, (np.pi / np.sin(np.pi * (x - np.round(x)))) ** 2 - series, series)


def _erfinv(x: Array) -> Any:
    # SciPy throws and catches a C++ exception for each value out of range.
    return special.erfinv(np.where(abs(x) > 1, np.nan, x))


_FUNCTIONS: dict[Primitive, Callable[..., Array]] = {
    # An elementwise primitive of floats that has the name of a SciPy ufunc is that ufunc.
    **{
        primitive: getattr(special, primitive.name)
        for primitive, accepted in prims.ELEMENTWISE.items()
        if accepted == dtypes.FLOATING
        and primitive not in REFERENCE
        and isinstance(getattr(special, primitive.name, None), np.ufunc)
    },
    prims.lgamma: special.gammaln,
    prims.trigamma: _trigamma,
    prims.erfinv: _erfinv,
    prims.zeta: special.zeta,
}
for _primitive, _function in _FUNCTIONS.items():
    kernel(_primitive, temporaries=wide_copies(10 if _function is _trigamma else 3))(
        partial(_apply, _function)
    )
    if isinstance(_function, np.ufunc):
        PLAIN_UFUNCS[_primitive] = (_function, dtypes.FLOATING)

kernel(prims.betainc, temporaries=wide_copies(4))(partial(_apply, special.betainc))
