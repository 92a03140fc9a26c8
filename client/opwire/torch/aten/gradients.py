"""Lets PyTorch's autograd use opwire's derivative rules, where its own formula does not apply."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.autograd import forward_ad

from opwire.array_api.tensor import Tensor
from opwire.torch.aten.table import Function, call_lowering, composite, operators, raised
from opwire.torch.placement import Several, placed
from opwire.torch.tensors import PLAIN_TYPES
from opwire.transforms import vjp

Tensors: TypeAlias = Sequence[torch.Tensor]
# From the gradients of a step's results, and the tensors that it saved, to those of its inputs.
Pull: TypeAlias = Callable[[Tensors, Tensors], Tensors]


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Callable[[], Any], pull: Pull, saved: Tensors, *_: Any) -> Any:
        ctx.pull = pull
        # PyTorch then refuses a second backward, or one after any of these has changed.
        ctx.save_for_backward(*saved)
        return results()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        pull, saved = ctx.pull, ctx.saved_tensors
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.pull = None  # or its tensors would live as long as the loss does
        if Several.in_use:
            return None, None, None, *placed(lambda *_: pull(grads, saved), grads, {}, crosses=True)
        return None, None, None, *pull(grads, saved)


def recorded(results: Callable[[], Any], pull: Pull, saved: Tensors, inputs: Tensors) -> Any:
    """What `results` returns, as one step of autograd's graph from `inputs`."""
    return _Step.apply(results, pull, saved, *inputs)  # type: ignore[no-untyped-call]


def is_transformed() -> bool:
    """Whether forward mode or `torch.func` is at work. A recorded step refuses both."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_fake(x: torch.Tensor) -> bool:
    """Whether it has no values, as when `torch.compile` works out shapes."""
    return type(x) not in PLAIN_TYPES and not hasattr(x.untyped_storage(), "opwire_buffer")


def is_observed(*tensors: Any) -> bool:
    """Whether a transform, a dispatch mode or a tensor's own class needs to see each operator."""
    return (
        is_transformed()
        or torch._C._len_torch_dispatch_stack() > 0
        or not PLAIN_TYPES.issuperset(map(type, tensors))
    )


def shortcut(name: str) -> Callable[[Function], Function]:
    """Lower a layer as a whole when no derivative is wanted, so that it saves nothing for one.

    Otherwise, or if the lowering returns None, PyTorch takes the layer apart as usual.
    """
    (op,) = operators(name)

    def define(function: Function) -> Function:
        @composite(name)
        def run(*args: Any) -> Any:
            tensors = [x for x in args if isinstance(x, torch.Tensor)]
            plain = not (is_observed(*tensors) or _wants_derivative(tensors))
            result = call_lowering(function, args, {}) if plain else None
            return op.decompose(*args) if result is None else raised(result)

        return function

    return define


def _wants_derivative(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def pulled_back(function: Function, grad: Any, *inputs: Tensor) -> Any:
    """The gradient of each input, given that of the function's result."""
    return vjp(function, *inputs)[1](grad)


def differentiated(
    function: Function,
    *inputs: torch.Tensor,
    constants: Tensors = (),
    gradients: Function | None = None,
) -> Any:
    """Call a pure function of opwire tensors on PyTorch's, with derivatives of every order.

    `constants` are further arguments, which have none. `gradients` takes the place of the
    function's own rules: it gets the result's gradient, and then the same arguments.
    """

    def results() -> Any:
        return raised(call_lowering(function, (*inputs, *constants), {}))

    def pull(grads: Tensors, saved: Tensors) -> Any:
        transposed = gradients or partial(_recomputed, function, len(grads), varying)
        pulled = differentiated(transposed, *grads, *saved[:varying], constants=saved[varying:])
        return pulled if isinstance(pulled, tuple) else [pulled]

    varying = len(inputs)
    # The shorter way would drop a tangent.
    if forward_ad._current_level >= 0 or _wants_derivative(inputs):
        return recorded(results, pull, (*inputs, *constants), inputs)
    return results()


def _recomputed(function: Function, count: int, varying: int, *operands: Tensor) -> Any:
    """The operands are `count` gradients, `varying` inputs and the constants."""
    grad = operands[0] if count == 1 else operands[:count]
    inputs, constants = operands[count:][:varying], operands[count:][varying:]
    results = tuple(pulled_back(lambda *xs: function(*xs, *constants), grad, *inputs))
    return results[0] if len(results) == 1 else results
