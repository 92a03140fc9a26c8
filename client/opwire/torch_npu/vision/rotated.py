"""Rotated boxes. Angles are in degrees."""

import math

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims.boxes import OverlapBase
from opwire.torch_npu.operands import shaped, wide_as, zero_or_one
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.vision.box_coders import centre_and_size, righted

__all__ = [
    "npu_rotated_box_decode",
    "npu_rotated_box_encode",
    "npu_rotated_iou",
    "npu_rotated_overlaps",
]

_DEGREE = math.pi / 180


def _overlap(
    self: Tensor, query_boxes: Tensor, corner_form: bool, crossed: bool, over: OverlapBase
) -> Tensor:
    self = shaped("self", self, "B", "N", 5)
    batch, count, _ = self.shape
    both = [
        wide(self),
        wide_as(self, "query_boxes", query_boxes, batch, "K" if crossed else count, 5),
    ]
    if corner_form:
        both = [xp.concat([*centre_and_size(x), x[..., 4:]], -1) for x in both]
    if not crossed:
        both = [x[:, :, None] for x in both]
    result = bind(prims.box_overlap, *map(righted, both), over=over, margin=0.0, epsilon=1e-6)
    return cast(result if crossed else result.reshape(batch, count), self.dtype)


@operator()
def npu_rotated_overlaps(self: Tensor, query_boxes: Tensor, trans: bool = False) -> Tensor:
    """The areas that (B, N, 5) and (B, K, 5) boxes share, as (B, N, K).

    A box is (cx, cy, w, h, θ), or with `trans` (x1, y1, x2, y2, θ).
    """
    return _overlap(self, query_boxes, trans, True, "nothing")


@operator()
def npu_rotated_iou(
    self: Tensor,
    query_boxes: Tensor,
    trans: bool = False,
    mode: int = 0,
    is_cross: bool = True,
    v_threshold: float = 0.0,
    e_threshold: float = 0.0,
) -> Tensor:
    """The IoU of rotated boxes: (B, N, K), or (B, N) in pairs. Mode 1 divides by `self`'s area."""
    over: OverlapBase = "first" if zero_or_one("mode", mode) else "union"
    return _overlap(self, query_boxes, trans, is_cross, over)


def _described(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The centre, the size of at least a pixel and the slope of (B, 5, N) boxes."""
    size = xp.maximum(rows[:, 2:4] - rows[:, :2], 1)
    return rows[:, :2] + size / 2, size, xp.tan(rows[:, 4:] * _DEGREE)


@operator(spelled={"anchor_box": "self"})
def npu_rotated_box_encode(self: Tensor, gt_bboxes: Tensor, weight: Tensor) -> Tensor:
    """The weighted offsets of true boxes from (B, 5, N) anchors, with rows x0, y0, x1, y1, θ."""
    anchors = shaped("self", self, "B", 5, "N")
    truths = wide_as(anchors, "gt_bboxes", gt_bboxes, *anchors.shape)
    centre, size, slope = _described(wide(anchors))
    true_centre, true_size, true_slope = _described(truths)
    rows = [(true_centre - centre) / size, xp.log(true_size / size), true_slope - slope]
    return cast(xp.concat(rows, 1) * wide_as(anchors, "weight", weight, 5)[:, None], anchors.dtype)


@operator(spelled={"anchor_boxes": "self"})
def npu_rotated_box_decode(self: Tensor, deltas: Tensor, weight: Tensor) -> Tensor:
    """The inverse of `npu_rotated_box_encode`."""
    anchors = shaped("self", self, "B", 5, "N")
    deltas = wide_as(anchors, "deltas", deltas, *anchors.shape)
    moves = deltas / wide_as(anchors, "weight", weight, 5)[:, None]
    centre, size, slope = _described(wide(anchors))
    moved, half = centre + moves[:, :2] * size, size * xp.exp(moves[:, 2:4]) / 2
    rows = [moved - half, moved + half, xp.atan(slope + moves[:, 4:]) / _DEGREE]
    return cast(xp.concat(rows, 1), anchors.dtype)
