"""The vision transforms that change colours, warp or erase. Most take 8-bit images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import randint, random, uniform

from opwire.mindspore.dataset.images import ToPIL, pixels, random_box, same_kind
from opwire.mindspore.dataset.resizing import Inter, is_pillow, pillow, pillow_filter

Range = float | Sequence[float]


def _within(limits: Range, centre: float = 0, least: float = -math.inf) -> float:
    """A draw from (low, high), or from so far either side of `centre`."""
    if isinstance(limits, Sequence):
        return float(uniform(limits[0], limits[1]))
    return float(uniform(max(centre - limits, least), centre + limits))


class _WithPillow:
    def __call__(self, image: Any) -> Any:
        if is_pillow(image):
            return self.change(image)
        if (array := pixels(image)).dtype != np.uint8:
            raise TypeError(f"{type(self).__name__} got an image of {array.dtype}; expected uint8")
        changed = np.array(self.change(ToPIL()(array)))
        return np.atleast_3d(changed) if array.ndim == 3 else changed

    def change(self, image: Any) -> Any:
        raise NotImplementedError


def _enhanced(kind: str, image: Any, factor: float) -> Any:
    return image if factor == 1 else getattr(pillow("ImageEnhance"), kind)(image).enhance(factor)


def _equalized(plane: Any) -> Any:
    above = np.cumsum(np.bincount(plane.ravel())) - np.count_nonzero(plane == plane.min())
    return np.round(above[plane] * 255 / above[-1]).astype(np.uint8) if above[-1] else plane


class Equalize:
    def __call__(self, image: Any) -> Any:
        if is_pillow(image):
            return pillow("ImageOps").equalize(image)
        planes = np.moveaxis(np.atleast_3d(pixels(image)), 2, 0)
        return np.dstack(list(map(_equalized, planes))).reshape(image.shape)


class Invert(_WithPillow):
    def change(self, image: Any) -> Any:
        return pillow("ImageOps").invert(image)


@dataclass
class AutoContrast(_WithPillow):
    cutoff: float = 0.0
    ignore: Any = None

    def change(self, image: Any) -> Any:
        return pillow("ImageOps").autocontrast(image, self.cutoff, self.ignore)


@dataclass
class Grayscale(_WithPillow):
    num_output_channels: int = 1

    def change(self, image: Any) -> Any:
        return image.convert("L").convert("RGB" if self.num_output_channels == 3 else "L")


@dataclass
class RandomGrayscale(_WithPillow):
    prob: float = 0.1

    def change(self, image: Any) -> Any:
        return image.convert("L").convert(image.mode) if random() < self.prob else image


@dataclass
class RandomColor(_WithPillow):
    degrees: Sequence[float] = (0.1, 1.9)

    def change(self, image: Any) -> Any:
        return _enhanced("Color", image, _within(self.degrees))


class RandomSharpness(RandomColor):
    def change(self, image: Any) -> Any:
        return _enhanced("Sharpness", image, _within(self.degrees))


@dataclass
class RandomColorAdjust(_WithPillow):
    brightness: Range = (1, 1)
    contrast: Range = (1, 1)
    saturation: Range = (1, 1)
    hue: Range = (0, 0)

    def change(self, image: Any) -> Any:
        limits = {
            "Brightness": self.brightness,
            "Contrast": self.contrast,
            "Color": self.saturation,
        }
        for kind in np.random.permutation([*limits, "Hue"]):
            if kind != "Hue":
                image = _enhanced(kind, image, _within(limits[kind], 1, 0))
            elif (turn := round(255 * _within(self.hue))) and image.mode == "RGB":
                hue, *others = image.convert("HSV").split()
                hue = hue.point([(level + turn) % 256 for level in range(256)])
                image = pillow().merge("HSV", [hue, *others]).convert("RGB")
        return image


@dataclass
class RandomPosterize(_WithPillow):
    bits: int | Sequence[int] = (8, 8)

    def change(self, image: Any) -> Any:
        low, high = np.resize(self.bits, 2)
        return pillow("ImageOps").posterize(image, int(randint(low, high + 1)))


@dataclass
class RandomSolarize:
    """Invert the levels in a random part of the range `threshold`."""

    threshold: Sequence[int] = (0, 255)

    def __call__(self, image: Any) -> Any:
        x, (low, high) = (
            pixels(image),
            np.sort(randint(self.threshold[0], self.threshold[1] + 1, 2)),
        )
        inside = (low <= x) & (x <= (high if high > low else 255))
        return same_kind(image, np.where(inside, 255 - x, x))


@dataclass
class GaussianBlur:
    """`kernel_size` and `sigma` are each one number, or (across, down)."""

    kernel_size: int | Sequence[int]
    sigma: Range | None = None

    def __call__(self, image: Any) -> Any:
        array = x = pixels(image)
        sizes, sigmas = np.resize(self.kernel_size, 2), np.resize(self.sigma or 0, 2)
        for axis, size, sigma in zip((1, 0), sizes, sigmas, strict=True):
            reach = size // 2
            weights = np.exp(
                -0.5 * (np.arange(-reach, reach + 1) / (sigma or 0.15 * size + 0.35)) ** 2
            )
            padded = np.pad(x, [(reach * (a == axis),) * 2 for a in range(x.ndim)], "reflect")
            windows = np.lib.stride_tricks.sliding_window_view(padded, len(weights), axis)
            x = windows @ (weights / weights.sum())
        return same_kind(
            image, (np.round(x) if array.dtype.kind in "iu" else x).astype(array.dtype)
        )


def _fill(image: Any, value: Any) -> Any:
    return tuple(np.resize(value, len(image.getbands())).tolist())


@dataclass
class Rotate(_WithPillow):
    degrees: Any
    resample: Inter = Inter.NEAREST
    expand: bool = False
    center: Sequence[float] | None = None
    fill_value: Any = 0

    def angle(self) -> float:
        return float(self.degrees)

    def change(self, image: Any) -> Any:
        how = pillow_filter(self.resample), self.expand, self.center
        return image.rotate(self.angle(), *how, fillcolor=_fill(image, self.fill_value))


class RandomRotation(Rotate):
    def angle(self) -> float:
        return _within(self.degrees)


@dataclass
class RandomAffine(_WithPillow):
    degrees: Range
    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: Any = None
    resample: Inter = Inter.NEAREST
    fill_value: Any = 0

    def change(self, image: Any) -> Any:
        moves = [*(self.translate or ()), 0, 0, 0, 0][:4]
        shift = np.multiply([_within(moves[:2]), _within(moves[2:])], image.size)
        shears = (
            list(self.shear or ())
            if not isinstance(self.shear, int | float)
            else [-self.shear, self.shear]
        )
        across, down = (math.radians(_within([*shears, 0, 0, 0, 0][n : n + 2])) for n in (0, 2))
        turn = math.radians(_within(self.degrees))
        rotation = np.array([[math.cos(turn), -math.sin(turn)], [math.sin(turn), math.cos(turn)]])
        slant = np.array([[1, -math.tan(across)], [0, 1]]) @ [[1, 0], [-math.tan(down), 1]]
        # Pillow asks where each new pixel comes from.
        back = np.linalg.inv(rotation @ slant * _within(self.scale or (1, 1)))
        centre = np.divide(image.size, 2)
        matrix = np.column_stack([back, centre - back @ (centre + shift)]).ravel().tolist()
        how = pillow().Transform.AFFINE, matrix, pillow_filter(self.resample)
        return image.transform(image.size, *how, fillcolor=_fill(image, self.fill_value))


@dataclass
class CutOut:
    length: int
    num_patches: int = 1
    is_hwc: bool = True

    def __call__(self, image: Any) -> Any:
        array = np.array(pixels(image))
        plane = array if self.is_hwc else np.moveaxis(array, 0, -1)
        for top, left in randint(0, plane.shape[:2], (self.num_patches, 2)) - self.length // 2:
            plane[max(top, 0) : top + self.length, max(left, 0) : left + self.length] = 0
        return array


@dataclass
class RandomErasing:
    """Fill a random box of an image whose channels come first."""

    prob: float = 0.5
    scale: Sequence[float] = (0.02, 0.33)
    ratio: Sequence[float] = (0.3, 3.3)
    value: Any = 0
    inplace: bool = False
    max_attempts: int = 10

    def __call__(self, image: Any) -> Any:
        extents = image.shape[1:]
        box = random_box(extents, self.scale, self.ratio, self.max_attempts)
        if box is None or random() >= self.prob:
            return image
        erased = image if self.inplace else image.copy()
        top, left = randint(np.subtract(extents, box) + 1)
        part = erased[:, top : top + box[0], left : left + box[1]]
        noisy = isinstance(self.value, str)
        part[...] = (
            np.random.normal(size=part.shape) if noisy else np.reshape(self.value, (-1, 1, 1))
        )
        return erased
