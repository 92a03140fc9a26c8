"""Plans csrc/kernels/layers/boxes.c."""

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.boxes import OverlapBase
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import LANES, THREADS, Constants, ceil_div, launch, share
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.reference.boxes import candidate_counts
from opwire_kernels.table import Plan, tuned

_C = Constants("boxes")
# A tile prepares its columns afresh, which only pays over enough rows.
_TILE_ROWS = 128
# What a pair costs in elements moved, by numbers in a box.
_PAIR_COST = {4: 1, 5: 6}


@tuned(prims.box_overlap)
def _box_overlap(
    first: Layout, second: Layout, *, out: Layout, over: OverlapBase, margin: float, epsilon: float
) -> Plan | None:
    if out.dtype is not dtypes.float32:
        return None
    (rows, columns), numbers = out.shape[-2:], first.shape[-1]
    lists = out.size // (rows * columns)
    tiles = lists * ceil_div(rows, _TILE_ROWS) * ceil_div(columns, _C.TILE_COLUMNS)
    cost = lists * rows * max(columns, LANES) * _PAIR_COST[numbers]
    chunk, tasks = share(tiles, cost // tiles)
    run = launch(
        "box_overlap",
        tasks,
        cost,
        numbers=numbers,
        rows=rows,
        columns=columns,
        tile_rows=_TILE_ROWS,
        tiles=tiles,
        chunk=chunk,
        over=_C.of(f"over_{over}"),
        margin=margin,
        epsilon=epsilon,
    )
    operands = (first, second, out)
    return staged(Plan(run), operands, [plain(x) for x in operands])


def _ranked(scores: Array) -> Array:
    """Keys in order of falling score, NaN last, each with its index in its low half.

    Sorting distinct integers is several times faster than a stable argsort.
    """
    bits = np.where(np.isnan(scores), np.float32("nan"), 0 - scores).view(np.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64, order="C") << 32
    keys |= np.arange(scores.shape[-1])
    keys.sort()
    return keys


@tuned(prims.nms)
def _nms(
    boxes: Layout, scores: Layout, *_: Layout, out: tuple[Layout, ...], limit: int, inclusive: bool
) -> Plan | None:
    if boxes.dtype is not dtypes.float32 or not all(x.contiguous for x in out):
        return None
    (count, numbers), lists = boxes.shape[-2:], out[1].size
    most_kept = min(limit, count)
    cost = count * (8 + most_kept * _PAIR_COST[numbers] // 4)
    chunk, tasks = share(lists, cost)
    pitch = ceil_div(most_kept, LANES) * LANES
    suppress = launch(
        "nms",
        tasks,
        cost * lists,
        numbers=numbers,
        count=count,
        limit=limit,
        lists=lists,
        chunk=chunk,
        pitch=pitch,
    )

    def run(
        boxes: Array, scores: Array, iou: Array, least: Array, *, out: object, scratch: Array
    ) -> None:
        candidates = np.asarray(candidate_counts(scores, least, inclusive), np.int64, order="C")
        boxes, iou = np.ascontiguousarray(boxes), np.ascontiguousarray(iou)
        suppress(boxes, _ranked(scores), candidates, iou, out, scratch)

    scratch = 4 * _C.FIELDS * pitch * (THREADS if tasks > 1 else 1)
    return Plan(run, scratch, boxes.nbytes + 40 * scores.size)
