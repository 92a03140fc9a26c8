"""Plans a fusion: as a map, as a reduction of one, or as a product's epilogue."""

from collections.abc import Callable

from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.fused.elementwise import plan_map
from opwire_kernels.cpu.fused.formulas import compile_formula
from opwire_kernels.cpu.fused.reduction import REDUCTIONS
from opwire_kernels.cpu.fused.terms import CONVERSIONS
from opwire_kernels.cpu.nests import NEST_DTYPES
from opwire_kernels.fusion import Fusion, Stage
from opwire_kernels.table import Plan, Planner, noted_bytes

WITH_EPILOGUE: dict[Primitive, Planner] = {}


def with_epilogue(primitive: Primitive) -> Callable[[Planner], Planner]:
    """Register a planner that also takes `epilogue=`, as csrc/formula.h describes."""

    def register(planner: Planner) -> Planner:
        WITH_EPILOGUE[primitive] = planner
        return planner

    return register


def plan_fusion(fusion: Fusion) -> Plan | None:
    before = noted_bytes()
    plan = _plan(fusion)
    return plan and plan._replace(tables=noted_bytes() - before)


def _plan(fusion: Fusion) -> Plan | None:
    if fusion.head is not None:
        return _plan_product(fusion, fusion.head)
    if fusion.tail is not None:
        return _plan_reduction(fusion, fusion.tail)
    if fusion.result.dtype is dtypes.int64:
        return None
    # A 16-bit copy keeps every bit, where a pass through float32 would change some NaNs.
    if all(x.primitive in CONVERSIONS and x.dtype is fusion.inputs[0].dtype for x in fusion.terms):
        return None
    return plan_map(fusion)


def _plan_reduction(fusion: Fusion, tail: Stage) -> Plan | None:
    """The loops are those of the reduction alone, so its sums associate as they do there."""
    x, planner = fusion.result, REDUCTIONS.get(tail.primitive)
    has_no_gaps = (x.lowest, x.highest) == (0, x.size - 1)
    if planner is None or not has_no_gaps or (terms := compile_formula(fusion)) is None:
        return None
    return planner(x, out=tail.out, terms=terms, **dict(tail.attrs))


def _plan_product(fusion: Fusion, head: Stage) -> Plan | None:
    planner, dtype = WITH_EPILOGUE.get(head.primitive), head.out.dtype
    if planner is None or fusion.tail or dtype is not fusion.result.dtype:
        return None
    if dtype not in NEST_DTYPES or not all(x.size for x in head.inputs):
        return None
    epilogue = compile_formula(fusion)
    plan = epilogue and planner(*head.inputs, out=head.out, epilogue=epilogue, **dict(head.attrs))
    if not plan:
        return None
    count = len(head.inputs)

    def parted(run: Callable[..., object]) -> Callable[..., object]:
        def run_with_operands(*arrays: Array, out: Array, **scratch: Array) -> None:
            # The terms may see the product reshaped.
            product = out if out.shape == head.out.shape else out.reshape(head.out.shape)
            run(*arrays[:count], out=product, **scratch, operands=arrays[count:])

        return run_with_operands

    packing = plan.packing and plan.packing._replace(run=parted(plan.packing.run))
    return plan._replace(run=parted(plan.run), packing=packing)
