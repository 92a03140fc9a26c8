"""Plans the groups of lanes of csrc/kernels/lanes/abreast.h."""

from collections.abc import Sequence

from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape, axes_by_stride, merge_axes
from opwire_kernels.cpu.native import NEST_RANK, THREADS, Constants, ceil_div, share
from opwire_kernels.cpu.nests import ALL_ELEMENT_TYPES, Nest, lanes_of, nest_of_loops

ABREAST = Constants("abreast")


def precision_of(dtype: DType) -> DType:
    """The reals whose kernels hold elements of `dtype`."""
    return dtypes.float64 if dtype.itemsize == 8 else dtypes.float32


def element_type(dtype: DType) -> int:
    return ALL_ELEMENT_TYPES[dtype if dtype in dtypes.HALF else precision_of(dtype)]


def lanes_along(x: Layout, axis: int, *others: Sequence[int]) -> Nest | None:
    """Loops over the other axes, in the memory order of `x`, for it and for `others`' strides."""
    axes = [a for a in axes_by_stride(x) if a != axis]
    loops = merge_axes(*([values[a] for a in axes] for values in (x.shape, x.strides, *others)))
    # One loop is left for a caller to add.
    return walking(loops[::-1], 1 + len(others)) if len(loops) < NEST_RANK else None


def walking(loops: Sequence[tuple[int, Shape]], operands: int) -> Nest:
    return nest_of_loops([loop for loop in loops if loop[0] > 1], [dtypes.int8] * operands)


def are_adjacent(lanes: Nest) -> bool:
    return lanes.loops[0][1][0] == 1


def share_groups(lanes: Nest, cost: int, dtype: DType) -> tuple[int, int]:
    """As `share`, in whole groups. Adjacent lanes go in wide panels, while tasks are enough."""
    width = lanes_of(precision_of(dtype))
    chunk, tasks = share(lanes.size, cost, width)
    if tasks > 1 and are_adjacent(lanes):
        chunk = max(chunk, min(ABREAST.PANEL, ceil_div(lanes.size, THREADS * width)) * width)
    return chunk, ceil_div(lanes.size, chunk)
