"""Gives `torch.optim.Adam` and `AdamW` the fused step by default, with their state as it is.

PyTorch's own default makes seven operators and ten passes over memory for each parameter.
"""

import importlib
from typing import Any

import torch

from opwire.optim.steps import adam
from opwire.runtime.current import on_device
from opwire.torch.aten.table import call_lowering
from opwire.torch.device import NAME
from opwire.torch.tensors import PLAIN_TYPES, write_lock

_usual_step = importlib.import_module("torch.optim.adam")._multi_tensor_adam

_NUMBERS = ("lr", "beta1", "beta2", "weight_decay", "eps")
_UNUSUAL = ("amsgrad", "has_complex", "capturable", "differentiable", "grad_scale", "found_inf")


def step(*lists: list[torch.Tensor], **options: Any) -> None:
    parameters, _, means, squares, _, steps = lists
    if (
        torch.compiler.is_compiling()
        or not parameters
        or any(options[name] is not None and options[name] is not False for name in _UNUSUAL)
        or not all(isinstance(options[name], int | float) for name in _NUMBERS)
        or (device := parameters[0].device).type != NAME
        or not all(type(x) in PLAIN_TYPES and x.device == device for x in parameters)
        or not all(count.is_cpu for count in steps)
    ):
        _usual_step(*lists, **options)
        return
    torch._foreach_add_(steps, 1)
    chosen = {name: options[name] for name in (*_NUMBERS, "amsgrad", "maximize")}
    chosen["decoupled"] = options["decoupled_weight_decay"]
    counts = torch.stack(steps).to(device)
    with on_device(device.index), write_lock(parameters[0]):
        call_lowering(adam, (*lists[:-1], counts), chosen)
    torch.autograd.graph.increment_version([*parameters, *means, *squares])
