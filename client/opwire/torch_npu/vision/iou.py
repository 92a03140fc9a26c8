"""The IoU family for axis-aligned boxes."""

import math
from typing import NamedTuple

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims.dtypes import DType
from opwire.torch_npu.operands import shaped, wide_as, zero_or_one
from opwire.torch_npu.signatures import operator

__all__ = ["npu_ciou", "npu_diou", "npu_giou", "npu_iou", "npu_ptiou"]

_EPSILON = 1e-9


@operator()
def npu_iou(bboxes: Tensor, gtboxes: Tensor, mode: int = 0) -> Tensor:
    """The IoU of (N, 4) and (M, 4) corner boxes as (M, N); mode 1 divides by the true box's area.

    Each side counts as 0.01 longer in the areas, but not in the intersection.
    """
    bboxes = shaped("bboxes", bboxes, "N", 4)
    truths = wide_as(bboxes, "gtboxes", gtboxes, "M", 4)
    over = "first" if zero_or_one("mode", mode) else "union"
    iou = bind(prims.box_overlap, truths, wide(bboxes), over=over, margin=0.01, epsilon=0.0)
    return cast(iou, bboxes.dtype)


@operator()
def npu_ptiou(bboxes: Tensor, gtboxes: Tensor, mode: int = 0) -> Tensor:
    """Another name for `npu_iou`."""
    return npu_iou(bboxes, gtboxes, mode)


class _Boxes(NamedTuple):
    """Each field has x and y on its first axis."""

    low: Tensor
    high: Tensor
    centre: Tensor
    size: Tensor


def _boxes(rows: Tensor, centred: bool) -> _Boxes:
    first, second = rows[:2], rows[2:]
    if centred:
        half = second / 2
        return _Boxes(first - half, first + half, first, second)
    return _Boxes(first, second, (first + second) / 2, second - first)


def _area(size: Tensor) -> Tensor:
    return size[0] * size[1]


class _Pairs(NamedTuple):
    """Pairs lie on two axes: (1, N), or (M, N) when crossed."""

    dtype: DType
    box: _Boxes
    truth: _Boxes
    iou: Tensor
    union: Tensor
    enclosing: Tensor

    def distance_iou(self) -> Tensor:
        apart = xp.square(self.box.centre - self.truth.centre).sum(0)
        return self.iou - apart / (xp.square(self.enclosing).sum(0) + _EPSILON)


def _pairs(self: Tensor, gtboxes: Tensor, trans: bool, is_cross: bool, mode: int) -> _Pairs:
    self = shaped("self", self, 4, "N")
    truths = wide_as(self, "gtboxes", gtboxes, 4, "M" if is_cross else self.shape[1])
    box = _boxes(wide(self)[:, None], trans)
    truth = _boxes(truths[..., None] if is_cross else truths[:, None], trans)
    sides = xp.minimum(box.high, truth.high) - xp.maximum(box.low, truth.low)
    shared, union = _area(xp.maximum(sides, 0)), _area(truth.size)
    if not zero_or_one("mode", mode):
        union = _area(box.size) + union - shared
    enclosing = xp.maximum(box.high, truth.high) - xp.minimum(box.low, truth.low)
    return _Pairs(self.dtype, box, truth, shared / (union + _EPSILON), union, enclosing)


@operator()
def npu_giou(
    self: Tensor, gtboxes: Tensor, trans: bool = False, is_cross: bool = False, mode: int = 0
) -> Tensor:
    """The generalised IoU of (4, N) and (4, M) boxes: (N, 1), or (N, M) when crossed.

    A column is a box's corners, or with `trans` its centre and size.
    """
    pairs = _pairs(self, gtboxes, trans, is_cross, mode)
    hull = _area(pairs.enclosing)
    giou = pairs.iou - (hull - pairs.union) / (hull + _EPSILON)
    return giou.T.astype(pairs.dtype)


@operator()
def npu_diou(
    self: Tensor, gtboxes: Tensor, trans: bool = False, is_cross: bool = False, mode: int = 0
) -> Tensor:
    """The distance IoU of (4, N) and (4, M) boxes: (1, N), or (M, N) when crossed."""
    pairs = _pairs(self, gtboxes, trans, is_cross, mode)
    return cast(pairs.distance_iou(), pairs.dtype)


@operator(spelled={"boxes1": "self", "boxes2": "gtboxes"})
def npu_ciou(
    self: Tensor,
    gtboxes: Tensor,
    trans: bool = False,
    is_cross: bool = True,
    mode: int = 0,
    atan_sub_flag: bool = False,
) -> Tensor:
    """The complete IoU of (4, N) and (4, M) boxes: (M, N), or (1, N) when not crossed."""
    pairs = _pairs(self, gtboxes, trans, is_cross, mode)
    box, truth = (xp.atan(x.size[0] / (x.size[1] + _EPSILON)) for x in (pairs.box, pairs.truth))
    aspect = 4 / math.pi**2 * xp.square(truth - box)
    penalty = xp.square(aspect) / (1 - pairs.iou + aspect + _EPSILON)
    return cast(pairs.distance_iou() - penalty, pairs.dtype)
