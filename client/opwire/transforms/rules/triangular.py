import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor
from opwire.prims.layout import Spec
from opwire.transforms.forward import jvp_rule
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.families import Tangents, broadcasting, total, unbroadcast

broadcasting(prims.solve_triangular)


@jvp_rule(prims.solve_triangular)
def _jvp(
    tangents: Tangents, x1: Tensor, _: Tensor, *, out: Tensor, upper: bool, unit: bool
) -> Tensor:
    dx1, change = tangents
    if dx1 is not None:
        read = xp.triu(dx1, k=int(unit)) if upper else xp.tril(dx1, k=-unit)
        change = total(change, read @ -out)
    assert change is not None
    return bind(prims.solve_triangular, x1, change, upper=upper, unit=unit)


@transpose_rule(prims.solve_triangular)
def _transpose(cotangent: Tensor, x1: Tensor, x2: Spec, *, upper: bool, unit: bool) -> Tangents:
    pulled = bind(prims.solve_triangular, x1.mT, cotangent, upper=not upper, unit=unit)
    return [None, unbroadcast(pulled, x2.shape)]
