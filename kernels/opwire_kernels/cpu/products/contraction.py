"""Plans csrc/kernels/products/contraction.c, which sums products over nests of loops."""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, merge_axes, strided
from opwire_kernels.arrays import Array, array_over, store
from opwire_kernels.cpu.fused.fused_ops import NO_OPS
from opwire_kernels.cpu.native import (
    GRAIN,
    LANES,
    THREADS,
    TILE,
    Constants,
    FusedOps,
    ceil_div,
    launch,
)
from opwire_kernels.cpu.nests import nest_of_loops
from opwire_kernels.table import Packing, Plan

_C = Constants("contraction")
TILE_ROWS, PANEL, MOST_TERMS = TILE.TILE_ROWS, TILE.PANEL, TILE.MOST_TERMS

# Multiply-adds that cost as much as moving one element.
TERMS_PER_ELEMENT = 16
# The most terms in a run, up to MOST_TERMS. Its panel should fit the second-level cache well.
_RUN_TERMS = 384
# A task starts with nothing fetched, so only long ones are more than the fewest to a thread.
_FEWEST_TASKS, _MOST_TASKS, _LONG_TASK = 2, 16, 2**19
# A task's rows should stay in the second-level cache while packed panels stream past them.
_HELD_FLOATS = 128 * 1024
# The fewest rows that are worth streaming a packed panel from memory for, and packing one for.
_STREAMING_ROWS, _PACKING_ROWS = 192, 512
# Up to this many rows, panels are read where they lie rather than copied.
IN_PLACE_ROWS = 96
# Terms that are a multiple of this many floats apart share few sets of the cache.
ALIASING_FLOATS = 256
# The fewest terms that are worth a partial result of their own.
_PART_TERMS = 2048
# Fewer elements than this are packed in less time than it takes to look up a prepacked weight.
_LEAST_PACKED = 4096

# The arrays that an epilogue reads.
Operands = tuple[Array, ...]


class Arithmetic(IntEnum):
    """`enum arithmetic` of csrc/kernels/products/tile.h."""

    FLOATS = TILE.FLOATS
    LANEWISE = TILE.LANEWISE
    BYTES = TILE.BYTES
    LONGS = TILE.LONGS
    SPLIT = TILE.SPLIT
    SHORTS = TILE.SHORTS
    PAIRS = TILE.PAIRS
    QUADS = TILE.QUADS


class Loop(NamedTuple):
    """An extent, and each operand's stride. Those of `a` count words."""

    extent: int
    a: int = 0
    b: int = 0
    out: int = 0
    bias: int = 0


class Contraction(NamedTuple):
    """out[batch, rows, columns] = bias + the sum over terms of a[rows, terms] · b[terms, columns].

    Loops are listed from the outermost.
    """

    batch: Sequence[Loop]
    rows: Sequence[Loop]
    columns: Sequence[Loop]
    terms: Sequence[Loop]
    b_dtype: DType
    out: Layout
    arithmetic: Arithmetic = Arithmetic.FLOATS
    # Between the elements of `b` that share a word.
    gap: int = 0
    has_bias: bool = False
    # Where each operand's first element lies.
    start: Loop = Loop(1)
    # Whether `b` may be read up to a vector past its end.
    has_slack: bool = False
    epilogue: FusedOps = NO_OPS
    # Whether the outermost loop of the terms ends with half a pair of `b`.
    is_odd: bool = False


class _Split(NamedTuple):
    batch_block: int
    row_block: int
    panel_block: int
    tasks: int


def size_of(loops: Sequence[Loop]) -> int:
    return math.prod(loop.extent for loop in loops)


def merged(loops: Sequence[Loop]) -> list[Loop]:
    fewest = merge_axes(*zip(*loops, strict=True)) if loops else []
    return [Loop(extent, *strides) for extent, strides in fewest]


def _offsets(loops: Sequence[Loop], operand: str, start: int) -> Array:
    steps = (np.arange(loop.extent, dtype=np.int64) * getattr(loop, operand) for loop in loops)
    return np.ravel(reduce(np.add.outer, steps, np.int64(start)))


