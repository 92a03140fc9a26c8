import opwire.array_api as xp
from opwire import prims
from opwire.array_api.tensor import Tensor
from opwire.prims.layout import Spec
from opwire.transforms.forward import jvp_rule
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.families import Tangents, bilinear, broadcasting, total, unbroadcast

for _primitive in (*prims.ELEMENTWISE, prims.where):
    broadcasting(_primitive)

bilinear(prims.multiply)


@jvp_rule(prims.add)
def _add_jvp(tangents: Tangents, x1: Tensor, x2: Tensor, *, out: Tensor) -> Tensor:
    return xp.broadcast_to(total(*tangents), out.shape)  # type: ignore[arg-type]


@transpose_rule(prims.add)
def _add_transpose(cotangent: Tensor, *inputs: Spec | Tensor) -> Tangents:
    return [unbroadcast(cotangent, x.shape) if isinstance(x, Spec) else None for x in inputs]


@transpose_rule(prims.multiply)
def _multiply_transpose(cotangent: Tensor, x1: Spec | Tensor, x2: Spec | Tensor) -> Tangents:
    if isinstance(x1, Spec):
        return [unbroadcast(cotangent * x2, x1.shape), None]
    return [None, unbroadcast(x1 * cotangent, x2.shape)]
