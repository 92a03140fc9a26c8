"""Region pooling and deformable convolution, against PyTorch's `grid_sample` and plain loops."""

from itertools import product
from math import ceil, floor

import numpy as np
import torch
import torch.nn.functional as F

from opwire import float32, torch_npu
from tests.operators.table import (
    Input,
    OpCase,
    Raises,
    Sample,
    normal,
    through_torch,
    uniform,
    values,
)


def read(images, x, y, padding_mode):
    height, width = images.shape[2:]
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
    return F.grid_sample(images, grid, padding_mode=padding_mode, align_corners=False)


def roi_align(features, rois, scale, height, width, samples, mode):
    def points(first, last, bins):
        size = (last + (mode == 1) - first) * scale
        size = size if mode >= 2 else max(size, 1)
        count = samples if samples > 0 else max(ceil(size / bins), 0)
        shares = (torch.arange(bins * count, dtype=torch.float64) + 0.5) / (bins * count)
        return first * scale - 0.5 * (mode >= 2) + shares * size

    pooled = features.new_zeros(len(rois), features.shape[1], height, width)
    for number, (image, x1, y1, x2, y2) in enumerate(rois.tolist()):
        y, x = torch.meshgrid(points(y1, y2, height), points(x1, x2, width), indexing="ij")
        if x.numel():
            near = (y >= -1) & (y <= features.shape[2]) & (x >= -1) & (x <= features.shape[3])
            found = read(features[None, int(image)], x[None], y[None], "border") * near
            pooled[number] = F.adaptive_avg_pool2d(found[0], (height, width))
    return pooled


def roi_align_backward(gradient, rois, shape, width, height, scale, samples, mode=1):
    def forward(features):
        return roi_align(features, rois, scale, height, width, samples, mode)

    return torch.autograd.functional.vjp(forward, gradient.new_zeros(shape), gradient)[1]


def ps_roi_pooling(x, rois, scale, side, channels):
    def pixels(first, last, number):
        step = max((last + 1 - first) * scale, 0.1) / side
        start = first * scale + number * step
        return slice(max(floor(start), 0), max(ceil(start + step), 0))

    rows = np.round(rois).transpose(0, 2, 1).reshape(-1, 5)
    pooled = np.zeros((len(rows), channels, side, side))
    for (number, (image, x1, y1, x2, y2)), i, j in product(
        enumerate(rows), range(side), range(side)
    ):
        crop = x[:, i * side + j :: side * side, pixels(y1, y2, i), pixels(x1, x2, j)]
        if crop.size:
            pooled[number, :, i, j] = crop[int(image)].mean((1, 2))
    return pooled


def deformable(x, weight, offset, bias, kernel, stride, padding, dilation=(1,) * 4, **options):
    runs, (kh, kw), (height, width) = options.get("deformable_groups", 1), kernel, offset.shape[2:]
    moves = offset.unflatten(1, (-1, runs, kh, kw))
    columns = x.new_zeros(*x.shape[:2], height * kh, width * kw)
    for run, i, j in product(range(runs), range(kh), range(kw)):
        dx, dy, *mask = moves[:, :, run, i, j].unbind(1)
        ys = torch.arange(height)[:, None] * stride[2] - padding[0] + i * dilation[2] + dy
        xs = torch.arange(width) * stride[3] - padding[2] + j * dilation[3] + dx
        found = read(x.chunk(runs, 1)[run], xs, ys, "zeros") * (mask[0][:, None] if mask else 1)
        columns.chunk(runs, 1)[run][..., i::kh, j::kw] = found
    return F.conv2d(columns, weight, bias, kernel, groups=options.get("groups", 1)), columns


def rois(count, images, transposed=False):
    """They reach outside a 30 by 40 picture. Eighths keep their arithmetic exact."""

    def make(rng, _):
        low = rng.integers(-80, 280, (count, 2)) / 8
        rows = np.c_[
            rng.integers(0, images, count), low, low + rng.integers(1, 200, (count, 2)) / 8
        ]
        return rows.reshape(images, -1, 5).transpose(0, 2, 1) if transposed else rows

    return Input(make, float32)


