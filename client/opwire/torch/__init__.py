"""Importing this gives PyTorch the device "npu", whose tensors live in opwire's current context."""

from opwire.torch import releases

try:
    releases.require_hooks()
    from opwire.torch import aten, device, integration, npu
    from opwire.torch.tensors import from_opwire as from_opwire
    from opwire.torch.tensors import to_opwire as to_opwire

    device.register(npu)
    aten.register()
    integration.register()
except (AttributeError, ImportError) as _lack:
    # `opwire run` imports this with `torch`, which must go on working without the device.
    from_opwire = to_opwire = releases.refuse_device(_lack)
