"""The executor: what the first phase of a call hands to the second."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from opwire.aclnn.constants import ACLNN_SUCCESS
from opwire.aclnn.descriptors import (
    Placement,
    dtype_value,
    held_tensor,
    int_array_value,
    live_tensor,
    scalar_value,
    tensor_list_value,
)
from opwire.aclnn.device import DEVICES, submit
from opwire.aclnn.memory import DEVICE_MEMORY
from opwire.aclnn.plans import View, plan_of
from opwire.aclnn.status import NullError, aclnn_status, is_null, require_present
from opwire.aclnn.table import Kind, Operator, Role
from opwire.array_api.arguments import integer, real
from opwire.array_api.dispatch import mixed_contexts
from opwire.array_api.tensor import Tensor
from opwire.runtime.context import Context
from opwire.runtime.current import using

__all__ = ["aclDestroyAclOpExecutor", "aclSetAclOpExecutorRepeatable"]


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {value!r}; expected a string")
    return value


# How each kind of argument, tensors apart, is checked and turned into a value that can be hashed.
_READERS: dict[Kind, Callable[[str, Any], Any]] = {
    Kind.SCALAR: scalar_value,
    Kind.INTS: int_array_value,
    Kind.TEXT: _text,
    Kind.DTYPE: dtype_value,
    Kind.DOUBLE: real,
    Kind.BOOL: lambda name, value: bool(integer(name, value)),
    **dict.fromkeys((Kind.INT8, Kind.INT, Kind.INT64), integer),
}
# Where a number is an argument in its own right, 0 is not null.
_NUMERIC = frozenset(_READERS) - {Kind.INTS, Kind.TEXT}


class Call:
    """An operator with its checked arguments, which are in one context."""

    def __init__(self, operator: Operator, arguments: Sequence[Any]) -> None:
        self.operator = operator
        self._held: list[tuple[str, Tensor | Placement]] = []
        given = []
        for parameter, value in zip(operator.parameters, arguments, strict=True):
            is_missing = value is None or (is_null(value) and parameter.kind not in _NUMERIC)
            if is_missing and not parameter.is_optional:
                raise NullError(f"{parameter.name} is null; it is required")
            given.append((parameter.name, parameter.kind, None if is_missing else value))
        key = tuple([None if x is None else self._read(name, kind, x) for name, kind, x in given])
        self.context: Context | None = None
        for name, held in self._held:
            if (context := live_tensor(name, held).buffer.context) is not None:
                if self.context is not None and context is not self.context:
                    raise mixed_contexts(self.context, context)
                self.context = context
        if self.context is None:
            self._plan = plan_of(operator, key)
        else:
            with using(self.context):
                self._plan = plan_of(operator, key)

    def _read(self, name: str, kind: Kind, value: Any) -> Any:
        if kind is Kind.TENSOR:
            return self._hold(name, value)
        if kind is Kind.TENSORS:
            members = {f"{name}[{n}]": x for n, x in enumerate(tensor_list_value(name, value))}
            require_present(**members)
            return tuple(self._hold(*member) for member in members.items())
        return _READERS[kind](name, value)

    def _hold(self, name: str, value: Any) -> View:
        self._held.append((name, held := held_tensor(name, value)))
        if isinstance(held, Tensor):
            return View(held.layout)
        return View(held.layout, held.format, held.packed_axis, held.unaligned)

    def tensors(self) -> list[Tensor]:
        try:
            return [live_tensor(name, held) for name, held in self._held]
        except ValueError as error:
            raise ValueError(f"an argument's memory has been freed: {error}") from None

    def queue(self, stream: Any, find_tensors: Callable[[], list[Tensor]]) -> None:
        """`find_tensors` gives what `tensors` would."""
        context = self.context
        if Role.PREPARED in self.operator.parameters[0].roles:
            name, held = self._held[0]
            if isinstance(held, Placement) and held.address:
                DEVICE_MEMORY.find(name, held.address)[0].weights.add(held.address)
        if context is None:  # every tensor is empty
            if not is_null(stream):
                DEVICES.stream(stream)
            return

        def work() -> None:
            with context.batcher.write_lock:
                if self._plan.needs_context:
                    with using(context):
                        self._plan.run(find_tensors())
                else:
                    self._plan.run(find_tensors())

        submit(DEVICES.stream(stream, context), work)


class aclOpExecutor:
    """A checked call. It runs once, unless it is made repeatable."""

    def __init__(self, call: Call) -> None:
        self.operator = call.operator
        self.repeatable = False
        self.lock = threading.Lock()
        self._call: Call | None = call

    def call(self) -> Call:
        if self._call is None:
            raise ValueError(
                "executor is spent or destroyed; get another, or call "
                "aclSetAclOpExecutorRepeatable before its first run"
            )
        return self._call

    def end(self) -> None:
        self._call = None


def _executor(value: Any) -> aclOpExecutor:
    if not isinstance(value, aclOpExecutor):
        require_present(executor=value)
        raise TypeError(f"executor is {value!r}; expected what a GetWorkspaceSize call returned")
    return value


def check_workspace(workspace: Any, size: int) -> None:
    if integer("workspaceSize", size) < 0:
        raise ValueError(f"workspaceSize is {size}; expected 0 or more")
    if size and not is_null(workspace):
        DEVICE_MEMORY.bytes_at("workspace", workspace, size)


def launch(operator: Operator, workspace: Any, size: int, executor: Any, stream: Any) -> int:
    """The second phase. A call that is refused leaves the executor as it was."""
    checked = _executor(executor)
    if checked.operator is not operator:
        raise ValueError(f"executor is {checked.operator.name}'s; expected one for {operator.name}")
    check_workspace(workspace, size)
    with checked.lock:
        call = checked.call()
        call.queue(stream, call.tensors)
        if not checked.repeatable:
            checked.end()
    return ACLNN_SUCCESS


@aclnn_status
def aclSetAclOpExecutorRepeatable(executor: aclOpExecutor) -> int:
    """Let an executor that has not yet run serve any number of calls."""
    _executor(executor).call()
    executor.repeatable = True
    return ACLNN_SUCCESS


@aclnn_status
def aclDestroyAclOpExecutor(executor: aclOpExecutor) -> int:
    """End an executor. The work that it has queued still runs."""
    _executor(executor).call()
    executor.end()
    return ACLNN_SUCCESS
