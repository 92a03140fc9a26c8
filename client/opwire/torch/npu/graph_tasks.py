"""Changing the lengths that a captured attention operator was given on the host.

While such a call is captured, each list of lengths becomes a tensor, which an update writes to.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

import opwire.array_api as xp
from opwire.array_api.recording import recording_to, thread
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes

__all__ = [
    "ExternalEvent",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
]

_UPDATABLE = (
    "_npu_paged_attention",
    "_npu_paged_attention_v2",
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    "npu_fusion_attention_grad_v3",
    "npu_fusion_attention_v3",
    "npu_multi_head_latent_attention",
)

Arguments = dict[str, Any]
# Takes an operator's name and arguments, and the function that would run it on such arguments.
Interceptor = Callable[[str, Arguments, Callable[[Arguments], Any]], Any]


class _State(threading.local):
    interceptor: Interceptor | None = None
    group: "Tasks | None" = None
    # The tasks that an update has yet to come to.
    pending: "list[_Task] | None" = None
    # The events that the graph under capture waits for.
    events: "list[ExternalEvent] | None" = None


state = _State()


def _host_lengths(name: str, value: Any) -> Any:
    """The lengths, if this argument has some on the host."""
    is_on_host = isinstance(value, list | tuple | np.ndarray) or (
        torch.is_tensor(value) and value.is_cpu
    )
    return np.asarray(value, np.int64) if "len" in name and is_on_host else None


def _identity(value: Any) -> Hashable:
    return (value.data_ptr(), value.shape, value.stride()) if torch.is_tensor(value) else value


class _Task:
    """One captured call."""

    def __init__(self, name: str, arguments: Arguments) -> None:
        self.name, self.lengths = name, dict[str, Tensor]()
        with recording_to(None):
            for key, value in arguments.items():
                if (lengths := _host_lengths(key, value)) is not None:
                    self.lengths[key] = xp.zeros(lengths.shape, dtypes.int64).fill(lengths)
        self._others = self._described(arguments)

    def _described(self, arguments: Arguments) -> Arguments:
        return {
            key: tree_map(_identity, x)
            for key, x in arguments.items()
            if key not in (*self.lengths, "workspace")
        }

    def update(self, arguments: Arguments) -> None:
        """Take the lengths among `arguments`. The others must be as they were captured."""
        for key, value in self._described(arguments).items():
            if self._others.get(key) != value:
                raise RuntimeError(
                    f"{self.name}: {key} differs from the captured call's, and only lengths can be "
                    "updated; write new values into the captured tensor"
                )
        found = {key: _host_lengths(key, arguments[key]) for key in self.lengths.keys() & arguments}
        for key, lengths in found.items():
            if lengths is None or lengths.shape != self.lengths[key].shape:
                raise RuntimeError(
                    f"{self.name}: {key} is {arguments[key]}; "
                    f"expected {self.lengths[key].size} lengths on the host, as were captured"
                )
        for key, lengths in found.items():
            self.lengths[key].fill(lengths)

    def takes(self, key: str) -> bool:
        return key in self.lengths or key in self._others


class Tasks:
    """The updatable calls of a stretch of a capture, in order."""

    def __init__(self) -> None:
        self.tasks: list[_Task] = []

    def capture(self, name: str, arguments: Arguments, run: Callable[[Arguments], Any]) -> Any:
        if name not in _UPDATABLE:
            return run(arguments)
        self.tasks.append(task := _Task(name, arguments))
        return run(arguments | task.lengths)

    def update(self, changes: list[Arguments]) -> None:
        """Give each call its own changes, or all of them the only ones."""
        if len(changes) not in (1, len(self.tasks)):
            raise RuntimeError(
                f"cpu_update_input has {len(changes)} items; "
                f"expected 1, or one for each of the {len(self.tasks)} captured attention calls"
            )
        for key in {key for each in changes for key in each}:
            if not any(task.takes(key) for task in self.tasks):
                raise RuntimeError(
                    f"cpu_update_input names {key}, which no captured call was given"
                )
        for place, task in enumerate(self.tasks):
            task.update(
                {key: x for key, x in changes[place % len(changes)].items() if task.takes(key)}
            )


@contextmanager
def capturing(tasks: Tasks | None) -> Iterator[list["ExternalEvent"]]:
    """The span of a capture, which fills `tasks` if there are any. Gives the events waited for."""
    events: list[ExternalEvent] = []
    state.events, state.interceptor = events, None if tasks is None else tasks.capture
    try:
        yield events
    finally:
        state.events = state.interceptor = state.group = None


def graph_task_group_begin(stream: Any) -> None:
    """During a capture, start a group of calls whose lengths can be updated."""
    if thread.recorder is None or state.interceptor is not None:
        raise RuntimeError(
            "a task group begins during a capture, outside other groups, and without "
            "auto_dispatch_capture"
        )
    state.group = Tasks()
    state.interceptor = state.group.capture


def graph_task_group_end(stream: Any) -> Tasks:
    """The handle for `graph_task_update_begin`."""
    if (group := state.group) is None:
        raise RuntimeError("graph_task_group_end was called without graph_task_group_begin")
    state.group = state.interceptor = None
    return group


def graph_task_update_begin(stream: Any, handle: Tasks) -> None:
    """Until `graph_task_update_end`, a call does not run. It gives the group's next its lengths."""
    pending = state.pending = list(handle.tasks)

    def update(name: str, arguments: Arguments, run: Callable[[Arguments], Any]) -> Any:
        if not pending or pending[0].name != name:
            state.pending = state.interceptor = None
            raise RuntimeError(f"{name} is not the next attention call of the task group")
        try:
            pending.pop(0).update(arguments)
        except RuntimeError:
            state.pending = state.interceptor = None
            raise
        return arguments.get("out")

    state.interceptor = update


def graph_task_update_end(stream: Any) -> None:
    pending, state.pending, state.interceptor = state.pending, None, None
    if pending is None or pending:
        raise RuntimeError("graph_task_update_end must follow a begin, and each call of the group")


class ExternalEvent:
    """An event that a captured graph waits for. It must be recorded before each replay."""

    def __init__(self) -> None:
        self.is_recorded, self.resets = False, False

    def record(self, stream: Any = None) -> None:
        self.is_recorded = True

    def wait(self, stream: Any = None) -> None:
        if state.events is not None:
            state.events.append(self)
        elif not self.is_recorded:
            raise RuntimeError("an ExternalEvent must be recorded before it is waited for")

    def reset(self, stream: Any = None) -> None:
        if state.events is not None:
            self.resets = True
        else:
            self.is_recorded = False


def pass_events(events: list[ExternalEvent]) -> None:
    """What a replay does with the events that its graph waits for."""
    if not all(event.is_recorded for event in events):
        raise RuntimeError(
            "the graph waits for an ExternalEvent, and a replay cannot be held back for it; "
            "update the tasks and record the event before replay()"
        )
    for event in events:
        event.is_recorded = not event.resets
