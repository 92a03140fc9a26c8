"""Learning rates that change: as cells of the step number, and as lists of rates."""

import math
from typing import Any

import numpy as np

import opwire.array_api as xp
from opwire.array_api.arguments import at_least
from opwire.array_api.promotion import cast
from opwire.mindspore.nn.cell import Cell
from opwire.mindspore.nn.simple import REQUIRED, layer
from opwire.prims import dtypes

__all__ = [
    "LearningRateSchedule", "cosine_decay_lr", "exponential_decay_lr", "inverse_decay_lr",
    "natural_exp_decay_lr", "piecewise_constant_lr", "polynomial_decay_lr", "warmup_lr",
]  # fmt: skip


class LearningRateSchedule(Cell):
    """`construct(global_step)` gives that step's rate."""


# Each takes the namespace to compute in, which is opwire or NumPy, and then the time.
def _periods(m: Any, time: Any, period: int, is_stair: bool) -> Any:
    return m.floor(time / period) if is_stair else time / period


def _exponential(m: Any, time: Any, rate: float, decay: float, *period: Any) -> Any:
    return rate * decay ** _periods(m, time, *period)


def _natural(m: Any, time: Any, rate: float, decay: float, period: int, is_stair: bool) -> Any:
    return rate * m.exp(-decay * period * _periods(m, time, period, is_stair))


def _inverse(m: Any, time: Any, rate: float, decay: float, *period: Any) -> Any:
    return rate / (1 + decay * _periods(m, time, *period))


def _cosine(m: Any, time: Any, low: float, high: float, period: int) -> Any:
    return low + (high - low) / 2 * (1 + m.cos(math.pi * m.minimum(time / period, 1)))


def _polynomial(
    m: Any, time: Any, rate: float, end: float, period: int, power: float, restarts: bool
) -> Any:
    length = period * m.maximum(m.ceil(time / period), 1) if restarts else period
    return (rate - end) * (1 - m.minimum(time / length, 1)) ** power + end


def _warmup(m: Any, time: Any, rate: float, period: int) -> Any:
    return rate * m.minimum(time / period, 1)


def _schedule(name: str, formula: Any, required: str, **optional: Any) -> Any:
    def rate(step: Any, *settings: Any) -> Any:
        return formula(xp, cast(xp.asarray(step), dtypes.float32), *settings)

    settings = dict.fromkeys(required.split(), REQUIRED) | optional
    return layer(name, rate, LearningRateSchedule, **settings)


_DECAY = "learning_rate decay_rate decay_steps"
CLASSES = {
    cls.__name__: cls
    for cls in (
        _schedule("CosineDecayLR", _cosine, "min_lr max_lr decay_steps"),
        _schedule("ExponentialDecayLR", _exponential, _DECAY, is_stair=False),
        _schedule("InverseDecayLR", _inverse, _DECAY, is_stair=False),
        _schedule("NaturalExpDecayLR", _natural, _DECAY, is_stair=False),
        _schedule(
            "PolynomialDecayLR",
            _polynomial,
            "learning_rate end_learning_rate decay_steps power",
            update_decay_steps=False,
        ),
        _schedule("WarmUpLR", _warmup, "learning_rate warmup_steps"),
    )
}


def _by_epoch(formula: Any, total_step: int, step_per_epoch: int, *settings: Any) -> Any:
    steps = np.arange(at_least(1, "total_step", total_step))
    return formula(np, steps // at_least(1, "step_per_epoch", step_per_epoch), *settings).tolist()


def _decay_list(formula: Any) -> Any:
    def rates(
        learning_rate: float,
        decay_rate: float,
        total_step: int,
        step_per_epoch: int,
        decay_epoch: int,
        is_stair: bool = False,
    ) -> Any:
        settings = learning_rate, decay_rate, decay_epoch, is_stair
        return _by_epoch(formula, total_step, step_per_epoch, *settings)

    return rates


exponential_decay_lr, natural_exp_decay_lr, inverse_decay_lr = map(
    _decay_list, (_exponential, _natural, _inverse)
)


def cosine_decay_lr(
    min_lr: float, max_lr: float, total_step: int, step_per_epoch: int, decay_epoch: int
) -> Any:
    return _by_epoch(_cosine, total_step, step_per_epoch, min_lr, max_lr, decay_epoch)


def polynomial_decay_lr(
    learning_rate: float,
    end_learning_rate: float,
    total_step: int,
    step_per_epoch: int,
    decay_epoch: int,
    power: float,
    update_decay_epoch: bool = False,
) -> Any:
    settings = learning_rate, end_learning_rate, decay_epoch, power, update_decay_epoch
    return _by_epoch(_polynomial, total_step, step_per_epoch, *settings)


def warmup_lr(learning_rate: float, total_step: int, step_per_epoch: int, warmup_epoch: int) -> Any:
    return _by_epoch(_warmup, total_step, step_per_epoch, learning_rate, warmup_epoch)


def piecewise_constant_lr(milestone: list[int], learning_rates: list[float]) -> Any:
    lengths = np.diff(milestone, prepend=0)
    if len(milestone) != len(learning_rates) or (lengths < 0).any():
        raise ValueError(f"milestone is {milestone}; expected rising steps, one for each rate")
    return np.repeat(learning_rates, lengths).tolist()
