import math
from typing import Any

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape, dense
from opwire.prims.window import window_positions
from opwire_kernels.cpu.native import launch, share
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.cpu.windows import WindowAxis, window_axes
from opwire_kernels.table import Plan, tuned


def _plane_axes(image: Layout, **geometry: Any) -> list[WindowAxis]:
    grid = dense(image.dtype, (1, 1, *window_positions(image.shape[2:], **geometry)))
    return window_axes(image, grid, **geometry)[1:]


@tuned(prims.im2col)
def _im2col(x: Layout, *, out: Layout, **geometry: Any) -> Plan | None:
    if x.ndim > 4 or not out.contiguous:
        return None
    height, width = _plane_axes(x, **geometry)
    planes = math.prod(out.shape[:2])
    chunk, tasks = share(planes, out.shape[2])
    run = launch(
        "im2col",
        tasks,
        out.size,
        size=x.dtype.itemsize,
        planes=planes,
        chunk=chunk,
        channels=x.shape[1],
        sample_stride=x.strides[0],
        channel_stride=x.strides[1],
        height=height,
        width=width,
    )
    return Plan(run)


@tuned(prims.col2im)
def _col2im(columns: Layout, *, out: Layout, extents: Shape, **geometry: Any) -> Plan | None:
    if len(extents) > 2 or dtypes.accumulator(out.dtype) is not dtypes.float32:
        return None
    height, width = _plane_axes(out, **geometry)
    channels, cost = math.prod(out.shape[:2]), columns.size + out.size
    chunk, tasks = share(channels, cost // channels)
    run = launch("col2im", tasks, cost, channels=channels, chunk=chunk, height=height, width=width)
    return staged(Plan(run), (columns, out), (plain(columns), plain(out)))
