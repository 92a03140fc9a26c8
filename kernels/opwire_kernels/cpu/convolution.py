"""Plans csrc/kernels/convolution.c."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape
from opwire.prims.window import Padding
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import GRAIN, LANES, THREADS, ceil_div, launch
from opwire_kernels.cpu.pairs import can_pair, paired
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.cpu.windows import WindowAxis, window_axes
from opwire_kernels.table import Plan, tuned

_TILE_FILTERS = 6
_AHEAD = 48
_TILE_POSITIONS = 4 * LANES
# Staged input should stay in the second-level cache, beside the weights that stream through it.
_STAGED_FLOATS = 96 * 1024
LONGEST_BLOCK = 4096
# A task stages its input afresh, which only pays over enough filters.
_LEAST_FILTERS = 48
# Plans are cached, so their tables have to stay small.
MOST_TERMS = 2**18
# Multiply-adds that cost as much as moving one element.
TERMS_PER_ELEMENT = 16


class Staging(NamedTuple):
    """Which copies of a channel a task makes, and where in them each tap starts."""

    origins: list[tuple[int, ...]]
    # For each tap, its plane and how many positions into it.
    taps: list[tuple[int, int]]
    overhang: int
    block: int

    @property
    def pitch(self) -> int:
        """An odd number of cache lines, which spreads the planes over the cache's sets."""
        return 16 * (ceil_div(self.block + self.overhang, 16) | 1)

    @property
    def copies(self) -> float:
        """How many floats are staged for each position of a channel."""
        return len(self.origins) * (1 + self.overhang / self.block)

    def fields(self, channels: int) -> dict[str, Any]:
        planes, pitch = len(self.origins), self.pitch
        within_channel = [plane * pitch + shift for plane, shift in self.taps]
        offsets = np.add.outer(np.arange(channels, dtype=np.int64) * planes * pitch, within_channel)
        sizes = {"block": self.block, "planes": planes, "overhang": self.overhang, "pitch": pitch}
        return {"origins": np.array(self.origins, np.int64), "offsets": offsets, **sizes}


def plan_staging(axes: list[WindowAxis], channels: int, longest: int, *, shifts: bool) -> Staging:
    """With `shifts`, taps that differ by whole steps of the outermost axis share a plane."""
    outermost = 1 if axes[0].outputs == axes[0].taps == 1 else 0
    row = math.prod(axis.outputs for axis in axes[outermost + 1 :])
    positions = row * axes[outermost].outputs
    planes: dict[tuple[int, ...], int] = {}
    taps = []
    for reach in product(*(range(0, axis.taps * axis.gap, axis.gap) for axis in axes)):
        origin = list(reach)
        steps = origin[outermost] // axes[outermost].step if shifts else 0
        origin[outermost] -= steps * axes[outermost].step
        taps.append((planes.setdefault(tuple(origin), len(planes)), steps * row))
    overhang = max(shift for _, shift in taps)
    room = min(_STAGED_FLOATS // (channels * len(planes)) - overhang, longest)
    blocks = ceil_div(positions, max(room // _TILE_POSITIONS, 1) * _TILE_POSITIONS)
    block = ceil_div(ceil_div(positions, blocks), LANES) * LANES
    return Staging(list(planes), taps, overhang, block)


def leanest_staging(axes: list[WindowAxis], channels: int, longest: int) -> Staging:
    choices = (plan_staging(axes, channels, longest, shifts=shifts) for shifts in (False, True))
    return min(choices, key=lambda staging: staging.copies)


def by_group(weight: Layout, groups: int) -> Layout:
    """The weight with its first axis split: (groups, filters, channels, taps...)."""
    grouped = weight.reshaped((groups, weight.shape[0] // groups, *weight.shape[1:]))
    assert grouped is not None
    return grouped


def plan_grouped(
    x: Layout, weight: Layout, *biases: Layout, out: Layout, **geometry: Any
) -> Plan | None:
    """A convolution by a weight that is `by_group`, of any float type but float64.

    Reads only the padding before, which may be negative; `out` decides the rest.
    """
    if math.prod(weight.shape[2:]) > MOST_TERMS:
        return None
    source, filters = plain(x, keeps_strides=True), plain(weight, keeps_strides=True)
    loaders: Sequence[Callable[..., object]] = ()
    if weight.shape[1] >= _TILE_FILTERS and can_pair((x, 1), (weight, 2)):
        (source, load_x), (filters, load_weight) = paired(x, 1), paired(weight, 2)
        loaders = (load_x, load_weight)
    plan = _plan(source, filters, bool(biases), out, pairs=bool(loaders), **geometry)
    rest = (*biases, out)
    return staged(plan, (x, weight, *rest), (source, filters, *map(plain, rest)), loaders)


def _plan(
    x: Layout,
    weight: Layout,
    has_bias: bool,
    out: Layout,
    *,
    pairs: bool,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
) -> Plan:
    groups, filters, channels, *window = weight.shape
    terms, positions = math.prod(weight.shape[2:]), math.prod(out.shape[2:])
    axes = window_axes(x, out, tuple(window), stride, padding, dilation)
    staging = leanest_staging(axes, channels, LONGEST_BLOCK)
    places = reduce(
        np.add.outer,
        (np.arange(n) * step for n, step in zip(weight.shape[2:], weight.strides[2:], strict=True)),
    )
    cost = out.size * terms // TERMS_PER_ELEMENT + out.size
    blocks = out.shape[0] * groups * ceil_div(positions, staging.block)
    wanted = min(4 * THREADS, cost // GRAIN)
    cuts = max(1, min(ceil_div(wanted, blocks), filters // _LEAST_FILTERS))
    filter_block = ceil_div(ceil_div(filters, cuts), _TILE_FILTERS) * _TILE_FILTERS
    tasks = blocks * ceil_div(filters, filter_block)
    thread_scratch = channels * len(staging.origins) * staging.pitch
    convolve = launch(
        "conv",
        tasks,
        cost,
        **staging.fields(channels),
        weight_offsets=np.resize(places, terms + _AHEAD).astype(np.int64),
        group_stride=weight.strides[0],
        filter_stride=weight.strides[1],
        paired=pairs,
        has_bias=has_bias,
        groups=groups,
        channels=channels,
        filters=filters,
        terms=terms,
        positions=positions,
        sample_stride=x.strides[0],
        channel_stride=x.strides[1],
        filter_block=filter_block,
        thread_scratch=thread_scratch,
        depth=axes[0],
        height=axes[1],
        width=axes[2],
    )

    def run(x: Array, weight: Array, *bias: Array, out: Array, scratch: Array) -> None:
        convolve(x, weight, bias or weight, out, scratch)

    return Plan(run, 4 * thread_scratch * (THREADS if tasks > 1 else 1))


@tuned(prims.conv)
def _conv(
    x: Layout, weight: Layout, *biases: Layout, out: Layout, groups: int, **geometry: Any
) -> Plan | None:
    if dtypes.accumulator(x.dtype) is not dtypes.float32:
        return None
    grouped = by_group(weight, groups)
    if (plan := plan_grouped(x, grouped, *biases, out=out, **geometry)) is None:
        return None

    def run(x: Array, weight: Array, *bias: Array, out: Array, scratch: Array) -> None:
        plan.run(x, weight.reshape(grouped.shape), *bias, out=out, scratch=scratch)

    return plan._replace(run=run)
