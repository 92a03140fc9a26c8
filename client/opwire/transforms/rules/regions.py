import math
from functools import reduce
from typing import Any

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind, bind_all
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims.layout import Shape, Spec
from opwire.prims.window import Padding
from opwire.transforms.batching import Batch, batch_rule
from opwire.transforms.forward import jvp_rule
from opwire.transforms.reverse import transpose_rule
from opwire.transforms.rules.families import Tangents, linear_in, merged, split, total

# Regions are constants, as they are to the detectors that train through these operators.
linear_in(0, prims.roi_pool)
linear_in(0, prims.roi_spread)


@transpose_rule(prims.roi_pool)
def _pool_transpose(
    cotangent: Tensor, x: Spec, regions: Tensor, *, bins: Shape, **attrs: Any
) -> Tangents:
    return [bind(prims.roi_spread, cotangent, regions, shape=x.shape, **attrs), None]


@transpose_rule(prims.roi_spread)
def _pool_backward_transpose(
    cotangent: Tensor, pooled: Spec, regions: Tensor, *, shape: Shape, **attrs: Any
) -> Tangents:
    return [bind(prims.roi_pool, cotangent, regions, bins=pooled.shape[2:], **attrs), None]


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
def _pool_backward_batch(batch: Batch, *inputs: Tensor, shape: Shape, **attrs: Any) -> Tensor:
    pooled, regions = batch.everywhere(*inputs)
    images, regions = shape[0], _renumbered(regions, shape[0])
    shape = (batch.size * images, *shape[1:])
    spread = bind(prims.roi_spread, merged(pooled), regions, shape=shape, **attrs)
    return split(spread, batch.size, images)


def _parts(offsets: Tensor) -> tuple[Tensor, ...]:
    """The moves and the factor, each (N · G, kh · kw · Ho · Wo)."""
    batch, parts, runs, *rest = offsets.shape
    return xp.unstack(offsets.swapaxes(0, 1).reshape(parts, batch * runs, math.prod(rest)))


def _neighbours(moves: Tensor, unmoved: Tensor, extent: int) -> tuple[Tensor, Tensor]:
    """The pixels on both sides along one axis, and their weights. Outside, a pixel is `extent`."""
    moves = xp.where(xp.abs(moves) < 2**50, moves, -(2**50))
    whole = xp.floor(moves)
    fraction = moves - whole
    pixels = cast(whole, xp.int64) + unmoved + xp.arange(2, device=moves.device)[:, None, None]
    inside = (pixels >= 0) & (pixels < extent)
    return xp.where(inside, pixels, extent), xp.stack([1 - fraction, fraction])


