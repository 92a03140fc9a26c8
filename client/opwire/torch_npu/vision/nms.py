"""Non-maximum suppression."""

import math

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import at_least, integer
from opwire.array_api.dispatch import bind, bind_all
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.operands import real_operand, shaped, zero_or_one
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.vision.box_coders import centre_and_size, righted

__all__ = ["npu_batch_nms", "npu_nms_rotated", "npu_nms_v4", "npu_nms_with_mask"]


def _suppress(
    boxes: Tensor, scores: Tensor, limit: int, inclusive: bool = False, **thresholds: float | Tensor
) -> list[Tensor]:
    """`thresholds` are those on the IoU and on the score, under the caller's names for them."""
    dtype = dtypes.accumulator(dtypes.promote_types(boxes.dtype, scores.dtype))
    bounds = [
        xp.broadcast_to(real_operand(name, value, dtype), scores.shape[:-1])
        for name, value in thresholds.items()
    ]
    inputs = [cast(boxes, dtype), cast(scores, dtype), *bounds]
    return bind_all(prims.nms, inputs, {"limit": limit, "inclusive": inclusive})


def _used(slots: int, counts: Tensor) -> Tensor:
    return xp.arange(slots, dtype=xp.int32, device=counts.device) < counts[..., None]


@operator(spelled={"boxes": "self"})
def npu_nms_v4(
    self: Tensor,
    scores: Tensor,
    max_output_size: int,
    iou_threshold: Tensor | float,
    scores_threshold: Tensor | float,
    pad_to_max_output_size: bool = False,
) -> tuple[Tensor, Tensor]:
    """The kept (N, 4) boxes by score: `max_output_size` indices padded with 0, and their count."""
    self = shaped("self", self, "N", 4)
    indices, count = _suppress(
        self,
        shaped("scores", scores, len(self), beside=self),
        at_least(0, "max_output_size", max_output_size),
        iou_threshold=iou_threshold,
        scores_threshold=scores_threshold,
    )
    return indices, count


@operator()
def npu_nms_with_mask(input: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """Suppress rows (x1, y1, x2, y2, score, ...) as ordered: five columns, indices and a mask."""
    rows = shaped("input", input, "N", "5 or 8")
    if rows.shape[1] not in (5, 8):
        raise ValueError(f"input has shape {rows.shape}; expected (N, 5 or 8)")
    count = len(rows)
    # Here a box whose corners are the wrong way round has no area.
    boxes = xp.concat([rows[:, :2], xp.maximum(rows[:, :2], rows[:, 2:4])], 1)
    ties = xp.zeros(count, dtype=rows.dtype, device=rows.device)
    indices, kept = _suppress(boxes, ties, count, iou_threshold=iou_threshold, any_score=-1)
    marks = cast(_used(count, kept), xp.uint8)
    mask = bind(prims.scatter, xp.zeros_like(marks), marks, indices, axis=0, mode="max")
    return rows[:, :5].copy(), xp.arange(count, dtype=xp.int32, device=rows.device), mask


@operator(spelled={"dets": "self"})
def npu_nms_rotated(
    self: Tensor,
    scores: Tensor,
    iou_threshold: float,
    scores_threshold: float = 0,
    max_output_size: int = -1,
    mode: int = 0,
) -> tuple[Tensor, Tensor]:
    """The indices of the kept (N, 5) rotated boxes by score, and their count. Waits for the count.

    A box is (cx, cy, w, h, θ), or in mode 1 (x1, y1, x2, y2, −θ).
    """
    self = wide(shaped("self", self, "N", 5))
    if zero_or_one("mode", mode):
        self = xp.concat([*centre_and_size(self), -self[:, 4:]], 1)
    most = integer("max_output_size", max_output_size)
    indices, count = _suppress(
        righted(self),
        shaped("scores", scores, len(self), beside=self),
        len(self) if most < 0 else min(most, len(self)),
        inclusive=True,
        iou_threshold=iou_threshold,
        scores_threshold=scores_threshold,
    )
    return indices[: int(count)], count.reshape(1)


@operator(unsupported="change_coordinate_frame")
def npu_batch_nms(
    self: Tensor,
    scores: Tensor,
    score_threshold: float,
    iou_threshold: float,
    max_size_per_class: int,
    max_total_size: int,
    change_coordinate_frame: bool = False,
    transpose_box: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Suppress within each class, then keep each image's best: boxes, scores, classes and counts.

    `self` is (B, N, 1 or C, 4), or with `transpose_box` (B, 1 or C, 4, N); `scores` is (B, N, C).
    """
    if transpose_box:
        boxes = shaped("self", self, "B", "q", 4, "N").mT
    else:
        boxes = shaped("self", self, "B", "N", "q", 4).transpose(0, 2, 1, 3)
    batch, sets, count, _ = boxes.shape
    scores = shaped("scores", scores, batch, count, "C", beside=boxes).mT
    classes = scores.shape[1]
    if sets not in (1, classes):
        raise ValueError(f"self has boxes for {sets} classes; expected 1, or {classes} as scores")
    each = min(at_least(0, "max_size_per_class", max_size_per_class), count)
    total = at_least(0, "max_total_size", max_total_size)
    each = min(each, total)

    solid = (boxes[..., 2:] > boxes[..., :2]).all(-1)
    boxes = xp.broadcast_to(boxes, (batch, classes, count, 4))
    thresholds = {"iou_threshold": iou_threshold, "score_threshold": score_threshold}
    candidates = xp.where(solid, scores, -math.inf)
    indices, counts = _suppress(boxes, candidates, each, False, **thresholds)
    survivors = xp.where(_used(each, counts), xp.take_along_axis(scores, indices, 2), -math.inf)

    slots = min(total, classes * each)
    best_scores, best = xp.top_k(survivors.reshape(batch, classes * each), slots)
    best_classes = best // max(each, 1)
    images = xp.arange(batch, device=boxes.device)[:, None]
    best_boxes = boxes[images, best_classes, indices[images, best_classes, best % max(each, 1)]]
    found = xp.minimum(counts.sum(1, xp.int32), slots)
    used = _used(slots, found)

    def padded(values: Tensor) -> Tensor:
        inner = values.ndim - 2
        kept = xp.where(used.reshape(*used.shape, *[1] * inner), cast(values, boxes.dtype), 0)
        return xp.pad(kept, [(0, 0), (0, total - slots), *[(0, 0)] * inner])

    return padded(best_boxes), padded(best_scores), padded(best_classes), found
