from functools import partial
from typing import Any

from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor
from opwire.prims.core import Primitive
from opwire.prims.layout import Shape, Spec
from opwire.transforms.batching import Batch, batch_rule
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.families import Tangents, linear


def _as_more_samples(primitive: Primitive, batch: Batch, x: Tensor, **attrs: Any) -> Tensor:
    samples = x.shape[1]
    result = bind(primitive, x.reshape(batch.size * samples, *x.shape[2:]), **attrs)
    return result.reshape(batch.size, samples, *result.shape[1:])


for _primitive in (prims.im2col, prims.col2im):
    linear(_primitive)
    batch_rule(_primitive)(partial(_as_more_samples, _primitive))


@transpose_rule(prims.im2col)
def _im2col_transpose(cotangent: Tensor, x: Spec, **geometry: Any) -> Tangents:
    return [bind(prims.col2im, cotangent, extents=x.shape[2:], **geometry)]


@transpose_rule(prims.col2im)
def _col2im_transpose(
    cotangent: Tensor, columns: Spec, *, extents: Shape, **geometry: Any
) -> Tangents:
    return [bind(prims.im2col, cotangent, **geometry)]
