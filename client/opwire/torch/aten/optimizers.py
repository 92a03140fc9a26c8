"""Fused optimiser steps and loss scaling. None of them waits for the server."""

from collections.abc import Callable, Sequence
from typing import Any

import opwire.array_api as xp
from opwire.array_api.dispatch import copy_into
from opwire.array_api.tensor import Tensor
from opwire.optim import steps
from opwire.optim.steps import store
from opwire.torch.aten.operands import widened
from opwire.torch.aten.table import call_lowering, kernel, lowering


def _unscaling(step: Callable[..., None], **fixed: Any) -> Callable[..., None]:
    """A step that first divides the gradients by a `GradScaler`'s scale, in place."""

    def scaled_step(*lists: Any, grad_scale: Tensor | None = None, **options: Any) -> None:
        if grad_scale is not None:
            for grad in lists[1]:
                store([grad], [widened(grad) / grad_scale.reshape(())], options.get("found_inf"))
        step(*lists, **fixed, **options)

    return scaled_step


lowering("_fused_adam_ _fused_adam_.tensor_lr")(_unscaling(steps.adam, decoupled=False))
lowering("_fused_adamw_ _fused_adamw_.tensor_lr")(_unscaling(steps.adam, decoupled=True))
lowering("_fused_sgd_ _fused_sgd_.tensor_lr")(_unscaling(steps.sgd))
lowering("_fused_adagrad_ _fused_adagrad_.tensor_lr")(_unscaling(steps.adagrad))


@lowering("_amp_foreach_non_finite_check_and_unscale_")
def _check_and_unscale(grads: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    for grad in grads:
        store([found_inf], [xp.where(xp.all(xp.isfinite(grad)), found_inf, 1)])
        store([grad], [widened(grad) * inverse.reshape(())])


def _next_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> None:
    overflowed = found_inf.reshape(()) != 0
    due, grown = streak.reshape(()) + 1 == interval, scale * growth
    raised = xp.where(due & xp.isfinite(grown), grown, scale)
    values = (
        xp.where(overflowed, scale * backoff, raised),
        xp.where(overflowed | due, 0, streak + 1),
    )
    copy_into([scale, streak], values)


@kernel("_amp_update_scale_")
def _update_scale(*args: Any) -> Any:
    call_lowering(_next_scale, args, {})
    return args[0]
