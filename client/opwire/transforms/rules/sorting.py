import opwire.array_api as xp
from opwire import prims
from opwire.array_api.tensor import Tensor
from opwire.transforms.forward import jvp_rule
from opwire.transforms.rules.families import Tangents, along_axes, or_zero

for _primitive in (prims.sort, prims.argsort, prims.searchsorted):
    along_axes(_primitive)


@jvp_rule(prims.sort)
def _sort_jvp(tangents: Tangents, x: Tensor, *, out: Tensor, axis: int, descending: bool) -> Tensor:
    order = xp.argsort(x, axis, descending=descending)
    return xp.take_along_axis(or_zero(tangents[0], x), order, axis)
