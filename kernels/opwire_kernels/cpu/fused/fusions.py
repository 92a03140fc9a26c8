"""Plans a fusion: as a map, as a reduction of one, or as a product's epilogue."""

from collections.abc import Callable

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.fused.elementwise import plan_map
from opwire_kernels.cpu.fused.fused_ops import compile_ops
from opwire_kernels.cpu.fused.ops import CONVERSIONS
from opwire_kernels.cpu.fused.reduction import REDUCTIONS
from opwire_kernels.cpu.nests import NEST_DTYPES
from opwire_kernels.cpu.staging import wrapped
from opwire_kernels.fusion import Fusion, Stage
from opwire_kernels.table import Plan, Planner, noted_bytes, tuned

WITH_EPILOGUE: dict[Primitive, Planner] = {}


def with_epilogue(primitive: Primitive) -> Callable[[Planner], Planner]:
    """`tuned`, for a planner that also takes `epilogue=`, as csrc/fused_ops.h describes."""

    def register(planner: Planner) -> Planner:
        WITH_EPILOGUE[primitive] = planner
        return tuned(primitive)(planner)

    return register


def plan_fusion(fusion: Fusion) -> Plan | None:
    before = noted_bytes()
    plan = _plan(fusion)
    return plan and plan._replace(tables=noted_bytes() - before)


def _plan(fusion: Fusion) -> Plan | None:
    if fusion.producer is not None:
        return _plan_product(fusion, fusion.producer)
    if fusion.reduction is not None:
        return _plan_reduction(fusion, fusion.reduction)
    if fusion.result.dtype is dtypes.int64:
        return None
    # A 16-bit copy keeps every bit, where a pass through float32 would change some NaNs.
    if all(x.primitive in CONVERSIONS and x.dtype is fusion.inputs[0].dtype for x in fusion.ops):
        return None
    return plan_map(fusion)


def _plan_reduction(fusion: Fusion, reduction: Stage) -> Plan | None:
    """The loops are those of the reduction alone, so its sums associate as they do there."""
    x, planner = fusion.result, REDUCTIONS.get(reduction.primitive)
    if fusion.ops[-1].primitive is prims.saturate:
        return None
    has_no_gaps = (x.lowest, x.highest) == (0, x.size - 1)
    if planner is None or not has_no_gaps or (ops := compile_ops(fusion)) is None:
        return None
    return planner(x, out=reduction.out, ops=ops, **dict(reduction.attrs))


def _plan_product(fusion: Fusion, producer: Stage) -> Plan | None:
    planner, dtype = WITH_EPILOGUE.get(producer.primitive), producer.out.dtype
    if planner is None or fusion.reduction or dtype is not fusion.result.dtype:
        return None
    if dtype not in NEST_DTYPES or not all(x.size for x in producer.inputs):
        return None
    epilogue = compile_ops(fusion)
    plan = epilogue and planner(
        *producer.inputs, out=producer.out, epilogue=epilogue, **dict(producer.attrs)
    )
    if not plan:
        return None
    count = len(producer.inputs)

    def parted(run: Callable[..., object]) -> Callable[..., object]:
        def run_with_operands(*arrays: Array, out: Array, **scratch: Array) -> None:
            # The ops may see the product reshaped.
            product = out if out.shape == producer.out.shape else out.reshape(producer.out.shape)
            run(*arrays[:count], out=product, **scratch, operands=arrays[count:])

        return run_with_operands

    return wrapped(plan, parted)
