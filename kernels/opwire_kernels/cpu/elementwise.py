from functools import partial

from opwire.prims.core import PRIMITIVES
from opwire.prims.layout import Layout
from opwire_kernels.cpu.native import KERNELS, launch, share
from opwire_kernels.cpu.nests import NEST_DTYPES, memory_order, nest
from opwire_kernels.table import Plan, tuned

# Kernels whose cost for an element is several times that of moving it.
_COSTLY = frozenset({"exp", "tanh", "sigmoid", "softplus", "silu", "mish", "gelu", "gelu_tanh"})


def _plan_map(name: str, *inputs: Layout, out: Layout, **_: object) -> Plan | None:
    operands = (*inputs, out)
    if any(x.dtype not in NEST_DTYPES for x in operands):
        return None
    if (loops := nest(out.shape, operands, memory_order(out))) is None:
        return None
    cost = 4 if name in _COSTLY else 1
    chunk, tasks = share(out.size, cost, multiple=64)
    return Plan(launch(f"map_{name}", tasks, out.size * cost, chunk=chunk, loops=loops.packed))


for _kernel in KERNELS:
    if _kernel.startswith("map_"):
        _name = _kernel.removeprefix("map_")
        tuned(PRIMITIVES[_name])(partial(_plan_map, _name))
