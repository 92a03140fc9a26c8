"""Conversions between axis-aligned boxes and their offsets from anchors."""

import math

import opwire.array_api as xp
from opwire.array_api.arguments import real
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.operands import integer_list, shaped, wide_as
from opwire.torch_npu.signatures import operator

__all__ = ["npu_bounding_box_decode", "npu_bounding_box_encode", "npu_yolo_boxes_encode"]

_YOLO_EPSILON = 1e-6


def centre_and_size(corners: Tensor) -> tuple[Tensor, Tensor]:
    """Of boxes along the last axis, each with x and y on that axis."""
    low, high = corners[..., :2], corners[..., 2:4]
    return (low + high) / 2, high - low


def righted(boxes: Tensor) -> Tensor:
    """Rotated boxes (cx, cy, w, h, θ), in which two negative sides span what their sizes do."""
    sides = boxes[..., 2:4]
    sides = xp.where(xp.all(sides < 0, -1, keepdims=True), -sides, sides)
    return xp.concat([boxes[..., :2], sides, boxes[..., 4:]], -1)


def _per_column(name: str, like: Tensor, *numbers: float) -> Tensor:
    checked = [real(f"{name}{column}", number) for column, number in enumerate(numbers)]
    return xp.asarray(checked, dtype=like.dtype, device=like.device)


@operator()
def npu_bounding_box_encode(
    anchor_box: Tensor,
    ground_truth_box: Tensor,
    means0: float,
    means1: float,
    means2: float,
    means3: float,
    stds0: float,
    stds1: float,
    stds2: float,
    stds3: float,
) -> Tensor:
    """The normalised shifts and log scales that take (N, 4) anchors to the true boxes."""
    anchors = shaped("anchor_box", anchor_box, "N", 4)
    truths = wide_as(anchors, "ground_truth_box", ground_truth_box, *anchors.shape)
    (centre, size), (true_centre, true_size) = map(centre_and_size, (wide(anchors), truths))
    pixels = size + 1
    deltas = xp.concat([(true_centre - centre) / pixels, xp.log((true_size + 1) / pixels)], 1)
    means = _per_column("means", deltas, means0, means1, means2, means3)
    stds = _per_column("stds", deltas, stds0, stds1, stds2, stds3)
    return cast((deltas - means) / stds, anchors.dtype)


@operator()
def npu_bounding_box_decode(
    rois: Tensor,
    deltas: Tensor,
    means0: float,
    means1: float,
    means2: float,
    means3: float,
    stds0: float,
    stds1: float,
    stds2: float,
    stds3: float,
    max_shape: tuple[int, int],
    wh_ratio_clip: float,
) -> Tensor:
    """The corners that `deltas` make of (N, 4) boxes, inside an image of `max_shape` (H, W)."""
    rois = shaped("rois", rois, "N", 4)
    deltas = wide_as(rois, "deltas", deltas, *rois.shape)
    height, width = integer_list("max_shape", max_shape, 2, least=1)
    if not real("wh_ratio_clip", wh_ratio_clip) > 0:
        raise ValueError(f"wh_ratio_clip is {wh_ratio_clip}; expected a positive number")
    means = _per_column("means", deltas, means0, means1, means2, means3)
    moves = deltas * _per_column("stds", deltas, stds0, stds1, stds2, stds3) + means
    centre, size = centre_and_size(wide(rois))
    pixels, reach = size + 1, abs(math.log(wh_ratio_clip))
    moved = centre + pixels * moves[:, :2]
    half = (pixels * xp.exp(xp.clip(moves[:, 2:], -reach, reach)) - 1) / 2
    last = _per_column("max_shape", deltas, *[width - 1, height - 1] * 2)
    return cast(xp.clip(xp.concat([moved - half, moved + half], 1), 0, last), rois.dtype)


@operator()
def npu_yolo_boxes_encode(
    self: Tensor, gt_bboxes: Tensor, stride: Tensor, performance_mode: bool = False
) -> Tensor:
    """YOLO's targets for (N, 4) anchors: the true centre within its cell, and log scales."""
    self = shaped("self", self, "N", 4)
    truths = wide_as(self, "gt_bboxes", gt_bboxes, *self.shape)
    stride = shaped("stride", stride, len(self), kinds=dtypes.INTEGRAL, beside=self)
    (centre, size), (true_centre, true_size) = map(centre_and_size, (wide(self), truths))
    shifts = (true_centre - centre) / cast(stride, truths.dtype)[:, None] + 0.5
    scales = xp.log(xp.maximum(true_size / size, _YOLO_EPSILON))
    targets = xp.concat([xp.clip(shifts, _YOLO_EPSILON, 1 - _YOLO_EPSILON), scales], 1)
    return cast(targets, self.dtype)