class _Planner:
    def __init__(self, problem: Contraction) -> None:
        self.problem = problem
        self.items, self.rows = size_of(problem.batch), size_of(problem.rows)
        self.depth = size_of(problem.terms)
        # Panels are cut from the longest loop of the columns.
        self.lines = merged(problem.columns) or [Loop(1, b=1, out=1)]
        self.line = max(reversed(self.lines), key=lambda loop: loop.extent)
        self.lines.remove(self.line)
        self.panels = size_of(self.lines) * ceil_div(self.line.extent, PANEL)
        self.width = min(PANEL, ceil_div(self.line.extent, LANES) * LANES)
        self.packed_floats = self.items * self.panels * self.depth * self.width
        results = self.items * self.rows * self.panels * self.width
        self.cost = results * self.depth // TERMS_PER_ELEMENT + results + self.packed_floats
        each = min(max(self.cost // (_LONG_TASK * THREADS), _FEWEST_TASKS), _MOST_TASKS)
        self.wanted = max(1, min(each * THREADS, self.cost // (2 * GRAIN)))
        # Terms are not merged, so that a run ends at the same one whatever the strides.
        self.outer = [Loop(1), *(loop for loop in problem.terms if loop.extent > 1)]
        self.inner: list[Loop] = []
        while len(self.outer) > 1 and size_of([self.outer[-1], *self.inner]) <= _RUN_TERMS:
            self.inner.insert(0, self.outer.pop())
        cut = self.outer[-1].extent
        self.piece = ceil_div(cut, ceil_div(cut, _RUN_TERMS // size_of(self.inner)))
        self.steps = self.part = size_of(self.outer)

    @property
    def parts(self) -> int:
        return ceil_div(self.steps, self.part)

    def split_terms(self) -> None:
        """Give a small result of many terms enough tasks."""
        tasks = self.items * self.panels * ceil_div(self.rows, _C.MOST_ROWS)
        if tasks < 2 * THREADS:
            parts = max(1, min(self.wanted // tasks, self.depth // _PART_TERMS))
            self.part = ceil_div(self.steps, parts)

    def unpacked_reading(self) -> int:
        problem = self.problem
        whole = self.line.extent % LANES == 0 or problem.has_slack
        if problem.b_dtype is not dtypes.float32 or self.line.b != 1:
            return _C.LOOSE
        if self.rows <= 2 * TILE_ROWS:
            return _C.IN_PLACE if whole else _C.LOOSE
        aliases = (self.inner or self.outer)[-1].b % ALIASING_FLOATS == 0
        return _C.IN_PLACE if whole and self.rows <= IN_PLACE_ROWS and not aliases else _C.LOOSE

    def _split(self, reading: int) -> _Split:
        longest = _C.MOST_ROWS
        shortest = _PACKING_ROWS if reading == _C.LOOSE else _STREAMING_ROWS // 2
        if self.panels > 1 and reading != _C.LOOSE:
            longest = max(_STREAMING_ROWS, _HELD_FLOATS // self.depth)
        if self.panels > 1:
            # With few terms the time goes into storing, which wants whole rows.
            longest = min(longest, _C.MOST_ROWS, max(_C.STRIP, 4 * self.depth))
        down = ceil_div(self.rows, longest)
        wanted = ceil_div(self.wanted, self.items * self.parts)
        if reading == _C.PACKED and self.rows < shortest:
            # Each panel fetches the next, so short tasks cost little, and threads finish together.
            wanted = max(wanted, min(_MOST_TASKS * THREADS, self.packed_floats // GRAIN))
        panel_block = ceil_div(self.panels, ceil_div(wanted, down))
        across = ceil_div(self.panels, panel_block)
        needed = min(wanted, ceil_div(THREADS, self.items * self.parts))
        down = max(
            down,
            min(wanted // across, self.rows // shortest),
            min(ceil_div(needed, across), self.rows // (2 * TILE_ROWS)),
        )
        if down > 1 and down * across < wanted:  # so few tasks have to come out even
            down = ceil_div(ceil_div(down * across, needed) * needed, across)
        row_block = min(ceil_div(self.rows, down * TILE_ROWS) * TILE_ROWS, _C.MOST_ROWS)
        tasks = across * ceil_div(self.rows, row_block) * self.parts
        batch_block = min(max(1, self.items * tasks // self.wanted), self.items)
        return _Split(
            batch_block, row_block, panel_block, tasks * ceil_div(self.items, batch_block)
        )

    def _nest(self, loops: Sequence[Loop]) -> Array:
        out = self.problem.out.dtype if self.parts == 1 else dtypes.float32
        # Results of four bytes or more are moved as floats.
        types = (dtypes.float32, self.problem.b_dtype, out if out.itemsize < 4 else dtypes.float32)
        inside_out = [(loop.extent, tuple(loop[1:])) for loop in reversed(loops)]
        return np.array(nest_of_loops(inside_out, types).packed, np.int64)

    def _bias_by(self) -> int:
        if not self.problem.has_bias:
            return _C.NO_BIAS
        if self.line.bias:
            return _C.BY_COLUMN
        return _C.BY_ROW if any(loop.bias for loop in self.problem.rows) else _C.BY_PANEL

    def takes_epilogue(self) -> bool:
        steps = [loop.out for loop in (self.line, *merged(self.problem.rows)[-1:])]
        dtype = self.problem.out.dtype
        # A few rows of 16 bits wait on their weights, which nothing fetches during an epilogue.
        gains = dtype is dtypes.float32 or (dtype in dtypes.HALF and self.rows > TILE_ROWS)
        return self.parts == 1 and gains and 1 in steps

    def shared_fields(self) -> dict[str, Any]:
        problem = self.problem
        run = [self.outer[-1]._replace(extent=self.piece), *self.inner]
        return {
            "batch": self._nest(merged(problem.batch)),
            "rows": self._nest(merged([Loop(x.extent, a=x.a) for x in problem.rows])),
            "out_rows": self._nest(merged([x._replace(a=0) for x in problem.rows])),
            "columns": self._nest([*self.lines, self.line]),
            "terms": self._nest(self.outer),
            "places": _offsets(run, "a", problem.start.a),
            "term_at": _offsets(run, "b", problem.start.b),
            "arithmetic": problem.arithmetic,
            "gap": problem.gap,
            "paired_terms": self.depth - (size_of(problem.terms[1:]) if problem.is_odd else 0),
            "bias_by": self._bias_by(),
            "inner": size_of(self.inner),
            "piece": self.piece,
            "width": self.width,
            "part": self.part,
            "part_stride": problem.out.size,
            "out_start": problem.start.out,
            "epilogue": problem.epilogue,
        }

    def route(self, reading: int, shared: dict[str, Any]) -> tuple[dict[str, Any], int, int]:
        """The plan's fields, its tasks and its bytes of scratch."""
        *blocks, tasks = split = self._split(reading)
        terms = len(shared["term_at"])
        vectors = shared["term_at"] if reading == _C.IN_PLACE else np.arange(terms) * self.width
        floats = split.row_block * PANEL + (terms * self.width if reading == _C.LOOSE else 0)
        fields = {
            **shared,
            **dict(zip(_Split._fields, blocks, strict=False)),
            "places": np.stack([shared["places"], vectors], 1),
            "reading": reading,
            "thread_scratch": floats,
        }
        return fields, tasks, 4 * floats * (THREADS if tasks > 1 else 1)


def plan_contraction(problem: Contraction, *, packs: bool, whole: bool = True) -> Plan | None:
    """Run on `a`, `b` and any bias. With `packs`, it offers to pack `b`.

    `whole` says that the results are all of `out`. None if it cannot apply the epilogue.
    """
    planner, layout = _Planner(problem), problem.out
    if whole and layout.dtype in dtypes.FLOATING and not problem.has_bias:
        planner.split_terms()
    if problem.epilogue is not NO_OPS and not planner.takes_epilogue():
        return None
    shared = planner.shared_fields()
    partials = strided(
        dtypes.float32, (planner.parts, *layout.shape), (layout.size, *layout.strides)
    )

    def runner(fields: dict[str, Any], tasks: int, held: int) -> Callable[..., None]:
        contract = launch("contract", tasks, planner.cost, **fields)

        def run(
            a: Array, b: Array, *bias: Array, out: Array, scratch: Array, operands: Operands = ()
        ) -> None:
            contract(a, b, bias or a, out, scratch, operands)

        def add_parts(a: Array, b: Array, *, out: Array, scratch: Array) -> None:
            parts = array_over(scratch[held:], partials)
            contract(a, b, a, parts, scratch)
            store(out, parts.sum(0))

        return run if planner.parts == 1 else add_parts

    fields, _, held = usual = planner.route(planner.unpacked_reading(), shared)
    packing = None
    if packs and planner.packed_floats >= _LEAST_PACKED:
        packed = planner.route(_C.PACKED, shared)
        held = max(held, packed[2])
        panels, floats = planner.items * planner.panels, planner.packed_floats
        fill = launch("pack_contraction", panels, floats, **fields | {"epilogue": NO_OPS})
        loops = (problem.batch, [*planner.lines, planner.line], problem.terms)
        read = tuple(tuple((loop.extent, loop.b) for loop in each) for each in loops)
        form = ("panels", read, problem.start.b, problem.arithmetic, problem.gap, problem.is_odd)
        packing = Packing(
            1, form, 4 * floats, lambda b, out: fill(b, b, b, out, b), runner(*packed)
        )
    if planner.parts == 1:
        return Plan(runner(*usual), held, packing=packing)
    return Plan(runner(*usual), held + partials.nbytes, 4 * layout.size, packing=packing)
