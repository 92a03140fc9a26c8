"""The kernel that takes statistics along rows, and works out results from them.

A row is the elements along some axes. Its statistics depend only on the shapes and on the order
of the axes in memory, so the same call always gives the same bits.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape, axes_by_stride, dense
from opwire.prims.reduction import reduced_shape
from opwire_kernels.cuda.maps import evaluate
from opwire_kernels.cuda.recipes import Recipe
from opwire_kernels.cuda.source import Operands, Results, Source, c_type, mentioned

Fold = Literal["plus", "times", "larger", "smaller"]

_WARP, _LEAST_THREADS, _MOST_THREADS, _MOST_PARTS = 32, 256, 1024, 2**16 - 1
# About as many threads as a large card runs at once.
_FULL = 2**18
# The most terms that one thread adds up in a row, which bounds the rounding error too.
_LONGEST_RUN = 1024


class Statistic(NamedTuple):
    """`term` folded over a row. Later terms and the results may use its name."""

    name: str
    fold: Fold
    term: str
    dtype: DType


class _Geometry(NamedTuple):
    threads: int
    # As in `Team`.
    low: int
    high: int
    blocks: int
    # Into how many parts a row is cut, when there are too few rows to fill the card.
    parts: int


def reduce_rows(
    recipe: Recipe,
    lead: Layout,
    axes: Sequence[int],
    operands: Operands,
    statistics: Sequence[Statistic],
    *,
    each_row: Results = (),
    each_element: Results = (),
    prelude: str = "",
    real: DType = dtypes.float32,
) -> None:
    """Operands broadcast to `lead`, whose strides decide the order of the loops.

    `prelude` runs for each element before its terms and results. Results for each row, whose
    `axes` have extent 1, may use only the statistics and operands that do not vary along a row.
    """
    geometry = _geometry(lead, axes)
    if geometry.parts == 1:
        results = (each_row, each_element)
        _launch(recipe, lead, axes, geometry, operands, statistics, *results, prelude, real)
        return
    known, shape = dict(operands), reduced_shape(lead.shape, tuple(axes))
    with recipe.scope():
        for statistic in statistics:
            name, fold, _, dtype = statistic
            parts = recipe.temporary(dtype, (geometry.parts, *shape))
            first = [(parts.strided(shape, parts.strides[1:]), name)]
            _launch(recipe, lead, axes, geometry, known, [statistic], first, (), prelude, real)
            total = recipe.temporary(dtype, shape)
            last = each_row if statistic is statistics[-1] else ()
            reduce_rows(
                recipe,
                parts.layout,
                (0,),
                {**known, "partial": parts},
                [Statistic(name, fold, "partial", dtype)],
                each_row=[(total, name), *last],
                real=real,
            )
            known[name] = total
        if each_element:
            evaluate(recipe, known, each_element, prelude=prelude, real=real)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _geometry(lead: Layout, axes: Sequence[int]) -> _Geometry:
    count = math.prod(lead.shape[axis] for axis in axes)
    rows = lead.size // count
    moving = [axis for axis in axes_by_stride(lead, math.inf) if lead.shape[axis] > 1]
    if moving and moving[-1] not in axes:  # neighbouring threads take neighbouring rows
        wanted = max(min(count // 4, _FULL // rows), count // _LONGEST_RUN)
        side_by_side = min(_power_of_two(rows), _WARP)
        team = min(_power_of_two(wanted), _MOST_THREADS // side_by_side)
        threads = max(_LEAST_THREADS, team * side_by_side)
        low, high = threads // team, threads
    else:
        team = min(_power_of_two(count // (8 if lead.size > _FULL else 2)), _MOST_THREADS)
        threads = max(_LEAST_THREADS, team)
        low, high = 1, team
    blocks, run = -(-rows // (threads // team)), count // team
    parts = min(_FULL // (blocks * threads), run // 32) if run > 128 else 1
    return _Geometry(
        threads, low, high, blocks, min(max(parts, run // _LONGEST_RUN, 1), _MOST_PARTS)
    )


_START = """
const Team team{{(int){low}, (int){high}}};
const index rows = {rows};
const index row_number = (index)blockIdx.x * (blockDim.x / team.size()) + team.number();
const index row = min(row_number, rows - 1), row_start = (index)blockIdx.y * {part};
const index row_end = min(row_start + {part}, {count}), first_item = row_start + team.member();
{locate}
"""
_OVER_ROW = """
#pragma unroll 4
for (index item = first_item; item < row_end; item += team.size()) {{ {element}
    {statement} }}
"""


def _launch(
    recipe: Recipe,
    lead: Layout,
    axes: Sequence[int],
    geometry: _Geometry,
    operands: Operands,
    statistics: Sequence[Statistic],
    each_row: Results,
    each_element: Results,
    prelude: str,
    real: DType,
) -> None:
    results = [*each_row, *each_element]
    texts = [prelude, *(x.term for x in statistics), *(text for _, text in results)]
    source = Source(lead.shape, mentioned(operands, texts), results, real)
    order, count = axes_by_stride(lead, math.inf), math.prod(lead.shape[axis] for axis in axes)
    rows, names = lead.size // count, list(source.results)
    lines = [
        _START.format(
            low=source.number(geometry.low),
            high=source.number(geometry.high),
            rows=source.number(rows),
            part=source.number(-(-count // geometry.parts)),
            count=source.number(count),
            locate=source.locate("row", [axis for axis in order if axis not in axes], "row"),
        )
    ]
    locate = source.locate("item", [axis for axis in order if axis in axes], "at", base="row")
    element = "\n".join([locate, source.values(), prelude])
    for statistic in statistics:
        name, fold, term, dtype = statistic
        kind = c_type(dtype)
        lines += [
            f"{kind} {name} = {_identity(fold, dtype)};",
            _OVER_ROW.format(
                element=element, statement=f"{name} = {fold}<{kind}>({name}, {term});"
            ),
            f"{name} = team.fold({name}, []({kind} a, {kind} b) {{ return {fold}(a, b); }});",
        ]
    lines.append("if (row_number >= rows || fault->kind) return;")
    if each_element:
        statement = source.stores(names[len(each_row) :])
        lines.append(_OVER_ROW.format(element=element, statement=statement))
    if each_row:
        if geometry.parts > 1:
            lines.append(f"{names[0]}_data += (int64)blockIdx.y * rows;")
        start = f"if (team.member() == 0) {{ const index item = 0; {locate}"
        lines += [start, source.values(), source.stores(names[: len(each_row)]), "}"]
    source.launch(recipe, "\n".join(lines), (geometry.blocks, geometry.parts), geometry.threads)


def _identity(fold: Fold, dtype: DType) -> str:
    if fold in ("plus", "times"):
        return "0" if fold == "plus" else "1"
    if dtype in dtypes.FLOATING:
        return "-INFINITE" if fold == "larger" else "INFINITE"
    limits = np.iinfo(dtype)
    return f"({c_type(dtype)}){(limits.min if fold == 'larger' else limits.max) % 2**64}ull"


def accumulator(dtype: DType) -> DType:
    """A dtype that statistics of `dtype` can be taken in."""
    if dtype in dtypes.FLOATING:
        return dtypes.accumulator(dtype)
    return dtype if dtype.itemsize >= 4 else dtypes.int32


def row_major(shape: Shape) -> Layout:
    """A lead for operands that have no order in common."""
    return dense(dtypes.bool_, shape)
