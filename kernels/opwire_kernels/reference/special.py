from functools import partial

import numpy as np
from scipy import special

from opwire import prims
from opwire.prims import dtypes
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.reference.elementwise import PLAIN_UFUNCS
from opwire_kernels.table import kernel, wide_copies


def _bessel(function: np.ufunc, x: Array, *, out: Array) -> None:
    store(out, function(widened(x)))


for _primitive in prims.BESSEL:
    _function = getattr(special, _primitive.name.removeprefix("bessel_"))
    kernel(_primitive, temporaries=wide_copies(2))(partial(_bessel, _function))
    PLAIN_UFUNCS[_primitive] = (_function, dtypes.FLOATING)


@kernel(prims.running_extreme, temporaries=wide_copies(3))
def running_extreme(x: Array, *, out: Array, axis: int, largest: bool) -> None:
    x = widened(x)
    leads = (x == (np.maximum if largest else np.minimum).accumulate(x, axis)) | (x != x)
    positions = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
    np.maximum.accumulate(leads * positions, axis, out=out)
