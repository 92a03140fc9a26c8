"""Convolution and its transpose, of any float type but float64."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape
from opwire.prims.window import Padding
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.convolutions.depthwise import plan_depthwise
from opwire_kernels.cpu.convolutions.sliding import (
    Phase,
    Sweep,
    by_group,
    forward_phase,
    plan_phases,
)
from opwire_kernels.cpu.convolutions.winograd import plan_winograd
from opwire_kernels.cpu.fused.fused_ops import NO_OPS
from opwire_kernels.cpu.fused.fusions import with_epilogue
from opwire_kernels.cpu.native import LANES, FusedOps
from opwire_kernels.cpu.products.contraction import Contraction, Loop, plan_contraction
from opwire_kernels.cpu.staging import plain, staged, wrapped
from opwire_kernels.table import Plan

# Each phase has a plan of its own, and plans are cached.
_MOST_PHASES = 1024


def _plan(
    inputs: Sequence[Layout],
    out: Layout,
    grouping: Callable[[Layout], Layout],
    phases: Sequence[Phase],
    epilogue: FusedOps,
) -> Plan | None:
    x, weight, *biases = inputs
    planned = (x, weight, *map(plain, biases))
    is_depthwise = len(phases) == 1 and grouping(weight).shape[1:3] == (1, 1)
    plan = None
    if is_depthwise:
        plan = plan_depthwise(*planned, out=out, phase=phases[0], epilogue=epilogue)
    if (plan := plan or plan_phases(planned, out, grouping, phases, epilogue)) is None:
        return None
    settings: dict[str, Any] = {"has_bias": bool(biases), "epilogue": epilogue}
    plan = plan_winograd(x, grouping(weight), out, phases[0], **settings) or plan
    return staged(plan, (*inputs, out), (*planned, out))


@with_epilogue(prims.conv)
def _conv(
    *inputs: Layout, out: Layout, groups: int, epilogue: FusedOps = NO_OPS, **geometry: Any
) -> Plan | None:
    if dtypes.accumulator(out.dtype) is not dtypes.float32:
        return None
    phase = forward_phase(out.shape[2:], inputs[1].shape[2:], **geometry)
    return _plan(inputs, out, partial(by_group, groups=groups), [phase], epilogue)


def _transposed_sweeps(extent: int, taps: int, step: int, pad: int, gap: int) -> list[Sweep]:
    """Every stride-th output along an axis is a convolution of `y` with some of the taps."""
    common = math.gcd(step, gap)
    sweeps = []
    for first in range(min(step, extent)):
        reaching = (tap for tap in range(min(taps, step)) if (first + pad - tap * gap) % step == 0)
        used = range(next(reaching, taps), taps, step // common)
        source = (first + pad - used.start * gap) // step
        sweeps.append(Sweep(range(first, extent, step), used, source, 1, -gap // common))
    return sweeps


def _filters_exchanged(weight: Layout, groups: int) -> Layout:
    return by_group(weight, groups).permuted((0, 2, 1, *range(3, weight.ndim + 1)))


def _side_by_side(
    y: Layout, weight: Layout, *biases: Layout, out: Layout, epilogue: FusedOps
) -> Plan | None:
    """Windows that tile the result make one product, whose columns are channels and taps."""
    source, window, steps = plain(y, keeps_strides=True), weight.shape[2:], out.strides[2:]
    pixels = zip(y.shape[2:], source.strides[2:], window, steps, strict=True)
    rows = [Loop(y.shape[0], a=source.strides[0], out=out.strides[0])]
    rows += [Loop(extent, a=a, out=taps * step) for extent, a, taps, step in pixels]
    columns = [Loop(out.shape[1], 0, weight.strides[1], out.strides[1], len(biases))]
    columns += map(Loop, window, [0] * len(window), weight.strides[2:], steps)
    terms = [Loop(y.shape[1], source.strides[1], weight.strides[0])]
    problem = Contraction(
        [], rows, columns, terms, weight.dtype, out, has_bias=bool(biases), epilogue=epilogue
    )
    planned = (source, weight, *map(plain, biases), out)
    plan = plan_contraction(problem, packs=True)
    return plan and staged(plan, (y, weight, *biases, out), planned)


def _after_bias(inner: Callable[..., object]) -> Callable[..., object]:
    def run(y: Array, weight: Array, *bias: Array, out: Array, **scratch: Array) -> None:
        out[...] = bias[0].reshape(-1, *[1] * (out.ndim - 2)) if bias else 0
        inner(y, weight, *bias, out=out, **scratch)

    return run


@with_epilogue(prims.conv_transpose)
def _conv_transpose(
    *inputs: Layout,
    out: Layout,
    extents: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
    epilogue: FusedOps = NO_OPS,
) -> Plan | None:
    if dtypes.accumulator(out.dtype) is not dtypes.float32:
        return None
    positions, window = inputs[0].shape[2:], inputs[1].shape[2:]
    tiles = not any(map(any, padding)) and all(
        extent == count * taps and (count == 1 or step == taps) and (taps == 1 or gap == 1)
        for extent, count, taps, step, gap in zip(
            extents, positions, window, stride, dilation, strict=True
        )
    )
    if (
        tiles
        and groups == 1
        and math.prod(window) > 1
        and max(out.shape[1], math.prod(window)) >= LANES
    ):
        return _side_by_side(*inputs, out=out, epilogue=epilogue)
    if math.prod(map(min, stride, extents)) > _MOST_PHASES:
        return None
    before = [pair[0] for pair in padding]
    phases = list(product(*map(_transposed_sweeps, extents, window, stride, before, dilation)))
    reached = [phase for phase in phases if all(sweep.taps for sweep in phase)]
    if len(reached) < len(phases) and epilogue is not NO_OPS:
        return None
    if not reached:
        return Plan(_after_bias(lambda *_, out: None))
    plan = _plan(inputs, out, partial(_filters_exchanged, groups=groups), reached, epilogue)
    return wrapped(plan, _after_bias) if plan and len(reached) < len(phases) else plan
