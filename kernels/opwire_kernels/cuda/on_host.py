"""Runs a call that the card has no kernel for on the server's CPU."""

from collections.abc import Sequence

from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Layout, dense
from opwire.wire.units import format_bytes
from opwire_kernels import cancellation
from opwire_kernels.arrays import Array, array_over
from opwire_kernels.cuda.lanes import current_lane
from opwire_kernels.device import Device
from opwire_kernels.memory import Memory
from opwire_kernels.table import Plan


def on_host(
    cpu: Device,
    memory: Memory,
    primitive: Primitive,
    inputs: Sequence[Layout],
    outputs: tuple[Layout, ...],
    attrs: Attrs,
) -> Plan:
    """The outputs are dense. The copies on the host count against the card's limit."""
    plan = cpu.plan(primitive, [dense(x.dtype, x.shape) for x in inputs], outputs, attrs)
    needed = sum(x.nbytes for x in (*inputs, *outputs)) + plan.scratch + plan.temporaries
    room = cpu.memory.default_limit()

    def run(*arrays: Array, out: Array | tuple[Array, ...]) -> None:
        lane = current_lane()
        lane.require_time()
        if needed > room:
            raise MemoryError(
                f"runs on the server's CPU, which lacks {format_bytes(needed)} for it"
            )
        lane.used_host = True
        blocks = [cpu.memory.block(x.nbytes) for x in outputs]
        results = tuple(map(array_over, blocks, outputs))
        scratch = {"scratch": cpu.memory.block(plan.scratch)} if plan.scratch else {}
        copies = list(map(memory.to_host, arrays))
        lane.wait()
        lane.is_unattended = True
        try:
            plan.run(*copies, out=results if isinstance(out, tuple) else results[0], **scratch)
        finally:
            cancellation.check()  # the lane may have gone to another stream
            lane.is_unattended = False
        for target, block in zip(out if isinstance(out, tuple) else (out,), blocks, strict=True):
            memory.write(target, block)

    return Plan(run, temporaries=needed, tables=plan.tables)
