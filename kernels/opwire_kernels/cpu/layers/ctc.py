"""Plans csrc/kernels/layers/ctc.c."""

from opwire import prims
from opwire.prims.layout import Layout
from opwire_kernels.cpu.native import launch, share
from opwire_kernels.cpu.nests import in_precision
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.table import Plan, tuned


@tuned(prims.ctc_paths)
def _ctc_paths(emitted: Layout, skips: Layout, *, out: Layout) -> Plan:
    (frames, batch, states), cost = emitted.shape, 16 * emitted.size
    chunk, tasks = share(batch, cost // batch)
    sizes = {"frames": frames, "batch": batch, "states": states, "chunk": chunk}
    plan = Plan(launch(in_precision("ctc_paths", out.dtype), tasks, cost, **sizes))
    operands = (emitted, skips, out)
    return staged(plan, operands, [plain(x) for x in operands])
