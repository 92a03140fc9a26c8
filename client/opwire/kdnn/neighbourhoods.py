"""Pooling, resampling and local response normalization."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opwire import prims
from opwire.array_api.arguments import at_least, real, require_choice
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.kdnn.geometry import Geometry, parse_geometry, per_axis
from opwire.kdnn.operands import (
    ALL_SIX,
    FLOATS,
    SPATIAL_RANKS,
    affine,
    alike,
    constant,
    laid_out_as,
    operand,
    result_dtype,
    shape_argument,
    working,
)
from opwire.kdnn.tags import bind_as
from opwire.nn.geometry import PerAxis
from opwire.nn.neighbours import neighbour_means
from opwire.prims.dtypes import float32, float64
from opwire.prims.layout import Shape

__all__ = [
    "lrn", "lrn_backward", "pooling", "pooling_backward", "resampling", "resampling_backward",
]  # fmt: skip


def _misses_input(extent: int, count: int, taps: int, step: int, pad: int, gap: int) -> bool:
    """Whether one of the `count` windows along an axis has every tap in the padding."""
    if (taps - 1) * gap < pad or (count - 1) * step - pad >= extent:
        return True
    # Taps may also straddle the input. Where they first land repeats within `extent` + 1 windows.
    early_starts = range(-pad, 0, step)[: min(count, extent + 1)]
    return gap > extent and any(start % gap >= extent for start in early_starts)


def _pool(
    x: Tensor, algorithm: str, kernel: Any, geometry: Geometry
) -> tuple[Shape, dict[str, Any]]:
    """The result's shape, and the primitive's attributes."""
    require_choice("algorithm", algorithm, ("max", "avg_p", "avg_np"))
    extents = x.shape[2:]
    window = per_axis("kernel", kernel, (1,) * len(extents))
    counts = geometry.positions("kernel", extents, window)
    before = [pair[0] for pair in geometry.padding]
    if any(map(_misses_input, extents, counts, window, geometry.stride, before, geometry.dilation)):
        raise ValueError(
            f"padding_l and padding_r, {geometry.padding}, leave a window of kernel {window} with "
            "no element of src; expected less padding or dilation"
        )
    attrs = {"window": window, **geometry.attrs}
    if algorithm != "max":
        attrs["counted"] = geometry.padding if algorithm == "avg_p" else ((0, 0),) * len(extents)
    return x.shape[:2] + counts, attrs


@api("kdnn")
def pooling(
    src: TensorLike,
    *,
    algorithm: str,
    kernel: PerAxis,
    strides: PerAxis = 1,
    padding_l: PerAxis = 0,
    padding_r: PerAxis | None = None,
    dilation: PerAxis = 0,
) -> Tensor:
    """Each window's "max", or its average with ("avg_p") or without ("avg_np") the padding."""
    x = operand("src", src, ALL_SIX, SPATIAL_RANKS)
    geometry = parse_geometry(x.ndim - 2, strides, padding_l, padding_r, dilation)
    _, attrs = _pool(x, algorithm, kernel, geometry)
    if algorithm == "max":
        return bind_as(x, prims.max_pool, x, **attrs)
    # An average of integers that is exactly a half has to stay so, for the rounding to even.
    terms = x if x.dtype in FLOATS else cast(x, float64)
    return laid_out_as(x, bind_as(x, prims.avg_pool, terms, **attrs))


@api("kdnn")
def pooling_backward(
    src: TensorLike,
    diff_dst: TensorLike,
    *,
    algorithm: str,
    kernel: PerAxis,
    strides: PerAxis = 1,
    padding_l: PerAxis = 0,
    padding_r: PerAxis | None = None,
    dilation: PerAxis = 0,
) -> Tensor:
    """The gradient of `pooling`. A window's first maximum takes all of it."""
    x = operand("src", src, FLOATS, SPATIAL_RANKS)
    geometry = parse_geometry(x.ndim - 2, strides, padding_l, padding_r, dilation)
    shape, attrs = _pool(x, algorithm, kernel, geometry)
    t = alike("diff_dst", diff_dst, x, shape)
    if algorithm == "max":
        return bind_as(x, prims.max_pool_scatter, x, t, **attrs)
    return bind_as(x, prims.avg_pool_transpose, t, extents=x.shape[2:], **attrs)


