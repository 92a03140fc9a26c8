"""Plans csrc/kernels/convolutions/depthwise.c, for the usual windows of depthwise layers."""

from typing import NamedTuple

import numpy as np

from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.convolutions.borders import has_channels_last
from opwire_kernels.cpu.convolutions.sliding import Phase, Sweep
from opwire_kernels.cpu.native import LANES, THREADS, Constants, FusedOps, ceil_div, launch, share
from opwire_kernels.cpu.nests import ELEMENT_TYPES
from opwire_kernels.cpu.products.contraction import TERMS_PER_ELEMENT, Operands
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.cpu.windows import WindowAxis
from opwire_kernels.table import Plan

_HEIGHT = Constants("depthwise").HEIGHT
# The floats in a cache line.
_LINE = 16
# A strip has up to this many channels, and about this many floats in a row of its inputs.
_MOST_CHANNELS, _ROW_FLOATS = 64, 2048
# Steps and windows that are wider than this would stage far more than they read.
_MOST_STEP, _MOST_SPREAD = 4, 32


class _Strips(NamedTuple):
    """Fields of the kernel's plan."""

    channel_block: int
    column_block: int
    pitch: int
    staged_floats: int
    sums_pitch: int
    tap_at: Array


def _rounded_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def _even_block(extent: int, most: int, multiple: int = 1) -> int:
    return _rounded_up(ceil_div(extent, ceil_div(extent, most)), multiple)


def _window_axis(sweep: Sweep, extent: int, stride: int) -> WindowAxis:
    """Its taps run forwards through the input."""
    counts = len(sweep.outputs), len(sweep.taps)
    return WindowAxis(extent, *counts, sweep.step, abs(sweep.gap), -sweep.reach[0], stride)


def _strips(rows: WindowAxis, columns: WindowAxis, channels: int, channels_last: bool) -> _Strips:
    pixel = _even_block(channels, _MOST_CHANNELS, LANES) if channels_last else 1
    most = _ROW_FLOATS // (pixel * columns.step)
    block = _even_block(columns.outputs, most, 1 if channels_last else LANES)
    places = np.arange(columns.taps, dtype=np.int64) * columns.gap
    width = block * columns.step + int(places[-1])
    copies = 1 if channels_last else columns.step
    # An odd number of cache lines spreads the rows over the cache's sets.
    pitch = (_rounded_up(ceil_div(width * pixel, copies), _LINE) | _LINE) * copies
    floats = ((_HEIGHT - 1) * rows.step + rows.taps) * pitch
    tap_at = places % copies * (floats // copies) + places // copies * pixel
    return _Strips(pixel, block, pitch, floats, block * pixel, tap_at)


def _suits(rows: WindowAxis, columns: WindowAxis) -> bool:
    is_usual = rows.taps in (3, 5, 7) and rows.step <= 2 and rows.gap == 1
    is_narrow = columns.step <= _MOST_STEP and columns.taps * columns.gap <= _MOST_SPREAD
    return is_usual and is_narrow and 2 * rows.outputs > _HEIGHT


def plan_depthwise(
    x: Layout, given: Layout, *biases: Layout, out: Layout, phase: Phase, epilogue: FusedOps
) -> Plan | None:
    """`given` is a weight of shape (channels, 1, taps...). Any bias is contiguous float32."""
    if x.ndim != 4 or tuple(len(sweep.outputs) for sweep in phase) != out.shape[2:]:
        return None
    rows, columns = map(_window_axis, phase, x.shape[2:], x.strides[2:])
    channels_last = has_channels_last(x) and has_channels_last(out)
    if not _suits(rows, columns) or not (channels_last or x.strides[3] == out.strides[3] == 1):
        return None
    weight = plain(given, keeps_strides=True)
    if channels_last and weight.strides[0] != 1:
        weight = dense(dtypes.float32, given.shape, (1, 2, 3, 0))
    taps = [sweep.taps if sweep.gap > 0 else sweep.taps[::-1] for sweep in phase]
    strips = _strips(rows, columns, x.shape[1], channels_last)
    count = x.shape[0] * ceil_div(x.shape[1], strips.channel_block)
    count *= ceil_div(rows.outputs, _HEIGHT) * ceil_div(columns.outputs, strips.column_block)
    window = rows.taps * columns.taps
    cost = _HEIGHT * strips.sums_pitch * (2 + window // TERMS_PER_ELEMENT + epilogue.cost)
    chunk, tasks = share(count, cost)
    own = _HEIGHT * strips.sums_pitch + (window + 1) * LANES + 2 * strips.staged_floats
    own = _rounded_up(own, _LINE)
    convolve = launch(
        "depthwise",
        tasks,
        count * cost,
        rows=rows,
        columns=columns,
        type=ELEMENT_TYPES[x.dtype],
        channels_last=channels_last,
        has_bias=bool(biases),
        channels=x.shape[1],
        x_sample=x.strides[0],
        x_channel=x.strides[1],
        out_sample=out.strides[0],
        out_channel=out.strides[1],
        out_row=out.strides[2],
        out_column=out.strides[3],
        weight_start=taps[0].start * weight.strides[2] + taps[1].start * weight.strides[3],
        weight_channel=weight.strides[0],
        weight_row=taps[0].step * weight.strides[2],
        weight_column=taps[1].step * weight.strides[3],
        thread_scratch=own,
        strips=count,
        chunk=chunk,
        epilogue=epilogue,
        **strips._asdict(),
    )

    def run(
        x: Array, weight: Array, *bias: Array, out: Array, scratch: Array, operands: Operands = ()
    ) -> None:
        convolve(x, weight, bias or x, out, scratch, operands)

    plan = Plan(run, 4 * own * (THREADS if tasks > 1 else 1))
    return staged(plan, (x, given, *biases, out), (x, weight, *biases, out))
