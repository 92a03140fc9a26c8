"""Plans csrc/kernels/scans.c."""

from functools import partial

from opwire import prims
from opwire.prims.layout import Layout
from opwire_kernels.cpu.native import KERNELS, launch, share
from opwire_kernels.cpu.nests import memory_order, nest
from opwire_kernels.table import Plan, tuned


def _scan(name: str, x: Layout, *, out: Layout, axis: int) -> Plan | None:
    lanes = nest(x.shape, (x, out), (other for other in memory_order(out) if other != axis))
    if lanes is None or (kernel := f"{name}_{x.dtype.name}") not in KERNELS:
        return None
    chunk, tasks = share(lanes.size, x.shape[axis], 256 if lanes.loops[0][1] == (1, 1) else 8)
    along = {"length": x.shape[axis], "x_step": x.strides[axis], "out_step": out.strides[axis]}
    return Plan(launch(kernel, tasks, x.size, chunk=chunk, lanes=lanes.packed, **along))


for _primitive in (prims.cumulative_sum, prims.cumulative_prod):
    tuned(_primitive)(partial(_scan, _primitive.name))
