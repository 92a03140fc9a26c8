"""Dropout, padding, resizing, and the other layers that have no parameters."""

import math
from typing import Any

import opwire.array_api as xp
from opwire import nn, random
from opwire.array_api.arguments import integers, require_choice, wrap_axis
from opwire.array_api.promotion import cast, wide
from opwire.mindspore import ops
from opwire.mindspore.dtype import Type, float32
from opwire.mindspore.functions.random import sequence
from opwire.mindspore.functions.registry import OPERATORS
from opwire.mindspore.nn.cell import Cell
from opwire.mindspore.nn.simple import REQUIRED, layer
from opwire.mindspore.tensors import Tensor, lifted
from opwire.nn.geometry import same_padding
from opwire.prims import dtypes


class Dropout(Cell):
    """The first argument is the probability of keeping an element. `p` is that of zeroing it."""

    def __init__(self, keep_prob: float = 0.5, p: Any = None, dtype: Type = float32) -> None:
        super().__init__()
        self.keep_prob, self.p = keep_prob, None if isinstance(p, Type) else p  # 1.8 has no `p`
        if not 0 <= self._rate() < 1:
            raise ValueError(f"Dropout would zero a share of {self._rate()}; expected 0 to below 1")

    def _rate(self) -> float:
        return 1 - self.keep_prob if self.p is None else self.p

    def construct(self, x: Tensor) -> Any:
        if not self.training or not self._rate():
            return x
        return Tensor.from_opwire(nn.dropout(x.to_opwire(), self._rate(), seed=sequence("Dropout")))

    def extend_repr(self) -> str:
        return f"p={self._rate():g}"


class _ChannelDropout(Cell):
    _rank: int

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"{self.cls_name}: p is {p}; expected 0 to 1")
        self.p = p

    @lifted
    def construct(self, x: xp.Tensor) -> xp.Tensor:
        if not self.training:
            return x
        shape = x.shape[: -self._rank] + (1,) * self._rank
        kept = random.bernoulli(1.0 - self.p, shape, device=x.device, seed=sequence("Dropout"))
        return xp.where(kept, x, 0) / (1 - self.p or 1)


class Identity(Cell):
    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        super().__init__()

    def construct(self, x: Any) -> Any:
        return x


class ResizeBilinear(Cell):
    def __init__(self, half_pixel_centers: bool = False) -> None:
        super().__init__()
        self.half_pixel_centers = half_pixel_centers

    def construct(
        self, x: Tensor, size: Any = None, scale_factor: Any = None, align_corners: bool = False
    ) -> Any:
        if (size is None) == (scale_factor is None):
            raise ValueError("ResizeBilinear: expected either size or scale_factor")
        size = tuple(n * scale_factor for n in x.shape[2:]) if size is None else tuple(size)
        return ops.ResizeBilinearV2(align_corners, self.half_pixel_centers)(x, size)


class ClipByNorm(Cell):
    def __init__(self, axis: Any = None) -> None:
        super().__init__()
        self.axis = axis

    @lifted
    def construct(self, x: xp.Tensor, clip_norm: Any) -> Any:
        axis = None if self.axis == () else self.axis
        squares = xp.sum(xp.square(x := wide(x)), axis, keepdims=True)
        # The root has no derivative at zero, so the bound is applied before it.
        return x * clip_norm / xp.sqrt(xp.maximum(squares, clip_norm * clip_norm))


def _flatten(x: xp.Tensor, start_dim: int, end_dim: int) -> xp.Tensor:
    if x.ndim == 1 and start_dim == 1:
        return x[:, None]
    start, end = wrap_axis(start_dim, x.shape), wrap_axis(end_dim, x.shape) + 1
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:])


def _unflatten(x: xp.Tensor, axis: int, sizes: Any) -> xp.Tensor:
    axis = wrap_axis(axis, x.shape)
    return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def _pad(x: xp.Tensor, paddings: Any, mode: Any) -> xp.Tensor:
    require_choice("mode", mode, ("CONSTANT", "REFLECT", "SYMMETRIC"))
    return xp.pad(x, paddings, mode.lower())


def _border(rank: int, mode: Any) -> Any:
    def pad(x: xp.Tensor, padding: Any, value: float | None = None) -> xp.Tensor:
        widths = integers("padding", padding)
        return nn.pad(x, widths * 2 * rank if len(widths) == 1 else widths, mode, value)

    return pad


def _unfold(x: xp.Tensor, ksizes: Any, strides: Any, rates: Any, padding: str) -> xp.Tensor:
    """Settings are (1, rows, columns, 1). A patch's channels vary fastest."""
    require_choice("padding", padding.lower(), ("valid", "same"))
    window, steps, gaps = (tuple(setting[1:3]) for setting in (ksizes, strides, rates))
    (batch, channels, *extents), borders = x.shape, ((0, 0), (0, 0))
    if padding.lower() == "same":
        borders = same_padding(tuple(extents), window, steps, gaps)  # type: ignore[assignment]
    rows = (extents[0] + sum(borders[0]) - (window[0] - 1) * gaps[0] - 1) // steps[0] + 1
    patches = nn.unfold(x, window, gaps, borders, steps).reshape(
        batch, channels, math.prod(window), -1
    )
    return xp.swapaxes(patches, 1, 2).reshape(batch, channels * math.prod(window), rows, -1)


def _pixel_shuffle(x: xp.Tensor, factor: int) -> xp.Tensor:
    *batch, _, height, width = x.shape
    blocks = xp.moveaxis(x.reshape(*batch, -1, factor, factor, height, width), (-4, -3), (-3, -1))
    return blocks.reshape(*batch, -1, height * factor, width * factor)


