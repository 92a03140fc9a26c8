"""The operators that users' own optimisers call. Each updates a parameter and its state."""

from typing import Any

import opwire.array_api as xp
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.mindspore.ops.primitive import define, ignoring, only
from opwire.optim.steps import fused_adam, store
from opwire.prims.dtypes import float64


def _number(value: Any) -> Any:
    """A setting may be a Python number, or a tensor with one element."""
    return cast(value, float64).reshape(()) if isinstance(value, Tensor) else value


def _descent(var: Tensor, alpha: Any, delta: Tensor) -> Tensor:
    store([var], [(var - alpha * delta).reshape(var.shape)])
    return var


def _momentum(
    var: Tensor, accum: Tensor, lr: Any, gradient: Tensor, momentum: Any, use_nesterov: bool
) -> Tensor:
    store([accum], [(momentum * accum + gradient).reshape(accum.shape)])
    return _descent(var, lr, gradient + momentum * accum if use_nesterov else accum)


def _adam(*inputs: Any, use_nesterov: bool) -> tuple[Tensor, ...]:
    var, m, v, *settings, gradient = inputs
    beta1_power, beta2_power, lr, beta1, beta2, epsilon = map(_number, settings)
    rate = lr * xp.sqrt(xp.asarray(1 - beta2_power, float64, device=var.device)) / (1 - beta1_power)
    numbers = beta1, beta2, epsilon, rate, 1, 0, 0
    store([var, m, v], fused_adam([var, m, v, gradient], numbers, use_nesterov))
    return var, m, v


def _adam_weight_decay(*inputs: Any) -> tuple[Tensor, ...]:
    var, m, v, *settings, gradient = inputs
    lr, beta1, beta2, epsilon, decay = map(_number, settings)
    numbers = beta1, beta2, epsilon, lr, 1, 0, lr * decay
    store([var, m, v], fused_adam([var, m, v, gradient], numbers))
    return var, m, v


define("Adam", ignoring(_adam, "use_locking"), use_locking=False, use_nesterov=False)
define("AdamWeightDecay", ignoring(_adam_weight_decay, "use_locking"), use_locking=False)
define("ApplyGradientDescent", _descent)
define(
    "ApplyMomentum",
    only(ignoring(_momentum, "use_locking"), gradient_scale=1.0),
    use_nesterov=False,
    use_locking=False,
    gradient_scale=1.0,
)
