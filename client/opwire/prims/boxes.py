"""Primitives that compare boxes.

A box lies along the last axis: four numbers are the corners (x1, y1, x2, y2), and five are a
rotated box (centre x, centre y, width, height, degrees). A rotated box with a negative side or a
number that is not finite is empty.
"""

from typing import Any, Literal, TypeAlias

from opwire.prims import dtypes
from opwire.prims.core import (
    primitive,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
)
from opwire.prims.layout import Layout, Spec
from opwire.prims.work import PER_ELEMENT

# What a shared area is divided by: nothing, the area of both boxes together, or the first's.
OverlapBase: TypeAlias = Literal["nothing", "union", "first"]


def _require_boxes(name: str, boxes: Spec) -> None:
    require_dtype(name, boxes, dtypes.FLOATING - dtypes.HALF)
    require_rank(name, boxes, 2)
    if boxes.shape[-1] not in (4, 5) or boxes.shape[-2] >= 2**31:
        raise ValueError(
            f"{name} has shape {boxes.shape}; expected under 2**31 boxes of 4 or 5 numbers"
        )


def _nms_work(boxes: Layout, scores: Layout, *_: Layout, limit: int, **__: Any) -> int:
    return PER_ELEMENT * boxes.size * min(limit, scores.shape[-1])


# Clipping one rotated box with another takes a few hundred steps.
@primitive(work=lambda first, second, *, out, **_: 1024 * out.size * (first.shape[-1] == 5))
def box_overlap(
    first: Spec, second: Spec, *, over: OverlapBase, margin: float, epsilon: float
) -> Spec:
    """The area that each of (..., N) boxes shares with each of (..., K), as (..., N, K).

    In the divisor, each side of a box is longer by `margin`, and `epsilon` is added.
    """
    _require_boxes("first", first)
    _require_boxes("second", second)
    require_same_dtype(first=first, second=second)
    require_shape("second", second, (*first.shape[:-2], second.shape[-2], first.shape[-1]))
    return Spec(first.dtype, (*first.shape[:-1], second.shape[-2]))


@primitive(work=_nms_work)
def nms(
    boxes: Spec,
    scores: Spec,
    iou_threshold: Spec,
    score_threshold: Spec,
    *,
    limit: int,
    inclusive: bool,
) -> tuple[Spec, Spec]:
    """Greedy suppression in each list of (..., N) boxes: (..., limit) indices, and their count.

    Candidates score above their list's threshold, or equal to it if `inclusive`. They are visited
    by falling score, the lower index first, and one is dropped if its IoU with a kept one is above
    the threshold. Corners may come in either order. Unused indices are 0.
    """
    _require_boxes("boxes", boxes)
    thresholds = {"iou_threshold": iou_threshold, "score_threshold": score_threshold}
    require_same_dtype(boxes=boxes, scores=scores, **thresholds)
    require_shape("scores", scores, boxes.shape[:-1])
    lists = boxes.shape[:-2]
    for name, threshold in thresholds.items():
        require_shape(name, threshold, lists)
    if limit < 0:
        raise ValueError(f"limit is {limit}; expected 0 or more")
    return Spec(dtypes.int32, (*lists, limit)), Spec(dtypes.int32, lists)