# The tangent is composed of gathers and products, so every higher derivative follows.
def _patches_jvp(
    dx: Tensor | None,
    doffsets: Tensor | None,
    x: Tensor,
    offsets: Tensor,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
) -> Tensor | None:
    """The samples' tangent, as (N, Ho, Wo, kh, kw, C). All four corners are gathered at once."""
    (batch, channels, height, width), (runs, *grid) = x.shape, offsets.shape[2:]
    taps, positions, depth = math.prod(grid[:2]), math.prod(grid[2:]), channels // runs

    def unmoved(axis: int) -> Tensor:
        step, gap, before = stride[axis], dilation[axis], padding[axis][0]
        firsts = xp.arange(-before, grid[axis + 2] * step - before, step, device=x.device)
        places = xp.arange(0, grid[axis] * gap, gap, device=x.device)[:, None] + firsts
        spread = xp.broadcast_to(xp.expand_dims(places, (1 - axis, 3 - axis)), tuple(grid))
        return spread.reshape(taps * positions)

    def by_samples(corners: Tensor) -> Tensor:
        moved = corners.reshape(4, batch, runs, taps, positions).transpose(0, 1, 4, 3, 2)
        return moved.reshape(4, batch * positions * taps * runs)

    across, down, *factor = _parts(offsets)
    rows, row_weights = _neighbours(down, unmoved(0), height)
    columns, column_weights = _neighbours(across, unmoved(1), width)
    planes, area = batch * runs, (height + 1) * (width + 1)
    starts = xp.arange(0, planes * area, area, device=x.device)[:, None]
    index = by_samples((rows * (width + 1) + starts)[:, None] + columns)

    def blended(images: Tensor, weights: Tensor) -> Tensor:
        pixels = images.reshape(planes, depth, height, width).transpose(0, 2, 3, 1)
        table = xp.pad(pixels, [(0, 0), (0, 1), (0, 1), (0, 0)]).reshape(planes * area, depth)
        weights = by_samples(weights)[..., None]
        return xp.sum(bind(prims.gather, table, index, axis=0) * weights, 0)

    def scaled(weights: Tensor) -> Tensor:
        return weights * factor[0] if factor else weights

    areas, of_offsets = row_weights[:, None] * column_weights, None
    if doffsets is not None:
        signs = xp.arange(-1, 2, 2, dtype=x.dtype, device=x.device)[:, None, None]
        by_across = signs * scaled(row_weights)[:, None]
        by_down = signs[:, None] * scaled(column_weights)
        terms = map(xp.multiply, _parts(doffsets), (by_across, by_down, areas))
        of_offsets = blended(x, reduce(xp.add, terms))
    tangent = total(None if dx is None else blended(dx, scaled(areas)), of_offsets)
    return None if tangent is None else tangent.reshape(batch, *grid[2:], *grid[:2], channels)


def _weighted(patches: Tensor, weight: Tensor, groups: int) -> Tensor:
    (batch, height, width, kh, kw, channels), filters = patches.shape, len(weight)
    count, depth = batch * height * width, channels // groups
    grouped = patches.reshape(count, kh * kw, groups, depth).transpose(2, 0, 1, 3)
    weights = weight.transpose(0, 2, 3, 1).reshape(groups, filters // groups, kh * kw * depth)
    products = grouped.reshape(groups, count, kh * kw * depth) @ weights.mT
    by_images = products.reshape(groups, batch, height * width, filters // groups)
    return by_images.transpose(1, 0, 3, 2).reshape(batch, filters, height, width)


@jvp_rule(prims.deform_conv)
def _deform_jvp(
    tangents: Tangents, *inputs: Tensor, out: list[Tensor], groups: int, **geometry: Any
) -> Tangents:
    (x, offsets, weight, *_), (result, samples) = inputs, out
    dx, doffsets, dweight, dbias = (*tangents, None)[:4]
    dpatches = None
    if dx is not None or doffsets is not None:
        dpatches = _patches_jvp(dx, doffsets, x, offsets, **geometry)
    dresult = total(
        None if dpatches is None else _weighted(dpatches, weight, groups),
        None if dweight is None else _weighted(samples.swapaxes(2, 3), dweight, groups),
        None if dbias is None else xp.broadcast_to(dbias[:, None, None], result.shape),
    )
    return [dresult, None if dpatches is None else dpatches.swapaxes(2, 3)]


@batch_rule(prims.deform_conv)
def _deform_batch(batch: Batch, *inputs: Tensor, groups: int, **geometry: Any) -> list[Tensor]:
    x, offsets, *parameters = batch.everywhere(*inputs)
    size, images, channels = x.shape[:3]
    if not any(batch.has_axis[2:]):
        operands = [merged(x), merged(offsets), *inputs[2:]]
        outputs = bind_all(prims.deform_conv, operands, {**geometry, "groups": groups})
        return [split(output, size, images) for output in outputs]
    # Each element has its own filters, so the elements become groups of channels.
    operands = [merged(x, 1), merged(offsets, 2), *map(merged, parameters)]
    result, samples = bind_all(prims.deform_conv, operands, {**geometry, "groups": size * groups})
    return [split(result, size, parameters[0].shape[1], 1), split(samples, size, channels, 5)]
