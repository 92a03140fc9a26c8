"""Plans csrc/kernels/convolution.c."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape
from opwire.prims.window import Padding
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import GRAIN, LANES, THREADS, ceil_div, launch
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.cpu.windows import WindowAxis, window_axes
from opwire_kernels.table import Plan, tuned

_TILE_FILTERS = 6
_TILE_POSITIONS = 4 * LANES
# Staged input should stay in the second-level cache, beside the weights that stream through it.
STAGED_FLOATS = 96 * 1024
LONGEST_BLOCK = 4096
# A task stages its input afresh, which only pays over enough filters.
_LEAST_FILTERS = 48
# Plans are cached, so their tables have to stay small.
MOST_TERMS = 2**18
# Multiply-adds that cost as much as moving one element.
TERMS_PER_ELEMENT = 16


class _Staging(NamedTuple):
    """Which copies of a channel a task makes, and where in them each tap starts."""

    origins: list[tuple[int, ...]]
    # For each tap, its plane and how many positions into it.
    taps: list[tuple[int, int]]
    overhang: int
    block: int

    @property
    def pitch(self) -> int:
        return plane_pitch(self.block + self.overhang)


def plane_pitch(length: int) -> int:
    """An odd number of cache lines, which spreads the planes over the cache's sets."""
    return 16 * (ceil_div(length, 16) | 1)


def tap_reaches(axes: list[WindowAxis]) -> list[tuple[int, ...]]:
    """How far each tap lies from its window's corner, in row-major order."""
    return list(product(*(range(0, axis.taps * axis.gap, axis.gap) for axis in axes)))


def _staging(axes: list[WindowAxis], channels: int, positions: int, *, shifts: bool) -> _Staging:
    """With `shifts`, taps that differ by whole steps of the outermost axis share a plane."""
    outermost = 1 if axes[0].outputs == axes[0].taps == 1 else 0
    row = math.prod(axis.outputs for axis in axes[outermost + 1 :])
    planes: dict[tuple[int, ...], int] = {}
    taps = []
    for reach in tap_reaches(axes):
        origin = list(reach)
        steps = origin[outermost] // axes[outermost].step if shifts else 0
        origin[outermost] -= steps * axes[outermost].step
        taps.append((planes.setdefault(tuple(origin), len(planes)), steps * row))
    overhang = max(shift for _, shift in taps)
    room = min(STAGED_FLOATS // (channels * len(planes)) - overhang, LONGEST_BLOCK)
    blocks = ceil_div(positions, max(room // _TILE_POSITIONS, 1) * _TILE_POSITIONS)
    block = ceil_div(ceil_div(positions, blocks), LANES) * LANES
    return _Staging(list(planes), taps, overhang, block)


@tuned(prims.conv)
def plan_conv(
    x: Layout,
    weight: Layout,
    *biases: Layout,
    out: Layout,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Plan | None:
    """Reads only the padding before, which may be negative; `out` decides the rest."""
    terms, positions = math.prod(weight.shape[1:]), math.prod(out.shape[2:])
    if dtypes.accumulator(x.dtype) is not dtypes.float32 or terms > MOST_TERMS:
        return None
    source = plain(x, keeps_strides=True)
    channels, filters = weight.shape[1], weight.shape[0] // groups
    axes = window_axes(source, out, weight.shape[2:], stride, padding, dilation)
    staging = min(
        (_staging(axes, channels, positions, shifts=shifts) for shifts in (False, True)),
        key=lambda choice: len(choice.origins) * (1 + choice.overhang / choice.block),
    )
    planes, pitch = len(staging.origins), staging.pitch
    within_channel = [plane * pitch + shift for plane, shift in staging.taps]
    offsets = np.add.outer(np.arange(channels, dtype=np.int64) * planes * pitch, within_channel)

    cost = out.size * terms // TERMS_PER_ELEMENT + out.size
    blocks = out.shape[0] * groups * ceil_div(positions, staging.block)
    wanted = min(4 * THREADS, cost // GRAIN)
    cuts = max(1, min(ceil_div(wanted, blocks), filters // _LEAST_FILTERS))
    filter_block = ceil_div(ceil_div(filters, cuts), _TILE_FILTERS) * _TILE_FILTERS
    tasks = blocks * ceil_div(filters, filter_block)
    thread_scratch = channels * planes * pitch
    convolve = launch(
        "conv",
        tasks,
        cost,
        origins=np.array(staging.origins, np.int64),
        offsets=offsets,
        has_bias=bool(biases),
        groups=groups,
        channels=channels,
        filters=filters,
        terms=terms,
        positions=positions,
        sample_stride=source.strides[0],
        channel_stride=source.strides[1],
        block=staging.block,
        filter_block=filter_block,
        planes=planes,
        overhang=staging.overhang,
        pitch=pitch,
        thread_scratch=thread_scratch,
        depth=axes[0],
        height=axes[1],
        width=axes[2],
    )

    def run(x: Array, weight: Array, *bias: Array, out: Array, scratch: Array) -> None:
        convolve(x, weight, bias or weight, out, scratch)

    rest = (weight, *biases, out)
    plan = Plan(run, 4 * thread_scratch * (THREADS if tasks > 1 else 1))
    return staged(plan, (x, *rest), (source, *map(plain, rest)))
