"""The vision transforms that convert, resize, crop and flip.

An image is an array of (height, width[, channels]) or a Pillow image, and keeps its kind.
"""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np

from opwire.mindspore.dataset.columns import TypeCast
from opwire.mindspore.dataset.resizing import Inter as Inter
from opwire.mindspore.dataset.resizing import is_pillow, pillow, resized
from opwire.nn.geometry import per_axis

Size = int | Sequence[int]
ToType = TypeCast


class Border(StrEnum):
    CONSTANT = "constant"
    EDGE = "edge"
    REFLECT = "reflect"
    SYMMETRIC = "symmetric"


def pixels(image: Any) -> Any:
    array = np.asarray(image)
    if array.ndim not in (2, 3):
        raise ValueError(
            f"mindspore.dataset.vision: got an image of shape {array.shape}; "
            "expected 2 or 3 axes. A file's bytes need Decode first"
        )
    return array


def same_kind(image: Any, array: Any) -> Any:
    return pillow().fromarray(array) if is_pillow(image) else array


@dataclass
class Decode:
    """A file's bytes as an RGB image."""

    to_pil: bool = False

    def __call__(self, data: Any) -> Any:
        try:
            image = pillow().open(io.BytesIO(np.asarray(data).tobytes())).convert("RGB")
        except OSError as error:
            raise ValueError(
                f"mindspore.dataset.vision.Decode: not a whole image ({error})"
            ) from None
        return image if self.to_pil else np.array(image)


class ToPIL:
    def __call__(self, image: Any) -> Any:
        if is_pillow(image):
            return image
        array = pixels(image)
        return pillow().fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


class ToNumpy:
    def __call__(self, image: Any) -> Any:
        return np.array(image)


class HWC2CHW:
    def __call__(self, image: Any) -> Any:
        array = pixels(image)
        return array if array.ndim == 2 else np.ascontiguousarray(array.transpose(2, 0, 1))


@dataclass
class ToTensor:
    """Channels first, and divided by 255."""

    output_type: Any = np.float32

    def __call__(self, image: Any) -> Any:
        return TypeCast(self.output_type)(HWC2CHW()(np.atleast_3d(pixels(image))) / np.float32(255))


@dataclass
class Rescale:
    rescale: float
    shift: float

    def __call__(self, image: Any) -> Any:
        return np.asarray(image, np.float32) * np.float32(self.rescale) + np.float32(self.shift)


@dataclass
class Normalize:
    mean: Sequence[float]
    std: Sequence[float]
    is_hwc: bool = True

    def __call__(self, image: Any) -> Any:
        array = np.asarray(image, np.float32)
        shape = (-1,) if self.is_hwc or array.ndim == 2 else (-1, 1, 1)
        channels = 1 if array.ndim == 2 else array.shape[-len(shape)]
        mean, std = (np.reshape(x, shape).astype(np.float32) for x in (self.mean, self.std))
        if not {len(mean), len(std)} <= {1, channels} or not np.all(std > 0):
            raise ValueError(
                f"mindspore.dataset.vision.Normalize: got {self} for an image of {array.shape}; "
                f"expected 1 or {channels} means, and as many positive deviations"
            )
        return (array - mean) / std