# A point, reversed ends, far outside, and many times the image.
AWKWARD = values([[0, 3, 3, 3, 3], [0, 9, 7, 1, 2], [0, 90, 90, 99, 99], [0, -91, -70, 83, 95]])
DENSE = ([3, 3], [1, 1, 1, 1], [1, 1, 1, 1])

CASES = [
    OpCase(
        torch_npu.npu_roi_align,
        through_torch(roi_align),
        [
            Sample(normal(2, 19, 8, 10), rois(6, 2), 0.25, 3, 7, 2, 0),
            Sample(normal(3, 2, 15, 20), rois(5, 2), 0.5, 2, 3, 0, 2),
            Sample(normal(1, 3, 8, 10), rois(4, 1), 0.25, 4, 1, 3, 1),
        ],
        edges=[
            Sample(normal(1, 2, 4, 4), rois(0, 1), 1, 2, 2, 2, 0),
            Sample(normal(1, 2, 1, 1), rois(9, 1), 0.03125, 2, 2, 2, 0),
            *(
                Sample(uniform(1, 2, 1, 2, 9, 11), AWKWARD, 1, 2, 4, samples, mode)
                for samples, mode in product((-1, 2), (0, 2))
            ),
        ],
        errors=[
            Raises(ValueError, message, Sample(normal(1, 2, 4, 4), regions, 1, *rest))
            for message, regions, rest in (
                ("rois has shape", normal(2, 4), (2, 2, 2, 0)),
                ("pooled_width is 0", rois(1, 1), (2, 0, 2, 0)),
                ("sample_num is 9999", rois(1, 1), (2, 2, 9999, 0)),
                ("roi_end_mode is -1", rois(1, 1), (2, 2, 2, -1)),
            )
        ],
    ),
    OpCase(
        torch_npu.npu_roi_alignbk,
        through_torch(roi_align_backward),
        [
            Sample(normal(9, 19, 3, 7), rois(9, 2), (2, 19, 4, 5), 7, 3, 0.125, 2),
            Sample(normal(9, 2, 2, 2), rois(9, 1), (2, 2, 8, 10), 2, 2, 0.25, 0, 2),
        ],
        errors=[
            Raises(
                ValueError,
                "self has shape",
                Sample(normal(1, 2, 3, 7), rois(1, 1), (1, 2, 4, 5), 3, 7, 1, 2),
            )
        ],
    ),
    OpCase(
        torch_npu.npu_ps_roi_pooling,
        ps_roi_pooling,
        [
            Sample(normal(2, 68, 8, 10), rois(6, 2, True), 0.25, 2, 17),
            Sample(normal(1, 32, 15, 20), rois(5, 1, True), 0.5, 4, 2),
        ],
        edges=[
            Sample(normal(1, 4, 3, 3), normal(1, 5, 0), 1, 2, 1),
            Sample(normal(1, 4, 3, 3), values([[[7], [9], [9], [12], [12]]]), 1, 2, 1),
        ],
        errors=[
            Raises(ValueError, "self has", Sample(normal(1, 5, 3, 3), normal(1, 5, 1), 1, 2, 1))
        ],
    ),
    OpCase(
        torch_npu.npu_deformable_conv2d,
        through_torch(deformable),
        [
            Sample(
                normal(2, 3, 4, 5),
                normal(7, 3, 3, 3),
                uniform(-2, 2, 2, 27, 4, 5),
                normal(7),
                *DENSE,
            ),
            Sample(
                *(normal(1, 6, 7, 6), normal(4, 3, 2, 3), uniform(-2, 2, 1, 36, 4, 4), None),
                *([2, 3], [1, 1, 2, 1], [0, 1, 2, 0], [1, 1, 1, 2]),
                groups=2,
                deformable_groups=3,
                modulated=False,
            ),
        ],
        edges=[
            Sample(normal(1, 80, 9, 9), normal(8, 80, 3, 3), normal(1, 27, 9, 9), None, *DENSE),
            Sample(normal(0, 2, 3, 3), normal(2, 2, 3, 3), normal(0, 27, 3, 3), None, *DENSE),
        ],
        errors=[
            Raises(
                ValueError,
                r"offset has shape .*; expected \(1, 27, 3, 3\)",
                Sample(normal(1, 2, 3, 3), normal(2, 2, 3, 3), normal(1, 18, 3, 3), None, *DENSE),
            )
        ],
    ),
]
