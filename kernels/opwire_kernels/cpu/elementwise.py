from functools import partial

from opwire import prims
from opwire.prims.core import PRIMITIVES
from opwire.prims.layout import Layout
from opwire_kernels.cpu.native import KERNELS, launch, share
from opwire_kernels.cpu.nests import NEST_DTYPES, memory_order, nest
from opwire_kernels.table import Plan, tuned

# Kernels whose cost for an element is several times that of moving it.
_COSTLY = frozenset(
    {"exp", "log", "elu", "tanh", "sigmoid", "softplus", "silu", "mish", "gelu", "gelu_tanh"}
    | {"erf", "sin", "cos"}
)


def _plan_map(kernel: str, *inputs: Layout, out: Layout, **_: object) -> Plan | None:
    operands = (*inputs, out)
    # Booleans are only the result of a comparison, or the condition of `where`.
    if any(x.dtype not in NEST_DTYPES for x in inputs[kernel == "map_where" :]):
        return None
    if (loops := nest(out.shape, operands, memory_order(out))) is None:
        return None
    cost = 4 if _COSTLY & {kernel.removeprefix("map_"), kernel.removesuffix("_slope")} else 1
    chunk, tasks = share(out.size, cost, multiple=64)
    return Plan(launch(kernel, tasks, out.size * cost, chunk=chunk, loops=loops.packed))


@tuned(prims.activation_jacobian)
def _jacobian(*inputs: Layout, out: Layout, function: str) -> Plan | None:
    return _plan_map(f"{function}_slope", *inputs, out=out)


for _kernel in KERNELS:
    if _kernel.startswith("map_"):
        tuned(PRIMITIVES[_kernel.removeprefix("map_")])(partial(_plan_map, _kernel))
