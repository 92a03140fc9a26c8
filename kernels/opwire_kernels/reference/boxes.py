from typing import Any, NamedTuple

import numpy as np

from opwire import prims
from opwire.prims.boxes import OverlapBase
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array, store
from opwire_kernels.reference.stoppable import checked
from opwire_kernels.table import kernel

# How many float64 arrays with an element for each pair are alive at once, by numbers in a box.
_PAIR_ARRAYS = {4: 6, 5: 40}


class _Rotated(NamedTuple):
    x: Array
    y: Array
    half_width: Array
    half_height: Array
    angle: Array


def _rotated(boxes: Array) -> _Rotated:
    finite = np.where(np.isfinite(boxes).all(-1, keepdims=True), boxes, 0).astype(np.float64)
    x, y, width, height, degrees = np.moveaxis(finite, -1, 0)
    return _Rotated(x, y, width.clip(0) / 2, height.clip(0) / 2, np.radians(np.fmod(degrees, 360)))


def _turned(x: Array, y: Array, angle: Array) -> tuple[Array, Array]:
    return x * np.cos(angle) - y * np.sin(angle), x * np.sin(angle) + y * np.cos(angle)


def _reaches(a: _Rotated, b: _Rotated) -> Any:
    """Whether neither axis of `a` separates the two."""
    x, y = _turned(b.x - a.x, b.y - a.y, -a.angle)
    cos, sin = abs(np.cos(b.angle - a.angle)), abs(np.sin(b.angle - a.angle))
    across = abs(x) < a.half_width + b.half_width * cos + b.half_height * sin
    return across & (abs(y) < a.half_height + b.half_width * sin + b.half_height * cos)


def _mean_clipped(start: Array, end: Array, bound: Array) -> Array:
    """The mean of clip(x, -bound, bound) as x goes evenly from `start` to `end`."""
    low, high = np.minimum(start, end), np.maximum(start, end)
    first, last = low.clip(-bound, bound), high.clip(-bound, bound)
    over = np.maximum(high, bound) - np.maximum(low, bound)
    under = np.minimum(high, -bound) - np.minimum(low, -bound)
    length = last - first + over + under
    integral = (last - first) * (last + first) / 2 + bound * (over - under)
    return np.where(length > 0, integral / length, first)


def _rotated_intersection(a: _Rotated, b: _Rotated) -> Array:
    """Clipping b's outline to `a` leaves a curve round what they share, whose area is ∮ x dy."""
    centre = _turned(b.x - a.x, b.y - a.y, -a.angle)
    corners = [
        np.add(centre, _turned(u * b.half_width, v * b.half_height, b.angle - a.angle))
        for u, v in ((-1, -1), (1, -1), (1, 1), (-1, 1))
    ]
    area = np.zeros_like(centre[0])
    for (x0, y0), (x1, y1) in checked(zip(corners, corners[1:] + corners[:1], strict=True)):
        ys = [y.clip(-a.half_height, a.half_height) for y in (y0, y1)]
        start, end = (x0 + np.nan_to_num((y - y0) / (y1 - y0)).clip(0, 1) * (x1 - x0) for y in ys)
        area += (ys[1] - ys[0]) * _mean_clipped(start, end, a.half_width)
    most = 4 * np.minimum(a.half_width * a.half_height, b.half_width * b.half_height)
    return np.where(_reaches(a, b) & _reaches(b, a), area.clip(0, most), 0)


def _intersection(a: Array, b: Array) -> Any:
    if a.shape[-1] == 5:
        return _rotated_intersection(_rotated(a), _rotated(b))
    sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    return np.fmax(sides[..., 0], 0) * np.fmax(sides[..., 1], 0)


def _area(boxes: Array, margin: float = 0) -> Any:
    if boxes.shape[-1] == 5:
        box = _rotated(boxes)
        return (2 * box.half_width + margin) * (2 * box.half_height + margin)
    return (boxes[..., 2:] - boxes[..., :2] + margin).prod(-1)


def _overlap_bytes(first: Layout, second: Layout, *, out: Layout, **_: object) -> int:
    return 8 * _PAIR_ARRAYS[first.shape[-1]] * out.size + 32 * (first.size + second.size)


@kernel(prims.box_overlap, temporaries=_overlap_bytes)
def box_overlap(
    first: Array, second: Array, *, out: Array, over: OverlapBase, margin: float, epsilon: float
) -> None:
    a, b = first[..., :, None, :], second[..., None, :, :]
    shared = _intersection(a, b)
    if over == "union":
        shared /= _area(a, margin) + _area(b, margin) - shared + epsilon
    elif over == "first":
        shared /= _area(a, margin) + epsilon
    store(out, shared)


def candidate_counts(scores: Array, threshold: Array, inclusive: bool) -> Any:
    return (np.greater_equal if inclusive else np.greater)(scores, threshold[..., None]).sum(-1)


@kernel(prims.nms, temporaries=lambda boxes, *_, **__: 96 * boxes.size)
def nms(
    boxes: Array,
    scores: Array,
    iou_threshold: Array,
    score_threshold: Array,
    *,
    out: tuple[Array, Array],
    limit: int,
    inclusive: bool,
) -> None:
    indices, counts = out
    indices[...] = counts[...] = 0
    if boxes.shape[-1] == 4:
        boxes = np.sort(boxes.reshape(*scores.shape, 2, 2), -2).reshape(boxes.shape)
    order = np.argsort(-scores, stable=True)
    boxes = np.take_along_axis(boxes, order[..., None], -2)
    areas = _area(boxes)
    candidates = candidate_counts(scores, score_threshold, inclusive)
    alive = np.arange(scores.shape[-1]) < candidates[..., None]
    # Each choice depends on the ones before it, so a round keeps one box of every list.
    for slot in checked(range(limit)):
        found = alive.any(-1)
        if not found.any():
            break
        best = alive.argmax(-1, keepdims=True)
        indices[..., slot] = np.take_along_axis(order, best, -1)[..., 0] * found
        counts += found
        shared = _intersection(np.take_along_axis(boxes, best[..., None], -2), boxes)
        iou = shared / (np.take_along_axis(areas, best, -1) + areas - shared)
        alive &= ~(np.where(iou > 0, iou, 0) > iou_threshold[..., None])
        np.put_along_axis(alive, best, False, -1)
