"""The executor: what the first phase of a call hands to the second."""

import threading
from typing import Any

from opwire.aclnn.constants import ACLNN_SUCCESS
from opwire.aclnn.descriptors import Placement, held_tensor, live_tensor
from opwire.aclnn.device import DEVICE
from opwire.aclnn.memory import DEVICE_MEMORY
from opwire.aclnn.plans import Plan
from opwire.aclnn.status import aclnn_status, is_null, require_present
from opwire.array_api.arguments import integer
from opwire.array_api.dispatch import mixed_contexts
from opwire.array_api.tensor import Tensor
from opwire.prims.core import require_shape
from opwire.prims.layout import Spec
from opwire.runtime.context import Context
from opwire.wire.calls import require_writable

__all__ = ["aclDestroyAclOpExecutor", "aclSetAclOpExecutorRepeatable"]


class Operands:
    """A call's tensors by name, with the output last. They are in one context."""

    def __init__(self, /, **tensors: Any) -> None:
        require_present(**tensors)
        self._held: dict[str, Tensor | Placement] = {
            name: held_tensor(name, x) for name, x in tensors.items()
        }
        self.specs: list[Spec] = [x.layout.spec for x in self._held.values()]
        self.context: Context | None = None
        for context in (x.buffer.context for x in self.live()):
            if self.context and context and context is not self.context:
                raise mixed_contexts(self.context, context)
            self.context = self.context or context

    def live(self) -> list[Tensor]:
        return [live_tensor(name, x) for name, x in self._held.items()]


class aclOpExecutor:
    """A checked call. It runs once, unless it is made repeatable."""

    def __init__(self, operator: str, plan: Plan, operands: Operands) -> None:
        self.operator = operator
        self.repeatable = False
        self.lock = threading.Lock()
        self._plan = plan
        self._operands: Operands | None = operands
        if 0 not in plan.shape:
            target = operands.live()[-1]
            require_shape("out", target.layout.spec, plan.shape)
            require_writable(target.layout)

    def operands(self) -> Operands:
        if self._operands is None:
            raise ValueError(
                "executor is spent or destroyed; get another, or call "
                "aclSetAclOpExecutorRepeatable before its first run"
            )
        return self._operands

    def end(self) -> None:
        self._operands = None

    def run(self, stream: Any) -> None:
        operands = self.operands()
        *inputs, out = operands.live()
        if 0 not in self._plan.shape:
            with DEVICE.stream(stream, operands.context):
                self._plan.write(out, *inputs)
        elif not is_null(stream):
            DEVICE.stream(stream)
        if not self.repeatable:
            self.end()


def _executor(value: Any) -> aclOpExecutor:
    require_present(executor=value)
    if not isinstance(value, aclOpExecutor):
        raise TypeError(f"executor is {value!r}; expected what a GetWorkspaceSize call returned")
    return value


def launch(operator: str, workspace: Any, size: int, executor: Any, stream: Any) -> int:
    """The second phase. A call that is refused leaves the executor as it was."""
    checked = _executor(executor)
    if checked.operator != operator:
        raise ValueError(f"executor is {checked.operator}'s; expected one for {operator}")
    if integer("workspaceSize", size) < 0:
        raise ValueError(f"workspaceSize is {size}; expected 0 or more")
    if size and not is_null(workspace):
        DEVICE_MEMORY.bytes_at("workspace", workspace, size)
    with checked.lock:
        checked.run(stream)
    return ACLNN_SUCCESS


@aclnn_status
def aclSetAclOpExecutorRepeatable(executor: aclOpExecutor) -> int:
    """Let an executor that has not yet run serve any number of calls."""
    _executor(executor).operands()
    executor.repeatable = True
    return ACLNN_SUCCESS


@aclnn_status
def aclDestroyAclOpExecutor(executor: aclOpExecutor) -> int:
    """End an executor. The work that it has queued still runs."""
    _executor(executor).operands()
    executor.end()
    return ACLNN_SUCCESS
