"""`mindspore.experimental.optim`: optimisers and schedulers with PyTorch's arguments."""

from opwire.mindspore.experimental.optim import lr_scheduler as lr_scheduler
from opwire.mindspore.experimental.optim.optimizers import *
