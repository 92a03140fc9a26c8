import opwire.array_api as xp
from opwire import prims
from opwire.array_api.tensor import Tensor
from opwire.prims.layout import Shape, Spec
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.families import Tangents, along_axes, linear

linear(prims.reduce_sum)
along_axes(prims.reduce_sum)


@transpose_rule(prims.reduce_sum)
def _sum_transpose(cotangent: Tensor, x: Spec, *, axes: Shape) -> Tangents:
    return [xp.broadcast_to(cotangent, x.shape)]
