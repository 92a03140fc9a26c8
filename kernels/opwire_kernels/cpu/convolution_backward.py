"""The two transposes of convolution, made from the parts of the forward kernel."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape, dense, strided
from opwire.prims.window import Padding
from opwire_kernels.arrays import Array, array_over
from opwire_kernels.cpu.convolution import (
    LONGEST_BLOCK,
    MOST_TERMS,
    TERMS_PER_ELEMENT,
    by_group,
    leanest_staging,
    plan_grouped,
    plan_staging,
)
from opwire_kernels.cpu.matmul import blas_address
from opwire_kernels.cpu.native import GRAIN, THREADS, ceil_div, launch
from opwire_kernels.cpu.pairs import can_pair, paired
from opwire_kernels.cpu.staging import aligned, conversion, plain, staged
from opwire_kernels.cpu.windows import window_axes
from opwire_kernels.table import Plan, plan_call, tuned

# Each phase has a plan of its own, and plans are cached.
_MOST_PHASES = 1024
# A product with about this many rows and terms runs near the peak, and its input fits the cache.
_PRODUCT_ROWS = 288
# Dot products beat BLAS, which packs both operands, once they are this long. A tile of the longest
# stays in the first-level cache, and the block of `y` that streams past it in the second.
_SHORTEST_DOT, _LONGEST_DOT, _HELD_FLOATS, _DOT_ROWS = 512, 1600, 112 * 1024, 72


class _Phase(NamedTuple):
    """Every stride-th output along an axis. They are a convolution of `y` with some of the taps."""

    outputs: range
    # From the last to the first.
    taps: range
    gap: int
    pad: int


def _phases(extent: int, taps: int, step: int, pad: int, gap: int) -> list[_Phase]:
    common = math.gcd(step, gap)
    phases = []
    for first in range(min(step, extent)):
        latest = range(taps)[::-1][:step]
        last = next((tap for tap in latest if (first + pad - tap * gap) % step == 0), -1)
        used = range(last, -1, -(step // common))
        before = (last * gap - first - pad) // step
        phases.append(_Phase(range(first, extent, step), used, gap // common, before))
    return phases


def _key(ranges: list[range]) -> tuple[Any, ...]:
    return (..., *(slice(each.start, None, each.step) for each in ranges))


def _picked(layout: Layout, ranges: list[range]) -> Layout:
    """What `_key` selects of `layout`."""
    lead = layout.ndim - len(ranges)
    steps = [each.step * stride for each, stride in zip(ranges, layout.strides[lead:], strict=True)]
    shape = (*layout.shape[:lead], *map(len, ranges))
    return strided(layout.dtype, shape, (*layout.strides[:lead], *steps))


def _from_one_position(y: Layout, weight: Layout, out: Layout) -> Plan | None:
    """A window that covers the whole result makes a matrix product, with no padding to multiply."""
    filters, channels = weight.shape[:2]
    # One product if the weights' channels and taps lie together, else one for each channel.
    stack = 1 if weight.reshaped((filters, weight.size // filters)) else channels
    left, right = (
        y.reshaped(y.shape[:2]),
        weight.reshaped((filters, stack, weight.size // filters // stack)),
    )
    if left is None or right is None:
        return None
    result = dense(out.dtype, (y.shape[0], *right.shape[1:]))
    operands = [left, right.permuted((1, 0, 2))]
    product = plan_call(prims.matmul, operands, (result.permuted((1, 0, 2)),), {})

    def run(y: Array, weight: Array, *bias: Array, out: Array, **scratch: Array) -> None:
        matrices = y.reshape(left.shape), weight.reshape(right.shape).swapaxes(0, 1)
        product.run(*matrices, out=out.reshape(result.shape).swapaxes(0, 1), **scratch)
        if bias:
            out += bias[0].reshape(-1, *[1] * (out.ndim - 2))

    return Plan(run, product.scratch, product.temporaries)


@tuned(prims.conv_transpose)
def _conv_transpose(
    y: Layout,
    weight: Layout,
    *biases: Layout,
    out: Layout,
    extents: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Plan | None:
    if dtypes.accumulator(y.dtype) is not dtypes.float32 or math.prod(stride) > _MOST_PHASES:
        return None
    if weight.size // groups // weight.shape[1] > MOST_TERMS:
        return None
    window, actual = weight.shape[2:], (y, weight, *biases, out)
    wide = [*(plain(x, keeps_strides=True) for x in actual[:2]), *map(plain, actual[2:])]
    covers = groups == 1 and extents == window and not any(map(any, padding))
    if covers and (plan := _from_one_position(wide[0], wide[1], wide[-1])):
        return staged(plan, actual, wide)
    interleaves = max(stride) > 1
    # Several phases would each convert the operands, so that is done once for them all.
    source, kernel, *rest, result = planned = wide if interleaves else actual
    grouped = by_group(kernel, groups)
    exchanged = grouped.permuted((0, 2, 1, *range(3, grouped.ndim)))
    before = [pair[0] for pair in padding]
    steps = []
    unreached = False
    for phase in product(*map(_phases, extents, window, stride, before, dilation)):
        outputs, taps = [axis.outputs for axis in phase], [axis.taps for axis in phase]
        if not all(taps):
            unreached = True
            continue
        part = (
            dense(dtypes.float32, (*out.shape[:2], *map(len, outputs))) if interleaves else result
        )
        plan = plan_grouped(
            source,
            _picked(exchanged, taps),
            *rest,
            out=part,
            stride=(1,) * len(stride),
            padding=tuple((axis.pad, 0) for axis in phase),
            dilation=tuple(axis.gap for axis in phase),
        )
        assert plan is not None
        interleave = conversion(part, _picked(result, outputs)) if interleaves else None
        steps.append((plan, _key(taps), interleave, part, _key(outputs)))
    part_at = aligned(max((plan.scratch for plan, *_ in steps), default=1))
    part_bytes = max((part.nbytes for *_, part, _ in steps), default=0) if interleaves else 0

    def run(y: Array, weight: Array, *bias: Array, out: Array, scratch: Array) -> None:
        if unreached:
            out[...] = bias[0].reshape(-1, *[1] * len(extents)) if bias else 0
        swapped = weight.reshape(grouped.shape).swapaxes(1, 2)
        for plan, taps, interleave, part, outputs in steps:
            target = array_over(scratch[part_at:], part) if interleaves else out
            plan.run(y, swapped[taps], *bias, out=target, scratch=scratch)
            if interleave:
                interleave(target, out=out[outputs])

    return staged(Plan(run, part_at + part_bytes), actual, planned)


@tuned(prims.conv_weight_gradient)
def _weight_gradient(
    x: Layout,
    y: Layout,
    *,
    out: Layout,
    window: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Plan | None:
    taps, positions = math.prod(window), math.prod(y.shape[2:])
    channels, filters = out.shape[1], out.shape[0] // groups
    if dtypes.accumulator(x.dtype) is not dtypes.float32 or taps > MOST_TERMS:
        return None
    if max(positions, filters, channels * taps) >= 2**31:  # BLAS counts in 32 bits
        return None
    actual, planned = (x, y), [plain(x, keeps_strides=True), plain(y)]
    longest = min(_HELD_FLOATS // filters, _LONGEST_DOT)
    in_place = filters == 1 or min(positions, longest) >= _SHORTEST_DOT
    loaders: Sequence[Callable[..., object]] = ()
    if in_place and filters > 1 and can_pair((x, 0), (y, 0)):
        (planned[0], load_x), (planned[1], load_y) = paired(x, 0), paired(y, 0)
        loaders = (load_x, load_y)
    source, samples = planned[0], planned[0].shape[0]
    axes = window_axes(source, y, window, stride, padding, dilation)
    rows = _DOT_ROWS if in_place else _PRODUCT_ROWS
    channel_block = ceil_div(channels, ceil_div(channels * taps, rows))
    if in_place:
        staging = leanest_staging(axes, channel_block, longest)
    else:
        staging = plan_staging(axes, channel_block, LONGEST_BLOCK, shifts=False)
    cost = y.size * channels * taps // TERMS_PER_ELEMENT + x.size * taps
    cuts = groups * ceil_div(channels, channel_block)
    items = samples * ceil_div(positions, staging.block)
    part = ceil_div(items, ceil_div(max(1, min(4 * THREADS, cost // GRAIN)), cuts))
    partials = dense(dtypes.float32, (ceil_div(items, part), *out.shape))
    tasks = cuts * partials.shape[0]
    multiply = launch(
        "conv_weight_gradient",
        tasks,
        cost,
        **staging.fields(channel_block),
        gemm=0 if in_place else blas_address("sgemm"),
        paired=bool(loaders),
        samples=samples,
        groups=groups,
        channels=channels,
        filters=filters,
        taps=taps,
        positions=positions,
        sample_stride=source.strides[0],
        channel_stride=source.strides[1],
        channel_block=channel_block,
        part=part,
        depth=axes[0],
        height=axes[1],
        width=axes[2],
    )
    held = 4 * channel_block * len(staging.origins) * staging.pitch * (THREADS if tasks > 1 else 1)

    def add_parts(x: Array, y: Array, *, out: Array, scratch: Array) -> None:
        parts = array_over(scratch[held:], partials)
        multiply(x, y, parts, scratch)
        np.add.reduce(parts, out=out)

    whole = tasks == cuts
    plan = Plan(multiply, held) if whole else Plan(add_parts, held + partials.nbytes)
    return staged(plan, (*actual, out), (*planned, plain(out)), loaders)
