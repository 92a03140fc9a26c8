"""`mindspore.train`: `Model`, its callbacks and checkpoints."""

from typing import Any

from opwire.mindspore import context as context
from opwire.mindspore import paths
from opwire.mindspore.amp import DynamicLossScaleManager as DynamicLossScaleManager
from opwire.mindspore.amp import FixedLossScaleManager as FixedLossScaleManager
from opwire.mindspore.amp import LossScaleManager as LossScaleManager
from opwire.mindspore.amp import build_train_network as build_train_network
from opwire.mindspore.context import ParallelMode as ParallelMode
from opwire.mindspore.nn.measures import *
from opwire.mindspore.train.callbacks import *
from opwire.mindspore.train.checkpoints import *
from opwire.mindspore.train.fitting import *
from opwire.mindspore.train.saving import *
from opwire.mindspore.unavailable import REFUSED


def __getattr__(name: str) -> Any:
    return REFUSED[name] if name in REFUSED else paths.below("train", name)
