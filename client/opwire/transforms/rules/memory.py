from itertools import accumulate

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.array_api.views import sliced
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape, Spec, dense, strided
from opwire.transforms.batching import Batch, batch_rule
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.families import (
    Tangents,
    along_axes,
    linear,
    no_batching,
    no_derivative,
    piecewise_constant,
    piecewise_linear,
    unbroadcast,
    zero,
)

for _primitive in (prims.copy, prims.cast, prims.concat, prims.view, prims.update_view):
    linear(_primitive)
along_axes(prims.concat)
piecewise_constant(prims.saturate)
no_derivative(prims.arange, "its start and step are plain numbers")
no_batching(prims.arange, "its start and step are plain numbers")
no_batching(prims.copy_into, "a transform sees each write as update_view")


@transpose_rule(prims.copy)
@transpose_rule(prims.cast)
def _cast_transpose(cotangent: Tensor, x: Spec, **_: DType) -> Tangents:
    return [cast(cotangent, x.dtype)]


@transpose_rule(prims.concat)
def _concat_transpose(cotangent: Tensor, *inputs: Spec | Tensor, axis: int) -> Tangents:
    ends = accumulate(x.shape[axis] for x in inputs)
    return [
        sliced(cotangent, axis, end - x.shape[axis], end) if isinstance(x, Spec) else None
        for x, end in zip(inputs, ends, strict=True)
    ]


@transpose_rule(prims.view)
def _view_transpose(
    cotangent: Tensor, x: Spec, *, shape: Shape, strides: Shape, offset: int
) -> Tangents:
    if not cotangent.size:
        return [None]
    shape = tuple(extent if stride else 1 for extent, stride in zip(shape, strides, strict=True))
    cotangent, window = unbroadcast(cotangent, shape), strided(x.dtype, shape, strides)
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    if window.size == x.size and window.permuted(order).contiguous:
        return [xp.reshape(xp.permute_dims(cotangent, order), x.shape)]
    if not window.overlaps_itself():
        return [bind(prims.update_view, zero(x), cotangent, strides=strides, offset=offset)]
    every = xp.arange(x.size, device=cotangent.device)
    positions = bind(prims.view, every, shape=shape, strides=strides, offset=offset)
    flat = zero(Spec(x.dtype, (x.size,)))
    return [
        xp.reshape(bind(prims.scatter, flat, cotangent, positions, axis=0, mode="add"), x.shape)
    ]


@transpose_rule(prims.update_view)
def _update_view_transpose(
    cotangent: Tensor, x: Spec | Tensor, values: Spec | Tensor, *, strides: Shape, offset: int
) -> Tangents:
    place = {"strides": strides, "offset": offset}
    return [
        bind(prims.update_view, cotangent, zero(values), **place) if isinstance(x, Spec) else None,
        bind(prims.view, cotangent, shape=values.shape, **place),
    ]


def _batch_stride(x: Tensor) -> int:
    return dense(x.dtype, x.shape).strides[0]


@batch_rule(prims.view)
def _view_batch(batch: Batch, x: Tensor, *, shape: Shape, strides: Shape, offset: int) -> Tensor:
    strides = (_batch_stride(x), *strides)
    return bind(prims.view, x, shape=(batch.size, *shape), strides=strides, offset=offset)


@batch_rule(prims.update_view)
def _update_view_batch(batch: Batch, *inputs: Tensor, strides: Shape, offset: int) -> Tensor:
    x, values = batch.everywhere(*inputs)
    return bind(prims.update_view, x, values, strides=(_batch_stride(x), *strides), offset=offset)


along_axes(prims.checked_ids)
along_axes(prims.checked_probabilities)
along_axes(prims.refuse_any)
along_axes(prims.frozen)
piecewise_constant(prims.refuse_any)
piecewise_constant(prims.frozen)
piecewise_linear(prims.checked_probabilities)(lambda tangents, x, *, out: tangents[0])
