"""Plans elementwise calls, alone or fused."""

from functools import partial

from opwire.prims.core import Primitive
from opwire.prims.layout import Layout
from opwire_kernels.cpu.fused.formulas import compile_formula
from opwire_kernels.cpu.fused.terms import MAPPED, is_mapped
from opwire_kernels.cpu.native import launch, share
from opwire_kernels.cpu.nests import in_precision
from opwire_kernels.fusion import Fusion, Term
from opwire_kernels.table import Plan, tuned


def plan_map(fusion: Fusion) -> Plan | None:
    """For a fusion that has neither head nor tail."""
    if (formula := compile_formula(fusion)) is None:
        return None
    size = fusion.result.size
    chunk, tasks = share(size, formula.cost, multiple=64)
    kernel = in_precision("map", formula.precision)
    return Plan(launch(kernel, tasks, size * formula.cost, terms=formula, chunk=chunk))


def plan_alone(primitive: Primitive, *inputs: Layout, out: Layout, **attrs: object) -> Plan | None:
    if not is_mapped(primitive, inputs):
        return None
    term = Term(primitive, tuple(range(len(inputs))), out.dtype, tuple(attrs.items()))
    return plan_map(Fusion(inputs, (term,), out))


for _primitive in MAPPED:
    tuned(_primitive)(partial(plan_alone, _primitive))
