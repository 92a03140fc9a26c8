"""Plans csrc/kernels/fused/folds.c."""

from functools import partial

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, Shape, axes_by_stride, strided
from opwire_kernels.cpu.native import KERNELS, launch, share
from opwire_kernels.cpu.nests import nest
from opwire_kernels.cpu.staging import staged, wide_in_order
from opwire_kernels.table import Plan, tuned


def plan_along(name: str, x: Layout, *, out: Layout, axes: Shape) -> Plan | None:
    """For a kernel that runs along `axes`, which must merge into one."""
    order = axes_by_stride(x)
    if x.dtype in dtypes.HALF:
        wide = wide_in_order(x, order), wide_in_order(out, axes_by_stride(out))
        plan = plan_along(name, wide[0], out=wide[1], axes=axes)
        return plan and staged(plan, (x, out), wide)
    # The output may be shorter along `axes`.
    steps = (step if extent > 1 else 0 for extent, step in zip(out.shape, out.strides, strict=True))
    walked = x, strided(out.dtype, x.shape, tuple(steps))
    lanes = nest(x.shape, walked, (axis for axis in order if axis not in axes))
    along = nest(x.shape, walked, (axis for axis in order if axis in axes))
    kernel = f"{name}_{x.dtype.name}"
    if kernel not in KERNELS or lanes is None or along is None or len(along.loops) > 1:
        return None
    ((length, (x_step, out_step)),) = along.loops
    chunk, tasks = share(lanes.size, length, 256 if lanes.loops[0][1][0] == 1 else 8)
    fields = {"length": length, "x_step": x_step, "out_step": out_step}
    return Plan(launch(kernel, tasks, x.size, chunk=chunk, lanes=lanes.packed, **fields))


@tuned(prims.running_extreme)
def _running_extreme(x: Layout, *, out: Layout, axis: int, largest: bool) -> Plan | None:
    return plan_along("running_max" if largest else "running_min", x, out=out, axes=(axis,))


tuned(prims.reduce_prod)(partial(plan_along, "prod"))
