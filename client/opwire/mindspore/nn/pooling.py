"""Pooling layers."""

import math
from typing import Any

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import integers, require_choice
from opwire.mindspore.nn.simple import REQUIRED, layer
from opwire.nn.geometry import per_axis, same_padding
from opwire.nn.pooling import adaptive_max_pool_with_places, maxima_places, pooling_attrs
from opwire.prims.layout import Shape


def _geometry(
    rank: int, x: xp.Tensor, kernel_size: Any, stride: Any, pad_mode: str, padding: Any
) -> tuple[Shape, Shape, Any]:
    require_choice("pad_mode", mode := pad_mode.lower(), ("valid", "same", "pad"))
    if mode != "pad" and any(integers("padding", padding)):
        raise ValueError(f"padding is {padding}; expected 0, or pad_mode='pad'")
    window, steps = per_axis("kernel_size", kernel_size, rank), per_axis("stride", stride, rank)
    if mode == "same":
        padding = same_padding(x.shape[-rank:], window, steps, (1,) * rank)
    return window, steps, padding


def _max_pool(rank: int) -> Any:
    def pool(x: xp.Tensor, *settings: Any) -> Any:
        dilation, return_indices, ceil_mode, *data_format = settings[4:]
        if data_format == ["NHWC"]:
            return xp.moveaxis(pool(xp.moveaxis(x, -1, 1), *settings[:-1]), 1, -1)
        window = *_geometry(rank, x, *settings[:4]), dilation, ceil_mode
        values = getattr(nn, f"max_pool{rank}d")(x, *window)
        if not return_indices:
            return values
        batch = x if x.ndim == rank + 2 else x[None]
        return values, maxima_places(batch, pooling_attrs(batch, *window)).reshape(values.shape)

    rest = {"dilation": 1, "return_indices": False, "ceil_mode": False, **_formats(rank)}
    return layer(f"MaxPool{rank}d", pool, **_WINDOW, **rest)


def _avg_pool(rank: int) -> Any:
    def pool(x: xp.Tensor, *settings: Any) -> Any:
        ceil_mode, count_include_pad = settings[4:6]
        divisor, data_format = (*settings[6:], None, None)[:2]
        if data_format == "NHWC":
            return xp.moveaxis(pool(xp.moveaxis(x, -1, 1), *settings[:-1]), 1, -1)
        window, steps, padding = _geometry(rank, x, *settings[:4])
        average = getattr(nn, f"avg_pool{rank}d")
        if not divisor:
            counted = count_include_pad and settings[2].lower() == "pad"
            return average(x, window, steps, padding, ceil_mode, counted)
        # With the padding written out, every window has the full size.
        batch = x if x.ndim == rank + 2 else x[None]
        borders = pooling_attrs(batch, window, steps, padding, 1, ceil_mode)["padding"]
        padded = xp.pad(x, [*[(0, 0)] * (x.ndim - rank), *borders])
        return average(padded, window, steps) * (math.prod(window) / divisor)

    rest: dict[str, Any] = {"ceil_mode": False, "count_include_pad": True}
    rest |= {"divisor_override": None, **_formats(rank)} if rank > 1 else {}
    return layer(f"AvgPool{rank}d", pool, **_WINDOW, **rest)


def _adaptive_max_pool(rank: int) -> Any:
    def pool(x: xp.Tensor, output_size: Any, return_indices: bool) -> Any:
        if return_indices:
            return adaptive_max_pool_with_places(rank, x, output_size)
        return getattr(nn, f"adaptive_max_pool{rank}d")(x, output_size)

    return layer(f"AdaptiveMaxPool{rank}d", pool, output_size=REQUIRED, return_indices=False)


def _adaptive_avg_pool(rank: int) -> Any:
    pool = getattr(nn, f"adaptive_avg_pool{rank}d")
    return layer(f"AdaptiveAvgPool{rank}d", pool, output_size=REQUIRED)


def _formats(rank: int) -> dict[str, Any]:
    return {"data_format": "NCHW"} if rank == 2 else {}


_WINDOW: dict[str, Any] = {"kernel_size": 1, "stride": 1, "pad_mode": "valid", "padding": 0}
_MAKERS = (_max_pool, _avg_pool, _adaptive_max_pool, _adaptive_avg_pool)
CLASSES = {cls.__name__: cls for make in _MAKERS for cls in map(make, (1, 2, 3))}
