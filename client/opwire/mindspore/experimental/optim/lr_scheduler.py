"""Schedulers. The epoch and the rates are tensors, so `step` can be part of a compiled function."""

import math
from collections.abc import Sequence
from typing import Any

from opwire.mindspore import ops
from opwire.mindspore.dtype import float32
from opwire.mindspore.experimental.optim.optimizers import Optimizer
from opwire.mindspore.parameters import Parameter
from opwire.mindspore.tensors import Tensor
from opwire.transforms.compiling.walk import Declared


class LRScheduler(Declared):
    """A subclass's `get_lr` gives each group's rate at `last_epoch`."""

    _guarded_values = ("_numbers",)
    _guarded_children = "lr_lambdas"
    _guarded_methods = ("get_lr", "_get_closed_form_lr")
    lr_lambdas: Sequence[Any] = ()

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"got a {type(optimizer).__name__}; expected an experimental.optim one")
        for group in optimizer.param_groups:
            if last_epoch == -1:
                group.setdefault("initial_lr", Tensor(group["lr"], float32))
            elif "initial_lr" not in group:
                raise KeyError("to resume at last_epoch, each group needs an 'initial_lr'")
        self.optimizer, self._last_lr = optimizer, optimizer.lrs
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = Parameter(
            Tensor(last_epoch, float32), f"last_epoch_{type(self).__name__}"
        )
        self.step()

    @property
    def _numbers(self) -> list[Any]:
        return [x for x in vars(self).values() if isinstance(x, int | float | tuple)]

    def get_lr(self) -> list[Any]:
        raise NotImplementedError

    def _get_closed_form_lr(self) -> list[Any]:
        return self.get_lr()

    def get_last_lr(self) -> list[Tensor]:
        return [rate.value() for rate in self._last_lr]

    def step(self, epoch: Any = None) -> bool:
        self.last_epoch.set_data(self.last_epoch + 1 if epoch is None else epoch)
        values = self.get_lr() if epoch is None else self._get_closed_form_lr()
        for rate, value in zip(self._last_lr, values, strict=True):
            rate.set_data(value)
        return True


class _Scaling(LRScheduler):
    """Each step multiplies the current rates, so that several schedulers can be chained."""

    def _factor(self, epoch: Any) -> Any:
        """The rate at an epoch, as a share of the initial one."""
        raise NotImplementedError

    def _change(self, epoch: Any) -> Any:
        """The rate at an epoch after the first, as a share of the one before."""
        return self._factor(epoch) / self._factor(epoch - 1)

    def get_lr(self) -> list[Any]:
        epoch = self.last_epoch.value()
        change = ops.where(epoch == 0, self._factor(epoch), self._change(epoch))
        return [rate * change for rate in self._last_lr]

    def _get_closed_form_lr(self) -> list[Any]:
        return [rate * self._factor(self.last_epoch) for rate in self.base_lrs]


class StepLR(_Scaling):
    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _decays(self, epoch: Any) -> Any:
        return epoch // self.step_size

    def _factor(self, epoch: Any) -> Any:
        return self.gamma ** self._decays(epoch)

    def _change(self, epoch: Any) -> Any:  # the factors themselves may underflow
        return self.gamma ** (self._decays(epoch) - self._decays(epoch - 1))


class ExponentialLR(StepLR):
    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, 1, gamma, last_epoch)


class MultiStepLR(StepLR):
    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Sequence[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones = tuple(milestones)
        super().__init__(optimizer, 1, gamma, last_epoch)

    def _decays(self, epoch: Any) -> Any:
        return (epoch >= Tensor(self.milestones, float32)).astype(float32).sum()


class LinearLR(_Scaling):
    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 < start_factor <= 1:
            raise ValueError(f"LinearLR: start_factor is {start_factor}; expected above 0, to 1")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: Any) -> Any:
        done = ops.minimum(epoch / self.total_iters, 1.0)
        return self.start_factor + (self.end_factor - self.start_factor) * done

    def _change(self, epoch: Any) -> Any:  # `end_factor` may be 0
        return ops.where(epoch > self.total_iters, 1.0, super()._change(epoch))


class CosineAnnealingLR(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        T_max: int,  # noqa: N803
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _height(self, epoch: Any) -> Any:
        return ops.cos(epoch * (math.pi / 2 / self.T_max)) ** 2

    def _get_closed_form_lr(self) -> list[Any]:
        height = self._height(self.last_epoch)
        return [self.eta_min + (rate - self.eta_min) * height for rate in self.base_lrs]

    def get_lr(self) -> list[Any]:
        epoch, low = self.last_epoch.value(), self.eta_min
        change = ops.where(epoch == 0, 1.0, self._height(epoch) / self._height(epoch - 1))
        # No factor leads up from the lowest point.
        was_lowest = (epoch > 0) & ((epoch - 1) % (2 * self.T_max) == self.T_max)
        return [
            ops.where(was_lowest, closed, low + (rate - low) * change)
            for rate, closed in zip(self._last_lr, self._get_closed_form_lr(), strict=True)
        ]


class LambdaLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, lr_lambda: Any, last_epoch: int = -1) -> None:
        count = len(optimizer.param_groups)
        self.lr_lambdas = [lr_lambda] * count if callable(lr_lambda) else list(lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        factors = [function(self.last_epoch.value()) for function in self.lr_lambdas]
        return [rate * factor for rate, factor in zip(self.base_lrs, factors, strict=True)]
