"""OpenVINO, in this process. It is optional: `pip install --no-deps openvino`.

With its dependencies it would get `openvino-telemetry`, which reports usage over the network as
soon as it is imported. So it is left out wherever that package is installed.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

OPENVINO = "OpenVINO"
IS_USABLE = bool(find_spec("openvino")) and not find_spec("openvino_telemetry")
_PRECISIONS = {torch.float32: "f32", torch.bfloat16: "bf16"}


def compiled(path: str, dtype: torch.dtype) -> Callable[[np.ndarray], Any] | None:
    """The float32 model in an ONNX file, computed in `dtype`. None if this CPU has no such mode."""
    import openvino  # noqa: PLC0415

    core = openvino.Core()
    capabilities = core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    if dtype is torch.bfloat16 and "BF16" not in capabilities:
        return None
    settings = {
        "INFERENCE_PRECISION_HINT": _PRECISIONS[dtype],
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        # Pinning would outlast its turn, since the caller's thread is one of those pinned.
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(path, "CPU", settings).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True)[0]
