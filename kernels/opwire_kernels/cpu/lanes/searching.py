"""Plans csrc/kernels/lanes/searching.c."""

from opwire import prims
from opwire.prims.layout import Layout
from opwire.prims.sorting import Side
from opwire_kernels.cpu.native import KERNELS, launch, share
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.table import Plan, tuned


@tuned(prims.searchsorted)
def _searchsorted(x1: Layout, x2: Layout, *, out: Layout, side: Side) -> Plan | None:
    planned = [plain(x) for x in (x1, x2, out)]
    if (kernel := f"search_{side}_{planned[0].dtype.name}") not in KERNELS:
        return None
    length, steps = x1.shape[-1], x1.shape[-1].bit_length() + 1
    chunk, tasks = share(out.size, steps, 8)
    sizes = {"length": length, "width": x2.shape[-1], "size": out.size, "chunk": chunk}
    return staged(Plan(launch(kernel, tasks, out.size * steps, **sizes)), (x1, x2, out), planned)
