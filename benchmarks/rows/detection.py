"""Detection operators, against whichever of ONNX Runtime, torchvision and OpenCV import."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import OPWIRE, Contenders, Finished, Row, Rows, normal
from benchmarks.peers.local import ONNX_RUNTIME, eager, onnx_node
from benchmarks.rows.kernels import Shape, size
from opwire import torch_npu

TORCHVISION, OPENCV = "torchvision", "OpenCV"
IMAGE = (800, 1216)


def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    # A torchvision built for another PyTorch fails as it registers its operators.
    except (ImportError, RuntimeError):
        return None


vision, cv2 = optional("torchvision.ops"), optional("cv2")


def uniform(low: Any, high: Any, *shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape).astype(np.float32)


def corners(count: int, image: Shape = IMAGE, seed: int = 0) -> np.ndarray:
    sides = uniform(16, 256, count, 2, seed=2 * seed)
    low = uniform(0, image[::-1] - sides, count, 2, seed=2 * seed + 1)
    return np.hstack([low, low + sides])


def roi_align(shape: Shape, count: int, side: int, reduction: int, image: Shape) -> Contenders:
    x, boxes, scale = normal(*shape), corners(count, image), 1 / reduction
    rois = np.pad(boxes, [(0, 0), (1, 0)])
    attrs = {"output_height": side, "output_width": side, "spatial_scale": scale}
    found = {
        OPWIRE: Finished(torch_npu.npu_roi_align, x, rois, scale, side, side, 2, 2),
        ONNX_RUNTIME: onnx_node(
            "RoiAlign", x, boxes, np.zeros(count, np.int64), sampling_ratio=2, **attrs
        ),
    }
    if vision:
        found[TORCHVISION] = eager(vision.roi_align, x, rois, side, scale, 2, True)
    return found


def nms(count: int, threshold: float) -> Contenders:
    boxes = corners(count)
    # Distinct, since the peers break ties in their own ways.
    scores = (np.random.default_rng(0).permutation(count).astype(np.float32) + 1) / count
    limits = np.array([count]), np.array([threshold], np.float32)
    onnx = onnx_node("NonMaxSuppression", boxes[None], scores[None, None], *limits)

    def ours(boxes: Any, scores: Any) -> Any:
        indices, kept = torch_npu.npu_nms_v4(boxes, scores, count, threshold, 0)
        return indices[: int(kept)]

    found = {OPWIRE: Finished(ours, boxes, scores), ONNX_RUNTIME: lambda: onnx()[0][:, 2]}
    if vision:
        found[TORCHVISION] = eager(vision.nms, boxes, scores, threshold)
    if cv2:
        rectangles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(np.float64)
        found[OPENCV] = lambda: np.asarray(cv2.dnn.NMSBoxes(rectangles, scores, 0, threshold))
    return found


def rotated(count: int, seed: int) -> np.ndarray:
    low, high = np.hsplit(corners(count, seed=seed), 2)
    return np.hstack([(low + high) / 2, high - low, uniform(-180, 180, count, 1, seed=seed)])


def opencv_iou(first: np.ndarray, second: np.ndarray) -> Callable[[], Any]:
    """OpenCV takes one pair a call, so it is given only the pairs whose circles meet."""
    a, b = ([((x, y), (w, h), t) for x, y, w, h, t in boxes.tolist()] for boxes in (first, second))

    def run() -> np.ndarray:
        apart = np.hypot(first[:, :1] - second[:, 0], first[:, 1:2] - second[:, 1])
        reach = np.add.outer(*(np.hypot(x[:, 2], x[:, 3]) / 2 for x in (first, second)))
        shared = np.zeros_like(apart)
        for i, j in np.argwhere(apart < reach).tolist():
            kind, points = cv2.rotatedRectangleIntersection(a[i], b[j])
            shared[i, j] = cv2.contourArea(points) if kind else 0
        return (shared / (np.add.outer(*(x[:, 2] * x[:, 3] for x in (first, second))) - shared))[
            None
        ]

    return run


def rotated_iou(rows: int, columns: int) -> Contenders:
    first, second = rotated(rows, 0), rotated(columns, 1)
    found = {OPWIRE: Finished(torch_npu.npu_rotated_iou, first[None], second[None])}
    if vision:
        # Its angles turn the other way.
        mirrored = (x * np.float32([1, 1, 1, 1, -1]) for x in (first, second))
        found[TORCHVISION] = eager(lambda a, b: vision.box_iou(a, b, "cxcywhr")[None], *mirrored)
    if cv2:
        found[OPENCV] = opencv_iou(first, second)
    return found


def deformable_conv(shape: Shape, masked: bool) -> Contenders:
    channels, plane = shape[1], shape[2:]
    x, weight, bias = normal(*shape), normal(channels, channels, 3, 3), normal(channels)
    across, down = uniform(-2, 2, 2, 1, 9, *plane)
    masks = [uniform(0, 1, 1, 9, *plane)] if masked else []
    interleaved = np.stack([down, across], 2).reshape(1, 18, *plane)

    def ours(*tensors: Any) -> Any:
        return torch_npu.npu_deformable_conv2d(
            *tensors, [3, 3], [1] * 4, [1] * 4, modulated=masked
        )[0]

    found = {
        OPWIRE: Finished(ours, x, weight, np.hstack([across, down, *masks]), bias),
        ONNX_RUNTIME: onnx_node("DeformConv", x, weight, interleaved, bias, *masks, pads=[1] * 4),
    }
    if vision:
        found[TORCHVISION] = eager(
            vision.deform_conv2d, x, interleaved, weight, bias, 1, 1, 1, *masks
        )
    return found


ROI_ALIGNS = [
    ((1, 16, 32, 32), 8, 7, 32, (1024, 1024)),
    ((1, 256, 100, 152), 100, 14, 8, IMAGE),
    ((1, 256, 200, 304), 1000, 7, 4, IMAGE),
]
SUPPRESSIONS = [(100, 0.5), (1000, 0.7), (6000, 0.7), (12000, 0.7)]
ROTATED_PAIRS = [(8, 8), (2000, 64), (1000, 1000)]
DEFORMABLE_CONVS = [
    ((1, 8, 16, 16), False),
    ((1, 512, 25, 38), False),
    ((1, 256, 50, 76), True),
    ((1, 128, 100, 152), False),
]


def rows() -> Rows:
    for shape, count, side, *rest in ROI_ALIGNS:
        problem = f"{size(shape)}, {count} boxes to {side}×{side}"
        yield Row("roi_align", problem, partial(roi_align, shape, count, side, *rest))
    for count, threshold in SUPPRESSIONS:
        yield Row("nms", f"{count} boxes, threshold {threshold}", partial(nms, count, threshold), 0)
    for counts in ROTATED_PAIRS if vision or cv2 else ():
        # Against exact polygons, OpenCV is up to 6e-4 out on these boxes.
        yield Row(
            "rotated IoU",
            f"{size(counts)} boxes",
            partial(rotated_iou, *counts),
            1e-3 if cv2 else 1e-4,
        )
    for shape, masked in DEFORMABLE_CONVS:
        problem = f"{size(shape)}, k3 p1{', with mask' * masked}"
        yield Row("deformable conv", problem, partial(deformable_conv, shape, masked))
