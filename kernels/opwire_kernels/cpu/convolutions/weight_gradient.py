"""The gradient of convolution in its weight, as a contraction over samples and positions."""

from typing import Any

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, dense
from opwire_kernels.arrays import Array, array_over, store
from opwire_kernels.cpu.convolutions.borders import bordered, has_channels_last
from opwire_kernels.cpu.convolutions.sliding import Lanes, Phase, border_for, forward_phase
from opwire_kernels.cpu.convolutions.winograd import plan_winograd_gradient
from opwire_kernels.cpu.native import LANES
from opwire_kernels.cpu.products.contraction import Arithmetic, Contraction, Loop, plan_contraction
from opwire_kernels.cpu.products.pairs import can_pair
from opwire_kernels.cpu.staging import aligned
from opwire_kernels.table import Plan, tuned


def _choose_lanes(x: Layout, out: Layout, phase: Phase, groups: int) -> Lanes:
    if out.shape[0] > groups or out.shape[1] > 1:
        return Lanes.FILTERS
    # Each pixel of a row has sums of its own, which must not outgrow the image.
    summed = out.size * len(phase[-1].outputs) <= x.size
    planar = not has_channels_last(x) and phase[-1].step == 1 and summed
    return Lanes.OWN_PIXELS if planar else Lanes.OWN_CHANNELS


def _contraction(
    image: Layout, y: Layout, out: Layout, phase: Phase, count: int, lanes: Lanes
) -> Contraction:
    """With OWN_PIXELS in the lanes, `out` has one more axis, which is yet to be summed."""
    per_group, depth, words = out.shape[0] // count, out.shape[1], image.shape[0]
    groups = Loop(
        count, depth * image.strides[1], per_group * y.strides[1], per_group * out.strides[0]
    )
    channels = Loop(depth, a=image.strides[1], out=out.strides[1])
    taps, terms = [], [Loop(words, image.strides[0], y.shape[0] // words * y.strides[0])]
    for sweep, a, b, to in zip(
        phase, image.strides[2:], y.strides[2:], out.strides[2:], strict=False
    ):
        taps.append(Loop(len(sweep.taps), a=sweep.gap * a, out=to))
        terms.append(Loop(len(sweep.outputs), sweep.step * a, b))
    if lanes is Lanes.OWN_CHANNELS:
        return Contraction([], taps, [groups], terms, y.dtype, out, Arithmetic.LANEWISE)
    if lanes is Lanes.OWN_PIXELS:
        pixels = [terms.pop()._replace(out=1)]
        return Contraction([groups], taps, pixels, terms, y.dtype, out, Arithmetic.LANEWISE)
    rows = [*taps, channels] if has_channels_last(image) else [channels, *taps]
    filters = [Loop(per_group, b=y.strides[1], out=out.strides[0])]
    arithmetic = Arithmetic.FLOATS if words == y.shape[0] else Arithmetic.PAIRS
    return Contraction([groups], rows, filters, terms, y.dtype, out, arithmetic, y.strides[0])


def _then_summed(plan: Plan, sums: Layout) -> Plan:
    start = aligned(plan.scratch)

    def run(x: Array, y: Array, *, out: Array, scratch: Array) -> None:
        each = array_over(scratch[start:], sums)
        plan.run(x, y, out=each, scratch=scratch)
        store(out, np.einsum("...i->...", each))

    return Plan(run, start + sums.nbytes, plan.temporaries + sums.nbytes // sums.shape[-1])


@tuned(prims.conv_weight_gradient)
def _weight_gradient(
    x: Layout, y: Layout, *, out: Layout, groups: int, **geometry: Any
) -> Plan | None:
    phase = forward_phase(y.shape[2:], **geometry)
    border = border_for(x, y, [phase])
    if dtypes.accumulator(x.dtype) is not dtypes.float32 or border is None:
        return None
    lanes = _choose_lanes(x, out, phase, groups)
    pairs = lanes is Lanes.FILTERS and out.shape[0] // groups >= LANES // 2 and can_pair(x, 0)
    last, always = lanes is Lanes.OWN_CHANNELS or has_channels_last(x), lanes is not Lanes.FILTERS
    image = bordered(
        x, *border, channels_last=last, always=always, paired_axis=0 if pairs else None
    )
    sums = dense(dtypes.float32, (*out.shape, y.shape[-1])) if lanes is Lanes.OWN_PIXELS else out
    plan = plan_contraction(_contraction(image.layout, y, sums, phase, groups, lanes), packs=False)
    assert plan is not None
    if sums is not out:
        plan = _then_summed(plan, sums)
    direct = image.feeding(plan)
    return plan_winograd_gradient(x, y, out, phase, direct) or direct
