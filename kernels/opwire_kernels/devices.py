"""A device: the kernels that an engine runs."""

import importlib
import re
from collections.abc import Sequence

from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Layout
from opwire_kernels import reference  # noqa: F401  (fills the table)
from opwire_kernels.cancellation import Flag
from opwire_kernels.device_names import DEVICE_NAME
from opwire_kernels.fusion import Fusion
from opwire_kernels.lanes import Lane
from opwire_kernels.memory import Memory
from opwire_kernels.schedule import HostRunner, Runner, Schedule
from opwire_kernels.table import Plan, plan_call

_INSTALL = "install opwire with its cuda extra, as in: pip install '.[cuda]'"


class Device:
    """The device `reference`, which runs the plain NumPy kernels. The others build on it."""

    name = "reference"
    instruction_set = "none"
    threads = 1
    # Of each intermediate result in a program's arena, in bytes.
    alignment = 64
    memory = Memory()
    # Whether its plans only launch work, which it then carries out on a `lane`.
    has_lanes = False
    # The primitives that it leaves to the server's CPU, whatever their dtypes.
    on_cpu: Sequence[str] = ()

    def lane(self) -> Lane:
        raise NotImplementedError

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

    def abandon(self, flag: Flag) -> None:
        """A kernel ignores `flag`. Put the threads that help it at the lowest priority."""


def open_device(name: str) -> Device:
    """Raises ValueError if this machine cannot give it."""
    if name == "reference":
        return Device()
    if name == "cpu":
        device: Device = importlib.import_module("opwire_kernels.cpu.device").Cpu()
        return device
    if not re.fullmatch(DEVICE_NAME, name):
        raise ValueError(f"device {name!r} is not known; expected cpu, reference, cuda or cuda:N")
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise ValueError(f"device {name!r} needs CuPy; {_INSTALL}") from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise ValueError(
            f"device {name!r} found no GPU ({error}); install NVIDIA's driver, release 580 or "
            "later, and give a container the GPU with --gpus"
        ) from error
    try:
        module = importlib.import_module("opwire_kernels.cuda.device")
    except RuntimeError as error:
        raise ValueError(f"device {name!r} needs cuBLAS, cuDNN and NVRTC; {_INSTALL}") from error
    card: Device = module.Cuda(int(name.partition(":")[2] or 0))
    return card
