"""`mindspore.nn`: cells, layers, losses, optimisers, schedules and metrics."""

from typing import Any

from opwire.mindspore import paths
from opwire.mindspore.nn import activations, basic, losses, pooling, schedules
from opwire.mindspore.nn.activations import get_activation as get_activation
from opwire.mindspore.nn.attention import *
from opwire.mindspore.nn.cell import Cell as Cell
from opwire.mindspore.nn.combined import *
from opwire.mindspore.nn.containers import *
from opwire.mindspore.nn.linear import *
from opwire.mindspore.nn.linear import _Conv as _Conv
from opwire.mindspore.nn.losses import LossBase as LossBase
from opwire.mindspore.nn.measures import *
from opwire.mindspore.nn.normalization import *
from opwire.mindspore.nn.normalization import _BatchNorm as _BatchNorm
from opwire.mindspore.nn.optimizer import *
from opwire.mindspore.nn.optimizers import *
from opwire.mindspore.nn.recurrent import *
from opwire.mindspore.nn.schedules import *
from opwire.mindspore.nn.wrappers import *
from opwire.mindspore.unavailable import REFUSED

for _module in (activations, basic, losses, pooling, schedules):
    globals().update(_module.CLASSES)
_Loss = LossBase


def __getattr__(name: str) -> Any:
    return REFUSED[name] if name in REFUSED else paths.below("nn", name)
