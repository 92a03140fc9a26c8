"""NumPy helpers that kernels share."""

from typing import Any, TypeAlias

import numpy as np

from opwire.prims.dtypes import DType, accumulator
from opwire.prims.layout import Layout
from opwire_kernels.recording import Placeholder

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


def outputs_of(out: Any) -> tuple[Any, ...]:
    """A kernel's `out`, which is a tuple only if the primitive has several outputs."""
    return out if isinstance(out, tuple) else (out,)


def widened(x: Array) -> Array:
    """`x` in the dtype it accumulates in: float16 sums overflow past 65504."""
    return x.astype(accumulator(x.dtype), copy=False)


def store(out: Array, values: Any) -> None:
    """Round `values` to the dtype of `out`, once."""
    np.copyto(out, values, casting="unsafe")


def constant_zero(dtype: DType) -> Array:
    """An operand for a plan to keep. It is read-only, so the plan can be recorded."""
    return np.ndarray((), dtype, bytes(dtype.itemsize))


def array_over(memory: Array | bytes, layout: Layout, offset: int = 0) -> Array:
    """The array that a layout and an offset in elements describe in `memory`."""
    if not layout.size:
        return np.empty(layout.shape, layout.dtype)
    if type(memory) is Placeholder:  # type: ignore[comparison-overlap]
        return memory.over(layout, offset)
    itemsize = layout.dtype.itemsize
    strides = None if layout.contiguous else [stride * itemsize for stride in layout.strides]
    return np.ndarray(layout.shape, layout.dtype, memory, offset * itemsize, strides)
