"""The operators of object detection. A box is (x1, y1, x2, y2), and includes both ends."""

import math
from typing import Any

import opwire.array_api as xp
from opwire import nn, prims, random
from opwire.array_api.arguments import at_least, require_choice
from opwire.array_api.dispatch import bind, bind_all
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.random import draw_options, sequence
from opwire.mindspore.functions.registry import Bools, Floats, require_ndim
from opwire.mindspore.ops.primitive import REQUIRED, define
from opwire.prims.dtypes import float32, int32


def _constant(values: Any, like: Tensor) -> Tensor:
    return xp.asarray(values, like.dtype, device=like.device)


def _centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    low, high = wide(boxes[:, :2]), wide(boxes[:, 2:])
    return (low + high) / 2, high - low + 1


def _iou(anchor_boxes: Floats, gt_boxes: Floats, mode: str) -> Tensor:
    """A row for each true box. "iof" divides by that box's area, and not by the union."""
    require_choice("mode", mode, ("iou", "iof"))
    truths, anchors = (wide(x) + _constant([0, 0, 1, 1], wide(x)) for x in (gt_boxes, anchor_boxes))
    over = "union" if mode == "iou" else "first"
    found = bind(prims.box_overlap, truths, anchors, over=over, margin=0.0, epsilon=1e-10)
    return cast(found, anchor_boxes.dtype)


def _encode(anchor_box: Floats, groundtruth_box: Floats, means: Any, stds: Any) -> Tensor:
    (centre, size), (true_centre, true_size) = map(
        _centres_and_sizes, (anchor_box, groundtruth_box)
    )
    deltas = xp.concat([(true_centre - centre) / size, xp.log(true_size / size)], 1)
    return cast((deltas - _constant(means, deltas)) / _constant(stds, deltas), anchor_box.dtype)


def _decode(
    anchor_box: Floats, deltas: Floats, max_shape: Any, means: Any, stds: Any, wh_ratio_clip: float
) -> Tensor:
    (centre, size), reach = _centres_and_sizes(anchor_box), abs(math.log(wh_ratio_clip))
    moves = wide(deltas) * _constant(stds, size) + _constant(means, size)
    moved = centre + size * moves[:, :2]
    half = (size * xp.exp(xp.clip(moves[:, 2:], -reach, reach)) - 1) / 2
    last = _constant([max_shape[1], max_shape[0]] * 2, size)
    return cast(xp.clip(xp.concat([moved - half, moved + half], 1), 0, last), anchor_box.dtype)


def _check_valid(bboxes: Tensor, img_metas: Tensor) -> Tensor:
    """`img_metas` is (height, width, scale)."""
    last = xp.flip(img_metas[:2]) * img_metas[2] - 1
    return xp.all((bboxes[:, :2] >= 0) & (bboxes[:, 2:] <= last), 1)


def _nms_with_mask(bboxes: Floats, iou_threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """The rows (x1, y1, x2, y2, score) by falling score, their numbers, and which to keep."""
    require_ndim("bboxes", bboxes, 2)
    rows = xp.take(bboxes, xp.argsort(bboxes[:, 4], descending=True), 0)
    boxes, numbers = wide(rows[:, :4]), xp.arange(len(rows), dtype=int32, device=rows.device)
    ties, bounds = xp.zeros_like(boxes[:, 0]), _constant([iou_threshold, -1], boxes)
    attrs = {"limit": len(rows), "inclusive": False}
    indices, count = bind_all(prims.nms, [boxes, ties, *bounds], attrs)
    marks = xp.scatter(xp.zeros_like(numbers), indices, cast(numbers < count, int32), mode="max")
    return rows, numbers, marks > 0


def _roi_align(features: Floats, rois: Floats, spatial_scale: float, **how: int) -> Tensor:
    """Each region is (image, x1, y1, x2, y2)."""
    if how["roi_end_mode"] not in (0, 1):
        raise ValueError(f"roi_end_mode is {how['roi_end_mode']}; expected 0 or 1")
    rois = cast(rois, wide(features).dtype)
    start, end = rois[:, 1:3] * spatial_scale, (rois[:, 3:] + how["roi_end_mode"]) * spatial_scale
    regions = xp.concat([rois[:, :1], start, xp.maximum(end - start, 1)], 1)
    bins, samples = (how["pooled_height"], how["pooled_width"]), max(how["sample_num"], 0)
    return bind(prims.roi_pool, features, regions, bins=bins, method="bilinear", samples=samples)


def _random_choice(mask: Bools, count: int, seed: int, seed2: int) -> tuple[Tensor, Tensor]:
    """The coordinates of up to `count` true elements, then zeros; and which rows are real."""
    source = sequence(f"RandomChoiceWithMask {seed2}", seed if seed or seed2 else None)
    flat = nn.pad(mask.reshape(-1), (0, max(at_least(1, "count", count) - mask.size, 0)))
    keys = xp.where(flat, random.random(**draw_options((), float32, source, flat)), -1)
    best, places = xp.top_k(keys, count)
    places = xp.where(best >= 0, places, 0)
    steps = [math.prod(mask.shape[axis + 1 :]) for axis in range(mask.ndim)]
    columns = [places // step % extent for step, extent in zip(steps, mask.shape, strict=True)]
    return cast(xp.stack(columns, 1), int32), best >= 0


_SCALING = {"means": (0.0,) * 4, "stds": (1.0,) * 4}
define("BoundingBoxDecode", _decode, max_shape=REQUIRED, **_SCALING, wh_ratio_clip=0.016)
define("BoundingBoxEncode", _encode, **_SCALING)
define("CheckValid", _check_valid)
define("IOU", _iou, mode="iou")
define("NMSWithMask", _nms_with_mask, iou_threshold=0.5)
define("RandomChoiceWithMask", _random_choice, count=256, seed=0, seed2=0)
define(
    "ROIAlign", _roi_align,
    pooled_height=REQUIRED, pooled_width=REQUIRED, spatial_scale=REQUIRED, sample_num=2,
    roi_end_mode=1,
)  # fmt: skip
