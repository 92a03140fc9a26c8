"""Plans csrc/kernels/random.c, or else cache-sized pieces. Both give the reference's values."""

import numpy as np
from numpy.random import Generator, Philox

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape, dense
from opwire.prims.random import Distribution
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import KERNELS, launch, share
from opwire_kernels.cpu.pieces import PIECE
from opwire_kernels.cpu.staging import staged
from opwire_kernels.reference.random import checked_probability, checked_range, sample
from opwire_kernels.table import Plan, tuned

# One stream goes on from piece to piece of these with the same values.
_IN_TURN = ("uniform", "normal", "exponential")
# An element's work, as `share` counts it.
_COST = 8


def _plan_in_c(kernel: str, size: int) -> Plan:
    chunk, tasks = share(size, _COST, 64)
    fill = launch(kernel, tasks, _COST * size, size=size, chunk=chunk)

    def run(key: Array, *parameters: Array, out: Array) -> None:
        first, *rest = (x.reshape(()) for x in parameters)
        numbers = checked_range(first, rest[0], out.dtype) if rest else [checked_probability(first)]
        fill(key.copy(), np.array(numbers, np.float64), out)

    return Plan(run)


def _plan_in_turn(distribution: Distribution) -> Plan:
    def run(key: Array, *parameters: Array, out: Array) -> None:
        flat, numbers = out.reshape(-1), [x.reshape(()) for x in parameters]
        rng = Generator(Philox(key=key))
        for start in range(0, flat.size, PIECE):
            piece = flat[start : start + PIECE]
            sample(rng, distribution, numbers, piece.shape, piece)

    return Plan(run, temporaries=3 * 8 * PIECE)


@tuned(prims.draw)
def _draw(
    key: Layout,
    *parameters: Layout,
    out: Layout,
    distribution: Distribution,
    shape: Shape,
    dtype: DType,
) -> Plan | None:
    if not out.contiguous or out.shape != shape or any(x.size > 1 for x in parameters):
        return None
    drawn = dense(dtypes.bool_, shape) if distribution == "bernoulli" else out
    if (kernel := f"{distribution}_{drawn.dtype.name}") in KERNELS:
        plan = _plan_in_c(kernel, out.size)
        return staged(plan, (key, *parameters, out), (key, *parameters, drawn))
    return _plan_in_turn(distribution) if distribution in _IN_TURN and out.size > PIECE else None
