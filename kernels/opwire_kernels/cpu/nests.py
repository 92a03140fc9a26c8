"""Plans the loops of csrc/nest.h."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape, axes_by_stride, merge_axes
from opwire_kernels.cpu.native import LANES, NEST, NEST_OPERANDS, NEST_RANK

# The dtypes that a nest reads and writes as floats with no loss.
NEST_DTYPES = (dtypes.float32, dtypes.float16, dtypes.bfloat16)
# Each dtype's `enum element_type`. Integers pass through float32, and saturate when written.
ELEMENT_TYPES = {
    dtype: NEST.of(dtype.name)
    for dtype in (
        *NEST_DTYPES,
        dtypes.int32,
        dtypes.int8,
        dtypes.uint8,
        dtypes.uint16,
        dtypes.bool_,
    )
}
# With the one that only the kernels for doubles take.
ALL_ELEMENT_TYPES = {**ELEMENT_TYPES, dtypes.float64: NEST.FLOAT64}
# A loop shorter than this costs more to start than to run.
SHORT = 8


class Nest(NamedTuple):
    # (extent, each operand's stride), the innermost loop first.
    loops: list[tuple[int, Shape]]
    size: int
    packed: list[int]


def in_precision(name: str, dtype: DType) -> str:
    """The name of a kernel or op that is built in both precisions, for data of `dtype`."""
    return f"{name}_float64" if dtype is dtypes.float64 else name


def lanes_of(dtype: DType) -> int:
    """How many elements such a kernel has in a vector."""
    return LANES // 2 if dtype is dtypes.float64 else LANES


def nest(
    shape: Shape, operands: Sequence[Layout], axes: Iterable[int] | None = None
) -> Nest | None:
    """Loops over `axes` of `shape`, outermost first, for operands that broadcast to it.

    None if they do not merge into few enough.
    """
    axes = list(range(len(shape)) if axes is None else axes)
    strides = [operand.broadcast(shape).strides for operand in operands]
    loops = merge_axes(*([values[axis] for axis in axes] for values in (shape, *strides)))[::-1]
    return nest_of_loops(loops, [x.dtype for x in operands]) if len(loops) <= NEST_RANK else None


def nest_of_loops(loops: list[tuple[int, Shape]], operands: Sequence[DType]) -> Nest:
    """`loops` are few enough, and listed from the innermost."""
    loops = loops or [(1, (0,) * len(operands))]
    size = math.prod(extent for extent, _ in loops)
    packed = [len(loops), size, *zero_padded([extent for extent, _ in loops], NEST_RANK)]
    steps = [step for _, loop in loops for step in zero_padded(loop, NEST_OPERANDS)]
    packed += zero_padded(steps, NEST_RANK * NEST_OPERANDS)
    types = [ALL_ELEMENT_TYPES.get(dtype, 0) for dtype in operands]
    return Nest(loops, size, packed + zero_padded(types, NEST_OPERANDS))


def long_runs(out: Layout, operands: Sequence[Layout]) -> Nest | None:
    """Loops in the memory order of `out`, but for an innermost one too short to start for."""
    if (loops := nest(out.shape, operands, axes_by_stride(out))) is None:
        return None
    first = next((at for at, (extent, _) in enumerate(loops.loops) if extent >= SHORT), 0)
    reordered = [loops.loops[first], *loops.loops[:first], *loops.loops[first + 1 :]]
    return nest_of_loops(reordered, [x.dtype for x in operands])


def zero_padded(values: Sequence[int], length: int) -> list[int]:
    return [*values, *[0] * (length - len(values))]
