"""Convolution and its transpose as contractions: which operand goes in the lanes, and the loops."""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple

from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape
from opwire.prims.window import Padding
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.convolutions.borders import bordered, has_channels_last
from opwire_kernels.cpu.convolutions.estimates import Layer
from opwire_kernels.cpu.native import LANES, FusedOps, ceil_div
from opwire_kernels.cpu.products.contraction import (
    TILE_ROWS,
    Arithmetic,
    Contraction,
    Loop,
    plan_contraction,
)
from opwire_kernels.cpu.products.pairs import can_pair, paired
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.table import Packing, Plan

# A 1×1 convolution of planes at least this large is a product that leaves the planes as they lie.
_LEAST_PLANE = 512
# Pixels go in the lanes if they should then take under this share of the time.
_WORTHWHILE = 0.85
# A border may make an image larger than the operands by this factor and this many elements.
_MOST_GROWTH, _FREE_ELEMENTS = 8, 2**20


class Sweep(NamedTuple):
    """One spatial axis. Output o and tap t read input `first + o·step + t·gap`."""

    # Their places in the result and in the weight.
    outputs: range
    taps: range
    first: int
    step: int
    gap: int

    @property
    def reach(self) -> tuple[int, int]:
        """The first input read, and that after the last."""
        spread, travel = (len(self.taps) - 1) * self.gap, (len(self.outputs) - 1) * self.step
        return self.first + min(spread, 0), self.first + travel + max(spread, 0) + 1


# A convolution into some of the result's positions.
Phase = Sequence[Sweep]


class Lanes(Enum):
    """What a vector holds. The last two are for filters that each see one channel of their own."""

    FILTERS = auto()
    PIXELS = auto()
    OWN_CHANNELS = auto()
    OWN_PIXELS = auto()


