"""A device: the kernels that an engine runs."""

import importlib
from dataclasses import dataclass

from opwire_kernels import reference  # noqa: F401  (fills the table)

DEVICE_NAMES = ("cpu", "reference")


@dataclass(frozen=True)
class Device:
    name: str
    use_tuned: bool
    instruction_set: str
    threads: int


def open_device(name: str) -> Device:
    """`cpu` runs tuned kernels where it has them; `reference` runs only the plain NumPy ones."""
    if name == "reference":
        return Device(name, use_tuned=False, instruction_set="none", threads=1)
    if name == "cpu":
        native = importlib.import_module("opwire_kernels.cpu.native")
        return Device(name, True, native.INSTRUCTION_SET, native.THREADS)
    raise ValueError(f"device {name!r} is not known; expected {' or '.join(DEVICE_NAMES)}")
