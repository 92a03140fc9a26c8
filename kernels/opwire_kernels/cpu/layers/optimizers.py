"""Plans csrc/kernels/layers/optimizers.c."""

from opwire import prims
from opwire.prims.layout import Layout, axes_by_stride
from opwire_kernels.cpu.native import launch, share
from opwire_kernels.cpu.nests import NEST_DTYPES, nest
from opwire_kernels.table import Plan, tuned


@tuned(prims.adam_step)
def _adam_step(*inputs: Layout, out: tuple[Layout, Layout, Layout], nesterov: bool) -> Plan | None:
    tensors, numbers = inputs[:4], inputs[4:]
    if any(x.dtype not in NEST_DTYPES for x in tensors) or any(x.size != 1 for x in numbers):
        return None
    loops = nest(out[0].shape, (*tensors, *out[:2]), axes_by_stride(out[0]))
    if loops is None:
        return None
    chunk, tasks = share(loops.size, 3, multiple=64)
    fields = {"chunk": chunk, "nesterov": nesterov, "loops": loops.packed}
    return Plan(launch("adam_step", tasks, 3 * loops.size, **fields))
