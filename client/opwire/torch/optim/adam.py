"""The variants of Adam that PyTorch lacks."""

import math
from collections.abc import Callable
from typing import Any

import torch

from opwire.torch.optim.base import Group, GroupwiseOptimizer, with_gradients

# The share of the learning rate after the warm-up, by progress and by the warm-up's length.
_SCHEDULES: dict[str, Callable[[float, float], float]] = {
    "warmup_constant": lambda done, warmup: 1,
    "warmup_cosine": lambda done, warmup: (1 + math.cos(math.pi * done)) / 2,
    "warmup_linear": lambda done, warmup: max((1 - done) / (1 - warmup), 0),
    "warmup_poly": lambda done, warmup: math.sqrt(max(1 - done, 0)),
}
_MAX_TRUSTED_NORM = 10


class NpuFusedBertAdam(GroupwiseOptimizer):
    """Adam without bias correction, with decoupled decay, clipping by group and a schedule."""

    def __init__(
        self,
        params: Any,
        lr: float,
        warmup: float = -1,
        t_total: int = -1,
        schedule: str = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        name = type(self).__name__
        if schedule not in _SCHEDULES:
            raise ValueError(f"{name}: schedule is {schedule!r}; expected one of {[*_SCHEDULES]}")
        if warmup != -1 and not 0 <= warmup < 1:
            raise ValueError(f"{name}: warmup is {warmup}; expected -1, or 0 to below 1")
        super().__init__(
            params,
            lr=lr,
            warmup=warmup,
            t_total=t_total,
            schedule=schedule,
            b1=b1,
            b2=b2,
            e=e,
            weight_decay=weight_decay,
            max_grad_norm=max_grad_norm,
        )

    def _prepare(self) -> None:
        for group in self.param_groups:
            if group["max_grad_norm"] > 0:
                torch.nn.utils.clip_grad_norm_(with_gradients([group]), group["max_grad_norm"])

    def _update(self, x: torch.Tensor, grad: Any, group: Group) -> None:
        rate, warmup = group["lr"], group["warmup"]
        if group["t_total"] != -1:
            done = (self.state[x]["step"] - 1) / group["t_total"]
            rate *= done / warmup if done < warmup else _SCHEDULES[group["schedule"]](done, warmup)
        mean, spread = self._moments(x, grad, group["b1"], group["b2"])
        x.sub_(mean / (spread + group["e"]) + group["weight_decay"] * x, alpha=rate)


class NpuFusedLamb(GroupwiseOptimizer):
    """LAMB without bias correction: each step is as long as its parameter, times `lr`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        adam: bool = False,
        use_global_grad_norm: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        self.adam, self.use_global_grad_norm = adam, use_global_grad_norm

    def _prepare(self) -> None:
        if self.use_global_grad_norm:
            grads: Any = [x.grad for x in with_gradients(self.param_groups)]
            self._divisor = torch.nn.utils.get_total_norm(grads).clamp(min=1)

    def _update(self, x: torch.Tensor, grad: Any, group: Group) -> None:
        if self.use_global_grad_norm:
            grad = grad / self._divisor
        mean, spread = self._moments(x, grad, *group["betas"])
        direction = mean / (spread + group["eps"]) + group["weight_decay"] * x
        if not self.adam:
            size, length = x.norm().clamp(max=_MAX_TRUSTED_NORM), direction.norm()
            direction *= torch.where((size > 0) & (length > 0), size / length, 1)
        x.sub_(direction, alpha=group["lr"])


class NpuFusedAdamP(GroupwiseOptimizer):
    """AdamP: where a weight's scale does not matter, the part of a step along it is dropped."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            delta=delta,
            wd_ratio=wd_ratio,
            nesterov=nesterov,
        )

    def _update(self, x: torch.Tensor, grad: Any, group: Group) -> None:
        (first, second), step = group["betas"], self.state[x]["step"]
        mean, spread = self._moments(x, grad, first, second)
        if group["nesterov"]:
            mean = mean.lerp(grad, 1 - first)
        direction = mean / (spread / math.sqrt(1 - second**step) + group["eps"])
        decay = group["lr"] * group["weight_decay"]
        if x.ndim > 1:
            by_row, across_rows = _projected(x, grad, direction, len(x), group)
            as_whole, across_whole = _projected(x, grad, direction, 1, group)
            direction = across_rows.where(by_row, across_whole.where(as_whole, direction))
            decay = torch.where(by_row | as_whole, x.new_full((), decay * group["wd_ratio"]), decay)
        x.mul_(1 - decay).sub_(direction, alpha=group["lr"] / (1 - first**step))


def _projected(
    x: torch.Tensor, grad: torch.Tensor, direction: torch.Tensor, rows: int, group: Group
) -> tuple[torch.Tensor, torch.Tensor]:
    """Whether every row's gradient is nearly at right angles to it, and `direction` made so."""
    weights, slopes, steps = (tensor.reshape(rows, -1) for tensor in (x, grad, direction))
    unit, unit_slopes = (
        m / (m.norm(dim=1, keepdim=True) + group["eps"]) for m in (weights, slopes)
    )
    cosine = (unit * unit_slopes).sum(1).abs().max()
    across = steps - unit * (unit * steps).sum(1, keepdim=True)
    return cosine < group["delta"] / math.sqrt(weights.shape[1]), across.reshape(x.shape)
