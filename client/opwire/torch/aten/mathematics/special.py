"""Special functions."""

import math
from functools import partial

from opwire import prims
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch.aten.operands import common_dtype, pointwise
from opwire.torch.aten.table import lowering

_BESSEL = {primitive.name.removeprefix("bessel_"): primitive for primitive in prims.BESSEL}

for _names, _primitive in {
    "lgamma": prims.lgamma,
    "digamma": prims.digamma,
    "erfinv": prims.erfinv,
    "special_erfcx": prims.erfcx,
    "special_ndtri": prims.ndtri,
    "igamma": prims.gammainc,
    "igammac": prims.gammaincc,
    "special_zeta": prims.zeta,
    "i0 special_modified_bessel_i0": _BESSEL["i0"],
    "special_i1 special_modified_bessel_i1": _BESSEL["i1"],
    **{f"special_{kind}": _BESSEL[kind] for kind in ("i0e", "i1e")},
    **{f"special_bessel_{kind}": _BESSEL[kind] for kind in ("j0", "j1", "y0", "y1")},
    **{f"special_modified_bessel_{kind}": _BESSEL[kind] for kind in ("k0", "k1")},
    **{f"special_scaled_modified_bessel_{kind}": _BESSEL[f"{kind}e"] for kind in ("k0", "k1")},
}.items():
    lowering(_names)(partial(pointwise, _primitive, inexact=True))


@lowering("polygamma")
def _polygamma(order: int, x: Tensor) -> Tensor:
    if order in (0, 1):
        return pointwise(prims.trigamma if order else prims.digamma, x, inexact=True)
    series = pointwise(prims.zeta, order + 1, cast(x, dtypes.float64))
    return cast(
        series * float((-1) ** (order + 1) * math.factorial(order)), common_dtype(x, inexact=True)
    )
