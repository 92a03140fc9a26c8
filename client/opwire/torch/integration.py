"""Joins the device to the rest of PyTorch, and to `opwire.torch_npu`."""

import importlib

import torch

from opwire import torch_npu
from opwire.launch.aliases import alias
from opwire.runtime.sites import pass_over
from opwire.torch import custom_operators, distributed, npu, optim, patches, profiler
from opwire.torch.releases import wants_cuda
from opwire.torch.vendor import extension, layers, utils

# Programs compare this with PyTorch's, whose releases the vendor's follow.
_VERSION = torch.__version__.partition("+")[0]
_TRANSFER = "opwire.torch.transfer_to_npu"


def register() -> None:
    pass_over(torch.__path__[0])
    custom_operators.register()
    patches.apply()
    vars(torch_npu).update(npu=npu, optim=optim, profiler=profiler, __version__=_VERSION)
    alias("torch.npu", npu.__name__)
    vars(torch_npu).update(distributed=distributed)
    alias("opwire.torch_npu.distributed", distributed.__name__)
    alias("opwire.torch_npu.npu", npu.__name__)
    alias("opwire.torch_npu.optim", optim.__name__)
    alias("opwire.torch_npu.profiler", profiler.__name__)
    vars(torch_npu).update(_C=extension, utils=utils)
    vars(torch_npu.contrib).update(module=layers)
    alias("opwire.torch_npu._C", extension.__name__)
    alias("opwire.torch_npu.utils", utils.__name__)
    alias("opwire.torch_npu.contrib.module.npu_modules", layers.__name__)
    alias("opwire.torch_npu.contrib.module", layers.__name__)
    alias("opwire.torch_npu.contrib.transfer_to_npu", _TRANSFER)
    if wants_cuda():
        importlib.import_module(_TRANSFER)
