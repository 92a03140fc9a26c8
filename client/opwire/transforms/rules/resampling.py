from typing import Any

from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor
from opwire.prims.layout import Shape, Spec
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.families import Tangents, linear
from opwire.transforms.rules.window import by_sample

for _primitive in (prims.resample, prims.resample_transpose):
    linear(_primitive)
    by_sample(_primitive)


@transpose_rule(prims.resample)
def _resample_transpose(cotangent: Tensor, x: Spec, *, extents: Shape, **attrs: Any) -> Tangents:
    return [bind(prims.resample_transpose, cotangent, extents=x.shape[2:], **attrs)]


@transpose_rule(prims.resample_transpose)
def _resample_transpose_transpose(
    cotangent: Tensor, y: Spec, *, extents: Shape, **attrs: Any
) -> Tangents:
    return [bind(prims.resample, cotangent, extents=y.shape[2:], **attrs)]
