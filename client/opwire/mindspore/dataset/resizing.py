"""Resizing an image. MindSpore resizes an array as OpenCV does, and a Pillow image with Pillow."""

import importlib
from enum import IntEnum
from typing import Any

import numpy as np


class Inter(IntEnum):
    NEAREST = 0
    ANTIALIAS = 1
    BILINEAR = 2
    LINEAR = 2
    BICUBIC = 3
    CUBIC = 3
    AREA = 4
    PILCUBIC = 5


def pillow(module: str = "Image") -> Any:
    """Only some transforms need Pillow, which the client does not depend on."""
    try:
        return importlib.import_module(f"PIL.{module}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "mindspore.dataset needs Pillow to decode, recolour or warp an image: "
            "run `pip install pillow`, or install opwire with its `mindspore` extra",
            name=error.name,
        ) from None


def is_pillow(image: Any) -> bool:
    return hasattr(image, "getbands")


def pillow_filter(mode: Inter) -> int:
    """Pillow numbers its filters alike, and has its box filter at 4."""
    return int(Inter.BICUBIC if mode == Inter.PILCUBIC else Inter(mode))


def _taps(old: int, new: int, mode: Inter) -> tuple[Any, Any]:
    """For each new pixel, the old ones that it reads and their weights."""
    scale, places = old / new, np.arange(new)[:, None]
    if mode == Inter.AREA:
        sources = np.floor(places * scale) + np.arange(int(scale) + 2)
        shared = np.minimum(sources + 1, (places + 1) * scale) - np.maximum(sources, places * scale)
        return sources, np.maximum(shared, 0) / scale
    centres = (places + 0.5) * scale - 0.5
    sources = np.floor(centres) + (np.arange(2) if mode == Inter.LINEAR else np.arange(-1, 3))
    d, a = np.abs(sources - centres), -0.75
    if mode == Inter.LINEAR:
        return sources, 1 - d
    return sources, np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2)


def resized(image: Any, height: int, width: int, mode: Inter) -> Any:
    if is_pillow(image):
        return image.resize((width, height), pillow_filter(mode))
    if mode in (Inter.PILCUBIC, Inter.ANTIALIAS):
        return np.array(resized(pillow().fromarray(image), height, width, mode))
    x = image
    for axis, new in enumerate((height, width)):
        old = x.shape[axis]
        if mode == Inter.NEAREST:
            x = x.take(np.arange(new) * old // new, axis)
            continue
        sources, weights = _taps(old, new, Inter(mode))
        shape = (new, *[1] * (x.ndim - axis - 1))
        taps = zip(
            sources.astype(int).T, weights.astype(np.result_type(x, np.float32)).T, strict=True
        )
        x = sum(x.take(rows, axis, mode="clip") * share.reshape(shape) for rows, share in taps)
    if image.dtype.kind in "iu" and x.dtype != image.dtype:
        x = np.clip(np.floor(x + 0.5), np.iinfo(image.dtype).min, np.iinfo(image.dtype).max)
    return x.astype(image.dtype)