@dataclass
class Resize:
    """To (height, width), or so that the shorter side has `size`."""

    size: Size
    interpolation: Inter = Inter.LINEAR

    def __call__(self, image: Any) -> Any:
        extents, size = pixels(image).shape[:2], per_axis("size", self.size, 2)
        if np.size(self.size) == 1:
            size = tuple(size[0] * extent // min(extents) for extent in extents)
        return resized(image, size[0], size[1], self.interpolation)


@dataclass
class Crop:
    coordinates: Sequence[int]
    size: Size

    def __call__(self, image: Any) -> Any:
        (top, left), (height, width) = self.coordinates, per_axis("size", self.size, 2)
        part = pixels(image)[top : top + height, left : left + width]
        if min(top, left) < 0 or part.shape[:2] != (height, width):
            raise ValueError(f"mindspore.dataset.vision: {self} is outside {pixels(image).shape}")
        return same_kind(image, part)


@dataclass
class Pad:
    """By one amount, by (left and right, top and bottom), or by (left, top, right, bottom)."""

    padding: Size
    fill_value: Any = 0
    padding_mode: Border = Border.CONSTANT

    def __call__(self, image: Any) -> Any:
        array, (left, top, right, bottom) = pixels(image), np.resize(self.padding, 4)
        pairs = [(top, bottom), (left, right), (0, 0)][: array.ndim]
        padded = np.pad(array, pairs, Border(self.padding_mode).value)
        if self.padding_mode == Border.CONSTANT:
            padded[...] = self.fill_value
            padded[top : top + len(array), left : left + array.shape[1]] = array
        return same_kind(image, padded)


def _spare(image: Any, size: Size) -> Any:
    """By how much the image is higher and wider than `size`."""
    return np.subtract(pixels(image).shape[:2], per_axis("size", size, 2))


@dataclass
class CenterCrop:
    """A smaller image is padded with zeros."""

    size: Size

    def __call__(self, image: Any) -> Any:
        high, wide = np.maximum(-_spare(image, self.size), 0)
        if high or wide:
            image = Pad((wide - wide // 2, high - high // 2, wide // 2, high // 2))(image)
        half = (np.round if is_pillow(image) else np.floor)(_spare(image, self.size) / 2)
        return Crop(half.astype(int), self.size)(image)


@dataclass
class RandomCrop:
    size: Size
    padding: Size | None = None
    pad_if_needed: bool = False
    fill_value: Any = 0
    padding_mode: Border = Border.CONSTANT

    def __call__(self, image: Any) -> Any:
        if self.padding is not None:
            image = Pad(self.padding, self.fill_value, self.padding_mode)(image)
        if self.pad_if_needed:
            lacking = np.maximum(-_spare(image, self.size), 0)[::-1]
            image = Pad(lacking, self.fill_value, self.padding_mode)(image)
        corner = np.random.randint(np.maximum(_spare(image, self.size), 0) + 1)
        return Crop(corner, self.size)(image)


def random_box(
    extents: Sequence[int], scale: Sequence[float], ratio: Sequence[float], attempts: int
) -> tuple[int, int] | None:
    """A (height, width) that fits, with a share of the area in `scale` and an aspect in `ratio`."""
    for _ in range(attempts):
        area = extents[0] * extents[1] * np.random.uniform(scale[0], scale[1])
        aspect = math.exp(np.random.uniform(*np.log(ratio)))
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= extents[0] and 0 < width <= extents[1]:
            return height, width
    return None


@dataclass
class RandomResizedCrop:
    size: Size
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: Inter = Inter.BILINEAR
    max_attempts: int = 10

    def __call__(self, image: Any) -> Any:
        height, width = pixels(image).shape[:2]
        if box := random_box((height, width), self.scale, self.ratio, self.max_attempts):
            part = RandomCrop(box)(image)
        else:
            tallest, widest = round(width / self.ratio[0]), round(height * self.ratio[1])
            part = CenterCrop((min(height, tallest), min(width, widest)))(image)
        return Resize(per_axis("size", self.size, 2), self.interpolation)(part)


class RandomCropDecodeResize(RandomResizedCrop):
    def __call__(self, image: Any) -> Any:
        return super().__call__(Decode()(image))


class HorizontalFlip:
    def __call__(self, image: Any) -> Any:
        return same_kind(image, pixels(image)[:, ::-1])


class VerticalFlip:
    def __call__(self, image: Any) -> Any:
        return same_kind(image, pixels(image)[::-1])


@dataclass
class RandomHorizontalFlip:
    prob: float = 0.5

    def __call__(self, image: Any) -> Any:
        return HorizontalFlip()(image) if np.random.random() < self.prob else image


class RandomVerticalFlip(RandomHorizontalFlip):
    def __call__(self, image: Any) -> Any:
        return VerticalFlip()(image) if np.random.random() < self.prob else image
