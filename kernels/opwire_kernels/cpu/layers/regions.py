"""Plans csrc/kernels/layers/regions.c."""

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape
from opwire.prims.regions import RegionMethod
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import LANES, THREADS, Constants, ceil_div, launch, share
from opwire_kernels.cpu.staging import aligned, plain, staged
from opwire_kernels.reference.regions import checked_regions
from opwire_kernels.table import Plan, tuned

_C = Constants("regions")


def _plan(
    kernel: str, operands: tuple[Layout, Layout, Layout], method: RegionMethod, samples: int
) -> Plan | None:
    source, regions, target = operands
    if regions.dtype is not dtypes.float32:
        return None
    images, pooled = (source, target) if kernel == "roi_pool" else (target, source)
    (batch, _, height, width), channels, bins = images.shape, pooled.shape[1], pooled.shape[2:]
    pixels = images.size // (batch * channels)
    # Bins follow each other, so each can share only a few pixels with those before it.
    most_taps = max(height, width) + 4 * max(bins)
    vector_bytes = aligned(4 * LANES * (pixels + bins[0] * bins[1] + LANES))
    thread_scratch = vector_bytes + aligned(2 * _C.TAP_BYTES * most_taps + 8 * (sum(bins) + 2))
    blocks = batch * ceil_div(channels, LANES)
    cost = images.size + 4 * pooled.size
    chunk, tasks = share(blocks, cost // blocks)
    pool = launch(
        kernel,
        tasks,
        cost,
        channels=channels,
        height=height,
        width=width,
        pixels=pixels,
        rows=bins[0],
        columns=bins[1],
        samples=samples,
        position_sensitive=method == "position_sensitive",
        most_taps=most_taps,
        blocks=blocks,
        chunk=chunk,
        vector_bytes=vector_bytes,
        thread_scratch=thread_scratch,
    )

    def run(source: Array, regions: Array, *, out: Array, scratch: Array) -> None:
        numbers, regions = checked_regions(regions, images.shape, bins, method)
        # Going down each image keeps the rows in use in the cache.
        order = np.lexsort((regions[:, 2], numbers))
        starts = np.searchsorted(numbers[order], np.arange(batch + 1))
        if starts[0] and kernel == "roi_pool":
            out[order[: starts[0]]] = 0
        pool(source, regions, order, starts, out, scratch)

    temporaries = regions.shape[0] * (96 + 24 * max(bins)) + 16 * batch
    plan = Plan(run, thread_scratch * (THREADS if tasks > 1 else 1), temporaries)
    return staged(plan, operands, (plain(source), regions, plain(target)))


@tuned(prims.roi_pool)
def _roi_pool(
    x: Layout, regions: Layout, *, out: Layout, bins: Shape, method: RegionMethod, samples: int
) -> Plan | None:
    return _plan("roi_pool", (x, regions, out), method, samples)


@tuned(prims.roi_spread)
def _roi_spread(
    y: Layout, regions: Layout, *, out: Layout, shape: Shape, method: RegionMethod, samples: int
) -> Plan | None:
    return _plan("roi_spread", (y, regions, out), method, samples)
