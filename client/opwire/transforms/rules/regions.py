from itertools import product
from typing import Any, NamedTuple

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


class _Neighbour(NamedTuple):
    """The pixel on one side of each sample along one axis. Outside, its index is the extent."""

    pixel: Tensor
    weight: Tensor
    slope: int


def _parts(offsets: Tensor) -> tuple[Tensor, ...]:
    """The moves and the factor, each (N, Ho, kh, Wo, kw, G, 1)."""
    return xp.unstack(offsets.transpose(1, 0, 5, 3, 6, 4, 2)[..., None])


def _neighbours(
    moves: Tensor, axis: int, extent: int, step: int, before: int, gap: int
) -> list[_Neighbour]:
    """`moves` has the positions along `axis`, and the taps along the next."""
    positions, taps = (xp.arange(n, device=moves.device) for n in moves.shape[axis : axis + 2])
    unmoved = positions[:, None] * step + taps * gap - before
    moves = xp.where(xp.abs(moves) < 2**50, moves, -(2**50))
    whole = xp.floor(moves)
    fraction = moves - whole
    first = cast(whole, xp.int64) + xp.expand_dims(unmoved, range(2, moves.ndim - axis))
    return [
        _Neighbour(xp.where((pixel >= 0) & (pixel < extent), pixel, extent), weight, slope)
        for pixel, weight, slope in ((first, 1 - fraction, -1), (first + 1, fraction, 1))
    ]


# The tangent is composed of gathers and products, so every higher derivative follows.
def _samples_jvp(
    dx: Tensor | None,
    doffsets: Tensor | None,
    x: Tensor,
    offsets: Tensor,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
) -> Tensor | None:
    (batch, channels, height, width), runs = x.shape, offsets.shape[2]
    across, down, *factor = _parts(offsets)
    rows = _neighbours(down, 1, height, stride[0], padding[0][0], dilation[0])
    columns = _neighbours(across, 3, width, stride[1], padding[1][0], dilation[1])
    image = xp.arange(batch, device=x.device).reshape(batch, 1, 1, 1, 1, 1)
    run = xp.arange(runs, device=x.device)

    def corners(images: Tensor) -> list[tuple[_Neighbour, _Neighbour, Tensor]]:
        bordered = xp.pad(images.transpose(0, 2, 3, 1), [(0, 0), (0, 1), (0, 1), (0, 0)])
        pixels = bordered.reshape(batch, height + 1, width + 1, runs, channels // runs)
        return [
            (r, c, bind(prims.gather, pixels, image, r.pixel[..., 0], c.pixel[..., 0], run, axis=0))
            for r, c in product(rows, columns)
        ]

    scale = factor[0] if factor else 1
    terms = []
    if dx is not None:
        terms += [found * (r.weight * c.weight * scale) for r, c, found in corners(dx)]
    if doffsets is not None:
        dacross, ddown, *dfactor = _parts(doffsets)
        for r, c, found in corners(x):
            dweight = ddown * (r.slope * c.weight * scale) + dacross * (c.slope * r.weight * scale)
            terms.append(
                found * (dweight + dfactor[0] * (r.weight * c.weight) if factor else dweight)
            )
    tangent = total(*terms)
    return None if tangent is None else tangent.reshape(*across.shape[:5], channels)


def _weighted(samples: Tensor, weight: Tensor, groups: int) -> Tensor:
    (batch, height, kh, width, kw, channels), filters = samples.shape, len(weight)
    depth = channels // groups
    patches = samples.reshape(*samples.shape[:5], groups, depth).transpose(0, 5, 1, 3, 2, 4, 6)
    patches = patches.reshape(batch, groups, height * width, kh * kw * depth)
    weights = weight.transpose(0, 2, 3, 1).reshape(groups, filters // groups, kh * kw * depth)
    return (weights @ patches.mT).reshape(batch, filters, height, width)


@jvp_rule(prims.deform_conv)
def _deform_jvp(
    tangents: Tangents, *inputs: Tensor, out: list[Tensor], groups: int, **geometry: Any
) -> Tangents:
    (x, offsets, weight, *_), (result, samples) = inputs, out
    dx, doffsets, dweight, dbias = (*tangents, None)[:4]
    dsamples = None
    if dx is not None or doffsets is not None:
        dsamples = _samples_jvp(dx, doffsets, x, offsets, **geometry)
    dresult = total(
        None if dsamples is None else _weighted(dsamples, weight, groups),
        None if dweight is None else _weighted(samples, dweight, groups),
        None if dbias is None else xp.broadcast_to(dbias[:, None, None], result.shape),
    )
    return [dresult, dsamples]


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
