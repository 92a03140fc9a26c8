"""`Optimizer`: groups of parameters, their learning rates and weight decay."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import opwire.array_api as xp
from opwire.mindspore import ops, release
from opwire.mindspore.composites import HyperMap, Map
from opwire.mindspore.dtype import float32, int32
from opwire.mindspore.nn.cell import Cell
from opwire.mindspore.nn.containers import CellList
from opwire.mindspore.nn.schedules import LearningRateSchedule
from opwire.mindspore.parameters import Parameter, ParameterTuple
from opwire.mindspore.tensors import Tensor, lifted

__all__ = ["Optimizer", "opt_init_args_register"]

_GROUP_KEYS = {"params", "lr", "weight_decay", "grad_centralization"}


def opt_init_args_register(fn: Callable[..., None]) -> Callable[..., None]:
    """MindSpore notes an optimiser's arguments for its `boost` mode."""
    return fn


class _Listed(LearningRateSchedule):
    """One rate for each step, or one for all. After the last, that one goes on."""

    def __init__(self, rates: Parameter) -> None:
        super().__init__()
        self.learning_rate = rates

    @lifted
    def construct(self, global_step: xp.Tensor) -> xp.Tensor:
        rates = self.learning_rate.to_opwire().reshape(-1)
        return xp.take(rates, xp.minimum(xp.asarray(global_step), len(rates) - 1))


class _Scaled(Cell):
    def __init__(self, schedule: Cell, factor: float) -> None:
        super().__init__()
        self.weight_decay, self.factor = schedule, factor

    def construct(self, global_step: Tensor) -> Any:
        return self.weight_decay(global_step) * self.factor


def _rate(value: Any, name: str) -> Any:
    """A Parameter for a fixed rate, and a cell for one that changes."""
    if isinstance(value, Cell):
        return value
    if not isinstance(value, Tensor):
        value = np.asarray(list(value) if isinstance(value, Iterable) else value, np.float32)
        if (value < 0).any():
            raise ValueError(f"the learning rate is {value.min()}; expected 0 or more")
    rates = Parameter(Tensor(value, float32), name)
    if rates.ndim > 1:
        raise ValueError(f"the learning rate has shape {rates.shape}; expected at most one axis")
    return _Listed(rates) if rates.ndim else rates


def _by_parameter(groups: list[dict[str, Any]]) -> dict[Parameter, int]:
    """Each parameter's group, in the order that "order_params" may give."""
    numbers: dict[Parameter, int] = {}
    order = None
    for number, group in enumerate(groups):
        if "order_params" in group:
            order = list(group["order_params"])
            continue
        if "params" not in group or not _GROUP_KEYS.issuperset(group):
            raise ValueError(f"a group has the keys {list(group)}; expected {sorted(_GROUP_KEYS)}")
        for parameter in group["params"]:
            if numbers.setdefault(parameter, number) != number:
                raise RuntimeError(f"{parameter.name} is in more than one group")
    if order and set(map(id, order)) != set(map(id, numbers)):
        raise ValueError("order_params must hold just the parameters of the other groups")
    return {parameter: numbers[parameter] for parameter in order or numbers}


