"""Plans csrc/kernels/sorting.c. Whole sorts are NumPy's."""

from opwire import prims
from opwire.prims.layout import Layout
from opwire.prims.sorting import Side
from opwire_kernels.cpu.fused.folds import plan_along
from opwire_kernels.cpu.native import KERNELS, Constants, launch, share
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.table import Plan, tuned

_C = Constants("sorting")


@tuned(prims.argsort)
def _argsort(x: Layout, *, out: Layout, axis: int, descending: bool, count: int) -> Plan | None:
    # Each element that is kept for a while moves about half of the others.
    if count > _C.MOST_KEPT or 2 * count**2 > x.shape[axis]:
        return None
    name = "largest" if descending else "smallest"
    return plan_along(name, x, out=out, axes=(axis,), count=count)


@tuned(prims.searchsorted)
def _searchsorted(x1: Layout, x2: Layout, *, out: Layout, side: Side) -> Plan | None:
    planned = [plain(x) for x in (x1, x2, out)]
    if (kernel := f"search_{side}_{planned[0].dtype.name}") not in KERNELS:
        return None
    length, steps = x1.shape[-1], x1.shape[-1].bit_length() + 1
    chunk, tasks = share(out.size, steps, 8)
    sizes = {"length": length, "width": x2.shape[-1], "size": out.size, "chunk": chunk}
    return staged(Plan(launch(kernel, tasks, out.size * steps, **sizes)), (x1, x2, out), planned)
