"""A device: the kernels that an engine runs."""

import importlib
from collections.abc import Sequence

from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Layout
from opwire_kernels import reference  # noqa: F401  (fills the table)
from opwire_kernels.fusion import Fusion
from opwire_kernels.schedule import HostRunner, Runner, Schedule
from opwire_kernels.table import Plan, plan_call


class Device:
    """The device `reference`, which runs the plain NumPy kernels. The others build on it."""

    name = "reference"
    instruction_set = "none"
    threads = 1
    # Of each intermediate result in a program's arena, in bytes.
    alignment = 64

    def plan(
        self,
        primitive: Primitive,
        inputs: Sequence[Layout],
        outputs: tuple[Layout, ...],
        attrs: Attrs,
    ) -> Plan:
        return plan_call(primitive, inputs, outputs, attrs, use_tuned=False)

    def is_term(self, primitive: Primitive, inputs: Sequence[Layout], out: Layout) -> bool:
        """Whether this call can be a term of a fusion."""
        return False

    def plan_fusion(self, fusion: Fusion) -> Plan | None:
        """None declines it: a smaller fusion may be tried, or the calls run one by one."""
        return None

    def runner(self, schedule: Schedule) -> Runner:
        return HostRunner(schedule)


def open_device(name: str) -> Device:
    if name == "reference":
        return Device()
    if name == "cpu":
        device: Device = importlib.import_module("opwire_kernels.cpu.device").Cpu()
        return device
    raise ValueError(f"device {name!r} is not known; expected cpu or reference")
