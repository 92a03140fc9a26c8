"""Axis-aligned and rotated boxes, against shapely's polygons and the formulas one box at a time."""

from functools import partial
from math import atan, degrees, exp, floor, log, pi, radians, tan

import numpy as np
import shapely
from shapely import affinity

from opwire import float32, int32, torch_npu, uint8
from tests.operators.table import (
    Input,
    OpCase,
    Raises,
    Sample,
    indices,
    normal,
    uniform,
    values,
)

MATCHING_ONLY = "the vendor gives it no gradient"


def corners(*shape, axis=-1, reach=20, angle=None):
    def make(rng, _):
        low = rng.uniform(0, reach, (*shape, 2))
        parts = [low, low + rng.uniform(2, 14, (*shape, 2))]
        if angle:
            parts.append(rng.uniform(-angle, angle, (*shape, 1)))
        return np.moveaxis(np.concatenate(parts, -1), -1, axis)

    return Input(make)


def rotated(*shape):
    return uniform([0, 0, 2, 2, -400], [20, 20, 14, 14, 400], *shape, 5)


def polygon(box, corner_form=False):
    if len(box) == 4:
        return shapely.box(*box)
    x, y, w, h, angle = box
    upright = (x, y, w, h) if corner_form else (x - w / 2, y - h / 2, x + w / 2, y + h / 2)
    return affinity.rotate(shapely.box(*upright), angle)


def table(function, rows, columns):
    return np.array([[function(a, b) for b in columns] for a in rows]).reshape(
        len(rows), len(columns)
    )


def iou(bboxes, gtboxes, mode=0):
    def one(truth, box):
        shared = (polygon(truth) & polygon(box)).area
        first, second = ((b[2] - b[0] + 0.01) * (b[3] - b[1] + 0.01) for b in (truth, box))
        return shared / (first if mode else first + second - shared)

    return table(one, gtboxes, bboxes)


def penalised(kind, boxes, truths, trans=False, is_cross=False, mode=0):
    def one(truth, box):
        a, b = (polygon([*x, 0]) if trans else polygon(x) for x in (box, truth))
        union = (b.area if mode else a.area + b.area - (a & b).area) + 1e-9
        overlap, hull = (a & b).area / union, shapely.MultiPolygon([a, b]).envelope
        if kind == "giou":
            return overlap - (hull.area - union + 1e-9) / (hull.area + 1e-9)
        (w, h), (wt, ht), diagonal = (np.subtract(x.bounds[2:], x.bounds[:2]) for x in (a, b, hull))
        distance = overlap - a.centroid.distance(b.centroid) ** 2 / (diagonal @ diagonal + 1e-9)
        v = 4 / pi**2 * (atan(wt / (ht + 1e-9)) - atan(w / (h + 1e-9))) ** 2
        return distance if kind == "diou" else distance - v * v / (1 - overlap + v + 1e-9)

    found = table(one, truths.T, boxes.T)
    found = found if is_cross else np.diag(found)[None]
    return found.T if kind == "giou" else found


def penalised_case(function, kind, **defaults):
    centred = uniform(np.c_[[0, 0, 2, 2]], np.c_[[9, 9, 14, 14]], 4, 7)
    return OpCase(
        function,
        partial(penalised, kind, **defaults),
        [
            Sample(centred, centred, trans=True),
            Sample(corners(6, axis=0), corners(6, axis=0), trans=False, is_cross=False, mode=1),
            Sample(corners(5, axis=0), corners(3, axis=0), trans=False, is_cross=True),
        ],
        edges=[Sample(normal(4, 0), normal(4, 0))],
        errors=[
            Raises(
                ValueError, r"shape \(5, 4\); expected \(4, N\)", Sample(corners(5), corners(5))
            ),
            Raises(ValueError, "gtboxes has shape", Sample(centred, normal(4, 2), is_cross=False)),
        ],
    )


def rotated_overlap(boxes, queries, trans=False, mode=None, is_cross=True):
    def one(box, query):
        a, b = polygon(box, trans), polygon(query, trans)
        shared = (a & b).area if a.area and b.area else 0.0
        if mode is None:
            return shared
        return shared / ((a.area if mode else a.area + b.area - shared) + 1e-6)

    found = np.array([table(one, *pair) for pair in zip(boxes, queries, strict=True)])
    return found if is_cross else np.diagonal(found, 0, 1, 2)


def by_row(function, columns=4):
    def reference(first, second, *rest):
        rows = [function(a, b, *rest) for a, b in zip(first, second, strict=True)]
        return np.array(rows).reshape(-1, columns)

    return reference