def _pixel_unshuffle(x: xp.Tensor, factor: int) -> xp.Tensor:
    *batch, height, width = x.shape
    blocks = x.reshape(*batch, height // factor, factor, width // factor, factor)
    return xp.moveaxis(blocks, (-3, -1), (-4, -3)).reshape(*batch[:-1], -1, *blocks.shape[-4::2])


def _channel_shuffle(x: xp.Tensor, groups: int) -> xp.Tensor:
    return xp.swapaxes(x.reshape(len(x), groups, x.shape[1] // groups, -1), 1, 2).reshape(x.shape)


def _central_crop(x: xp.Tensor, fraction: float) -> xp.Tensor:
    (height, width), (top, left) = x.shape[-2:], (int((n - n * fraction) / 2) for n in x.shape[-2:])
    return x[..., top : height - top, left : width - left]


def _one_hot(x: xp.Tensor, axis: int, depth: int, on: float, off: float, dtype: Any) -> xp.Tensor:
    hits = x[..., None] == xp.arange(depth, device=x.device)
    return xp.moveaxis(cast(xp.where(hits, on, off), dtype), -1, axis)


def _matmul(x1: xp.Tensor, x2: xp.Tensor, transpose_x1: bool, transpose_x2: bool) -> Any:
    return OPERATORS["matmul"](x1.mT if transpose_x1 else x1, x2.mT if transpose_x2 else x2)


def _norm(x: xp.Tensor, axis: Any, keep_dims: bool) -> xp.Tensor:
    return xp.sqrt(xp.sum(x * x, None if axis == () else axis, keepdims=keep_dims))


def _moments(x: xp.Tensor, axis: Any, keep_dims: bool | None) -> tuple[xp.Tensor, xp.Tensor]:
    return x.mean(axis, keepdims=bool(keep_dims)), x.var(axis, keepdims=bool(keep_dims))


def _psnr(first: xp.Tensor, second: xp.Tensor, max_val: float) -> xp.Tensor:
    error = xp.square(cast(first, dtypes.float32) - cast(second, dtypes.float32))
    return 10 * xp.log10(max_val**2 / error.mean((-3, -2, -1)))


def _ssim(
    first: xp.Tensor, second: xp.Tensor, max_val: float, size: int, sigma: float, *k: float
) -> xp.Tensor:
    x, y = (cast(z, dtypes.float32) / max_val for z in (first, second))
    taps = xp.arange(size, dtype=dtypes.float32, device=x.device) - (size - 1) // 2
    bell = nn.softmax(-taps * taps / (2 * sigma**2))
    window = xp.broadcast_to(bell[:, None] * bell, (x.shape[1], 1, size, size))
    mean_x, mean_y, squares, product = (
        nn.conv2d(z, window, groups=x.shape[1]) for z in (x, y, x * x + y * y, x * y)
    )
    cross, power = 2 * mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    luminance = (cross + k[0] ** 2) / (power + k[0] ** 2)
    contrast = (2 * product - cross + k[1] ** 2) / (squares - power + k[1] ** 2)
    return (luminance * contrast).mean((1, 2, 3))


def _ranked(rank: int) -> list[Any]:
    constant = _border(rank, "constant")
    return [
        type(f"Dropout{rank}d", (_ChannelDropout,), {"_rank": rank, "__module__": __package__}),
        layer(f"ConstantPad{rank}d", constant, padding=REQUIRED, value=REQUIRED),
        layer(f"ReflectionPad{rank}d", _border(rank, "reflect"), padding=REQUIRED),
        layer(f"ReplicationPad{rank}d", _border(rank, "replicate"), padding=REQUIRED),
    ]


CLASSES = {
    cls.__name__: cls
    for cls in (
        *(ClipByNorm, Dropout, Identity, ResizeBilinear),
        *(cls for rank in (1, 2, 3) for cls in _ranked(rank)),
        layer("CentralCrop", _central_crop, central_fraction=REQUIRED),
        layer("ChannelShuffle", _channel_shuffle, groups=REQUIRED),
        layer("Flatten", _flatten, start_dim=1, end_dim=-1),
        layer("LRN", OPERATORS["lrn"], depth_radius=5, bias=1.0, alpha=1.0, beta=0.5),
        layer("MatMul", _matmul, transpose_x1=False, transpose_x2=False),
        layer("Moments", _moments, axis=None, keep_dims=None),
        layer("Norm", _norm, axis=(), keep_dims=False),
        layer("OneHot", _one_hot, axis=-1, depth=1, on_value=1.0, off_value=0.0, dtype=float32),
        layer("PSNR", _psnr, max_val=1.0),
        layer("Pad", _pad, paddings=REQUIRED, mode="CONSTANT"),
        layer("PixelShuffle", _pixel_shuffle, upscale_factor=REQUIRED),
        layer("PixelUnshuffle", _pixel_unshuffle, downscale_factor=REQUIRED),
        layer("Range", OPERATORS["arange"], start=REQUIRED, limit=None, delta=1),
        layer("Roll", xp.roll, shift=REQUIRED, axis=REQUIRED),
        layer("SSIM", _ssim, max_val=1.0, filter_size=11, filter_sigma=1.5, k1=0.01, k2=0.03),
        layer("Tril", OPERATORS["tril"]),
        layer("Triu", OPERATORS["triu"]),
        layer("Unflatten", _unflatten, axis=REQUIRED, unflattened_size=REQUIRED),
        layer(
            "Unfold", _unfold, ksizes=REQUIRED, strides=REQUIRED, rates=REQUIRED, padding="valid"
        ),
        layer(
            "Upsample",
            nn.interpolate,
            size=None,
            scale_factor=None,
            mode="nearest",
            align_corners=None,
            recompute_scale_factor=None,
        ),
        layer("ZeroPad2d", _border(2, "constant"), padding=REQUIRED),
    )
}