class Optimizer(Cell):
    """A subclass updates `self.parameters` in `construct(gradients)`.

    The attributes have MindSpore's names and forms, since its users' subclasses read them.
    """

    _updates_weights = True
    use_parallel, _target = False, "CPU"

    def __init__(
        self, learning_rate: Any, parameters: Any, weight_decay: Any = 0.0, loss_scale: float = 1.0
    ) -> None:
        super().__init__(auto_prefix=False)
        if not (given := list(parameters)):
            raise ValueError(f"{self.cls_name} got no parameters")
        if loss_scale <= 0:
            raise ValueError(f"{self.cls_name}: loss_scale is {loss_scale}; expected above 0")
        self.loss_scale, self.need_scale = float(loss_scale), loss_scale != 1
        self.reciprocal_scale = Tensor(1 / loss_scale, float32)
        self.global_step = Parameter(Tensor([0], int32), "global_step")
        self.global_step_increase_tensor, self.assignadd = Tensor([1], int32), ops.AssignAdd()
        self.is_group = isinstance(given[0], dict)
        groups = given if self.is_group else [{"params": given}]
        numbers = _by_parameter(groups)
        self._set_rates(learning_rate, groups, list(numbers.values()))
        self.parameters = self._parameters = ParameterTuple(numbers)
        self._set_decay(weight_decay, groups, list(numbers.values()))
        self.grad_centralization_flags = tuple(
            groups[n].get("grad_centralization", False) for n in numbers.values()
        )
        self.param_length, self.optim_filter = len(numbers), (True,) * len(numbers)
        self.map_, self.map_reverse = Map(), Map(None, True)
        self.hyper_map, self.hyper_map_reverse = HyperMap(), HyperMap(None, True)

    @property
    def target(self) -> str:
        """Where MindSpore would apply sparse updates."""
        return self._target

    @target.setter
    def target(self, value: str) -> None:
        self._set_base_target(value)

    def _set_base_target(self, value: str) -> None:
        self._target = value

    def _set_rates(self, default: Any, groups: list[dict[str, Any]], numbers: list[int]) -> None:
        shared = _rate(default, "learning_rate")
        rates = [
            _rate(group["lr"], f"learning_rate_group_{n}") if "lr" in group else shared
            for n, group in enumerate(groups)
        ]
        self.is_group_lr = any("lr" in group for group in groups)
        self.dynamic_lr = any(isinstance(rate, Cell) for rate in rates)
        self.learning_rate: Any
        if not self.is_group_lr:
            self.learning_rate = shared
        elif self.dynamic_lr:
            cells = [rate if isinstance(rate, Cell) else _Listed(rate) for rate in rates]
            self.learning_rate = CellList([cells[n] for n in numbers], auto_prefix=False)
        else:
            self.learning_rate = ParameterTuple(rates[n] for n in numbers)

    def _set_decay(self, default: Any, groups: list[dict[str, Any]], numbers: list[int]) -> None:
        given = [group.get("weight_decay", default) for group in groups]
        if any(not isinstance(x, Cell) and x < 0 for x in given):
            raise ValueError(f"{self.cls_name}: weight_decay is {given}; expected 0 or more")
        scale = self.loss_scale
        decays = [
            _Scaled(x, scale) if isinstance(x, Cell) else Tensor(x * scale, float32) for x in given
        ]
        applies = [isinstance(x, Cell) or x > 0 for x in given]
        self.dynamic_weight_decay = any(isinstance(x, Cell) for x in given)
        self.exec_weight_decay = any(applies)
        self.weight_decay: Any = tuple(decays[n] for n in numbers) if self.is_group else decays[0]
        self.decay_flags = tuple(
            applies[n] if self.is_group else "beta" not in x.name and "gamma" not in x.name
            for n, x in zip(numbers, self.parameters, strict=True)
        )

    def _now(self, setting: Any) -> Any:
        """The value at this step of a tensor or a schedule, or of a sequence of those."""
        if isinstance(setting, tuple | CellList):
            values = {id(x): x for x in setting}
            values = {key: self._now(x) for key, x in values.items()}
            return tuple(values[id(x)] for x in setting)
        return setting(self.global_step).reshape(()) if isinstance(setting, Cell) else setting

    def _each(self, value: Any) -> Sequence[Any]:
        return value if isinstance(value, tuple) else (value,) * len(self.parameters)

    def _is_dynamic_lr_or_weight_decay(self) -> bool:
        return self.dynamic_lr or self.dynamic_weight_decay

    def _count_step(self) -> None:
        step = self.global_step.to_opwire()
        step += 1

    def get_lr(self) -> Any:
        rate = self._now(self.learning_rate)
        if self._is_dynamic_lr_or_weight_decay() and self._get_lr_counts():
            self._count_step()
        return rate

    def _get_lr_counts(self) -> bool:
        return release.choose("Optimizer.get_lr counts a step in 1.8, and not in 2", True, False)

    def get_weight_decay(self) -> Any:
        return self._now(self.weight_decay)

    def get_lr_parameter(self, param: Any) -> Any:
        if isinstance(param, list):
            return list(map(self.get_lr_parameter, param))
        place = list(map(id, self.parameters)).index(id(param))
        rate = self.learning_rate[place] if self.is_group_lr else self.learning_rate
        return rate.learning_rate if isinstance(rate, _Listed) else rate

    def decay_weight(self, gradients: Any) -> Any:
        if not self.exec_weight_decay:
            return gradients
        decays = self._each(self.get_weight_decay())
        rows = zip(gradients, self.parameters, decays, self.decay_flags, strict=True)
        return tuple(_decayed(grad, x, decay) if flag else grad for grad, x, decay, flag in rows)

    def gradients_centralization(self, gradients: Any) -> Any:
        rows = zip(gradients, self.grad_centralization_flags, strict=True)
        return tuple(_centred(grad) if flag and grad.ndim > 1 else grad for grad, flag in rows)

    def scale_grad(self, gradients: Any) -> Any:
        return tuple(x * (1 / self.loss_scale) for x in gradients) if self.need_scale else gradients

    def flatten_gradients(self, gradients: Any) -> Any:
        return gradients

    _grad_sparse_indices_deduplicate = flatten_gradients


_decayed = lifted(lambda grad, x, decay: grad + decay.astype(x.dtype, copy=False) * x)
_centred = lifted(lambda grad: grad - grad.mean(tuple(range(1, grad.ndim)), keepdims=True))
