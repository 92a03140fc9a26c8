"""Finds out which launches a plan makes, by running it on placeholders that have no data.

A plan can be recorded if all that it does with its arrays is to take views of them, and to give
them to launches. Anything else raises, so a recording cannot leave out part of a plan's work.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape, strided

# The operand of an array that the plan keeps for itself, whose offset is its address.
_FIXED = -1


class Recording(NamedTuple):
    launches: list[object]
    # For each array of each launch: which operand it lies in, and how many bytes from its start.
    places: list[tuple[int, int]]
    # The plan's own arrays among them.
    constants: list[object]


class Placeholder:
    """Stands for a view of one of the operands of a plan that is being recorded."""

    __slots__ = ("_layout", "_offset", "_operand", "_recording")

    def __init__(self, recording: Recording, operand: int, layout: Layout, offset: int = 0) -> None:
        self._recording = recording
        self._operand = operand
        self._layout = layout
        self._offset = offset

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a placeholder has no values")

    __array__ = __array_function__ = __array_ufunc__ = __bool__ = __eq__ = __ne__ = _refuse
    __reduce_ex__ = __hash__ = _refuse

    @property
    def dtype(self) -> DType:
        return self._layout.dtype

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return self._layout.ndim

    @property
    def mT(self) -> "Placeholder":  # noqa: N802
        return self.transpose((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    @property
    def T(self) -> "Placeholder":  # noqa: N802
        return self.transpose(tuple(reversed(range(self.ndim))))

    def transpose(self, axes: Shape) -> "Placeholder":
        return self.over(self._layout.permuted(axes))

    def reshape(self, shape: Shape) -> "Placeholder":
        return self.over(self._layout.reshaped(shape) or self._refuse())

    def view(self, dtype: Any) -> "Placeholder":
        """Of bytes in a row, such as scratch."""
        (nbytes,), dtype = self.shape, np.dtype(dtype)
        if self.dtype.itemsize != 1 or not self._layout.contiguous:
            self._refuse()
        return self.over(strided(dtype, (nbytes // dtype.itemsize,), (1,)))

    def __getitem__(self, key: object) -> "Placeholder":
        axes = list(zip(self.shape, self._layout.strides, strict=True))
        taken, offset = [], 0
        for part in key if isinstance(key, tuple) else (key,):
            if part is None:
                taken.append((1, 0))
            elif isinstance(part, slice):
                extent, stride = axes.pop(0)
                kept = range(extent)[part]
                taken.append((len(kept), stride * kept.step))
                offset += stride * kept.start
            else:
                self._refuse()
        shape, strides = zip(*taken, *axes, strict=True)
        return self.over(strided(self.dtype, shape, strides), offset)

    def over(self, layout: Layout, offset: int = 0) -> "Placeholder":
        """The view that starts `offset` of its own elements after this one."""
        start = self._offset + offset * layout.dtype.itemsize
        return Placeholder(self._recording, self._operand, layout, start)

    def record(self, launch: object, arrays: tuple[Any, ...]) -> None:
        """A launch calls this in place of running its kernel."""
        recording = self._recording
        recording.launches.append(launch)
        for array in _flattened(arrays):
            if isinstance(array, Placeholder):
                recording.places.append((array._operand, array._offset))
            elif array.flags.writeable:  # it may have been made for this one run
                self._refuse()
            else:
                recording.places.append((_FIXED, array.ctypes.data))
                recording.constants.append(array)


def _flattened(arrays: tuple[Any, ...]) -> Iterator[Any]:
    for array in arrays:
        if isinstance(array, tuple):
            yield from _flattened(array)
        else:
            yield array


def record(run: Callable[[list[Any]], object], operands: list[Layout]) -> Recording | None:
    """What `run` launches when given arrays of these layouts. None if it does more than that."""
    recording = Recording([], [], [])
    try:
        run([Placeholder(recording, number, layout) for number, layout in enumerate(operands)])
    except (TypeError, AttributeError, ValueError):
        return None
    return recording


def or_recorded(
    run: Callable[..., object], plan_other: Callable[[], Callable[..., object] | None]
) -> Callable[..., object]:
    """`run`, but what `plan_other` returns is recorded in its place."""

    def run_either(*arrays: object, out: object) -> object:
        chosen = (plan_other() or run) if type(out) is Placeholder else run
        return chosen(*arrays, out=out)

    return run_either
