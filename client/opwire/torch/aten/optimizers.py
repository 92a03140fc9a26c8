"""Fused optimiser steps and loss scaling. None of them waits for the server."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind_all, copy_into
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch.aten.operands import Operand, number, widened
from opwire.torch.aten.table import call_lowering, kernel, lowering


def _store(targets: Sequence[Tensor], values: Sequence[Tensor], found_inf: Tensor | None) -> None:
    """Write the values, unless the gradients overflowed."""
    values = [cast(new, old.dtype) for old, new in zip(targets, values, strict=True)]
    if found_inf is not None:
        skipped = found_inf.reshape(()) == 1
        values = [xp.where(skipped, old, new) for old, new in zip(targets, values, strict=True)]
    copy_into(targets, values)


def _unscale(grads: Sequence[Tensor], scale: Tensor | None, found_inf: Tensor | None) -> None:
    if scale is not None:
        for grad in grads:
            _store([grad], [widened(grad) / scale.reshape(())], found_inf)


def adam(
    parameters: Sequence[Tensor],
    grads: Sequence[Tensor],
    means: Sequence[Tensor],
    squares: Sequence[Tensor],
    peaks: Sequence[Tensor],
    steps: Sequence[Tensor] | Tensor,
    *,
    decoupled: bool,
    lr: Operand,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    _unscale(grads, grad_scale, found_inf)
    exact = partial(number, dtype=dtypes.float64)
    rate = exact(lr).reshape(())
    counts = steps if isinstance(steps, Tensor) else xp.stack([x.reshape(()) for x in steps])
    counts = exact(counts)
    root = xp.sqrt(1 - beta2**counts)
    epsilons, sizes = eps * root, rate * root / (1 - beta1**counts)
    penalty, decay = (0, rate * weight_decay) if decoupled else (weight_decay, 0)
    betas = exact(beta1), exact(beta2)
    rest = exact(-1 if maximize else 1), exact(penalty), exact(decay)
    for i, state in enumerate(zip(parameters, means, squares, strict=True)):
        numbers = (*betas, epsilons[i], sizes[i], *rest)
        updated = bind_all(prims.adam_step, [*state, grads[i], *numbers], {"nesterov": False})
        if amsgrad:
            old, peak = widened(state[0]), xp.maximum(peaks[i], updated[2])
            epsilon, size, shrink = (cast(x, old.dtype) for x in (epsilons[i], sizes[i], rest[2]))
            moved = old - (size * updated[1] / (xp.sqrt(widened(peak)) + epsilon) + shrink * old)
            _store([*state, peaks[i]], [moved, *updated[1:], peak], found_inf)
        else:
            _store(state, updated, found_inf)
        del updated  # results that are freed in their own batch are written in place


lowering("_fused_adam_ _fused_adam_.tensor_lr")(partial(adam, decoupled=False))
lowering("_fused_adamw_ _fused_adamw_.tensor_lr")(partial(adam, decoupled=True))


@lowering("_fused_sgd_ _fused_sgd_.tensor_lr")
def _sgd(
    parameters: Sequence[Tensor],
    grads: Sequence[Tensor],
    velocities: Sequence[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: Operand,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    _unscale(grads, grad_scale, found_inf)
    for i, parameter in enumerate(parameters):
        old, step = widened(parameter), widened(-grads[i] if maximize else grads[i])
        if weight_decay:
            step = step + weight_decay * old
        if velocities:
            speed = step
            if not is_first_step:
                speed = momentum * widened(velocities[i]) + (1 - dampening) * step
            _store([velocities[i]], [speed], found_inf)
            step = step + momentum * speed if nesterov else speed
        _store([parameter], [old - number(lr, old.dtype).reshape(()) * step], found_inf)


@lowering("_fused_adagrad_ _fused_adagrad_.tensor_lr")
def _adagrad(
    parameters: Sequence[Tensor],
    grads: Sequence[Tensor],
    sums: Sequence[Tensor],
    steps: Sequence[Tensor],
    *,
    lr: Operand,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    _unscale(grads, grad_scale, found_inf)
    for parameter, grad, squares, count in zip(parameters, grads, sums, steps, strict=True):
        old, step = widened(parameter), widened(-grad if maximize else grad)
        if weight_decay:
            step = step + weight_decay * old
        total = widened(squares) + step * step
        rate = number(lr, old.dtype) / (1 + (number(count, old.dtype) - 1) * lr_decay)
        moved = old - rate.reshape(()) * step / (xp.sqrt(total) + eps)
        _store([parameter, squares], [moved, total], found_inf)


@lowering("_amp_foreach_non_finite_check_and_unscale_")
def _check_and_unscale(grads: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    for grad in grads:
        _store([found_inf], [xp.where(xp.all(xp.isfinite(grad)), found_inf, 1)], None)
        _store([grad], [widened(grad) * inverse.reshape(())], None)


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
