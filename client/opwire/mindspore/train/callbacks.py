"""Callbacks, which `Model` calls as it trains and evaluates."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import numpy as np

from opwire.array_api.arguments import at_least, require_choice
from opwire.mindspore.parameters import Parameter, load_all

__all__ = [
    "Callback", "EarlyStopping", "History", "LambdaCallback", "LearningRateScheduler",
    "LossMonitor", "ReduceLROnPlateau", "RunContext", "TimeMonitor", "_CallbackManager",
    "_InternalCallbackParam",
]  # fmt: skip

_MOMENTS = ("begin", "epoch_begin", "step_begin", "step_end", "epoch_end", "end")
_EVENTS = tuple(f"on_{mode}_{moment}" for mode in ("train", "eval") for moment in _MOMENTS)


class _InternalCallbackParam(dict[str, Any]):
    """What a run knows so far, by key or as attributes."""

    __setattr__ = dict.__setitem__

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the run has no {name!r} yet")
        return self[name]


class RunContext:
    def __init__(self, original_args: Any) -> None:
        self._original_args, self._stop_requested = original_args, False

    def original_args(self) -> Any:
        return self._original_args

    def request_stop(self) -> None:
        self._stop_requested = True

    def get_stop_requested(self) -> bool:
        return self._stop_requested


class Callback:
    """Define `on_train_step_end` and the like, or `step_end` for training and evaluation both."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def _forwarding(moment: str) -> Callable[..., None]:
    return lambda self, run_context: getattr(self, moment)(run_context)


for _moment in _MOMENTS:
    setattr(Callback, _moment, lambda self, run_context: None)
    for _mode in ("train", "eval"):
        setattr(Callback, f"on_{_mode}_{_moment}", _forwarding(_moment))


class _CallbackManager(ExitStack):
    """Passes each event on to several callbacks."""

    def __init__(self, callbacks: Any) -> None:
        super().__init__()
        self._callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks or ())
        for callback in self._callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"a callback is a {type(callback).__name__}; expected a Callback")

    def __enter__(self) -> Self:
        for callback in self._callbacks:
            self.enter_context(callback)
        return self

    def __iter__(self) -> Iterator[Callback]:
        return iter(self._callbacks)

    def __getattr__(self, event: str) -> Callable[[RunContext], None]:
        if event not in (*_MOMENTS, *_EVENTS):
            raise AttributeError(event)
        return partial(self._announce, event)

    def _announce(self, event: str, run_context: RunContext) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(run_context)


class LambdaCallback(Callback):
    def __init__(self, **functions: Callable[[RunContext], object] | None) -> None:
        for event, function in functions.items():
            require_choice("LambdaCallback: a keyword", event, _EVENTS)
            if function is not None:
                setattr(self, event, function)


def mean_loss(outputs: Any) -> float:
    return float(np.asarray(outputs[0] if isinstance(outputs, tuple | list) else outputs).mean())


class LossMonitor(Callback):
    """Prints the loss. Only then does it wait for the step, and stop the run at an invalid loss."""

    def __init__(self, per_print_times: int = 1) -> None:
        self._per_print_times = at_least(0, "LossMonitor: per_print_times", per_print_times)

    def step_end(self, run_context: RunContext) -> None:
        run = run_context.original_args()
        if self._per_print_times and run.cur_step_num % self._per_print_times == 0:
            loss, step = mean_loss(run.net_outputs), (run.cur_step_num - 1) % run.batch_num + 1
            place = f"epoch: {run.get('cur_epoch_num', 1)} step: {step}"
            if not math.isfinite(loss):
                raise ValueError(f"{place}. Invalid loss {loss}, terminating training.")
            print(f"{place}, loss is {loss}", flush=True)

    def on_train_epoch_end(self, run_context: RunContext) -> None:
        if metrics := (run := run_context.original_args()).get("metrics"):
            print(f"Eval result: epoch {run.cur_epoch_num}, metrics: {metrics}")


class TimeMonitor(Callback):
    def __init__(self, data_size: int | None = None) -> None:
        self.data_size, self._starts = data_size, dict[str, float]()

    def epoch_begin(self, run_context: RunContext) -> None:
        self._starts[run_context.original_args().get("mode", "train")] = time.perf_counter()

    def epoch_end(self, run_context: RunContext) -> None:
        run = run_context.original_args()
        if "net_outputs" in run:
            mean_loss(run.net_outputs)  # waits for the steps that are still queued
        mode, steps = run.get("mode", "train"), run.get("batch_num") or self.data_size or 1
        took = 1000 * (time.perf_counter() - self._starts[mode])
        print(f"{mode.title()} epoch time: {took:5.3f} ms, per step time: {took / steps:5.3f} ms")


