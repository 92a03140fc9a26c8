"""Optimisers whose settings are in `param_groups`, and may be changed there between steps."""

from typing import Any

import opwire.array_api as xp
from opwire.array_api.promotion import cast
from opwire.mindspore.dtype import float32, int32
from opwire.mindspore.nn.cell import Cell
from opwire.mindspore.parameters import Parameter, ParameterTuple
from opwire.mindspore.tensors import Tensor, unwrapped
from opwire.optim import steps
from opwire.prims.dtypes import float64

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]


class Optimizer(Cell):
    _updates_weights = True
    _guarded_values = (*Cell._guarded_values, "_settings")
    # The attributes that hold a tensor of state for each parameter.
    _state: tuple[str, ...] = ()

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        super().__init__(auto_prefix=False)
        if not (given := list(params)):
            raise ValueError(f"{self.cls_name} got no parameters")
        self.defaults, self.param_groups = defaults, list[dict[str, Any]]()
        for n, own in enumerate(given if isinstance(given[0], dict) else [{"params": given}]):
            group = defaults | own
            if negative := [k for k, x in group.items() if isinstance(x, int | float) and x < 0]:
                raise ValueError(f"{self.cls_name}: {negative[0]} is negative; expected 0 or more")
            members = group["params"]
            group["params"] = [members] if isinstance(members, Parameter) else list(members)
            group["lr"] = Parameter(Tensor(group["lr"], float32), f"learning_rate_group_{n}")
            self.param_groups.append(group)
        self.lrs = [group["lr"] for group in self.param_groups]
        self.parameters = ParameterTuple(x for group in self.param_groups for x in group["params"])
        if len(set(map(id, self.parameters))) < len(self.parameters):
            raise ValueError(f"{self.cls_name} got a parameter twice; expected each once")
        for name in self._state:
            setattr(self, name, self.parameters.clone(name, "ones" if name == "stat" else "zeros"))

    @property
    def _settings(self) -> list[Any]:
        """What a compiled step has built in. It reads tensors anew at each call."""
        values = (x for group in self.param_groups for key, x in group.items() if key != "params")
        return [id(x) if isinstance(x, Tensor) else repr(x) for x in values]

    def _update(self, *lists: Any, **settings: Any) -> None:
        """For one group: its parameters, their gradients, and each kind of state."""
        raise NotImplementedError

    def construct(self, gradients: Any) -> bool:
        if [x.shape for x in gradients] != [x.shape for x in self.parameters]:
            raise ValueError(f"{self.cls_name}: expected a gradient of each parameter's shape")
        lists, stop = [self.parameters, gradients, *(getattr(self, x) for x in self._state)], 0
        for group in self.param_groups:
            start, stop = stop, stop + len(group["params"])
            settings = {key: unwrapped(group[key]) for key in self.defaults}
            if start < stop:
                self._update(*(unwrapped(list(x[start:stop])) for x in lists), **settings)
        return True


class SGD(Optimizer):
    _state = ("accum", "stat")

    def __init__(
        self,
        params: Any,
        lr: Any,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("SGD: nesterov needs a positive momentum and no dampening")
        defaults = {
            "lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay,
            "nesterov": nesterov, "maximize": maximize,
        }  # fmt: skip
        super().__init__(params, defaults)

    def _update(self, *lists: Any, **settings: Any) -> None:
        dampening = settings.pop("dampening")
        for x, grad, speed, is_first in zip(*lists, strict=True):
            speeds = [speed] if settings["momentum"] else []
            # The first gradient is taken whole.
            damped = dampening and dampening * (1 - is_first)
            steps.sgd([x], [grad], speeds, dampening=damped, **settings)
            if speeds:
                is_first[...] = 0


class Adam(Optimizer):
    _state, _decoupled = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), False

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"{self.cls_name}: betas is {betas}; expected 0 to below 1")
        decay = 0.01 * self._decoupled if weight_decay is None else weight_decay
        defaults = {
            "lr": lr, "betas": betas, "eps": eps, "weight_decay": decay, "amsgrad": amsgrad,
            "maximize": maximize,
        }  # fmt: skip
        super().__init__(params, defaults)
        self.state_step = Parameter(Tensor(0, int32), "state_step")

    def construct(self, gradients: Any) -> bool:
        super().construct(gradients)
        self.state_step += 1
        return True

    def _update(self, *lists: Any, **settings: Any) -> None:
        (beta1, beta2), count = settings.pop("betas"), self.state_step.to_opwire() + 1
        if not self._decoupled:  # MindSpore's Adam adds eps before it corrects the bias
            settings["eps"] = settings["eps"] / xp.sqrt(1 - beta2 ** cast(count, float64))
        lists = (*lists, xp.broadcast_to(count, (len(lists[0]),)))
        steps.adam(*lists, decoupled=self._decoupled, beta1=beta1, beta2=beta2, **settings)


class AdamW(Adam):
    """`weight_decay` is decoupled, and is 0.01 by default."""

    _decoupled = True
