from functools import partial

import numpy as np
from scipy import special

from opwire import prims
from opwire.prims import dtypes
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.reference.elementwise import PLAIN_UFUNCS
from opwire_kernels.table import kernel, wide_copies


def _apply(function: np.ufunc, *inputs: Array, out: Array) -> None:
    store(out, function(*map(widened, inputs)))


for _primitive, _function in {
    prims.lgamma: special.gammaln,
    prims.digamma: special.digamma,
    prims.erfinv: special.erfinv,
    prims.erfcx: special.erfcx,
    prims.ndtri: special.ndtri,
    prims.zeta: special.zeta,
}.items():
    kernel(_primitive, temporaries=wide_copies(3))(partial(_apply, _function))  # type: ignore[arg-type]
    if isinstance(_function, np.ufunc):
        PLAIN_UFUNCS[_primitive] = (_function, dtypes.FLOATING)
