"""The Adam steps, which update their tensors in place."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import opwire.array_api as xp
from opwire.array_api.arguments import real
from opwire.array_api.dispatch import copy_into, writing
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.optim.steps import Number, fused_adam
from opwire.prims.dtypes import float64
from opwire.torch_npu.operands import real_operand, zero_or_one
from opwire.torch_npu.signatures import operator

__all__ = ["npu_apply_adam", "npu_apply_adam_w", "npu_bert_apply_adam"]

Updated: TypeAlias = tuple[Tensor, Tensor, Tensor]


def _number(name: str, value: Any) -> Any:
    """A float, so that arithmetic on it costs no calls, unless it is a tensor already."""
    if isinstance(value, Tensor) or getattr(value, "shape", None):
        return real_operand(name, value, float64)
    return real(name, value.item() if hasattr(value, "item") else value)


def _where(condition: bool | Tensor, yes: Number, no: Number) -> Any:
    if isinstance(condition, Tensor):
        return xp.where(condition, yes, no)
    return yes if condition else no


def _step(
    out: Any,
    grad: TensorLike,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    step_size: Number,
    *,
    grad_scale: Number = 1.0,
    decay: Number = 0.0,
    nesterov: bool = False,
) -> Updated:
    if not isinstance(out, tuple | list) or [isinstance(x, Tensor) for x in out] != [True] * 3:
        given = [type(x).__name__ for x in out] if isinstance(out, tuple | list) else type(out)
        raise TypeError(f"out is {given}; expected the three tensors (var, m, v)")
    var, m, v = out
    numbers = [_number("beta1", beta1), _number("beta2", beta2), _number("epsilon", epsilon)]
    numbers += [step_size, grad_scale, 0.0, decay]
    operands = [var, m, v, tensor(grad, var)]
    with writing(var):
        copy_into(out, fused_adam(operands, numbers, nesterov))
    return var, m, v


@operator(writes="out var m v")
def npu_apply_adam(
    beta1_power: Number,
    beta2_power: Number,
    lr: Number,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    grad: TensorLike,
    use_locking: bool | None,
    use_nesterov: bool | None,
    out: Sequence[Tensor] | None = None,
    *,
    var: Tensor | None = None,
    m: Tensor | None = None,
    v: Tensor | None = None,
) -> Updated:
    """One Adam step on (var, m, v), which are returned. They may be passed together as `out`.

    The powers are each beta to the number of steps, this one included. `epsilon` is added to √v
    before the bias correction, as in TensorFlow. `use_locking` changes nothing.
    """
    first, second = _number("beta1_power", beta1_power), _number("beta2_power", beta2_power)
    if isinstance(first, float) and first == 1:
        raise ValueError("beta1_power is 1; expected beta1 to a power of 1 or more")
    if isinstance(second, float) and second > 1:
        raise ValueError(f"beta2_power is {second}; expected at most 1")
    step_size = _number("lr", lr) * (1 - second) ** 0.5 / (1 - first)
    return _step(
        out or (var, m, v), grad, beta1, beta2, epsilon, step_size, nesterov=bool(use_nesterov)
    )


@operator(writes="out var m v")
def npu_apply_adam_w(
    beta1_power: Number,
    beta2_power: Number,
    lr: Number,
    weight_decay: Number,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    grad: TensorLike,
    max_grad_norm: Tensor | None,
    amsgrad: bool | None,
    maximize: bool | None,
    *,
    out: Sequence[Tensor] | None = None,
    var: Tensor | None = None,
    m: Tensor | None = None,
    v: Tensor | None = None,
) -> Updated:
    """One AdamW step on `out` = (var, m, v). The powers are the betas to the earlier steps' number.

    As on Ascend, `amsgrad` and its `max_grad_norm` are not supported.
    """
    if amsgrad or max_grad_norm is not None:
        raise ValueError("amsgrad is not supported; expected False, and no max_grad_norm")
    first = 1 - _number("beta1_power", beta1_power) * _number("beta1", beta1)
    second = 1 - _number("beta2_power", beta2_power) * _number("beta2", beta2)
    if any(isinstance(x, float) and x <= 0 for x in (first, second)):
        raise ValueError("a beta times its power is 1 or more; expected less than 1")
    lr, root = _number("lr", lr), second**0.5
    numbers = beta1, beta2, _number("epsilon", epsilon) * root, lr * root / first
    decay, sign = lr * _number("weight_decay", weight_decay), -1.0 if maximize else 1.0
    return _step(out or (var, m, v), grad, *numbers, grad_scale=sign, decay=decay)


@operator(writes="out var m v")
def npu_bert_apply_adam(
    lr: Number,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    grad: TensorLike,
    max_grad_norm: Number,
    global_grad_norm: Number,
    weight_decay: Number,
    step_size: Number | None = None,
    adam_mode: int = 0,
    *,
    out: Sequence[Tensor] | None = None,
    var: Tensor | None = None,
    m: Tensor | None = None,
    v: Tensor | None = None,
) -> Updated:
    """One Adam step with decoupled weight decay and no bias correction, on `out` = (var, m, v).

    Mode 0 divides `grad` by a `global_grad_norm` above 1, if `max_grad_norm` is positive. Mode 1
    leaves `grad` alone and steps by `step_size`; `lr` then scales only the decay.
    """
    lr, weight_decay = _number("lr", lr), _number("weight_decay", weight_decay)
    decay = lr * _where(weight_decay < 0, 0.0, weight_decay)
    if zero_or_one("adam_mode", adam_mode):
        return _step(
            out or (var, m, v),
            grad,
            beta1,
            beta2,
            epsilon,
            _number("step_size", step_size),
            decay=decay,
        )
    norm = _number("global_grad_norm", global_grad_norm)
    divisor = _where((_number("max_grad_norm", max_grad_norm) > 0) & (norm > 1), norm, 1.0)
    return _step(
        out or (var, m, v), grad, beta1, beta2, epsilon, lr, grad_scale=1 / divisor, decay=decay
    )
