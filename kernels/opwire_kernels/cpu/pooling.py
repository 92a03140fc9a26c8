import math
from typing import Any

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape
from opwire.prims.window import Padding
from opwire_kernels.cpu.native import LANES, THREADS, ceil_div, launch, share
from opwire_kernels.cpu.reduction import plan_reduction
from opwire_kernels.cpu.staging import aligned, plain, staged, wide_in_order
from opwire_kernels.cpu.windows import window_axes
from opwire_kernels.reference.window import counted_taps
from opwire_kernels.table import Plan, tuned

# Plans are cached, so their tables have to stay small.
_MOST_SCALES = 2**20
# As in csrc/kernels/pooling.c.
_LINES = 4


def _has_channels_last(x: Layout) -> bool:
    return x.strides[1] == 1 and x.shape[1] >= LANES // 2 and not x.contiguous


def _channels_last(x: Layout) -> Layout:
    return wide_in_order(x, (0, *range(2, x.ndim), 1))


def _pixel_fields(x: Layout, y: Layout, *geometry: Any) -> dict[str, Any]:
    axes = dict(zip(("depth", "height", "width"), window_axes(x, y, *geometry), strict=True))
    return {"channels": x.shape[1], "sample_stride": x.size // x.shape[0], **axes}


@tuned(prims.max_pool)
@tuned(prims.avg_pool)
def _pool(
    x: Layout,
    *,
    out: Layout,
    window: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    counted: Padding | None = None,
) -> Plan | None:
    if dtypes.accumulator(x.dtype) is not dtypes.float32:
        return None
    taps, spatial = math.prod(window), tuple(range(2, x.ndim))
    if window == x.shape[2:] and not any(map(any, padding)):
        kernel, divisor = ("max", 1) if counted is None else ("sum", taps)
        return plan_reduction(kernel, x, out=out, axes=spatial, divisor=divisor)
    scales = [np.ones(3 - len(window))]
    if counted is not None:
        if sum(out.shape[2:]) > _MOST_SCALES:
            return None
        counts = counted_taps(
            x.shape[2:], out.shape[2:], window, stride, padding, dilation, counted
        )
        scales += [np.where(count, 1 / np.maximum(count, 1), np.nan) for count in counts]
    name = "max_pool" if counted is None else "avg_pool"
    table = np.concatenate(scales, dtype=np.float32)
    if _has_channels_last(x):
        source, result = map(_channels_last, (x, out))
        rows = out.size // out.shape[1] // out.shape[-1]
        chunk, tasks = share(rows, out.size // rows * taps // 4)
        fields = _pixel_fields(source, out, window, stride, padding, dilation)
        run = launch(
            f"{name}_pixels", tasks, out.size * taps, scales=table, rows=rows, chunk=chunk, **fields
        )
        return staged(Plan(run), (x, out), (source, result))
    depth, height, width = window_axes(plain(x), out, window, stride, padding, dilation)
    rows = out.size // width.outputs
    row_cost = width.inputs * depth.taps * height.taps + width.outputs * width.taps
    chunk, tasks = share(rows, row_cost)
    line_bytes = aligned(4 * (width.inputs + sum(padding[-1]) + LANES))
    run = launch(
        name,
        tasks,
        rows * row_cost,
        scales=table,
        rows=rows,
        chunk=chunk,
        line=line_bytes // 4,
        depth=depth,
        height=height,
        width=width,
    )
    scratch = _LINES * line_bytes * (THREADS if tasks > 1 else 1)
    return staged(Plan(run, scratch), (x, out), (plain(x), plain(out)))


@tuned(prims.max_pool_scatter)
def _max_pool_scatter(
    x: Layout,
    y: Layout,
    *,
    out: Layout,
    window: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
) -> Plan | None:
    line = x.shape[-1] + sum(padding[-1])
    padded_plane = math.prod(x.shape[2:-1]) * line
    if any(dtypes.accumulator(operand.dtype) is not dtypes.float32 for operand in (x, y)):
        return None
    if _has_channels_last(x):
        planned, (samples, channels) = list(map(_channels_last, (x, y, out))), x.shape[:2]
        strip = ceil_div(channels, LANES * (THREADS // math.gcd(THREADS, samples))) * LANES
        fields = _pixel_fields(planned[0], y, window, stride, padding, dilation)
        work = (samples * ceil_div(channels, strip), x.size + y.size * math.prod(window))
        run = launch("max_pool_scatter_pixels", *work, strip=strip, **fields)
        return staged(Plan(run), (x, y, out), planned)
    if stride[-1] > line + LANES or padded_plane + LANES * stride[-1] >= 2**31:
        return None
    depth, height, width = window_axes(plain(x), y, window, stride, padding, dilation)
    planes, cost = math.prod(x.shape[:2]), 2 * x.size + y.size * math.prod(window)
    chunk, tasks = share(planes, cost // planes)
    sizes = {"planes": planes, "chunk": chunk}
    run = launch("max_pool_scatter", tasks, cost, depth=depth, height=height, width=width, **sizes)
    plan = Plan(run, 4 * math.prod(y.shape[2:]) * (THREADS if tasks > 1 else 1))
    return staged(plan, (x, y, out), (plain(x), plain(y), plain(out)))
