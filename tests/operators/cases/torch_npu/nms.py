"""Suppression, against a plain greedy loop over shapely's polygons."""

import numpy as np

from opwire import float32, torch_npu
from tests.operators.cases.torch_npu.boxes import corners, polygon, rotated
from tests.operators.table import Input, OpCase, Raises, Sample, normal, uniform, values


def greedy(shapes, order, threshold):
    def iou(a, b):
        shared = (a & b).area if a.area and b.area else 0
        return shared and shared / (a.area + b.area - shared)

    kept = []
    for index in order:
        if all(iou(shapes[index], shapes[other]) <= threshold for other in kept):
            kept.append(index)
    return kept


def by_score(scores, eligible):
    return sorted(np.flatnonzero(eligible), key=lambda index: -scores[index])


def nms_v4(boxes, scores, most, threshold, least):
    kept = greedy(list(map(polygon, boxes)), by_score(scores, scores > least), threshold)[:most]
    return np.array(kept + [0] * (most - len(kept)), np.int32), np.int32(len(kept))


def with_mask(rows, threshold):
    shapes = [polygon(row[:4] if all(row[:2] < row[2:4]) else [0] * 4) for row in rows]
    every = np.arange(len(rows), dtype=np.int32)
    return rows[:, :5], every, np.isin(every, greedy(shapes, every, threshold)).astype(np.uint8)


def nms_rotated(boxes, scores, threshold, least=0, most=-1, mode=0):
    shapes = [polygon([*box[:4], -box[4]], True) if mode else polygon(box) for box in boxes]
    kept = greedy(shapes, by_score(scores, scores >= least), threshold)[
        : most if most >= 0 else None
    ]
    return np.array(kept, np.int32), np.array([len(kept)], np.int32)


def batch_nms(boxes, scores, least, threshold, each, total, transpose_box=False):
    boxes = boxes.transpose(0, 3, 1, 2) if transpose_box else boxes
    found, counts = np.zeros((len(boxes), total, 6)), np.zeros(len(boxes), np.int32)
    for image in range(len(boxes)):
        rows = []
        for label, column in enumerate(scores[image].T):
            own = boxes[image, :, label % boxes.shape[2]]
            order = by_score(column, (column > least) & (own[:, :2] < own[:, 2:]).all(1))
            kept = greedy(list(map(polygon, own)), order, threshold)[:each]
            rows += [[*own[index], column[index], label] for index in kept]
        for row in sorted(rows, key=lambda row: -row[4])[:total]:
            found[image, counts[image]] = row
            counts[image] += 1
    return found[..., :4], found[..., 4], found[..., 5], counts


def tied(*shape):
    return Input(lambda rng, _: rng.integers(-2, 8, shape) / 8)


def scored(count, columns):
    return Input(
        lambda rng, _: np.c_[corners(count).make(rng, _), rng.random((count, columns - 4))]
    )


# The second has its corners swapped, the third an IoU of exactly a half, and the rest no area.
AWKWARD = [[0, 0, 4, 4], [4, 4, 0, 0], [0, 0, 4, 2], [1, 1, 1, 3], [1, 1, 1, 3]]

CASES = [
    OpCase(
        torch_npu.npu_nms_v4,
        nms_v4,
        [
            Sample(corners(50), tied(50), 45, 0.3, -0.25),
            Sample(corners(20), normal(20), 3, values(0.25, float32), values(0, float32)),
        ],
        edges=[
            Sample(corners(0), normal(0), 2, 0.5, 0),
            Sample(corners(3), normal(3), 0, 0.5, 0),
            Sample(values(AWKWARD), values([1] * 5), 5, 0.5, 0),
            Sample(
                corners(5, reach=900), values([np.nan, -0.0, np.inf, 0, -np.inf]), 5, 0, -np.inf
            ),
        ],
        errors=[
            Raises(ValueError, "scores has shape", Sample(corners(3), normal(2), 2, 0.5, 0)),
            Raises(ValueError, "max_output_size is -1", Sample(corners(3), normal(3), -1, 0.5, 0)),
            Raises(ValueError, "iou_threshold has", Sample(corners(3), normal(3), 1, normal(2), 0)),
        ],
    ),
    OpCase(
        torch_npu.npu_nms_with_mask,
        with_mask,
        [Sample(scored(30, 5), 0.2), Sample(scored(9, 8), 0.1)],
        edges=[Sample(scored(0, 5), 0.5), Sample(values([[*box, 1] for box in AWKWARD]), 0.5)],
        errors=[Raises(ValueError, "5 or 8", Sample(corners(3), 0.5))],
    ),
    OpCase(
        torch_npu.npu_nms_rotated,
        nms_rotated,
        [
            Sample(rotated(40), tied(40), 0.3),
            Sample(corners(20, angle=90), tied(20), 0, 0.25, 4, 1),
        ],
        edges=[Sample(rotated(0), normal(0), 0.5)],
        errors=[Raises(ValueError, "mode is 2", Sample(rotated(2), normal(2), 0.5, mode=2))],
        no_vmap="the result's length depends on the data",
    ),
    OpCase(
        torch_npu.npu_batch_nms,
        batch_nms,
        [
            Sample(corners(2, 12, 1), uniform(0, 1, 2, 12, 3), 0.25, 0.2, 3, 7),
            Sample(
                corners(1, 2, 6, axis=2),
                uniform(0, 1, 1, 6, 2),
                0.5,
                0.2,
                9,
                15,
                transpose_box=True,
            ),
        ],
        edges=[
            Sample(corners(2, 9, 3), tied(2, 9, 3), 0, 0.3, 4, 8),
            Sample(corners(2, 0, 1), normal(2, 0, 3), 0, 0.5, 2, 3),
            Sample(values([[[box] for box in AWKWARD]]), tied(1, 5, 2), -1, 0.5, 5, 9),
        ],
        errors=[
            Raises(
                ValueError, "for 2 classes", Sample(corners(1, 3, 2), normal(1, 3, 4), 0, 1, 2, 2)
            )
        ],
    ),
]
