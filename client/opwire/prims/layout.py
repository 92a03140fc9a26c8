"""What a tensor is apart from its data: a `Spec`, and with strides a `Layout`."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from opwire.prims.dtypes import DType

Shape: TypeAlias = tuple[int, ...]

MAX_RANK = 32
MAX_ELEMENTS = 2**48


class Spec(NamedTuple):
    """The dtype and shape of a tensor: all that a shape rule sees."""

    dtype: DType
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Layout:
    """A spec with strides, counted in elements.

    Get one from `strided` or `dense`. They return the same object for recent equal arguments,
    so caches key on layouts by identity, which is cheap to hash.
    """

    __slots__ = (
        "contiguous", "dtype", "highest", "lowest", "nbytes", "shape", "size", "spec", "strides",
    )  # fmt: skip

    def __init__(self, dtype: DType, shape: Shape, strides: Shape) -> None:
        check_shape(shape)
        if len(strides) != len(shape) or any(abs(stride) > MAX_ELEMENTS for stride in strides):
            raise ValueError(f"strides {strides} do not describe a tensor of shape {shape}")
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.spec = Spec(dtype, shape)
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        # Row-major with no gaps.
        self.contiguous = True
        # The positions of the first and last element in memory, relative to the offset.
        self.lowest = self.highest = 0
        if self.size:
            expected = 1
            for extent, stride in zip(shape[::-1], strides[::-1], strict=True):
                self.contiguous &= extent == 1 or stride == expected
                self.lowest += min(stride, 0) * (extent - 1)
                self.highest += max(stride, 0) * (extent - 1)
                expected *= extent

    def __repr__(self) -> str:
        return f"Layout({self.dtype}, {self.shape}, {self.strides})"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def overlaps_itself(self) -> bool:
        """Whether two indices may name one element, as in a broadcast."""
        if self.contiguous:
            return False
        reach = 0
        for stride, extent in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if extent > 1 and stride <= reach:
                return True
            reach += stride * (extent - 1)
        return False

    def permuted(self, axes: Sequence[int]) -> "Layout":
        shape = tuple(self.shape[axis] for axis in axes)
        return strided(self.dtype, shape, tuple(self.strides[axis] for axis in axes))

    def broadcast(self, shape: Shape) -> "Layout":
        added = len(shape) - len(self.shape)
        kept = list(zip(self.shape, self.strides, shape[max(added, 0) :], strict=False))
        if added < 0 or any(extent not in (1, wanted) for extent, _, wanted in kept):
            raise ValueError(
                f"shape {self.shape} cannot be broadcast to {shape}; "
                "counting from the last axis, each extent must match or be 1"
            )
        strides = tuple(stride if extent == wanted else 0 for extent, stride, wanted in kept)
        return strided(self.dtype, shape, (0,) * added + strides)

    def reshaped(self, shape: Shape) -> "Layout | None":
        """The same elements in row-major order under `shape`, or None if that takes a copy."""
        if self.contiguous:
            return dense(self.dtype, shape)
        runs = [(extent, stride) for extent, (stride,) in merge_axes(self.shape, self.strides)]
        strides = []
        remaining, stride = 1, 1
        for extent in reversed(shape):
            if remaining == 1 and extent > 1:
                remaining, stride = runs.pop()
            if remaining % extent:
                return None
            strides.append(stride)
            remaining //= extent
            stride *= extent
        return strided(self.dtype, shape, tuple(reversed(strides)))


def check_shape(shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise ValueError(f"shape has {len(shape)} axes; the most is {MAX_RANK}")
    if any(extent < 0 for extent in shape):
        raise ValueError(f"shape {shape} has a negative extent; each must be 0 or more")
    if math.prod(extent or 1 for extent in shape) > MAX_ELEMENTS:
        raise ValueError(f"shape {shape} is too large; the most is 2**48 elements")


@lru_cache(maxsize=16384)
def strided(dtype: DType, shape: Shape, strides: Shape) -> Layout:
    return Layout(dtype, shape, strides)


@lru_cache(maxsize=16384)
def dense(dtype: DType, shape: Shape, order: Shape | None = None) -> Layout:
    """A layout with no gaps. `order` lists the axes from outermost in memory to innermost."""
    axes = range(len(shape))
    if order is not None and sorted(order) != list(axes):
        raise ValueError(f"order {order} is not a permutation of the axes of shape {shape}")
    strides = [0] * len(shape)
    stride = 1
    for axis in reversed(order or axes):
        strides[axis] = stride
        stride *= shape[axis] or 1
    return strided(dtype, shape, tuple(strides))


def axes_by_stride(layout: Layout, broadcast: float = 0) -> list[int]:
    """All axes, the longest stride first. A stride of 0 counts as `broadcast`."""
    return sorted(range(layout.ndim), key=lambda axis: -(abs(layout.strides[axis]) or broadcast))


@lru_cache(maxsize=4096)
def memory_order(layout: Layout) -> Shape | None:
    """The axes from outermost in memory to innermost, or None for row-major."""
    # Axes that are broadcast or hold one element have no say, and keep their places.
    moving = [a for a, n in enumerate(layout.shape) if n > 1 and layout.strides[a]]
    order = list(range(layout.ndim))
    ranked = [a for a in axes_by_stride(layout) if a in moving]
    for place, axis in zip(moving, ranked, strict=True):
        order[place] = axis
    return None if order == sorted(order) else tuple(order)


def merge_axes(shape: Sequence[int], *strides: Sequence[int]) -> list[tuple[int, Shape]]:
    """The fewest (extent, each operand's stride) loops that visit `shape` in row-major order."""
    loops: list[tuple[int, Shape]] = []
    for extent, *steps in zip(shape, *strides, strict=True):
        if extent == 1:
            continue
        if loops and loops[-1][1] == tuple(step * extent for step in steps):
            extent *= loops.pop()[0]  # noqa: PLW2901
        loops.append((extent, tuple(steps)))
    return loops
