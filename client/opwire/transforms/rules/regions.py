from typing import Any

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor
from opwire.prims.core import Primitive
from opwire.prims.layout import Shape, Spec
from opwire.transforms.batching import Batch, batch_rule
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.families import Tangents, piecewise_linear


def _linear_in_values(primitive: Primitive) -> None:
    """Regions are constants, as they are to the detectors that train through these operators."""

    @piecewise_linear(primitive)
    def rule(tangents: Tangents, _: Tensor, regions: Tensor, *, out: Tensor, **attrs: Any) -> Any:
        return None if tangents[0] is None else bind(primitive, tangents[0], regions, **attrs)


_linear_in_values(prims.roi_pool)
_linear_in_values(prims.roi_spread)


@transpose_rule(prims.roi_pool)
def _pool_transpose(
    cotangent: Tensor, x: Spec, regions: Tensor, *, bins: Shape, **attrs: Any
) -> Tangents:
    return [bind(prims.roi_spread, cotangent, regions, shape=x.shape, **attrs), None]


@transpose_rule(prims.roi_spread)
def _spread_transpose(
    cotangent: Tensor, pooled: Spec, regions: Tensor, *, shape: Shape, **attrs: Any
) -> Tangents:
    return [bind(prims.roi_pool, cotangent, regions, bins=pooled.shape[2:], **attrs), None]


def merged(x: Tensor, axis: int = 0) -> Tensor:
    """`x` with its batch axis joined to the front of what is `axis` in each element."""
    size, *shape = x.shape
    shape[axis] *= size
    return xp.moveaxis(x, 0, axis).reshape(shape)


def split(x: Tensor, size: int, extent: int, axis: int = 0) -> Tensor:
    """The inverse of `merged`, for an axis that has `extent` in each element."""
    return xp.moveaxis(x.reshape(*x.shape[:axis], size, extent, *x.shape[axis + 1 :]), axis, 0)


def _renumbered(regions: Tensor, images: int) -> Tensor:
    """Batched regions as ones of merged images. A number out of range stays out of range."""
    numbers = regions[..., :1]
    firsts = images * xp.arange(len(regions), dtype=regions.dtype, device=regions.device)
    moved = xp.floor(numbers) + firsts[:, None, None]
    numbers = xp.where((numbers >= 0) & (numbers < images), moved, -1)
    return merged(xp.concat([numbers, regions[..., 1:]], -1))


@batch_rule(prims.roi_pool)
def _pool_batch(batch: Batch, x: Tensor, regions: Tensor, **attrs: Any) -> Tensor:
    if batch.has_axis[0]:
        x, regions = batch.everywhere(x, regions)
        inputs = merged(x), _renumbered(regions, x.shape[1])
    else:
        inputs = x, merged(regions)
    return split(bind(prims.roi_pool, *inputs, **attrs), batch.size, regions.shape[1])


@batch_rule(prims.roi_spread)
def _spread_batch(batch: Batch, *inputs: Tensor, shape: Shape, **attrs: Any) -> Tensor:
    pooled, regions = batch.everywhere(*inputs)
    images, regions = shape[0], _renumbered(regions, shape[0])
    shape = (batch.size * images, *shape[1:])
    spread = bind(prims.roi_spread, merged(pooled), regions, shape=shape, **attrs)
    return split(spread, batch.size, images)
