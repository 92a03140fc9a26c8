"""A device: the kernels that an engine runs."""

from collections.abc import Sequence

from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Layout
from opwire_kernels import reference  # noqa: F401  (fills the table)
from opwire_kernels.cancellation import Flag
from opwire_kernels.fusion import Fusion
from opwire_kernels.linking import Linker
from opwire_kernels.memory import Memory
from opwire_kernels.schedule import ReferenceRunner, Runner, Schedule
from opwire_kernels.streams import DeviceStream
from opwire_kernels.table import Plan, plan_call


class Device:
    """The device `reference`, which runs the plain NumPy kernels. The others build on it."""

    name = "reference"
    instruction_set = "none"
    threads = 1
    # Of each intermediate result in a program's arena, in bytes.
    alignment = 64
    memory = Memory()
    # Whether its plans only launch work, which it then carries out on a `DeviceStream`.
    has_streams = False
    # The primitives that it leaves to the server's CPU, whatever their dtypes.
    on_cpu: Sequence[str] = ()
    # The fused primitives that it runs better as their composite forms, so clients expand them.
    prefers_composite: frozenset[Primitive] = frozenset()
    # If it can run a stretch of a batch's calls as one step.
    linker: Linker | None = None

    def acquire_stream(self) -> DeviceStream:
        raise NotImplementedError

    def plan(
        self,
        primitive: Primitive,
        inputs: Sequence[Layout],
        outputs: tuple[Layout, ...],
        attrs: Attrs,
    ) -> Plan:
        return plan_call(primitive, inputs, outputs, attrs, use_tuned=False)

    def is_op(self, primitive: Primitive, inputs: Sequence[Layout], out: Layout) -> bool:
        """Whether this call can be an op of a fusion."""
        return False

    def plan_fusion(self, fusion: Fusion) -> Plan | None:
        """None declines it: a smaller fusion may be tried, or the calls run one by one."""
        return None

    def runner(self, schedule: Schedule) -> Runner:
        return ReferenceRunner(schedule)

    def abandon(self, flag: Flag) -> None:
        """A kernel ignores `flag`. Put the threads that help it at the lowest priority."""
