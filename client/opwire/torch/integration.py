"""Joins the device to the rest of PyTorch, and to `opwire.torch_npu`."""

import torch

from opwire import torch_npu
from opwire.launch.aliases import alias
from opwire.runtime.sites import pass_over
from opwire.torch import custom_operators, npu, optim, patches

# Programs compare this with PyTorch's, whose releases the vendor's follow.
_VERSION = torch.__version__.partition("+")[0]


def register() -> None:
    pass_over(torch.__path__[0])
    custom_operators.register()
    patches.apply()
    vars(torch_npu).update(npu=npu, optim=optim, __version__=_VERSION)
    alias("torch.npu", npu.__name__)
    alias("opwire.torch_npu.npu", npu.__name__)
    alias("opwire.torch_npu.optim", optim.__name__)
    alias("opwire.torch_npu.contrib.transfer_to_npu", "opwire.torch.transfer_to_npu")
