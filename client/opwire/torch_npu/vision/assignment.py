"""YOLO's assignment of anchors to true boxes."""

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import at_least, real
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.operands import integer_list, shaped
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.vision.box_coders import centre_and_size

__all__ = ["npu_anchor_response_flags", "npu_grid_assign_positive"]


@operator()
def npu_anchor_response_flags(
    self: Tensor, featmap_size: tuple[int, int], stride: tuple[int, int], num_base_anchors: int
) -> Tensor:
    """uint8 (H·W·A,): 1 for each anchor of a cell that holds the centre of a (K, 4) box."""
    centres, _ = centre_and_size(wide(shaped("self", self, "K", 4)))
    height, width = integer_list("featmap_size", featmap_size, 2, least=1)
    steps = integer_list("stride", stride, 2, least=1)
    anchors = at_least(1, "num_base_anchors", num_base_anchors)
    placed = ~xp.isnan(centres).any(1)
    x, y = (
        cast(xp.clip(xp.where(placed, centre / step, 0), 0, extent - 1), dtypes.int64)
        for centre, step, extent in zip(centres.T, steps, (width, height), strict=True)
    )
    cells = xp.zeros((height, width), dtype=dtypes.bool_, device=centres.device)
    marked = bind(prims.scatter, cells, placed, y, x, axis=0, mode="max")
    return xp.broadcast_to(marked[..., None], (height, width, anchors)).astype(xp.uint8).ravel()


@operator()
def npu_grid_assign_positive(
    self: Tensor,
    overlaps: Tensor,
    box_responsible_flags: Tensor,
    max_overlaps: Tensor,
    argmax_overlaps: Tensor,
    gt_max_overlaps: Tensor,
    gt_argmax_overlaps: Tensor,
    num_gts: int,
    pos_iou_thr: float,
    min_pos_iou: float,
    gt_max_assign_all: bool,
) -> Tensor:
    """The labels `self`, with each flagged box that matches true box g labelled g + 1."""
    self = shaped("self", self, "n", kinds=dtypes.REAL)
    overlaps = shaped("overlaps", overlaps, "k", len(self), beside=self)
    truths, boxes = overlaps.shape

    def vector(name: str, x: Tensor, length: int, kinds: frozenset[dtypes.DType]) -> Tensor:
        return wide(shaped(name, x, length, kinds=kinds, beside=self))

    flagged = vector("box_responsible_flags", box_responsible_flags, boxes, dtypes.ORDERED) != 0
    best = vector("max_overlaps", max_overlaps, boxes, dtypes.FLOATING)
    best_truth = vector("argmax_overlaps", argmax_overlaps, boxes, dtypes.INTEGRAL)
    peak = vector("gt_max_overlaps", gt_max_overlaps, truths, dtypes.FLOATING)[:, None]
    peak_box = vector("gt_argmax_overlaps", gt_argmax_overlaps, truths, dtypes.INTEGRAL)[:, None]
    used = min(at_least(0, "num_gts", num_gts), truths)

    positive = flagged & (best > real("pos_iou_thr", pos_iou_thr))
    labels = xp.where(positive, cast(cast(best_truth, xp.int64) + 1, self.dtype), self)
    eligible = flagged & (peak > real("min_pos_iou", min_pos_iou))
    if not used:
        return labels
    if gt_max_assign_all:
        claims = overlaps == peak
    else:
        claims = xp.arange(boxes, device=self.device) == peak_box
    numbers = xp.arange(1, used + 1, dtype=xp.int32, device=self.device)[:, None]
    # A later true box overwrites an earlier one, so the largest number wins.
    claimant = xp.where((claims & eligible)[:used], numbers, 0).max(0)
    return xp.where(claimant > 0, cast(claimant, self.dtype), labels)
