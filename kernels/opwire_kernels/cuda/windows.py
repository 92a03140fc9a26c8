"""Plans pooling, im2col and their transposes, as loops over each window's taps."""

import math
from typing import Any, NamedTuple

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Shape, dense
from opwire.prims.window import Padding, window_positions
from opwire_kernels.cuda.maps import evaluate
from opwire_kernels.cuda.recipes import Declined, Recipe, View, planner
from opwire_kernels.cuda.reductions import first_extreme
from opwire_kernels.cuda.rows import Statistic, accumulator, reduce_rows, row_major
from opwire_kernels.cuda.source import Address, Counter, Operand, counter


class Geometry(NamedTuple):
    window: Shape
    stride: Shape
    padding: Padding
    dilation: Shape


def _taps(x: View, geometry: Geometry) -> View:
    """(N, C, taps..., positions...). It reaches outside `x` where the padding is."""
    window, stride, padding, dilation = geometry
    positions, steps = window_positions(x.shape[2:], *geometry), x.strides[2:]
    strides = [step * n for ns in (dilation, stride) for step, n in zip(steps, ns, strict=True)]
    skip = -sum(step * before for step, (before, _) in zip(steps, padding, strict=True))
    return x.strided((*x.shape[:2], *window, *positions), (*x.strides[:2], *strides), skip)


def _within(
    name: str, taps: View, extents: Shape, geometry: Geometry, margins: Padding | None = None
) -> tuple[dict[str, Operand], str]:
    """A condition that holds for the taps that lie in the image, or in its margins."""
    operands: dict[str, Operand] = {}
    for axis, extent in enumerate(extents):
        before, after = margins[axis] if margins else (0, 0)
        steps = {2 + axis: geometry.dilation[axis], 2 + len(extents) + axis: geometry.stride[axis]}
        operands[f"{name}{axis}"] = counter(taps.shape, steps, before - geometry.padding[axis][0])
        operands[f"{name}_end{axis}"] = before + extent + after
    tests = (f"(uint64){name}{axis} < {name}_end{axis}" for axis in range(len(extents)))
    return operands, " && ".join(tests)


def _over_taps(
    recipe: Recipe,
    x: View,
    geometry: Geometry,
    operands: dict[str, Operand],
    statistics: Any,
    out: View,
    value: str,
) -> None:
    """Terms may use `inside`, and `x`, which is 0 in the padding."""
    taps, rank = _taps(x, geometry), len(geometry.window)
    bounds, inside = _within("pixel", taps, x.shape[2:], geometry)
    reduce_rows(
        recipe,
        row_major(taps.shape),
        range(2, 2 + rank),
        {**operands, **bounds, "tap": Address(taps)},
        statistics,
        each_row=[(_for_every_tap(out), value)],
        prelude=f"const bool inside = {inside}; const auto x = inside ? widen(*tap) : 0;",
    )


@planner(prims.max_pool)
def _max_pool(recipe: Recipe, x: View, *, out: View, **attrs: Any) -> None:
    if x.dtype.itemsize < 4 and x.dtype in dtypes.INTEGRAL:
        raise Declined
    peak = first_extreme("larger", x.dtype, "inside")[0]
    _over_taps(recipe, x, Geometry(**attrs), {}, [peak], out, "peak")


def _counting(
    x: View, geometry: Geometry, counted: Padding
) -> tuple[dict[str, Operand], Statistic]:
    operands, condition = _within("counted", _taps(x, geometry), x.shape[2:], geometry, counted)
    return operands, Statistic("divisor", "plus", condition, dtypes.int64)


@planner(prims.avg_pool)
def _avg_pool(recipe: Recipe, x: View, *, out: View, counted: Padding, **attrs: Any) -> None:
    operands, divisor = _counting(x, Geometry(**attrs), counted)
    total = Statistic("total", "plus", "x", accumulator(x.dtype))
    _over_taps(recipe, x, Geometry(**attrs), operands, [total, divisor], out, "total / divisor")


def _row_major_places(x: View) -> View:
    """A stand-in for `x` whose strides count places within a channel."""
    return x._replace(offset=0).strided(x.shape, (0, 0, *dense(x.dtype, x.shape[2:]).strides))


