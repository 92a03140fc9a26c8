"""Importing this gives PyTorch the device "npu", whose tensors live in opwire's current context."""

from opwire.torch import device as device  # first: it checks PyTorch's version

# isort: split
from opwire.torch import aten, integration, npu
from opwire.torch.tensors import from_opwire as from_opwire
from opwire.torch.tensors import to_opwire as to_opwire

device.register(npu)
aten.register()
integration.register()
