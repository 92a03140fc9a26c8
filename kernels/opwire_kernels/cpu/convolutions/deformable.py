"""Plans csrc/kernels/convolutions/deformable.c and deformable_samples.c."""

from typing import Any

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import LANES, THREADS, Constants, ceil_div, launch, share
from opwire_kernels.cpu.products.contraction import PANEL
from opwire_kernels.cpu.staging import aligned, plain, staged
from opwire_kernels.cpu.windows import WindowAxis, window_axes
from opwire_kernels.reference.regions import weigh_samples
from opwire_kernels.table import Plan, tuned

_C = Constants("deformable")
# Samples that are staged for each position: they should stay well within the second-level cache.
_STAGED_TERMS = 512


def _sample_then_multiply(
    offsets: Layout, samples: Layout, down: WindowAxis, across: WindowAxis, groups: int
) -> Plan:
    (batch, parts, runs, *_), channels = offsets.shape, samples.shape[-1]
    rows = batch * down.outputs
    chunk, tasks = share(rows, 8 * samples.size // rows)
    sizes = {"parts": parts, "runs": runs, "channels": channels, "rows": rows, "chunk": chunk}
    sample = launch("deformed_samples", tasks, 8 * samples.size, height=down, width=across, **sizes)

    def run(x: Array, offsets: Array, *weights: Array, out: tuple[Array, Array]) -> None:
        sample(x, offsets, out[1])
        weigh_samples(out[1], *weights, result=out[0], groups=groups)

    return Plan(run)


@tuned(prims.deform_conv)
def _deform_conv(
    *inputs: Layout, out: tuple[Layout, Layout], groups: int, **geometry: Any
) -> Plan | None:
    x, offsets, weight, *biases = inputs
    result, samples = out
    if not (result.contiguous and samples.contiguous):
        return None
    _, down, across = window_axes(plain(x), result, weight.shape[2:], **geometry)
    if x.dtype is dtypes.float64:
        plan = _sample_then_multiply(offsets, samples, down, across, groups)
        plan = plan._replace(temporaries=samples.nbytes + weight.nbytes + result.nbytes)
        return staged(plan, (*inputs, result), (*map(plain, inputs), result))
    batch, channels, height, width = x.shape
    taps = weight.shape[2] * weight.shape[3]
    rows = batch * height
    chunk, tasks = share(rows, channels * width)
    interleave = launch(
        "channels_last",
        tasks,
        x.size,
        channels=channels,
        height=height,
        width=width,
        rows=rows,
        chunk=chunk,
    )
    pixel_bytes = aligned(4 * batch * (height * width + 1) * channels)

    staged_channels = max(_STAGED_TERMS // (taps * LANES), 1) * LANES
    thread_scratch = PANEL * taps * (4 * staged_channels + _C.NEIGHBOURS_BYTES)
    tasks = batch * groups * ceil_div(down.outputs * across.outputs, PANEL)
    convolve = launch(
        "deform_conv",
        tasks,
        samples.size * (4 + weight.shape[0] // (16 * groups)),
        has_bias=bool(biases),
        parts=offsets.shape[1],
        runs=offsets.shape[2],
        groups=groups,
        channels=channels,
        filters=weight.shape[0] // groups,
        staged_channels=staged_channels,
        thread_scratch=thread_scratch,
        height=down,
        width=across,
    )

    def run(
        x: Array, offsets: Array, weight: Array, *bias: Array, out: object, scratch: Array
    ) -> None:
        interleave(x, scratch)
        convolve(scratch, offsets, weight, bias or weight, out, scratch[pixel_bytes:])

    plan = Plan(run, pixel_bytes + thread_scratch * (THREADS if tasks > 1 else 1))
    return staged(plan, (*inputs, result), (*map(plain, inputs), result))
