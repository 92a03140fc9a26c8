"""The device `cpu`: tuned kernels where it has them, and else the reference ones."""

from opwire_kernels.cancellation import Flag
from opwire_kernels.cpu import helpers, native
from opwire_kernels.cpu.fused import fusions, ops
from opwire_kernels.cpu.native import INSTRUCTION_SET, THREADS
from opwire_kernels.cpu.tapes import CpuLinker, TapeRunner
from opwire_kernels.device import Device
from opwire_kernels.table import plan_call


class Cpu(Device):
    name = "cpu"
    instruction_set = INSTRUCTION_SET
    threads = THREADS
    linker = CpuLinker()
    plan = staticmethod(plan_call)
    is_op = staticmethod(ops.is_op)
    plan_fusion = staticmethod(fusions.plan_fusion)
    runner = staticmethod(TapeRunner)

    def abandon(self, flag: Flag) -> None:
        native.abandon(flag)
        helpers.abandon(flag)
