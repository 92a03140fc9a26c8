from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import Layout, axes_by_stride
from opwire_kernels.cpu.native import launch, share
from opwire_kernels.cpu.nests import in_precision, nest
from opwire_kernels.table import Plan, tuned


@tuned(prims.addr)
def _addr(*inputs: Layout, out: Layout) -> Plan | None:
    loops = nest(out.shape, (*inputs, out), axes_by_stride(out))
    if loops is None or out.dtype not in dtypes.FLOATING:
        return None
    chunk, tasks = share(out.size, multiple=64)
    kernel = in_precision("addr" if len(inputs) == 5 else "addr_without_base", out.dtype)
    return Plan(launch(kernel, tasks, out.size, chunk=chunk, loops=loops.packed))
