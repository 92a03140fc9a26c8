"""Plans csrc/kernels/lanes/scans.c and scans_in_turn.c."""

from functools import partial

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout
from opwire_kernels.cpu.fused.folds import plan_along
from opwire_kernels.cpu.lanes import abreast
from opwire_kernels.cpu.native import KERNELS, Constants, launch, share
from opwire_kernels.cpu.nests import in_precision
from opwire_kernels.table import Plan, tuned

_C = Constants("scans")


def _scan(name: str, x: Layout, *, out: Layout, axis: int) -> Plan | None:
    kind = "floats" if x.dtype in dtypes.FLOATING else "integers"
    if kind == "integers" and (x.dtype not in dtypes.INTEGRAL or x.dtype.itemsize < 4):
        return None
    if (lanes := abreast.lanes_along(x, axis, out.strides)) is None:
        return None
    length = x.shape[axis]
    fields = {"length": length, "x_step": x.strides[axis], "out_step": out.strides[axis]}
    kernel = f"{name}_{x.dtype.name}"
    if lanes.size <= _C.FEW_LANES:
        if kernel not in KERNELS:
            return plan_along(name, x, out=out, axes=(axis,))
        # Threads that wrote to the same cache lines would hold each other up.
        chunk, tasks = share(lanes.size, length, 1 if fields["out_step"] == 1 else _C.FEW_LANES)
    elif length <= _C.SHORT_LANE and kernel in KERNELS:
        chunk, tasks = share(lanes.size, length, 64)
    else:
        kernel = in_precision(f"{name}_of_{kind}", abreast.precision_of(x.dtype))
        chunk, tasks = abreast.share_groups(lanes, length, x.dtype)
        fields["type"] = abreast.element_type(x.dtype)
    return Plan(launch(kernel, tasks, x.size, chunk=chunk, lanes=lanes.packed, **fields))


for _primitive in (prims.cumulative_sum, prims.cumulative_prod):
    tuned(_primitive)(partial(_scan, _primitive.name))
