"""Makes large, strided and retyped calls out of the small samples that the tests use."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from opwire.prims import dtypes
from tests.operators.table import convert

# (args, kwargs), with each tensor a NumPy array.
Arguments = tuple[Any, dict[str, Any]]


def found(tree: Any, kind: Any) -> list[Any]:
    items: list[Any] = []
    convert(tree, kind, items.append)
    return items


@dataclass(frozen=True)
class Stretch:
    """A guess at which extents of a sample may grow together."""

    extents: frozenset[int]
    first_axis_only: bool = False
    # Whether integer arguments that equal one of the extents name it, as a shape does.
    integers: bool = False

    def applied(self, arguments: Arguments, factor: int) -> Arguments:
        if self.integers:
            arguments = convert(arguments, int, lambda n: n * factor if n in self.extents else n)
        random = np.random.default_rng(factor)
        return convert(arguments, np.ndarray, lambda x: self._tiled(x, factor, random))

    def _tiled(self, x: np.ndarray, factor: int, random: np.random.Generator) -> np.ndarray:
        copies = [
            factor if n in self.extents and not (axis and self.first_axis_only) else 1
            for axis, n in enumerate(x.shape)
        ]
        if factor not in copies:
            return x
        tiled = np.ascontiguousarray(np.tile(x, copies))
        if x.dtype not in dtypes.INEXACT:
            return tiled
        # Exact repeats would make sorts easy and matrices singular.
        return (tiled * (1 - random.random(tiled.shape, np.float32) / 16)).astype(x.dtype)


def stretches(arguments: Arguments) -> Iterator[Stretch]:
    """The likeliest first: both ends of the largest tensor, then its batch, then any one extent."""
    largest = max(found(arguments, np.ndarray), key=np.size, default=np.empty(()))
    shape = [n for n in largest.shape if n > 1]
    if not shape:
        counts = sorted({n for n in found(arguments, int) if n > 1}, reverse=True)
        yield from (Stretch(frozenset({n}), integers=True) for n in counts)
        return
    yield Stretch(frozenset({shape[0], shape[-1]}))
    yield Stretch(frozenset(largest.shape[:1]), first_axis_only=True)
    for n in dict.fromkeys(shape):
        yield Stretch(frozenset({n}))
        yield Stretch(frozenset({n}), integers=True)


def scattered(arguments: Arguments) -> Arguments:
    """The same values with the axes reversed in memory, and a gap after each element."""

    def view(x: np.ndarray) -> np.ndarray:
        return np.repeat(x.T, 2, -1)[..., ::2].T if x.size > 1 else x

    return convert(arguments, np.ndarray, view)


def retyped(arguments: Arguments, old: np.dtype, new: np.dtype) -> Arguments:
    def cast(x: np.ndarray) -> np.ndarray:
        if x.dtype != old:
            return x
        # Small whole numbers, none of them zero, suit every integer function.
        return np.asarray(np.abs(x) * 4 + 1 if new in dtypes.INTEGRAL else x).astype(new)

    return convert(arguments, np.ndarray, cast)


def memory_of(x: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
    """A row-major array that holds `x` from its start, and the strides of `x` in elements."""
    strides = tuple(stride // x.itemsize for stride in x.strides)
    return x if x.flags.c_contiguous else x.base, strides