def encode(a, g, *moments):
    w, h = a[2] - a[0] + 1, a[3] - a[1] + 1
    shifts = [(g[0] + g[2] - a[0] - a[2]) / 2 / w, (g[1] + g[3] - a[1] - a[3]) / 2 / h]
    deltas = [*shifts, np.log((g[2] - g[0] + 1) / w), np.log((g[3] - g[1] + 1) / h)]
    return np.subtract(deltas, moments[:4]) / moments[4:]


def decode(box, deltas, *rest):
    d, (height, width), reach = deltas * rest[4:8] + rest[:4], rest[8], abs(log(rest[9]))
    decoded = np.zeros(4)
    for k, extent in enumerate((width, height)):
        side = box[k + 2] - box[k] + 1
        centre = (box[k] + box[k + 2]) / 2 + side * d[k]
        side *= exp(min(max(d[k + 2], -reach), reach))
        decoded[k::2] = np.clip([centre - side / 2 + 0.5, centre + side / 2 - 0.5], 0, extent - 1)
    return decoded


def yolo(anchors, truths, strides):
    def one(a, g, stride):
        shifts = [(g[k] + g[k + 2] - a[k] - a[k + 2]) / 2 / stride + 0.5 for k in (0, 1)]
        scales = [log(max((g[k + 2] - g[k]) / (a[k + 2] - a[k]), 1e-6)) for k in (0, 1)]
        return [*np.clip(shifts, 1e-6, 1 - 1e-6), *scales]

    return np.array(list(map(one, anchors, truths, strides)))


def described(box):
    w, h = max(box[2] - box[0], 1), max(box[3] - box[1], 1)
    return box[0] + w / 2, box[1] + h / 2, w, h, tan(radians(box[4]))


def rotated_encode(anchor, truth, weight):
    (x, y, w, h, t), (gx, gy, gw, gh, gt) = described(anchor), described(truth)
    return weight * [(gx - x) / w, (gy - y) / h, log(gw / w), log(gh / h), gt - t]


def rotated_decode(anchor, deltas, weight):
    (x, y, w, h, t), d = described(anchor), deltas / weight
    x, y, w, h = x + d[0] * w, y + d[1] * h, w * exp(d[2]), h * exp(d[3])
    return [x - w / 2, y - h / 2, x + w / 2, y + h / 2, degrees(atan(t + d[4]))]


def by_column(function):
    return lambda first, second, weight: np.array(
        [by_row(function, 5)(a.T, b.T, weight).T for a, b in zip(first, second, strict=True)]
    )


def response_flags(boxes, size, stride, anchors):
    flags = np.zeros((*size, anchors), np.uint8)
    for x1, y1, x2, y2 in boxes[~np.isnan(boxes).any(1)]:
        x, y = floor((x1 + x2) / 2 / stride[0]), floor((y1 + y2) / 2 / stride[1])
        flags[min(max(y, 0), size[0] - 1), min(max(x, 0), size[1] - 1)] = 1
    return flags.ravel()


def grid_assign(labels, overlaps, flags, best, best_truth, peak, peak_box, count, high, low, every):
    labels = np.where((flags != 0) & (best > high), best_truth + 1, labels)
    for g in range(min(count, len(overlaps))):
        for box in np.flatnonzero(flags) if peak[g] > low else ():
            if overlaps[g, box] == peak[g] if every else box == peak_box[g]:
                labels[box] = g + 1
    return labels


def assignment(truths, count, every):
    def eighths(*shape):
        return Input(lambda rng, _: rng.integers(1, 8, shape) / 8, float32)

    per_box = indices(2, 30, dtype=uint8), eighths(30), indices(5, 30, dtype=int32)
    per_truth = eighths(truths), indices(30, truths, dtype=int32)
    return Sample(normal(30), eighths(truths, 30), *per_box, *per_truth, count, 0.5, 0.25, every)


MOMENTS = (0.1, -0.1, 0.05, 0, 0.1, 0.2, 0.5, 0.3)
# Equal, turned onto themselves, touching, nested, flat, far away and tiny inside a large one.
AWKWARD = values(
    [
        [
            [4, 4, 4, 2, 0],
            [4, 4, 2, 4, 90],
            [4, 4, 4, 2, 180],
            [8, 4, 4, 2, 0],
            [5, 4, 2, 2, 0],
            [4, 4, 0, 2, 30],
            [900, 4, 4, 2, 45],
            [0, 0, 200, 200, 20],
            [60, 50, 0.25, 0.5, 70],
        ]
    ]
)

