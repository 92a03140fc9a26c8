"""Plans elementwise calls, alone or fused."""

from functools import partial

from opwire.prims.core import Primitive
from opwire.prims.layout import Layout
from opwire_kernels.cpu.fused.fused_ops import compile_ops
from opwire_kernels.cpu.fused.ops import MAPPED, is_mapped
from opwire_kernels.cpu.native import launch, share
from opwire_kernels.cpu.nests import in_precision
from opwire_kernels.fusion import FusedOp, Fusion
from opwire_kernels.table import Plan, tuned


def plan_map(fusion: Fusion) -> Plan | None:
    """For a fusion that has neither producer nor reduction."""
    if (fused := compile_ops(fusion)) is None:
        return None
    size = fusion.result.size
    chunk, tasks = share(size, fused.cost, multiple=64)
    kernel = in_precision("map", fused.precision)
    return Plan(launch(kernel, tasks, size * fused.cost, ops=fused, chunk=chunk))


def plan_alone(primitive: Primitive, *inputs: Layout, out: Layout, **attrs: object) -> Plan | None:
    if not is_mapped(primitive, inputs):
        return None
    op = FusedOp(primitive, tuple(range(len(inputs))), out.dtype, tuple(attrs.items()))
    return plan_map(Fusion(inputs, (op,), out))


for _primitive in MAPPED:
    tuned(_primitive)(partial(plan_alone, _primitive))
