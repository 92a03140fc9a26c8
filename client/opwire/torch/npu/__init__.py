"""`torch.npu`, the device's module, which is also `torch_npu.npu`."""

from collections.abc import Callable

import torch

from opwire.torch.errors import OutOfMemoryError as OutOfMemoryError
from opwire.torch.npu import amp as amp
from opwire.torch.npu import unavailable as _unavailable
from opwire.torch.npu import utils as utils
from opwire.torch.npu.amp import get_autocast_dtype as get_autocast_dtype
from opwire.torch.npu.amp import is_autocast_enabled as is_autocast_enabled
from opwire.torch.npu.amp import set_autocast_dtype as set_autocast_dtype
from opwire.torch.npu.amp import set_autocast_enabled as set_autocast_enabled
from opwire.torch.npu.compatibility import *
from opwire.torch.npu.devices import *
from opwire.torch.npu.generators import default_generators as default_generators
from opwire.torch.npu.graph_tasks import *
from opwire.torch.npu.graphs import *
from opwire.torch.npu.memory import *
from opwire.torch.npu.mstx import mstx as mstx
from opwire.torch.npu.options import *
from opwire.torch.npu.random import *
from opwire.torch.npu.streams import *
from opwire.torch.npu.tensor_types import *
from opwire.torch.npu.utils import clear_npu_overflow_flag as clear_npu_overflow_flag
from opwire.torch.npu.utils import get_npu_overflow_flag as get_npu_overflow_flag

# Without this, activation checkpointing would not replay the device's random state.
_initialized = True

__getattr__ = _unavailable.lookup("torch.npu")


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def _lazy_call(cb: Callable[[], object]) -> None:
    cb()


def _is_in_bad_fork() -> bool:
    return False