def by_group(weight: Layout, groups: int) -> Layout:
    """The weight with its first axis split: (groups, filters, channels, taps...)."""
    grouped = weight.reshaped((groups, weight.shape[0] // groups, *weight.shape[1:]))
    assert grouped is not None
    return grouped


def forward_phase(
    positions: Shape, window: Shape, stride: Shape, padding: Padding, dilation: Shape
) -> Phase:
    firsts = [-before for before, _ in padding]
    return list(map(Sweep, map(range, positions), map(range, window), firsts, stride, dilation))


def border_for(x: Layout, out: Layout, phases: Sequence[Phase]) -> tuple[Shape, Shape] | None:
    """The zeros before each axis and its whole extent, unless the border would be vast."""
    axes = [[sweep.reach for sweep in sweeps] for sweeps in zip(*phases, strict=True)]
    before = tuple(-min(first for first, _ in axis) for axis in axes)
    extents = tuple(n + max(end for _, end in axis) for n, axis in zip(before, axes, strict=True))
    room = _MOST_GROWTH * (x.size + out.size) + _FREE_ELEMENTS
    return (before, extents) if math.prod(x.shape[:2]) * math.prod(extents) <= room else None


def _takes_pairs(weight: Layout) -> bool:
    return can_pair(weight, 2, or_odd=weight.shape[0] == 1)


def _gains_by_pixels(x: Layout, weight: Layout, out: Layout, phase: Phase) -> bool:
    """Filters may leave lanes empty, and their results have to be transposed into planes."""
    (_, filters, channels, *_), pairs = weight.shape, _takes_pairs(weight)
    if has_channels_last(x) or out.strides[-1] * phase[-1].outputs.step != 1:
        return False
    words = ceil_div(channels, 1 + pairs) * math.prod(len(sweep.taps) for sweep in phase)
    pixels = math.prod(len(sweep.outputs) for sweep in phase)
    # With one tap to a row, the rows of a plane follow each other as one line.
    is_one_line = len(phase) == 2 and len(phase[1].taps) == phase[0].step == phase[1].step == 1
    width = pixels if is_one_line and x.shape[3] == out.shape[3] else len(phase[-1].outputs)
    layer = Layer(filters, words, out.shape[0] * pixels // width, width, phase[-1].step, pairs)
    return layer.across_pixels() < _WORTHWHILE * layer.across_filters()


def _choose_lanes(x: Layout, weight: Layout, out: Layout, phase: Phase) -> Lanes:
    _, filters, channels, *window = weight.shape
    if filters == channels == 1:
        if has_channels_last(x):
            return Lanes.OWN_CHANNELS
        rows = math.prod(len(sweep.outputs) for sweep in phase[:-1])
        return Lanes.OWN_PIXELS if phase[-1].step == 1 and rows >= TILE_ROWS else Lanes.PIXELS
    if filters <= LANES // 2:
        return Lanes.PIXELS if len(phase[-1].outputs) > filters else Lanes.FILTERS
    planar = x.contiguous and out.contiguous and x.dtype is dtypes.float32
    pointwise = math.prod(window) == 1 and x.shape[2:] == out.shape[2:]
    large = math.prod(out.shape[2:]) >= _LEAST_PLANE
    by_pixels = (planar and pointwise and large) or _gains_by_pixels(x, weight, out, phase)
    return Lanes.PIXELS if by_pixels else Lanes.FILTERS


def _exchanged(loops: Sequence[Loop]) -> list[Loop]:
    return [loop._replace(a=loop.b, b=loop.a) for loop in loops]


def _contraction(
    image: Layout, weight: Layout, out: Layout, phase: Phase, before: Shape, lanes: Lanes
) -> Contraction:
    """The image is `a` and the weight `b`, unless the lanes hold PIXELS."""
    (count, per_group, depth), words = weight.shape[:3], image.shape[1] // weight.shape[0]
    samples = Loop(out.shape[0], a=image.strides[0], out=out.strides[0])
    groups = Loop(
        count, words * image.strides[1], weight.strides[0], per_group * out.strides[1], per_group
    )
    filters = Loop(per_group, b=weight.strides[1], out=out.strides[1], bias=1)
    terms = [Loop(words, image.strides[1], ceil_div(depth, words) * weight.strides[2])]
    pixels, start = [], Loop(1)
    for sweep, pad, a, b, to in zip(
        phase, before, image.strides[2:], weight.strides[3:], out.strides[2:], strict=True
    ):
        pixels.append(Loop(len(sweep.outputs), a=sweep.step * a, out=sweep.outputs.step * to))
        terms.append(Loop(len(sweep.taps), sweep.gap * a, sweep.taps.step * b))
        start = Loop(
            1,
            start.a + (sweep.first + pad) * a,
            start.b + sweep.taps.start * b,
            start.out + sweep.outputs.start * to,
        )
    if lanes is Lanes.PIXELS:
        batch, rows, columns, terms, (start,) = map(
            _exchanged, ([samples, groups], [filters], pixels, terms, [start])
        )
        return Contraction(batch, rows, columns, terms, image.dtype, out, start=start)
    arithmetic = Arithmetic.FLOATS if lanes is Lanes.FILTERS else Arithmetic.LANEWISE
    batch, rows, columns = {
        Lanes.FILTERS: ([groups], [samples, *pixels], [filters]),
        Lanes.OWN_CHANNELS: ([], [samples, *pixels], [groups]),
        Lanes.OWN_PIXELS: ([samples, groups], pixels[:-1], pixels[-1:]),
    }[lanes]
    problem = Contraction(batch, rows, columns, terms, weight.dtype, out, arithmetic, start=start)
    return problem._replace(gap=weight.strides[2], is_odd=depth % words != 0)


def _in_turn(plans: Sequence[Plan]) -> Plan:
    """Several plans on the same operands. Their packed weights lie end to end."""
    if len(plans) == 1:
        return plans[0]
    packings = [plan.packing for plan in plans if plan.packing]
    ends = list(accumulate((packing.nbytes for packing in packings), initial=0))

    def run(*inputs: Array, **rest: object) -> None:
        for plan in plans:
            plan.run(*inputs, **rest)

    def pack(weight: Array, *, out: Array) -> None:
        for packing, start in zip(packings, ends, strict=False):
            packing.pack(weight, out=out[start:])

    def run_packed(x: Array, packed: Array, *bias: Array, **rest: object) -> None:
        for packing, start in zip(packings, ends, strict=False):
            packing.run(x, packed[start:], *bias, **rest)

    form = tuple(packing.form for packing in packings)
    whole = Packing(1, form, ends[-1], pack, run_packed) if len(packings) == len(plans) else None
    return Plan(run, max(plan.scratch for plan in plans), packing=whole)


def _weight_first(plan: Plan) -> Plan:
    return plan._replace(run=lambda x, weight, *bias, **rest: plan.run(weight, x, *bias, **rest))


def plan_phases(
    inputs: Sequence[Layout],
    out: Layout,
    grouping: Callable[[Layout], Layout],
    phases: Sequence[Phase],
    epilogue: FusedOps,
) -> Plan | None:
    """The inputs are the image, the weight and any contiguous float32 bias.

    `grouping` views a weight `by_group`.
    """
    x, given, *biases = inputs
    if (border := border_for(x, out, phases)) is None:
        return None
    lanes = _choose_lanes(x, grouping(given), out, phases[0])
    planned, weight, loaders = given, grouping(given), []
    pairs = _takes_pairs(weight) and (lanes is Lanes.FILTERS or not has_channels_last(x))
    if lanes is Lanes.PIXELS and pairs:
        planned, loader = paired(weight, 2)
        weight, loaders = planned, [loader]
    elif lanes is Lanes.PIXELS:
        planned = plain(given, keeps_strides=True)
        weight = grouping(planned)
    last = lanes in (Lanes.FILTERS, Lanes.OWN_CHANNELS) and has_channels_last(x)
    # A copy can be read in whole vectors. These must be, and pixels gain if several taps read them.
    always = lanes in (Lanes.OWN_CHANNELS, Lanes.OWN_PIXELS)
    always |= lanes is Lanes.PIXELS and math.prod(weight.shape[3:]) > 1
    image = bordered(
        x, *border, channels_last=last, always=always, paired_axis=1 if pairs else None
    )
    plans = []
    for phase in phases:
        problem = _contraction(image.layout, weight, out, phase, border[0], lanes)
        if pairs:
            problem = problem._replace(arithmetic=Arithmetic.PAIRS)
        slack = lanes is Lanes.PIXELS and image.fill is not None
        problem = problem._replace(has_bias=bool(biases), has_slack=slack, epilogue=epilogue)
        whole = len(phases) == 1 and tuple(len(x.outputs) for x in phase) == out.shape[2:]
        if not (plan := plan_contraction(problem, packs=lanes is Lanes.FILTERS, whole=whole)):
            return None
        plans.append(plan)
    plan, others = _in_turn(plans), (x, *biases, out)
    if lanes is Lanes.PIXELS:
        plan = _weight_first(staged(plan, (given, *others), (planned, *others), loaders))
    return image.feeding(plan)
