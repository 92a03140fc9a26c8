"""Each operator of the table as two Python calls: one checks and plans, the other queues the work.

Kernels take their scratch memory from the engine, so the workspace size is always 0.
"""

import inspect
from collections.abc import Callable
from typing import Any

from opwire.aclnn import ops as ops
from opwire.aclnn.constants import ACLNN_SUCCESS
from opwire.aclnn.executors import Call, aclOpExecutor, launch
from opwire.aclnn.status import aclnn_status, first_phase
from opwire.aclnn.table import OPERATORS, Operator


def _phases(operator: Operator) -> dict[str, Callable[..., Any]]:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(x.name, kind) for x in operator.parameters])

    def first(*arguments: Any, **named: Any) -> tuple[int, aclOpExecutor | None, int]:
        if named or len(arguments) != len(operator.parameters):
            arguments = signature.bind(*arguments, **named).args
        return 0, aclOpExecutor(Call(operator, arguments)), ACLNN_SUCCESS

    def second(workspace: int | None, workspaceSize: int, executor: Any, stream: Any) -> int:
        return launch(operator, workspace, workspaceSize, executor, stream)

    first.__name__ = first.__qualname__ = f"{operator.name}GetWorkspaceSize"
    first.__doc__ = f"{operator.summary}\n\nReturns (size, executor, status)."
    first.__signature__ = signature  # type: ignore[attr-defined]
    second.__name__ = second.__qualname__ = operator.name
    second.__doc__ = f"Queue the work that `{first.__name__}` planned. Returns the status."
    planning, launching = first_phase(first), aclnn_status(second)
    return {first.__name__: planning, second.__name__: launching}


_CALLS = {name: x for entry in OPERATORS.values() for name, x in _phases(entry).items()}
globals().update(_CALLS)
__all__ = list(_CALLS)
