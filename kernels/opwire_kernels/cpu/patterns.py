"""Folds short loops into long rows, for csrc/kernels/patterns.h, and plans patterns.c."""

import math
from collections.abc import Sequence

import numpy as np

from opwire.prims.layout import Layout, Shape, axes_by_stride
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import LANES, NEST, Constants, FusedOps, ceil_div, launch, share
from opwire_kernels.cpu.nests import Nest, nest_of_loops
from opwire_kernels.table import Plan

_C = Constants("patterns")
_MOST_ARRAYS = Constants("fused_ops").FUSED_ARRAYS
Loops = list[tuple[int, Shape]]

NO_PATTERN = np.zeros(4, np.int64)
# A row this long hides the cost of starting it.
_LONG_ROW = 256
# On fewer elements, a pattern would take longer to make than it saves.
_LEAST_SIZE = 4096


def _is_even(loops: Loops, operand: int, step: int) -> bool:
    """Whether the operand moves by `step` for each element of the loops."""
    for extent, strides in loops:
        if strides[operand] != step:
            return False
        step *= extent
    return True


def _row_of(loops: Loops) -> Loops | None:
    """The innermost loops that make a row of adjacent elements in the last operand."""
    if math.prod(extent for extent, _ in loops) < _LEAST_SIZE:
        return None
    count, length = 0, 1
    while length < _LONG_ROW and _is_even(loops[: count + 1], -1, 1):
        length *= loops[count][0]
        count += 1
    return loops[:count] if length >= 2 * LANES else None


def _pattern(row: Loops, operand: int, x: Layout) -> Array | None:
    """None if its offsets are too far apart."""
    *inner, (turns, leap) = ((extent, strides[operand]) for extent, strides in row)
    period = math.prod(extent for extent, _ in inner)
    count, lanes = period + NEST.BLOCK, LANES // 2 if x.dtype.itemsize == 8 else LANES
    offsets = np.minimum(np.arange(ceil_div(count + lanes, period)), turns - 1) * leap
    for extent, step in reversed(inner):
        offsets = np.add.outer(offsets, np.arange(extent) * step).ravel()
    if abs(offsets).max() >= _C.SCATTERED:
        return None
    lows = highs = offsets
    for gap in (2**n for n in range(lanes.bit_length() - 1)):
        lows, highs = np.minimum(lows[:-gap], lows[gap:]), np.maximum(highs[:-gap], highs[gap:])
    lows = np.where(highs - lows < 2 * lanes, lows, _C.SCATTERED)
    table = np.concatenate([offsets[:count], lows[:count]], dtype=np.int32)
    return np.concatenate([[period, leap, x.dtype.itemsize, x.highest], table.view(np.int64)])


def folded(loops: Loops, operands: Sequence[Layout]) -> tuple[Loops, dict[int, Array]]:
    """The loops with a long innermost one, if they can have it, and the patterns that it takes.

    The last operand is the output. One that has a pattern gets a stride of 0 in that loop.
    """
    if not loops or loops[0][0] >= 2 * LANES or not (row := _row_of(loops)):
        return loops, {}
    patterns = {}
    for number, (x, step) in enumerate(zip(operands, row[0][1], strict=True)):
        if not (step in (0, 1) and _is_even(row, number, step)):
            if x.dtype.itemsize > 8 or (pattern := _pattern(row, number, x)) is None:
                return loops, {}
            patterns[number] = pattern
    steps = tuple(0 if number in patterns else step for number, step in enumerate(row[0][1]))
    return [(math.prod(extent for extent, _ in row), steps), *loops[len(row) :]], patterns


def plan_pattern_copy(loops: Nest, x: Layout) -> Plan | None:
    """`loops` are over the input and the output, in the output's memory order."""
    row = _row_of(loops.loops)
    if x.dtype.itemsize > 8 or not row or (pattern := _pattern(row, 0, x)) is None:
        return None
    length, (period, leap) = math.prod(extent for extent, _ in row), pattern[:2].tolist()
    width = min(length, ceil_div(length, ceil_div(length, _LONG_ROW) * LANES) * LANES)
    # Pieces follow each other in the input's order, so that its cache lines are used up at once.
    moves = [(abs(step), extent, (step, down, 0)) for extent, (step, down) in loops.loops]
    along = (abs(leap) * width / period, ceil_div(length, width), (0, width, width))
    ordered: Loops = [(n, steps) for _, n, steps in sorted([*moves[len(row) :], along])]
    pieces = nest_of_loops(ordered, [x.dtype] * 3)
    chunk, tasks = share(pieces.size, 2 * width)
    fields = {"length": length, "width": width, "chunk": chunk, "pieces": pieces.packed}
    return Plan(launch("copy_pattern", tasks, 2 * loops.size, row=pattern, **fields))


def _row_part(x: Layout, rows: int) -> tuple[int, int, bool] | None:
    """The C's `row_part`, if `x` is one element repeated, or evenly spaced rows with no gaps."""
    length, itemsize = x.size // rows, x.dtype.itemsize
    if x.lowest == x.highest:
        return length * itemsize, 0, True
    matrix = x.reshaped((rows, length))
    if matrix is None or (length > 1 and matrix.strides[1] != 1):
        return None
    return length * itemsize, matrix.strides[0] * itemsize, False


def plan_join(*inputs: Layout, out: Layout, axis: int) -> Plan | None:
    """A concatenation whose pieces take turns in memory at short intervals."""
    order = axes_by_stride(out)
    rows = math.prod(out.shape[each] for each in order[: order.index(axis)])
    row_bytes, arrays = out.nbytes // rows, len(inputs) + 1
    if row_bytes > _C.MOST_ROW_BYTES or arrays > _MOST_ARRAYS or out.size < _LEAST_SIZE:
        return None
    parts = [_row_part(x.permuted(order), rows) for x in inputs]
    if None in parts or not out.permuted(order).contiguous:
        return None
    chunk, tasks = share(rows, row_bytes // 4 + 2 * arrays)
    fields = {"count": len(inputs), "rows": rows, "row_bytes": row_bytes, "chunk": chunk}
    fields["itemsize"] = out.dtype.itemsize
    operands, table = FusedOps(NO_PATTERN, arrays, 0), np.array(parts, np.int64)
    return Plan(launch("join_rows", tasks, out.size, operands=operands, parts=table, **fields))
