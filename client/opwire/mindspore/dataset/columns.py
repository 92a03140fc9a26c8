"""`mindspore.dataset.transforms`: transforms for any column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opwire.mindspore.dataset.pipeline import chained
from opwire.mindspore.dtype import Type, dtype_to_nptype


@dataclass
class Compose:
    transforms: Sequence[Any]

    def __call__(self, *values: Any) -> Any:
        return chained(self.transforms, *values)


@dataclass
class RandomApply(Compose):
    prob: float = 0.5

    def __call__(self, *values: Any) -> Any:
        return chained(self.transforms if np.random.random() < self.prob else [], *values)


class RandomChoice(Compose):
    def __call__(self, *values: Any) -> Any:
        return chained(self.transforms[np.random.randint(len(self.transforms))], *values)


class RandomOrder(Compose):
    def __call__(self, *values: Any) -> Any:
        order = np.random.permutation(len(self.transforms))
        return chained([self.transforms[place] for place in order], *values)


@dataclass
class TypeCast:
    data_type: Any

    def __call__(self, x: Any) -> Any:
        kind = self.data_type
        return np.asarray(x).astype(dtype_to_nptype(kind) if isinstance(kind, Type) else kind)


@dataclass
class OneHot:
    num_classes: int
    smoothing_rate: float = 0.0

    def __call__(self, labels: Any) -> Any:
        labels = np.squeeze(labels)
        if np.any((labels < 0) | (labels >= self.num_classes)):
            raise ValueError(f"OneHot got {labels}; expected labels 0 to {self.num_classes - 1}")
        hot = (labels[..., None] == np.arange(self.num_classes)).astype(labels.dtype)
        rate = self.smoothing_rate
        return hot * (1 - rate) + rate / self.num_classes if rate else hot


@dataclass
class PadEnd:
    """Pad or cut each axis to its extent in `pad_shape`. None leaves an axis as it is."""

    pad_shape: Sequence[int | None]
    pad_value: Any = None

    def __call__(self, x: Any) -> Any:
        x = np.asarray(x)[tuple(map(slice, self.pad_shape))]
        pairs = [(0, (n or old) - old) for n, old in zip(self.pad_shape, x.shape, strict=True)]
        return np.pad(x, pairs, constant_values=self.pad_value or x.dtype.type())


@dataclass
class Concatenate:
    axis: int = 0
    prepend: Any = None
    append: Any = None

    def __call__(self, *values: Any) -> Any:
        parts = [x for x in (self.prepend, *values, self.append) if x is not None]
        return np.concatenate(parts, self.axis)


@dataclass
class Fill:
    fill_value: Any

    def __call__(self, x: Any) -> Any:
        return np.full_like(x, self.fill_value)


class Duplicate:
    def __call__(self, x: Any) -> tuple[Any, Any]:
        return x, np.array(x)


OneHotOp = OneHot
