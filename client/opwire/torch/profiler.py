"""`torch_npu.profiler`: PyTorch's profiler of the client, joined with the engine's timings."""

import gzip
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd.profiler_util import EventList, FunctionEvent
from torch.profiler import ProfilerAction as ProfilerAction

from opwire.runtime import profiling, streams
from opwire.runtime.current import current_context
from opwire.torch.device import NAME

_usual: Any = SimpleNamespace(**vars(torch.profiler))
_CPU, _DEVICE = _usual.ProfilerActivity.CPU, _usual.ProfilerActivity.PrivateUse1

ProfilerActivity = SimpleNamespace(CPU=_CPU, NPU=_DEVICE)

# The choices for Ascend's hardware counters, which a server does not have.
ProfilerLevel = Enum("ProfilerLevel", "Level0 Level1 Level2 Level_none")
AiCMetrics = Enum(
    "AiCMetrics",
    "AiCoreNone ArithmeticUtilization L2Cache Memory MemoryAccess MemoryL0 MemoryUB "
    "PipeUtilization ResourceConflictRatio",
)
ExportType = Enum("ExportType", "Db Text")
HostSystem = Enum("HostSystem", "CPU DISK MEM NETWORK NUMA OSRT")


class _ExperimentalConfig:
    def __init__(self, *_: Any, **__: Any) -> None:
        """Takes those choices, and changes nothing."""


def supported_activities() -> set[Any]:
    return {_CPU, _DEVICE}


def schedule(
    wait: int,
    active: int,
    warmup: int = 0,
    repeat: int = 0,
    skip_first: int = 0,
    skip_first_wait: int = 0,
) -> Any:
    skipping = {"skip_first": skip_first, "skip_first_wait": skip_first_wait}
    return _usual.schedule(wait=wait, warmup=warmup, active=active, repeat=repeat, **skipping)


def tensorboard_trace_handler(
    dir_name: str | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[Any], None]:
    """Writes each cycle's trace to the folder, at once: there is nothing left to analyse."""
    return _usual.tensorboard_trace_handler(dir_name or ".", worker_name)  # type: ignore[no-any-return]


class profile(_usual.profile):  # type: ignore[misc]  # noqa: N801
    """Any activity but the CPU's stands for the device that is current as recording starts."""

    def __init__(
        self,
        *,
        activities: Iterable[Any] | None = None,
        experimental_config: Any = None,
        **options: Any,
    ) -> None:
        self._times_device = not activities or any(x != _CPU for x in activities)
        self._timings: profiling.Profile | None = None
        # The client's clock less the engine's, in seconds.
        self._offset = 0.0
        if not isinstance(experimental_config, _ExperimentalConfig):
            options["experimental_config"] = experimental_config
        super().__init__(activities=[_CPU], **options)

    def start_trace(self) -> None:
        if self._times_device:
            self._timings = profiling.Profile(current_context())
            (now := streams.Event()).record()
            on_engine = now._time()
            self._offset = time.time() - on_engine
            self._timings.__enter__()
        super().start_trace()

    def stop_trace(self) -> None:
        try:
            if self._timings:
                self._timings.__exit__(None)
        finally:
            super().stop_trace()

    def key_averages(self, *args: Any, **kwargs: Any) -> Any:
        """The client's operators, and the engine's primitives with their times as the device's."""
        averages = super().key_averages(*args, **kwargs)
        if self._timings:
            kind = torch._C._autograd.DeviceType.PrivateUse1
            event = partial(FunctionEvent, stack=[], device_type=kind, use_device=NAME)
            steps: Any = EventList(use_device=NAME)  # type: ignore[no-untyped-call]
            for n, (stream, step) in enumerate(self._timings.steps):
                steps.append(event(n, step.op, stream, 0, 1e6 * step.seconds))
            steps._build_tree()
            averages += steps.key_averages()
            for average in averages:
                average.use_device = NAME
        return averages

    def export_chrome_trace(self, path: str | os.PathLike[str], **options: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            super().export_chrome_trace(str(ours := Path(folder, "trace.json")), **options)
            trace = json.loads(ours.read_bytes())
        if self._timings:
            origin = trace.get("baseTimeNanoseconds", 0) / 1e9 - self._offset
            process = {"ph": "M", "name": "process_name", "pid": 0, "args": {"name": NAME}}
            trace["traceEvents"] += [process, *self._timings.trace_events(origin)]
        opened: Any = gzip.open if os.fspath(path).endswith(".gz") else open
        with opened(path, "wt", encoding="utf-8") as file:
            json.dump(trace, file)