def _resampling(x: Tensor, name: str, target: Sequence[int], algorithm: str) -> dict[str, Any]:
    require_choice("algorithm", algorithm, ("nearest", "linear"))
    shape = shape_argument(name, target, x.ndim)
    if shape[:2] != x.shape[:2]:
        raise ValueError(f"{name} is {shape}; expected it to begin with {x.shape[:2]}")
    mode = "nearest-exact" if algorithm == "nearest" else algorithm
    zooms = (0.0,) * (x.ndim - 2)
    return {"extents": shape[2:], "mode": mode, "align_corners": False, "zooms": zooms}


@api("kdnn")
def resampling(
    src: TensorLike, *, dst_shape: Sequence[int], algorithm: str = "nearest", dst_dtype: Any = None
) -> Tensor:
    """`src` interpolated between pixel centres to `dst_shape`, by "nearest" or "linear"."""
    x = operand("src", src, ALL_SIX, SPATIAL_RANKS)
    attrs = _resampling(x, "dst_shape", dst_shape, algorithm)
    dtype = result_dtype("dst_dtype", dst_dtype, x, ALL_SIX)
    return laid_out_as(x, bind_as(x, prims.resample, *working(dtype, x), **attrs), dtype)


@api("kdnn")
def resampling_backward(
    diff_dst: TensorLike,
    *,
    src_shape: Sequence[int],
    algorithm: str = "nearest",
    diff_src_dtype: Any = None,
) -> Tensor:
    """The gradient of `resampling`."""
    t = operand("diff_dst", diff_dst, FLOATS, SPATIAL_RANKS)
    attrs = _resampling(t, "src_shape", src_shape, algorithm)
    dtype = result_dtype("diff_src_dtype", diff_src_dtype, t, FLOATS)
    return laid_out_as(t, bind_as(t, prims.resample_transpose, *working(dtype, t), **attrs), dtype)


class _Response(NamedTuple):
    across_channels: bool
    size: int
    alpha: float
    beta: float
    k: float

    def pooled(self, x: Tensor, factor: float, offset: float) -> Tensor:
        """offset + factor · (alpha / n) · the sum of each element's window."""
        means, count = neighbour_means(x, (self.size - 1) // 2, self.across_channels)
        divisor = self.size if self.across_channels else self.size ** (x.ndim - 2)
        return affine(means, factor * self.alpha * count / divisor, offset)

    def gain(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each element's divisor before the power, and what the element is multiplied by."""
        base = self.pooled(bind(prims.square, x), 1, self.k)
        return base, bind(prims.pow, base, constant(-self.beta))


def _response(algorithm: str, local_size: int, alpha: float, beta: float, k: float) -> _Response:
    require_choice("algorithm", algorithm, ("across_channels", "within_channel"))
    size = at_least(1, "local_size", local_size)
    numbers = real("alpha", alpha), real("beta", beta), real("k", k)
    return _Response(algorithm == "across_channels", size, *numbers)


@api("kdnn")
def lrn(
    src: TensorLike,
    *,
    algorithm: str = "across_channels",
    local_size: int = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
) -> Tensor:
    """Local response normalization: src / (k + alpha · the window's mean square) ** beta."""
    source = operand("src", src, FLOATS, SPATIAL_RANKS)
    response = _response(algorithm, local_size, alpha, beta, k)
    x = laid_out_as(None, source, float32)
    return laid_out_as(source, x * response.gain(x)[1])


@api("kdnn")
def lrn_backward(
    src: TensorLike,
    diff_dst: TensorLike,
    *,
    algorithm: str = "across_channels",
    local_size: int = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
) -> Tensor:
    """The gradient of `lrn`."""
    source = operand("src", src, FLOATS, SPATIAL_RANKS)
    response = _response(algorithm, local_size, alpha, beta, k)
    x, t = (laid_out_as(None, y, float32) for y in (source, alike("diff_dst", diff_dst, source)))
    base, gain = response.gain(x)
    direct = t * gain
    through_windows = response.pooled(direct * x / base, -2 * response.beta, 0.0)
    return laid_out_as(source, direct + x * through_windows)
