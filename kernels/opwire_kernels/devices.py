"""Opens a device by name, and loads only its kernels."""

import importlib
import re

from opwire_kernels.device import Device
from opwire_kernels.device_names import DEVICE_NAME

_INSTALL = "install opwire with its cuda extra, as in: pip install '.[cuda]'"


def open_device(name: str) -> Device:
    """Raises ValueError if this machine cannot give it."""
    if name == "reference":
        return Device()
    if name == "cpu":
        from opwire_kernels.cpu.device import Cpu  # noqa: PLC0415

        return Cpu()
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
        from opwire_kernels.cuda.device import Cuda  # noqa: PLC0415
    except RuntimeError as error:
        raise ValueError(f"device {name!r} needs cuBLAS, cuDNN and NVRTC; {_INSTALL}") from error
    return Cuda(int(name.partition(":")[2] or 0), open_device("cpu"))
