"""RMSprop as TensorFlow has it."""

from typing import Any

import torch

from opwire.torch.optim.base import Group, GroupwiseOptimizer


class NpuFusedRMSpropTF(GroupwiseOptimizer):
    """The mean square starts at 1, and `eps` is added under the root."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        decoupled_decay: bool = False,
        lr_in_momentum: bool = True,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            decoupled_decay=decoupled_decay,
            lr_in_momentum=lr_in_momentum,
        )

    def _update(self, x: torch.Tensor, grad: Any, group: Group) -> None:
        if group["decoupled_decay"]:
            x.mul_(1 - group["weight_decay"])
        elif group["weight_decay"]:
            grad = grad + group["weight_decay"] * x
        variance = self._average(x, "square_avg", grad * grad, group["alpha"], initial=1)
        if group["centered"]:
            variance = variance - self._average(x, "grad_avg", grad, group["alpha"]).square()
        direction = grad / (variance + group["eps"]).sqrt()
        before, after = (group["lr"], 1) if group["lr_in_momentum"] else (1, group["lr"])
        velocity = direction * before
        if group["momentum"]:
            velocity = self._kept(x, "momentum_buffer").mul_(group["momentum"]).add_(velocity)
        x.sub_(velocity, alpha=after)
