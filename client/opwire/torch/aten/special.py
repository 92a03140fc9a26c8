"""Special functions."""

from functools import partial

from opwire import prims
from opwire.torch.aten.operands import pointwise
from opwire.torch.aten.table import lowering

_BESSEL = {primitive.name.removeprefix("bessel_"): primitive for primitive in prims.BESSEL}

for _names, _primitive in {
    "i0 special_modified_bessel_i0": _BESSEL["i0"],
    "special_i1 special_modified_bessel_i1": _BESSEL["i1"],
    **{f"special_{kind}": _BESSEL[kind] for kind in ("i0e", "i1e")},
    **{f"special_bessel_{kind}": _BESSEL[kind] for kind in ("j0", "j1", "y0", "y1")},
    **{f"special_modified_bessel_{kind}": _BESSEL[kind] for kind in ("k0", "k1")},
    **{f"special_scaled_modified_bessel_{kind}": _BESSEL[f"{kind}e"] for kind in ("k0", "k1")},
}.items():
    lowering(_names)(partial(pointwise, _primitive, inexact=True))
