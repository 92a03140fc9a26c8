"""The device `cpu`: tuned kernels where it has them, and else the reference ones."""

from collections.abc import Sequence

from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Layout
from opwire_kernels.cancellation import Flag
from opwire_kernels.cpu import helpers, native
from opwire_kernels.cpu.fused import fusions, ops
from opwire_kernels.cpu.native import INSTRUCTION_SET, THREADS
from opwire_kernels.cpu.tapes import CpuLinker, TapeRunner
from opwire_kernels.device import Device
from opwire_kernels.fusion import Fusion
from opwire_kernels.schedule import Runner, Schedule
from opwire_kernels.table import Plan, plan_call


class Cpu(Device):
    name = "cpu"
    instruction_set = INSTRUCTION_SET
    threads = THREADS
    linker = CpuLinker()

    def plan(
        self,
        primitive: Primitive,
        inputs: Sequence[Layout],
        outputs: tuple[Layout, ...],
        attrs: Attrs,
    ) -> Plan:
        return plan_call(primitive, inputs, outputs, attrs)

    def is_op(self, primitive: Primitive, inputs: Sequence[Layout], out: Layout) -> bool:
        return ops.is_op(primitive, inputs, out)

    def plan_fusion(self, fusion: Fusion) -> Plan | None:
        return fusions.plan_fusion(fusion)

    def runner(self, schedule: Schedule) -> Runner:
        return TapeRunner(schedule)

    def abandon(self, flag: Flag) -> None:
        native.abandon(flag)
        helpers.abandon(flag)
