"""Plans csrc/kernels/congruential.c."""

from opwire import prims
from opwire.prims.layout import Layout
from opwire_kernels.cpu.native import LANES, launch, share
from opwire_kernels.cpu.staging import plain, staged
from opwire_kernels.table import Plan, tuned


@tuned(prims.congruential_walk)
def _congruential_walk(state: Layout, *, out: Layout, steps: int, **constants: float) -> Plan:
    lanes = state.shape[-1]
    chunk, parts = share(lanes, steps, LANES)
    tasks = state.size // lanes * parts
    sizes = {"lanes": lanes, "steps": steps, "chunk": chunk, "parts": parts}
    run = launch("congruential_walk", tasks, out.size, **sizes, **constants)
    return staged(Plan(run), (state, out), (plain(state), plain(out)))
