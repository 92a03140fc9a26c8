import math
from typing import Any

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape, strided
from opwire.prims.window import Padding
from opwire_kernels.cpu.fused.reduction import plan_reduction
from opwire_kernels.cpu.native import LANES, THREADS, Constants, ceil_div, launch, share
from opwire_kernels.cpu.nests import ALL_ELEMENT_TYPES, in_precision
from opwire_kernels.cpu.staging import aligned, in_order, plain, staged, wide_in_order
from opwire_kernels.cpu.windows import WindowAxis, has_channels_last, window_axes
from opwire_kernels.reference.window import counted_taps
from opwire_kernels.table import Plan, tuned

# Plans are cached, so their tables have to stay small.
_MOST_SCALES = 2**20
_C = Constants("pooling")


def _channels_last(x: Layout) -> Layout:
    return wide_in_order(x, (0, *range(2, x.ndim), 1))


def _pixel_fields(x: Layout, y: Layout, **geometry: Any) -> dict[str, Any]:
    axes = dict(zip(("depth", "height", "width"), window_axes(x, y, **geometry), strict=True))
    return {"channels": x.shape[1], "sample_stride": x.size // x.shape[0], **axes}


@tuned(prims.max_pool)
@tuned(prims.avg_pool)
def _pool(
    x: Layout, *, out: Layout, counted: Padding | None = None, **geometry: Any
) -> Plan | None:
    window, padding = geometry["window"], geometry["padding"]
    if x.dtype not in dtypes.FLOATING:
        return None
    wide = dtypes.accumulator(x.dtype)
    taps, spatial = math.prod(window), tuple(range(2, x.ndim))
    if window == x.shape[2:] and not any(map(any, padding)):
        kernel, divisor = ("max", 1) if counted is None else ("sum", taps)
        return plan_reduction(kernel, x, out=out, axes=spatial, divisor=divisor)
    scales = [np.ones(3 - len(window))]
    if counted is not None:
        if sum(out.shape[2:]) > _MOST_SCALES:
            return None
        counts = counted_taps(x.shape[2:], out.shape[2:], counted=counted, **geometry)
        scales += [np.where(count, 1 / np.maximum(count, 1), np.nan) for count in counts]
    name = "max_pool" if counted is None else "avg_pool"
    table = np.concatenate(scales, dtype=wide)
    element_type = ALL_ELEMENT_TYPES[x.dtype]
    if has_channels_last(x):
        source, result = (in_order(each, (0, *range(2, x.ndim), 1)) for each in (x, out))
        rows = out.size // out.shape[1] // out.shape[-1]
        chunk, tasks = share(rows, out.size // rows * taps // 4)
        fields = _pixel_fields(source, out, **geometry)
        fields |= {"scales": table, "rows": rows, "chunk": chunk, "type": element_type}
        run = launch(in_precision(f"{name}_pixels", wide), tasks, out.size * taps, **fields)
        return staged(Plan(run), (x, out), (source, result))
    depth, height, width = window_axes(plain(x), out, **geometry)
    rows = out.size // width.outputs
    row_cost = width.inputs * depth.taps * height.taps + width.outputs * width.taps
    chunk, tasks = share(rows, row_cost)
    line_bytes = aligned(wide.itemsize * (width.inputs + sum(padding[-1]) + 2 * LANES))
    run = launch(
        in_precision(name, wide),
        tasks,
        rows * row_cost,
        type=element_type,
        scales=table,
        rows=rows,
        chunk=chunk,
        line=line_bytes // wide.itemsize,
        depth=depth,
        height=height,
        width=width,
    )
    scratch = _C.LINES * line_bytes * (THREADS if tasks > 1 else 1)
    planned = [in_order(each, range(x.ndim)) for each in (x, out)]
    return staged(Plan(run, scratch), (x, out), planned)


@tuned(prims.max_pool_scatter)
def _max_pool_scatter(x: Layout, y: Layout, *, out: Layout, **geometry: Any) -> Plan | None:
    window, stride, padding = geometry["window"], geometry["stride"], geometry["padding"]
    line = x.shape[-1] + sum(padding[-1])
    padded_plane = math.prod(x.shape[2:-1]) * line
    if (wide := dtypes.accumulator(y.dtype)) is not dtypes.accumulator(x.dtype):
        return None
    if has_channels_last(x):
        planned, (samples, channels) = list(map(_channels_last, (x, y, out))), x.shape[:2]
        strip = ceil_div(channels, LANES * (THREADS // math.gcd(THREADS, samples))) * LANES
        fields = _pixel_fields(planned[0], y, **geometry)
        work = (samples * ceil_div(channels, strip), x.size + y.size * math.prod(window))
        run = launch(in_precision("max_pool_scatter_pixels", wide), *work, strip=strip, **fields)
        return staged(Plan(run), (x, y, out), planned)
    if stride[-1] > line + LANES or padded_plane + LANES * stride[-1] >= 2**31:
        return None
    depth, height, width = window_axes(plain(x), y, **geometry)
    planes, cost = math.prod(x.shape[:2]), 2 * x.size + y.size * math.prod(window)
    chunk, tasks = share(planes, cost // planes)
    sizes = {"planes": planes, "chunk": chunk, "depth": depth, "height": height, "width": width}
    run = launch(in_precision("max_pool_scatter", wide), tasks, cost, **sizes)
    plan = Plan(run, wide.itemsize * math.prod(y.shape[2:]) * (THREADS if tasks > 1 else 1))
    return staged(plan, (x, y, out), (plain(x), plain(y), plain(out)))


def _winners(x: Layout, out: Layout, axes: list[WindowAxis], cost: int, **fields: int) -> Plan:
    rows = out.size // out.shape[-1]
    chunk, tasks = share(rows, cost // rows)
    sizes = {"rows": rows, "chunk": chunk, "channels": x.shape[1]}
    geometry = dict(zip(("depth", "height", "width"), axes, strict=True))
    kernel = in_precision("pool_winners", x.dtype)
    return Plan(launch(kernel, tasks, cost, **sizes, **geometry, **fields))


@tuned(prims.max_pool_gather)
def _max_pool_gather(x: Layout, values: Layout, *, out: Layout, **geometry: Any) -> Plan | None:
    plane = strided(values.dtype, values.shape[2:], values.strides[2:])
    source, carried = plain(x), plain(values, keeps_strides=plane.contiguous)
    if x.dtype not in dtypes.FLOATING or carried.dtype.itemsize < 4:
        return None
    plan = _winners(
        source,
        out,
        window_axes(source, out, **geometry),
        2 * out.size * math.prod(geometry["window"]),
        itemsize=carried.dtype.itemsize,
        sample_stride=carried.strides[0],
        channel_stride=carried.strides[1],
    )
    return staged(plan, (x, values, out), (source, carried, plain(out)))


@tuned(prims.adaptive_argmax)
def _adaptive_argmax(x: Layout, *, out: Layout, extents: Shape) -> Plan | None:
    if x.dtype not in dtypes.FLOATING:
        return None
    source, none = plain(x), (0,) * len(extents)
    axes = window_axes(source, out, none, none, ((0, 0),) * len(extents), none)
    cost = 2 * (x.size + out.size)
    find = _winners(source, out, axes, cost, itemsize=0, sample_stride=0, channel_stride=0).run
    # No values are read, so any array stands for them.
    return staged(Plan(lambda x, *, out: find(x, x, out)), (x, out), (source, plain(out)))
