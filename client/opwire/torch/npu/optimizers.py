"""Keeps an optimiser's numbers on the host from being frozen into a graph unnoticed.

PyTorch checks `capturable` itself only on the devices that it lists.
"""

import warnings
import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from opwire.array_api.recording import Recorder, thread
from opwire.torch.optim import NpuFusedAdamP


def checking_steps(recorder: Recorder) -> AbstractContextManager[object]:
    """Until it is left, checks each optimiser's step that `recorder` captures."""

    def check(optimizer: Optimizer, *_: Any) -> None:
        if thread.recorder is recorder:
            _require_capturable(optimizer)
            _watch_rates(optimizer, recorder)

    return register_optimizer_step_pre_hook(check)


def _require_capturable(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    # A fused step keeps its count on the device.
    groups = [group for group in optimizer.param_groups if not group.get("fused")]
    if not all(group.get("capturable", True) for group in groups):
        raise RuntimeError(
            f"Attempting NPU graph capture of step() for an instance of {name} but param_groups' "
            "capturable is False; make the optimiser with capturable=True"
        )
    has_schedule = any(group.get("lr_decay") or group.get("t_total", -1) != -1 for group in groups)
    if has_schedule or isinstance(optimizer, torch.optim.Adafactor | NpuFusedAdamP):
        raise RuntimeError(
            f"this {name} counts its steps on the host, so a graph would repeat the same one; "
            "call step() outside the graph"
        )


def _rates_on_host(optimizer: Optimizer) -> list[float]:
    rates: list[Any] = [group.get("lr") for group in optimizer.param_groups]
    return [float(x) for x in rates if x is not None and getattr(x, "is_cpu", True)]


def _watch_rates(optimizer: Optimizer, recorder: Recorder) -> None:
    captured, alive = _rates_on_host(optimizer), weakref.ref(optimizer)

    def compare() -> None:
        if (current := alive()) and _rates_on_host(current) != captured:
            warnings.warn(
                f"the learning rate has changed, but the graph goes on using {captured}; "
                "give the optimiser a tensor on the device as its lr",
                stacklevel=1,
            )

    recorder.repeat(compare)