CASES = [
    *(
        OpCase(
            function,
            iou,
            [Sample(corners(37), corners(5)), Sample(corners(3), corners(4), 1)],
            edges=[Sample(corners(0), corners(2)), Sample(values([[1, 1, 1, 5]]), corners(2))],
            errors=[
                Raises(ValueError, "mode is 2", Sample(corners(2), corners(2), 2)),
                Raises(TypeError, "bboxes has dtype int32", Sample(corners(2), corners(2)), int32),
            ],
            no_grad=MATCHING_ONLY,
        )
        for function in (torch_npu.npu_iou, torch_npu.npu_ptiou)
    ),
    penalised_case(torch_npu.npu_giou, "giou"),
    penalised_case(torch_npu.npu_diou, "diou"),
    penalised_case(torch_npu.npu_ciou, "ciou", is_cross=True),
    penalised_case(torch_npu.contrib.function.npu_diou, "diou", trans=True),
    penalised_case(torch_npu.contrib.function.npu_ciou, "ciou", trans=True),
    *(
        OpCase(
            function,
            partial(rotated_overlap, **defaults),
            [
                Sample(rotated(2, 5), rotated(2, 19)),
                Sample(corners(1, 6, angle=90), corners(1, 7, angle=90), True),
                *more,
            ],
            edges=[Sample(AWKWARD, AWKWARD), Sample(rotated(1, 0), rotated(1, 2))],
            errors=[Raises(ValueError, "query_boxes has", Sample(rotated(2, 3), rotated(1, 3)))],
            no_grad=MATCHING_ONLY,
        )
        for function, defaults, more in (
            (torch_npu.npu_rotated_overlaps, {}, []),
            (
                torch_npu.npu_rotated_iou,
                {"mode": 0},
                [Sample(rotated(2, 9), rotated(2, 9), mode=1, is_cross=False)],
            ),
        )
    ),
    OpCase(
        torch_npu.npu_bounding_box_encode,
        by_row(encode),
        [Sample(corners(9), corners(9), *MOMENTS)],
        edges=[
            Sample(corners(0), corners(0), *MOMENTS),
            Sample(corners(1), values([[9, 0, 2, 4]]), *MOMENTS),
        ],
        errors=[Raises(TypeError, "stds3 is 'a'", Sample(corners(1), corners(1), *[1] * 7, "a"))],
    ),
    OpCase(
        torch_npu.npu_bounding_box_decode,
        by_row(decode),
        [Sample(corners(19), normal(19, 4), *MOMENTS, (20, 28), 0.6)],
        errors=[
            Raises(
                ValueError,
                "wh_ratio_clip is 0",
                Sample(corners(1), corners(1), *MOMENTS, (2, 2), 0),
            )
        ],
    ),
    OpCase(
        torch_npu.npu_yolo_boxes_encode,
        yolo,
        [Sample(corners(4), corners(4), values([8, 16, 32, 32], int32))],
        edges=[Sample(corners(1), values([[9, 0, 2, 4]]), values([2], int32))],
        errors=[Raises(TypeError, "stride has dtype", Sample(corners(1), corners(1), normal(1)))],
    ),
    OpCase(
        torch_npu.npu_rotated_box_encode,
        by_column(rotated_encode),
        [Sample(*[corners(2, 7, axis=1, angle=70)] * 2, uniform(1, 2, 5))],
    ),
    OpCase(
        torch_npu.npu_rotated_box_decode,
        by_column(rotated_decode),
        [Sample(corners(2, 7, axis=1, angle=70), normal(2, 5, 7), uniform(1, 2, 5))],
    ),
    OpCase(
        torch_npu.npu_anchor_response_flags,
        response_flags,
        [Sample(corners(6), (3, 5), (4, 8), 2)],
        edges=[
            Sample(corners(0), (2, 2), (4, 4), 1),
            Sample(values([[np.nan, 0, 1, 1], [-6e4, 6e4, -6e4, 6e4]]), (2, 3), (4, 4), 3),
        ],
        errors=[Raises(ValueError, "stride is", Sample(corners(1), (2, 2), (0, 4), 1))],
    ),
    OpCase(
        torch_npu.npu_grid_assign_positive,
        grid_assign,
        [assignment(5, 4, True), assignment(5, 9, False)],
        edges=[assignment(0, 0, True)],
    ),
]