def _winners(recipe: Recipe, x: View, geometry: Geometry, pooled: Shape) -> View:
    """The row-major place in its channel of each window's first largest tap."""
    places = _taps(_row_major_places(x), geometry)
    operands: dict[str, Operand] = {
        "place": Counter(places.layout, places.offset // x.dtype.itemsize),
        "nowhere": math.prod(x.shape[2:]),
    }
    winners = recipe.temporary(dtypes.int64, pooled)
    statistics = first_extreme("larger", x.dtype, "inside")
    _over_taps(recipe, x, geometry, operands, statistics, winners, "winner")
    return winners


@planner(prims.max_pool_gather)
def _max_pool_gather(recipe: Recipe, x: View, values: View, *, out: View, **attrs: Any) -> None:
    size = math.prod(x.shape[2:])
    flat = values.reshaped(*x.shape[:2], size)
    operands: dict[str, Operand] = {
        "winner": _winners(recipe, x, Geometry(**attrs), out.shape),
        "values": Address(_channel_starts(values)),
        "step": flat.strides[2],
        "nowhere": size,
    }
    evaluate(recipe, operands, [(out, "winner < nowhere ? widen(values[winner * step]) : 0")])


def _channel_starts(x: View, rank: int | None = None) -> View:
    ones = [1] * (len(x.shape) - 2 if rank is None else rank)
    return x.strided((*x.shape[:2], *ones), (*x.strides[:2], *ones))


def _over_windows(
    recipe: Recipe, out: View, geometry: Geometry, sources: dict[str, View], term: str
) -> None:
    """Sum `term` over the windows that hold each element of `out`.

    A source is (N, C, taps..., positions...), and stands for its element at that window and tap.
    `place` is the element's row-major place in its channel.
    """
    rank, extents = len(geometry.window), out.shape[2:]
    positions = window_positions(extents, *geometry)
    reach = [
        min(-(-((taps - 1) * gap + 1) // step), count)
        for taps, gap, step, count in zip(
            geometry.window, geometry.dilation, geometry.stride, positions, strict=True
        )
    ]
    shape = (*out.shape[:2], *reach, *extents)
    places = dict(enumerate(dense(out.dtype, extents).strides, 2 + rank))
    operands: dict[str, Operand] = {"place": counter(shape, places)}
    lines = []
    for axis in range(rank):
        operands |= {
            f"pixel{axis}": counter(shape, {2 + rank + axis: 1}, geometry.padding[axis][0]),
            f"back{axis}": counter(shape, {2 + axis: 1}),
            f"step{axis}": geometry.stride[axis],
            f"gap{axis}": geometry.dilation[axis],
            f"taps{axis}": geometry.window[axis],
            f"last{axis}": positions[axis] - 1,
        }
        lines.append(_WINDOW_BEHIND.replace("#", str(axis)))
    lines.append(f"const bool holds = {' && '.join(f'holds{axis}' for axis in range(rank))};")
    for name, source in sources.items():
        operands[f"{name}_base"] = Address(_channel_starts(source, 2 * rank))
        operands |= {f"{name}_step{k}": step for k, step in enumerate(source.strides[2:])}
        indices = [f"{kind}{axis}" for kind in ("tap", "window") for axis in range(rank)]
        distance = " + ".join(f"{index} * {name}_step{k}" for k, index in enumerate(indices))
        lines.append(f"const auto {name} = holds ? widen({name}_base[{distance}]) : 0;")
    total = Statistic("total", "plus", f"holds ? ({term}) : 0", accumulator(out.dtype))
    axes, results = range(2, 2 + rank), [(_for_every_tap(out), "total")]
    reduce_rows(
        recipe,
        row_major(shape),
        axes,
        operands,
        [total],
        each_row=results,
        prelude="\n".join(lines),
    )


_WINDOW_BEHIND = """
const int64 window# = min(pixel# / step#, last#) - back#, into# = pixel# - window# * step#;
const int64 tap# = into# / gap#;
const bool holds# = window# >= 0 && tap# < taps# && tap# * gap# == into#;
"""


def _for_every_tap(pooled: View) -> View:
    for _ in pooled.shape[2:]:
        pooled = pooled.with_axis(2)
    return pooled


@planner(prims.max_pool_scatter)
def _max_pool_scatter(recipe: Recipe, x: View, y: View, *, out: View, **attrs: Any) -> None:
    winners = _winners(recipe, x, Geometry(**attrs), y.shape)
    sources = {"y": _for_every_tap(y), "winner": _for_every_tap(winners)}
    _over_windows(recipe, out, Geometry(**attrs), sources, "winner == place ? y : 0")


@planner(prims.avg_pool_transpose)
def _avg_pool_transpose(
    recipe: Recipe, y: View, *, out: View, extents: Shape, counted: Padding, **attrs: Any
) -> None:
    channel, geometry = out.narrowed(0, 0, 1).narrowed(1, 0, 1), Geometry(**attrs)
    operands, divisor = _counting(channel, geometry, counted)
    divisors = recipe.temporary(dtypes.int64, (1, 1, *y.shape[2:]))
    _over_taps(recipe, channel, geometry, operands, [divisor], divisors, "divisor")
    sources = {"y": _for_every_tap(y), "divisor": _for_every_tap(divisors)}
    _over_windows(recipe, out, geometry, sources, "y / divisor")


@planner(prims.im2col)
def im2col(recipe: Recipe, x: View, *, out: View, **attrs: Any) -> None:
    if x.dtype in dtypes.COMPLEX:
        raise Declined
    taps = _taps(x, Geometry(**attrs))
    bounds, inside = _within("pixel", taps, x.shape[2:], Geometry(**attrs))
    value = f"{inside} ? widen(*tap) : 0"
    evaluate(recipe, {**bounds, "tap": Address(taps)}, [(out.reshaped(*taps.shape), value)])


@planner(prims.col2im)
def _col2im(recipe: Recipe, columns: View, *, out: View, extents: Shape, **attrs: Any) -> None:
    if out.dtype in dtypes.COMPLEX:
        raise Declined
    geometry = Geometry(**attrs)
    parts = columns.reshaped(*_taps(out, geometry).shape)
    _over_windows(recipe, out, geometry, {"part": parts}, "part")
