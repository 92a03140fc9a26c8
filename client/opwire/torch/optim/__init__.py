"""`torch_npu.optim`. Each optimiser takes the vendor's arguments and makes the vendor's update."""

from functools import partialmethod

import torch

from opwire.torch.optim.adam import NpuFusedAdamP as NpuFusedAdamP
from opwire.torch.optim.adam import NpuFusedBertAdam as NpuFusedBertAdam
from opwire.torch.optim.adam import NpuFusedLamb as NpuFusedLamb
from opwire.torch.optim.base import NpuFusedOptimizerBase as NpuFusedOptimizerBase
from opwire.torch.optim.rmsprop import NpuFusedRMSpropTF as NpuFusedRMSpropTF


class NpuFusedSGD(NpuFusedOptimizerBase, torch.optim.SGD):
    pass


class NpuFusedAdadelta(NpuFusedOptimizerBase, torch.optim.Adadelta):
    pass


class NpuFusedRMSprop(NpuFusedOptimizerBase, torch.optim.RMSprop):
    pass


class NpuFusedAdam(NpuFusedOptimizerBase, torch.optim.Adam):
    __init__ = partialmethod(torch.optim.Adam.__init__, fused=True)


class NpuFusedAdamW(NpuFusedOptimizerBase, torch.optim.AdamW):
    __init__ = partialmethod(torch.optim.AdamW.__init__, fused=True)