class History(Callback):
    def __init__(self) -> None:
        self.history: dict[str, list[Any]] = {}
        self.epoch: dict[str, list[int]] = {"epoch": []}

    def epoch_end(self, run_context: RunContext) -> None:
        run = run_context.original_args()
        self.epoch["epoch"].append(run.get("cur_epoch_num", 1))
        for key, x in {"net_output": mean_loss(run.net_outputs), **run.get("metrics", {})}.items():
            self.history.setdefault(key, []).append(x)


def _fixed_rate(run: Any) -> Parameter:
    if not isinstance(rate := run.optimizer.learning_rate, Parameter):
        raise ValueError("this callback needs an optimiser with one learning rate, and no schedule")
    return rate


class LearningRateScheduler(Callback):
    def __init__(self, learning_rate_function: Callable[[float, int], float]) -> None:
        self.learning_rate_function = learning_rate_function

    def on_train_step_end(self, run_context: RunContext) -> None:
        rate = _fixed_rate(run := run_context.original_args())
        rate.set_data(self.learning_rate_function(float(rate), run.cur_step_num))


class _Watching(Callback):
    """Follows the loss or a metric from epoch to epoch."""

    def __init__(
        self, monitor: str, mode: str, min_delta: float, patience: int, verbose: bool
    ) -> None:
        require_choice("mode", mode, ("auto", "min", "max"))
        self.monitor, self.patience, self.verbose = monitor, patience, verbose
        self.min_delta = abs(min_delta)
        self._sign = -1 if mode == "min" or (mode == "auto" and "loss" in monitor) else 1

    def on_train_begin(self, run_context: RunContext) -> None:
        self.wait, self.best = 0, -self._sign * math.inf

    def _current(self, run: Any) -> float | None:
        if self.monitor == "loss" and "loss" not in run.get("eval_results", {}):
            return mean_loss(run.net_outputs)
        if "eval_results" not in run:  # nothing was evaluated in this epoch
            return None
        require_choice("monitor", self.monitor, list(run.eval_results))
        return float(run.eval_results[self.monitor])

    def _beats(self, value: float, other: float) -> bool:
        return self._sign * (value - other) > self.min_delta


class EarlyStopping(_Watching):
    def __init__(
        self,
        monitor: str = "eval_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: bool = False,
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = False,
    ) -> None:
        super().__init__(monitor, mode, min_delta, patience, verbose)
        self.baseline, self.restore_best_weights = baseline, restore_best_weights
        self.stopped_epoch, self._kept = 0, list[Any]()

    def on_train_epoch_end(self, run_context: RunContext) -> None:
        if (current := self._current(run := run_context.original_args())) is None:
            return
        self.wait += 1
        if self._beats(current, self.best):
            self.best = current
            if self.restore_best_weights:
                self._kept = [(x.name, x, x.value()) for x in run.train_network.get_parameters()]
            if self.baseline is None or self._beats(current, self.baseline):
                self.wait = 0
        if self.wait >= max(self.patience, 1):
            self.stopped_epoch = run.cur_epoch_num
            run_context.request_stop()
            load_all(self._kept)
            if self.verbose:
                print(f"Epoch {self.stopped_epoch:05d}: early stopping")


class ReduceLROnPlateau(_Watching):
    def __init__(
        self,
        monitor: str = "eval_loss",
        factor: float = 0.1,
        patience: int = 10,
        verbose: bool = False,
        mode: str = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0,
    ) -> None:
        super().__init__(monitor, mode, min_delta, patience, verbose)
        self.factor, self.cooldown, self.min_lr, self._cooling = factor, cooldown, min_lr, 0

    def on_train_epoch_end(self, run_context: RunContext) -> None:
        if (current := self._current(run := run_context.original_args())) is None:
            return
        self._cooling = max(self._cooling - 1, 0)
        if self._beats(current, self.best):
            self.best, self.wait = current, 0
        elif not self._cooling:
            self.wait += 1
            if (
                self.wait >= self.patience
                and (old := float(rate := _fixed_rate(run))) > self.min_lr
            ):
                rate.set_data(new := max(old * self.factor, self.min_lr))
                self._cooling, self.wait = self.cooldown, 0
                if self.verbose:
                    print(f"Epoch {run.cur_epoch_num:05d}: reducing the learning rate to {new}")
