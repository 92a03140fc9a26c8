"""Pooling over regions of interest."""

from collections.abc import Sequence

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import at_least, integer, real
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor
from opwire.prims.regions import MAX_BIN_SAMPLES
from opwire.torch_npu.operands import integer_list, shaped, wide_as
from opwire.torch_npu.signatures import operator

__all__ = ["npu_ps_roi_pooling", "npu_roi_align", "npu_roi_alignbk"]


def _regions(
    rois: Tensor, spatial_scale: float, *, inclusive: bool, least_size: float | None
) -> Tensor:
    """(image, left, top, width, height) in the map's pixels. `inclusive` ends name a last pixel.

    With no least size, the regions are aligned: pixel k is centred on k + 0.5.
    """
    scale = real("spatial_scale", spatial_scale)
    start, end = rois[:, 1:3] * scale, (rois[:, 3:] + 1 if inclusive else rois[:, 3:]) * scale
    if least_size is None:
        return xp.concat([rois[:, :1], start - 0.5, end - start], 1)
    return xp.concat([rois[:, :1], start, xp.maximum(end - start, least_size)], 1)


def _aligned_regions(like: Tensor, rois: Tensor, spatial_scale: float, end_mode: int) -> Tensor:
    mode = at_least(0, "roi_end_mode", end_mode)
    rois = wide_as(like, "rois", rois, "R", 5)
    return _regions(rois, spatial_scale, inclusive=mode == 1, least_size=1 if mode < 2 else None)


def _samples(sample_num: int) -> int:
    if integer("sample_num", sample_num) > MAX_BIN_SAMPLES:
        raise ValueError(f"sample_num is {sample_num}; expected at most {MAX_BIN_SAMPLES}")
    return max(int(sample_num), 0)


def _bins(height: int, width: int) -> tuple[int, int]:
    return at_least(1, "pooled_height", height), at_least(1, "pooled_width", width)


@operator(spelled={"features": "self"})
def npu_roi_align(
    self: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sample_num: int,
    roi_end_mode: int,
) -> Tensor:
    """Pool each (image, x1, y1, x2, y2) of (N, C, H, W) bilinearly, to (R, C, height, width).

    `roi_end_mode` 0 is torchvision's `aligned=False`, 1 adds a pixel to the ends, 2 is aligned.
    """
    self = shaped("self", self, "N", "C", "H", "W")
    regions = _aligned_regions(self, rois, spatial_scale, roi_end_mode)
    bins, samples = _bins(pooled_height, pooled_width), _samples(sample_num)
    return bind(prims.roi_pool, self, regions, bins=bins, method="bilinear", samples=samples)


@operator()
def npu_roi_alignbk(
    self: Tensor,
    rois: Tensor,
    xdiff_shape: Sequence[int],
    pooled_width: int,
    pooled_height: int,
    spatial_scale: float,
    sample_num: int,
    roi_end_mode: int | None = None,
) -> Tensor:
    """The gradient of `npu_roi_align` for features of `xdiff_shape`. The width comes first here."""
    shape = integer_list("xdiff_shape", xdiff_shape, 4, least=0)
    self = shaped("self", self, "R", shape[1], *_bins(pooled_height, pooled_width))
    rois = shaped("rois", rois, len(self), 5, beside=self)
    regions = _aligned_regions(
        self, rois, spatial_scale, 1 if roi_end_mode is None else roi_end_mode
    )
    samples = _samples(sample_num)
    return bind(prims.roi_spread, self, regions, shape=shape, method="bilinear", samples=samples)


@operator(spelled={"x": "self"})
def npu_ps_roi_pooling(
    self: Tensor, rois: Tensor, spatial_scale: float, group_size: int, output_dim: int
) -> Tensor:
    """R-FCN's position-sensitive pooling of (B, 5, R) regions, to (B·R, output_dim, G, G)."""
    side = at_least(1, "group_size", group_size)
    self = shaped("self", self, "B", at_least(1, "output_dim", output_dim) * side**2, "H", "W")
    rows = xp.round(wide_as(self, "rois", rois, "B", 5, "R")).mT
    rows = rows.reshape(rows.shape[0] * rows.shape[1], 5)
    regions = _regions(rows, spatial_scale, inclusive=True, least_size=0.1)
    return bind(
        prims.roi_pool, self, regions, bins=(side, side), method="position_sensitive", samples=0
    )
