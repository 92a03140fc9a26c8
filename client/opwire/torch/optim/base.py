"""What the optimisers share."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch

Group: TypeAlias = dict[str, Any]


def with_gradients(groups: Iterable[Group]) -> list[torch.Tensor]:
    return [x for group in groups for x in group["params"] if x.grad is not None]


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    def zero_grad(self, set_to_none: bool = False) -> None:
        """By default the gradients stay, as zeros."""
        super().zero_grad(set_to_none)

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        """Limit the norm of all the gradients together, and return what it was."""
        parameters = with_gradients(self.param_groups)
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)


class GroupwiseOptimizer(NpuFusedOptimizerBase):
    """One that PyTorch lacks. No update reads a value back, so a step never waits."""

    def __init__(self, params: Any, **defaults: Any) -> None:
        decays = [(name, defaults[name]) for name in ("b1", "b2") if name in defaults]
        for name, value in [*decays, *(("betas", x) for x in defaults.get("betas", ()))]:
            if not 0 <= value < 1:
                raise ValueError(
                    f"{type(self).__name__}: {name} has {value}; expected 0 to below 1"
                )
        for name in ("lr", "eps", "e", "weight_decay", "momentum", "alpha"):
            if (value := defaults.get(name, 0)) < 0:
                raise ValueError(f"{type(self).__name__}: {name} is {value}; expected 0 or more")
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            self._prepare()
            for group in self.param_groups:
                for x in with_gradients([group]):
                    self.state[x]["step"] = self.state[x].get("step", 0) + 1
                    self._update(x, x.grad, group)
        return loss

    def _prepare(self) -> None:
        """What a step needs of all the gradients, before any parameter moves."""

    def _update(self, x: torch.Tensor, grad: Any, group: Group) -> None:
        raise NotImplementedError

    def _kept(self, x: torch.Tensor, name: str, initial: float = 0) -> torch.Tensor:
        """A tensor of the parameter's state."""
        if name not in self.state[x]:
            self.state[x][name] = torch.full_like(x, initial)
        kept: torch.Tensor = self.state[x][name]
        return kept

    def _average(
        self, x: torch.Tensor, name: str, sample: torch.Tensor, decay: float, initial: float = 0
    ) -> torch.Tensor:
        """A moving average in the parameter's state, after taking in `sample`."""
        return self._kept(x, name, initial).lerp_(sample, 1 - decay)

    def _moments(
        self, x: torch.Tensor, grad: torch.Tensor, first: float, second: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The gradient's moving mean, and the root of its moving mean square."""
        mean = self._average(x, "exp_avg", grad, first)
        return mean, self._average(x, "exp_avg_sq", grad * grad, second).sqrt()
