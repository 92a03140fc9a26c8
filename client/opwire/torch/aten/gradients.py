"""Lets PyTorch's autograd use opwire's derivative rules, where its own formula does not apply."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from opwire.array_api.tensor import Tensor
from opwire.torch.aten.table import Function, call_lowering, raised
from opwire.transforms import vjp


def pulled_back(function: Function, grad: Any, *inputs: Tensor) -> Any:
    """The gradient of each input, given that of the function's result."""
    return vjp(function, *inputs)[1](grad)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, *inputs: torch.Tensor) -> Any:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return raised(call_lowering(function, inputs, {}))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        count = len(grads)

        def transposed(*operands: Tensor) -> Any:
            grad = operands[0] if count == 1 else operands[:count]
            results = tuple(pulled_back(ctx.function, grad, *operands[count:]))
            return results[0] if len(results) == 1 else results

        results = differentiated(transposed, *grads, *ctx.saved_tensors)
        return None, *(results if isinstance(results, tuple) else [results])


def differentiated(function: Callable[..., Any], *inputs: torch.Tensor) -> Any:
    """Call a function of opwire tensors on PyTorch's, as one step of autograd's graph."""
    # In forward mode `apply` refuses a tangent, which the shorter way would drop.
    if forward_ad._current_level >= 0 or (
        torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    ):
        return _Differentiated.apply(function, *inputs)  # type: ignore[no-untyped-call]
    return raised(call_lowering(function, inputs, {}))
