"""Plans csrc/kernels/deformable.c."""

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape
from opwire.prims.window import Padding
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.contraction import PANEL
from opwire_kernels.cpu.native import LANES, THREADS, ceil_div, launch, share
from opwire_kernels.cpu.staging import aligned, plain, staged
from opwire_kernels.cpu.windows import window_axes
from opwire_kernels.table import Plan, tuned

# As in the C.
_NEIGHBOURS_BYTES = 48
# Samples that are staged for each position: they should stay well within the second-level cache.
_STAGED_TERMS = 512


@tuned(prims.deform_conv)
def _deform_conv(
    *inputs: Layout,
    out: tuple[Layout, Layout],
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Plan | None:
    x, offsets, weight, *biases = inputs
    result, samples = out
    if x.dtype is not dtypes.float32 or not (result.contiguous and samples.contiguous):
        return None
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

    _, down, across = window_axes(plain(x), result, weight.shape[2:], stride, padding, dilation)
    staged_channels = max(_STAGED_TERMS // (taps * LANES), 1) * LANES
    thread_scratch = PANEL * taps * (4 * staged_channels + _NEIGHBOURS_BYTES)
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
